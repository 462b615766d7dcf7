"""Arguments of any kind (arrays, shapes, Flax modules, strings, flags) as JAX's tracers want them."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is an array, or the shape and type of one."""
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic)


def split_arrays(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The arrays in `tree`, and a function that rebuilds `tree` around others. Other leaves stay as they are."""
    leaves, structure = jax.tree.flatten(tree)
    others = {index: leaf for index, leaf in enumerate(leaves) if not is_array(leaf)}
    count = len(leaves)

    def rebuild(arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        return jax.tree.unflatten(structure, [others[i] if i in others else next(given) for i in range(count)])

    return [leaf for leaf in leaves if is_array(leaf)], rebuild


def as_pytree(fn: Any) -> Callable[..., Any]:
    """`fn`, such that `split_arrays` finds the weights of a module that it is, or whose method it is."""
    if not callable(fn):
        raise TypeError(f"fn must be a function, got a value of type {type(fn).__name__}")
    if inspect.ismethod(fn) and _is_nnx(fn.__self__, "Module"):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    return fn


def is_float(array: Any) -> bool:
    """Whether `array` has a type that can be differentiated."""
    return jax.dtypes.issubdtype(array.dtype, np.inexact)


def _is_nnx(node: Any, kind: str) -> bool:
    # Flax is never imported here: whoever holds one of its objects has imported it.
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), kind, ()))


def _variables_and_leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=lambda node: _is_nnx(node, "Variable"))


def learnable(tree: Any) -> list[bool]:
    """For each array of `tree`, whether it gets a gradient: floats do, but not an NNX module's state."""
    return [
        is_float(array) and (_is_nnx(node, "Param") or not _is_nnx(node, "Variable"))
        for node in _variables_and_leaves(tree)
        for array in split_arrays(node)[0]
    ]


def nnx_variables(tree: Any) -> list[Any]:
    """The NNX variables in `tree`, which a function may change in place."""
    return [node for node in _variables_and_leaves(tree) if _is_nnx(node, "Variable")]
