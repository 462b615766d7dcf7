"""Arguments of any kind (arrays, shapes, Flax modules, strings, flags) as lists of arrays, and back.

An NNX module is a graph: one variable can have two owners, and a call can change variables or add some. Flattening
it as a pytree loses all of that, so modules go through NNX's own split and merge, all of a call's together.
Flax is never imported here: whoever holds one of its objects has imported it.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from memconv._closures import opened


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is an array, or the shape and type of one."""
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic)


def is_float(array: Any) -> bool:
    """Whether `array` has a type that can be differentiated."""
    return jax.dtypes.issubdtype(array.dtype, np.inexact)


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def _is_nnx(node: Any, *kinds: str) -> bool:
    return isinstance(node, tuple(getattr(_nnx(), kind, ()) for kind in kinds))


def _is_stateful(node: Any) -> bool:
    return _is_nnx(node, "Pytree", "Variable")


def replaced(values: Sequence[Any], where: Sequence[bool], new: Sequence[Any]) -> list[Any]:
    """`values`, with the members of `new` in the places that `where` marks."""
    rest = iter(new)
    return [next(rest) if chosen else value for value, chosen in zip(values, where, strict=True)]


def as_pytree(fn: Any) -> Callable[..., Any]:
    """`fn`, such that `Split` finds the weights of a module that it is, or whose method it is."""
    if not callable(fn):
        raise TypeError(f"fn must be a function, got a value of type {type(fn).__name__}")
    if inspect.ismethod(fn) and _is_stateful(fn.__self__):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    return fn


class Split:
    """The `arrays` of a tree, each variable's once. `tag` names an NNX update context."""

    def __init__(self, tree: Any, tag: object = None) -> None:
        leaves, self._tree = jax.tree.flatten(tree, is_leaf=_is_stateful)
        self._tag, self._graph, self._stateful = tag, None, list(map(_is_stateful, leaves))
        state = None
        if nodes := list(filter(_is_stateful, leaves)):
            with _nnx().split_context(tag) as context:
                self._graph, state = context.split(nodes)
        parts, self._parts = jax.tree.flatten(([leaf for leaf in leaves if not _is_stateful(leaf)], state))
        self._is_array = list(map(is_array, parts))
        self._others = replaced(parts, self._is_array, [None] * len(parts))
        self.arrays = list(filter(is_array, parts))
        count = sum(map(is_array, jax.tree.leaves(state)))
        self.in_modules = [False] * (len(self.arrays) - count) + [True] * count

    def _unflattened(self, arrays: Sequence[Any]) -> tuple[list[Any], Any]:
        return jax.tree.unflatten(self._parts, replaced(self._others, self._is_array, arrays))

    def merged(self, arrays: Sequence[Any], *, inner: bool = True) -> Any:
        """A copy of the tree around `arrays`. Without `inner`, the update context's own modules take them."""
        plain, state = self._unflattened(arrays)
        leaves = replaced([None] * len(self._stateful), [not flag for flag in self._stateful], plain)
        if self._graph is not None:
            with _nnx().merge_context(self._tag, inner) as context:
                leaves = replaced(leaves, self._stateful, context.merge(self._graph, state))
        return jax.tree.unflatten(self._tree, leaves)

    def has_form_of(self, other: "Split") -> bool:
        """Whether the trees differ in nothing but their arrays."""
        forms = [(split._parts, split._graph and split._graph.with_no_outer_index()) for split in (self, other)]
        return forms[0] == forms[1]

    def places(self) -> list[tuple[Any, bool]]:
        """Each array's first path in the tree, as `jax.tree_util.keystr` takes it, and whether it can be learned."""
        marks = [np.empty(0) for _ in self.arrays]
        found: dict[int, tuple[Any, bool]] = {}
        for path, node in jax.tree.leaves_with_path(self.merged(marks), lambda node: _is_nnx(node, "Variable")):
            for rest, leaf in jax.tree.leaves_with_path(node):
                found.setdefault(id(leaf), (path + rest, _is_nnx(node, "Param") or not _is_nnx(node, "Variable")))
        return [found[id(mark)] for mark in marks]


class Call:
    """`fn(*args, **kwargs)` as a pure function of `arrays`, for a transform to trace. Make one with `pure_call`.

    Attributes:
        arrays: those of the arguments, and of the NNX objects that `fn` is or closes over.
        in_modules: for each, whether an NNX object holds it.
        changed: after `run`, the positions among `arrays` of those that the call replaced. None if it also added
            to a module, as `sow` does.
    """

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], tag: object) -> None:
        held, self._function = opened(as_pytree(fn), _is_stateful)
        self._tag, self._given = tag, Split((held, args, kwargs), tag)
        self.arrays, self.in_modules = self._given.arrays, self._given.in_modules
        self.changed: list[int] | None = []

    def learned(self, argnums: Sequence[int]) -> list[bool]:
        """For each array, whether it is a float in one of the arguments `argnums`, and no module's state."""
        places = zip(self._given.places(), self.arrays, strict=True)
        return [path[0].idx == 1 and path[1].idx in argnums and flag and is_float(a) for (path, flag), a in places]

    def run(self, arrays: Sequence[Any], *first: Any) -> tuple[Any, list[Any]]:
        """The result, with `first` before the arguments, and the new arrays of the modules."""
        held, args, kwargs = given = self._given.merged(arrays)
        nodes = list(filter(_is_stateful, jax.tree.leaves(given, is_leaf=_is_stateful)))
        before = Split(nodes)
        result = self._function(held)(*first, *args, **kwargs)
        self._after = Split(nodes, self._tag)
        positions = {id(array): position for position, array in enumerate(arrays)}
        self._origins = [positions.get(id(array)) for array in self._after.arrays]
        self.changed = None
        if self._after.has_form_of(before):
            pairs = list(zip(before.arrays, self._after.arrays, strict=True))
            self._origins = [positions[id(old)] if old is new else None for old, new in pairs]
            self.changed = [positions[id(old)] for old, new in pairs if old is not new]
        return result, [a for a, origin in zip(self._after.arrays, self._origins, strict=True) if origin is None]

    def flat(self, *arrays: Any) -> list[Any]:
        """The arrays of the result, then the new arrays of the modules."""
        result, new = self.run(arrays)
        self._result = Split(result)
        return [*self._result.arrays, *new]

    def update(self, new: Sequence[Any]) -> None:
        """Make the caller's modules what `run` left their copies, with `new` as their new arrays."""
        if self.changed != []:
            rest = iter(new)
            self._after.merged([next(rest) if i is None else self.arrays[i] for i in self._origins], inner=False)

    def finish(self, outputs: Sequence[Any]) -> Any:
        """The call's result from the outputs of `flat`. It also updates the caller's modules."""
        count = len(self._result.arrays)
        self.update(outputs[count:])
        return self._result.merged(outputs[:count])


@contextlib.contextmanager
def pure_call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[Call]:
    """A context in which the `Call` can be traced once, and can then update the caller's modules."""
    tag = object()
    with _nnx().update_context(tag) if _nnx() else contextlib.nullcontext():
        yield Call(fn, args, kwargs, tag)
