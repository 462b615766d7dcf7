"""A term as a traced function of scalars that closes over nothing, and the check that it is elementwise."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from memconv._contraction.formula import CALLS, COPIES, folded, without_mesh
from memconv._contraction.sums import Counts, Operands
from memconv._jaxprs import Graph, Step, Value

# Elementwise operations that only XLA computes, and all others.
SPECIAL = frozenset(
    """bessel_i0e bessel_i1e clz complex conj digamma erf_inv igamma igamma_grad_a igammac imag lgamma mulhi nextafter
    polygamma population_count real reduce_precision regularized_incomplete_beta zeta""".split()  # noqa: SIM905
)
_ELEMENTWISE = SPECIAL.union(
    COPIES,
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp
    convert_element_type cos cosh div eq erf erfc exp exp2 expm1 floor fma fmuladd ge gt integer_pow is_finite le log
    log1p log2 logistic lt max min mul ne neg not one_minus_square or polynomial pow rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan tanh xor""".split(),  # noqa: SIM905
)
# No array that a term closes over is likely to have this shape.
_PROBE = (17, 19)


def check_elementwise(term: Callable[..., Any], count: int, dtype: jnp.dtype) -> set[str]:
    """The operations of `term` of `count` arrays and of its derivative. Raises if one of them mixes entries."""

    def derivative(*arrays: jax.Array) -> Any:
        y, pullback = jax.vjp(lambda *arrays: jnp.asarray(term(*arrays), dtype), *arrays)
        return pullback(y)

    probes = [jax.ShapeDtypeStruct(_PROBE, dtype)] * count
    try:
        with jax.disable_jit():
            program, result = jax.make_jaxpr(lambda *arrays: term(*arrays), return_shape=True)(*probes)
    except (TypeError, ValueError) as error:
        error.add_note(
            f"term is called with x and {count - 1} parameters, as arrays of one shape. It may also use scalars: "
            "pass any other array to custom_conv as a parameter."
        )
        raise
    names = _check_steps(Graph(program, inlined=CALLS))
    if getattr(result, "shape", None) != _PROBE or jnp.issubdtype(result.dtype, jnp.complexfloating):
        raise ValueError(f"term must return one real array of its arguments' shape {_PROBE}, got {result}")
    with jax.disable_jit(), contextlib.suppress(NotImplementedError):  # A term need not have a derivative.
        names |= _check_steps(Graph(jax.make_jaxpr(derivative)(*probes), inlined=CALLS))
    return names


def _check_steps(graph: Graph) -> set[str]:
    varying = set(graph.inputs)
    for step in graph.steps:
        if varying.intersection(step.inputs):
            varying.update(step.outputs)
            if step.name not in _ELEMENTWISE or not all(v in varying or _is_uniform(v) for v in step.inputs):
                raise ValueError(
                    f"term must be elementwise in its arguments and scalars, but uses {step.name} at {step.line}. "
                    "To choose between values use jnp.where or jnp.maximum, and to add several up, Python's sum"
                )
    return {step.name for step in graph.steps if varying.intersection(step.inputs)}


def _is_uniform(value: Value) -> bool:
    """Whether all entries of `value` are one scalar."""
    if value.aval.size == 1 or not (step := value.step):
        return value.aval.size == 1
    return (step.name in _ELEMENTWISE or step.name == "broadcast_in_dim") and all(map(_is_uniform, step.inputs))


@jax.custom_jvp
def _absolute(d: jax.Array) -> jax.Array:
    """`jnp.abs` with its derivative as a product, which `simplify` can take apart."""
    return lax.abs(d)


_absolute.defjvps(lambda change, _, d: change * lax.select(d >= 0, jnp.ones_like(d), -jnp.ones_like(d)))


def _run(step: Step, args: list[Any]) -> Sequence[Any]:
    is_absolute = step.name == "abs" and jnp.issubdtype(step.inputs[0].aval.dtype, jnp.floating)
    return [_absolute(*args)] if is_absolute else step.run(args)


def _as(a: Any, dtype: jnp.dtype, shape: tuple[int, ...]) -> jax.Array:
    return lax.reshape(lax.convert_element_type(a, dtype), shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """A `Sum`'s term. It keeps the custom derivative rules of the function that it was traced from."""

    graph: Graph
    dtype: jnp.dtype

    @classmethod
    def of(cls, fn: Callable[..., Sequence[Any]], counts: Counts, dtype: jnp.dtype) -> tuple["Term", list[jax.Array]]:
        """`fn` as a term, and the traced scalars that it closes over, which the term takes as further kernels."""
        scalar, inside = jax.ShapeDtypeStruct((), dtype), jax.ShapeDtypeStruct((), bool)
        with jax.disable_jit(), without_mesh():  # The former writes out loops.
            graph = Graph(jax.make_jaxpr(lambda *args: fn(*args))(*((scalar,) * n for n in counts), inside))

        # Whatever follows from traced values alone is computed here, outside the sum.
        varying, steps = set(graph.inputs), []
        values = {value for step in graph.steps for value in step.inputs}.union(graph.outputs)
        traced = {value: value.constant for value in values if isinstance(value.constant, jax.core.Tracer)}
        for step in graph.steps:
            if not varying.isdisjoint(step.inputs):
                varying.update(step.outputs)
                steps.append(step)
            elif traced.keys() & step.inputs:
                traced.update(
                    zip(step.outputs, step.run([traced.get(v, v.constant) for v in step.inputs]), strict=True)
                )
            else:
                for value, result in zip(step.outputs, folded(step, [v.constant for v in step.inputs]), strict=True):
                    value.constant = result
        used = dict.fromkeys([*(value for step in steps for value in step.inputs), *graph.outputs])
        captured, end = [value for value in used if value in traced], counts[0] + counts[1]
        for value in captured:
            value.constant = None
        graph.steps, graph.inputs[end:end] = steps, captured
        return cls(graph, dtype), [traced[value] for value in captured]

    def __call__(self, *groups: Any) -> tuple[jax.Array, ...]:
        args = zip([*Operands(*groups[:3]).flat, groups[3]], self.graph.inputs, strict=True)
        results = self.graph.run([_as(a, value.aval.dtype, value.aval.shape) for a, value in args], _run)
        return tuple(_as(result, self.dtype, ()) for result in results)

    def only(self, results: slice) -> "Term":
        graph = copy.copy(self.graph)
        graph.outputs = graph.outputs[results]
        return Term(graph, self.dtype)

    def __repr__(self) -> str:
        return f"Term({', '.join(step.name for step in self.graph.steps)})"
