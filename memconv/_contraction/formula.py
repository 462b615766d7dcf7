"""A term as a flat list of operations on scalars: the form in which back ends read it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, primitives

from memconv._jaxprs import Graph, Step

# Calls that only wrap other operations, and operations that leave a value as it is.
CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")
COPIES = ("copy", "name", "stop_gradient", "optimization_barrier", "pvary", "stage")
# On one entry, these change its shape alone.
_SHAPING = ("broadcast_in_dim", "reshape", "squeeze", "reduce_sum")
_PRODUCTS = ("mul", "div", "integer_pow", "square")

Rewrites = Mapping[str, Callable[..., Any]]


@dataclasses.dataclass(frozen=True)
class Op:
    """An "operand", a "constant", or the JAX primitive `name` of the earlier operations `args`.

    Attributes:
        groups: the groups of arguments on which it depends.
        place: an operand's group, and its index there.
        bits: a constant's value, so that −0 differs from 0 and NaN equals NaN.
        source: the user's line.
    """

    name: str
    dtype: np.dtype
    args: tuple[int, ...] = ()
    groups: frozenset[int] = frozenset()
    primitive: Primitive | None = None
    params: tuple[tuple[str, Any], ...] = ()
    place: tuple[int, int] = (0, 0)
    bits: bytes = b""
    source: str = dataclasses.field(default="", compare=False)

    @property
    def value(self) -> Any:
        """A constant's value, or None."""
        return np.frombuffer(self.bits, self.dtype)[0] if self.bits else None

    def apply(self, *args: jax.Array) -> jax.Array:
        assert self.primitive
        return self.primitive.bind(*args, **dict(self.params))


