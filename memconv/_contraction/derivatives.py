"""The derivative and the transpose of a windowed sum, as windowed sums of other terms."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from memconv._contraction.metrics import root_slope
from memconv._contraction.sums import INPUTS, KERNELS, OUTPUTS, Operands, Sum, summing_dtype
from memconv._state import replaced

Arrays = Sequence[jax.Array]
Contract = Callable[[Sum, Operands], list[jax.Array]]


def finite_or_zero(a: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(a) < jnp.inf, a, 0)


def _weight(job: Sum, value: jax.Array, y: jax.Array) -> jax.Array:
    """The derivative of the result `y` in a term's `value`. For a combination, up to a factor that all terms share."""
    if job.rooted:
        return root_slope(y)
    return jnp.exp(value - finite_or_zero(y)) if job.combine == "logsumexp" else (value == y).astype(y.dtype)


def jvp(contract: Contract, job: Sum, operands: Operands, tangents: Operands) -> tuple[Arrays, Arrays]:
    """The results and their tangents. The latter need the operands, and the result if it is no plain sum."""
    counts, moving = operands.counts, [not isinstance(t, ad.Zero) for t in tangents.flat]
    results = contract(job, operands)
    weighted = job.rooted or job.combine != "sum"

    def tangent(*groups: Any) -> Arrays:
        """Each group of operands is followed by the tangents of its moving members; the outputs then by the result."""
        primals = [a for group, count in zip(groups, counts, strict=False) for a in group[:count]]
        changes = [a for group, count in zip(groups, counts, strict=False) for a in group[count:]]

        def of_moving(*values: jax.Array) -> Arrays:
            return job.term(*Operands.of(replaced(primals, moving, values), counts), groups[3])

        # `jax.jvp` would leave steps that give a value and its tangent at once, which cannot be transposed.
        values, linear = jax.linearize(of_moving, *itertools.compress(primals, moving))
        if not weighted:
            return linear(*changes)
        return [_weight(job, values[0], changes[-1]) * linear(*changes[:-1])[0]]

    def summed(term: Callable[..., Arrays], operands: Operands, *more: Sequence[jax.Array]) -> list[jax.Array]:
        operands = Operands(*((*group, *added) for group, added in zip(operands, more, strict=True)))
        return contract(dataclasses.replace(job, term=term, combine="sum", rooted=False), operands)

    inputs, kernels, outputs = ([t for t in group if not isinstance(t, ad.Zero)] for group in tangents)
    if job.combine == "sum":
        return results, summed(tangent, operands, inputs, kernels, outputs + results * weighted)

    def weight(inputs: Arrays, kernels: Arrays, outputs: Arrays, inside: jax.Array) -> Arrays:
        return [_weight(job, job.term(inputs, kernels, outputs[:-1], inside)[0], outputs[-1])]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def normalized(operands: Operands, y: jax.Array, inputs: Arrays, kernels: Arrays, outputs: Arrays) -> Arrays:
        """The weights' own sum corrects them: equal extremes share, and the rounding of a large `y` cancels."""
        (total,), (change,) = (
            summed(weight, operands, [], [], [y]),
            summed(tangent, operands, inputs, kernels, [*outputs, y]),
        )
        return [change / jnp.where(total == 0, 1, total)]

    return results, normalized(operands, lax.stop_gradient(results[0]), inputs, kernels, outputs)


def transpose(contract: Contract, job: Sum, operands: Operands, cotangents: Arrays) -> list[jax.Array | None]:
    """The cotangent of each operand that is not given, in which `job` is linear."""
    linear = Operands(*(tuple(map(ad.is_undefined_primal, group)) for group in operands))
    given = [tuple(a for a in group if not ad.is_undefined_primal(a)) for group in operands]
    counts, dtype = list(map(len, given)), summing_dtype(given)
    given[job.onto] += tuple(cotangents)

    def transposed(kinds: Sequence[int], *groups: Any) -> Arrays:
        def of_all(*new: jax.Array) -> Arrays:
            rest = iter(new)
            fixed = iter(a for group, count in zip(groups, counts, strict=False) for a in group[:count])
            flat = [next(rest) if flag else next(fixed) for flag in linear.flat]
            return job.term(*Operands.of(flat, linear.counts), groups[3])

        scalars = [jax.ShapeDtypeStruct((), dtype)] * sum(linear.flat)
        every = jax.linear_transpose(of_all, *scalars)(tuple(groups[job.onto][counts[job.onto] :]))
        return [a for kind in kinds for a in Operands.of(every, tuple(map(sum, linear)))[kind]]

    arrays, results = Operands(*given), list[Arrays]([[], [], []])
    dtypes = [tuple(a.aval.dtype for a in group if ad.is_undefined_primal(a)) for group in operands]
    for kinds in filter(None, ([kind for kind in kinds if dtypes[kind]] for kinds in ((KERNELS, INPUTS), (OUTPUTS,)))):
        shared = len(dtypes[INPUTS]) if len(kinds) > 1 else 0
        types = tuple(dtype for kind in kinds for dtype in dtypes[kind])
        part = Sum(functools.partial(transposed, kinds), kinds[0], job.window, types, exact=job.exact, shared=shared)
        found = iter(contract(part, arrays))
        for kind in kinds:
            results[kind] = [next(found) for _ in dtypes[kind]]
    return replaced([None] * len(linear.flat), linear.flat, list(itertools.chain(*results)))