def without_mesh() -> contextlib.AbstractContextManager[None]:
    """A trace belongs to the mesh that it is made under. One of scalars needs none, and then fits under any."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def _params(step: Step) -> dict[str, Any]:
    return {key: None if key.endswith("sharding") else value for key, value in step.equation.params.items()}


def folded(step: Step, constants: Sequence[Any]) -> list[np.ndarray]:
    """The results of a step on constants. A thread of its own is outside every trace and mesh."""

    def run() -> list[np.ndarray]:
        with jax.enable_x64():
            args = (np.asarray(a, value.aval.dtype) for a, value in zip(constants, step.inputs, strict=True))
            results = step.equation.primitive.bind(*args, **step.equation.primitive.get_bind_params(_params(step)))
            return [np.asarray(a) for a in jax.tree.leaves(results)]

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


class _Builder:
    """Collects each distinct operation once. Constants stay NumPy arrays until an operation on operands uses them."""

    def __init__(self) -> None:
        self.indices: dict[Op, int] = {}
        self.ops: list[Op] = []

    def add(self, op: Op) -> int:
        if op not in self.indices:
            self.indices[op] = len(self.ops)
            self.ops.append(op)
        return self.indices[op]

    def index(self, value: Any) -> int:
        return value if type(value) is int else self.add(Op("constant", value.dtype, bits=value.tobytes()))

    def apply(self, step: Step, args: list[Any]) -> Sequence[Any]:
        args = [
            a if v.constant is None else np.asarray(a, v.aval.dtype) for a, v in zip(args, step.inputs, strict=True)
        ]
        if step.name == "custom_lin":
            raise TypeError("a term with a custom_vjp rule has no forward mode: give it a custom_jvp rule")
        if step.name in COPIES:
            return args
        if not any(type(a) is int for a in args):
            return folded(step, args)
        dtype, indices = np.dtype(step.outputs[0].aval.dtype), tuple(map(self.index, args))
        if step.name in _SHAPING or (step.name == "convert_element_type" and dtype == self.ops[indices[0]].dtype):
            return indices
        primitive = primitives.add_p if step.name == "add_any" else step.equation.primitive
        groups = frozenset().union(*(self.ops[i].groups for i in indices))
        return [
            self.add(
                Op(primitive.name, dtype, indices, groups, primitive, tuple(_params(step).items()), source=step.line)
            )
        ]


@dataclasses.dataclass(frozen=True)
class Formula:
    """The `results` among `ops`, none of which is unused or stands twice. Equal formulas compare equal.

    Called on groups of arrays of one shape, it computes its results elementwise.
    """

    ops: tuple[Op, ...]
    results: tuple[int, ...]
    dtypes: tuple[tuple[np.dtype, ...], ...]  # of the arguments, by group

    @classmethod
    def of(cls, fn: Callable[..., Sequence[Any]], dtypes: Sequence[Sequence[Any]]) -> "Formula":
        """`fn`, which takes groups of scalars of `dtypes` and returns a sequence of scalars."""
        types = tuple(tuple(map(np.dtype, group)) for group in dtypes)
        scalars = [tuple(jax.ShapeDtypeStruct((), dtype) for dtype in group) for group in types]
        with without_mesh():
            graph, builder = Graph(jax.make_jaxpr(lambda *groups: fn(*groups))(*scalars), inlined=CALLS), _Builder()
        operands = [
            builder.add(Op("operand", dtype, groups=frozenset([group]), place=(group, index)))
            for group, members in enumerate(types)
            for index, dtype in enumerate(members)
        ]
        results = [
            builder.index(result if value.constant is None else np.asarray(result, value.aval.dtype))
            for result, value in zip(graph.run(operands, builder.apply), graph.outputs, strict=True)
        ]
        return cls(tuple(builder.ops), (), types).computing(results)

    def computing(self, results: Sequence[int]) -> "Formula":
        """The formula whose results are the operations `results` of this one."""
        used = set(results)
        for index in reversed(range(len(self.ops))):
            if index in used:
                used.update(self.ops[index].args)
        new = {old: index for index, old in enumerate(sorted(used))}
        ops = tuple(dataclasses.replace(self.ops[i], args=tuple(new[a] for a in self.ops[i].args)) for i in new)
        return Formula(ops, tuple(new[i] for i in results), self.dtypes)

    def only(self, results: slice) -> "Formula":
        return self.computing(self.results[results])

    def values(self, groups: Sequence[Sequence[Any]], apply: Callable[..., Any] | None = None) -> list[jax.Array]:
        """The value of every operation. `apply(index, *args)` may give one in its own way, or return None."""
        shape, values = next((jnp.shape(a) for group in groups for a in group), ()), []  # type: ignore[var-annotated]
        for index, op in enumerate(self.ops):
            args = [values[i] for i in op.args]
            if apply and (value := apply(index, *args)) is not None:
                values.append(value)
            elif op.name == "operand":
                values.append(groups[op.place[0]][op.place[1]])
            else:
                values.append(jax.lax.full(shape, op.value, op.dtype) if op.bits else op.apply(*args))
        return values

    def __call__(self, *groups: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        values = self.values(groups)
        return tuple(values[i] for i in self.results)

    def changed(self, apply: Callable[..., Any]) -> "Formula":
        """The formula of `values(groups, apply)`."""

        def results(*groups: Sequence[jax.Array]) -> list[jax.Array]:
            values = self.values(groups, apply)
            return [values[i] for i in self.results]

        return Formula.of(results, self.dtypes)

    def missing(self, native: Collection[str], rewrites: Rewrites) -> Op | None:
        """The first operation that is neither `native` nor has a rewrite, or whose result is complex."""
        known = {"operand", "constant", *native, *rewrites}
        return next((op for op in self.ops if op.name not in known or op.dtype.kind == "c"), None)

    def rewritten(self, native: Collection[str], rewrites: Rewrites) -> "Formula":
        """In `native` operations alone. A rewrite takes an operation's arguments and parameters, and may use others."""

        def apply(index: int, *args: jax.Array) -> jax.Array | None:
            op = self.ops[index]
            return rewrites[op.name](*args, **dict(op.params)) if op.primitive and op.name not in native else None

        return self.changed(apply).rewritten(native, rewrites) if self.missing(native, {}) else self

    @functools.cached_property
    def unfused(self) -> "Formula":
        """With a selection after each product that enters another or a sum, so that no compiler fuses or regroups."""

        def apply(index: int, *args: jax.Array) -> jax.Array | None:
            op = self.ops[index]
            if op.name not in ("add", "sub", "neg", "mul", "div") or op.dtype.kind != "f":
                return None
            products = [self.ops[i].name in _PRODUCTS for i in op.args]
            return op.apply(*(jnp.where(a == a, a, jnp.nan) if p else a for a, p in zip(args, products, strict=True)))

        return self.changed(apply)
