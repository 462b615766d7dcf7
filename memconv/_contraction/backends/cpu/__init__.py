"""The back end for CPUs: loops that LLVM compiles from the term, for the shapes at hand.

`nest` describes the loops, `plan` cuts them, `kernels`, `loops` and `instructions` write them, and `runtime` runs them.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from memconv._contraction.backends.cpu import functions, instructions, processor, runtime
from memconv._contraction.backends.cpu.kernels import FoldKernel, PullbackKernel, SumKernel, WinnersKernel
from memconv._contraction.backends.cpu.loops import Kernel
from memconv._contraction.backends.cpu.nest import RESULT, Problem
from memconv._contraction.backends.cpu.plan import Plan, planned, planned_pullback, planned_winners
from memconv._contraction.blocks import reversed_sum
from memconv._contraction.formula import Formula, Rewrites
from memconv._contraction.simplify import hoisted
from memconv._contraction.sums import (
    INPUTS,
    KERNELS,
    OUTPUTS,
    REDUCE,
    Fold,
    Operands,
    Pullback,
    State,
    Sum,
    summing_dtype,
)

# With this many terms for each output, what depends on the outputs alone is worth an array of its own.
_REUSE = 32
# With fewer filters in a group, adding each window to the input's gradient may cost more than its terms.
_FEW_FILTERS = 16
# Kernels of more entries leave the cache, so what depends on them alone is computed as they are packed.
_LARGE_KERNEL = 2**16


def _vocabulary(dtype: np.dtype) -> tuple[Collection[str], Rewrites]:
    if dtype == np.float32:
        return instructions.NATIVE, functions.FLOAT32
    return instructions.NATIVE | instructions.LIBRARY, functions.FLOAT64


def why_not(term: Formula) -> str | None:
    """Why the loops cannot compute `term`, or None if they can."""
    if not processor.host().registers:
        return "it needs AVX-512, AVX2 or NEON"
    wide = term.dtypes[0][0]
    if op := next((op for op in term.ops if op.dtype != wide and op.dtype.kind not in "biu"), None):
        return f"the loops compute in {wide}, but the term uses {op.dtype} at {op.source}"
    op = term.missing(*_vocabulary(wide))
    return f"the loops have no {op.name} in {wide}, which the term uses at {op.source}" if op else None


def hoists(job: Sum, operands: Operands) -> bool:
    """Whether the loops compute what depends on the kernels alone ahead of the sum themselves."""
    return operands.kernels[0].size > _LARGE_KERNEL and not job.exact


def run(job: Sum, operands: Operands) -> Sequence[jax.Array]:
    window, kernel, wide = job.window, operands.kernels[0], summing_dtype(operands)
    if job.onto == INPUTS and kernel.size >= _REUSE * kernel.shape[-1] and not job.exact:
        job, operands = hoisted(job, operands, OUTPUTS)
    plan = _plan(job, operands)
    thin = kernel.shape[-1] // window.groups < _FEW_FILTERS
    if job.onto == INPUTS and thin and window.mode == "constant" and max(window.strides) == 1:
        as_layer = reversed_sum(job, operands)
        if _plan(*as_layer).cycles < plan.cycles:
            return run(*as_layer)
    padded = operands._replace(inputs=tuple(map(window.pad, operands.inputs)))
    rooted = job.rooted and plan.writes_once and plan.copies == 1
    kind = functools.partial(SumKernel, shape=job.shape(padded))
    results = _call(kind, plan, dataclasses.replace(job, rooted=rooted), padded)
    results = [a.reshape(plan.copies, -1) for a in results]
    sums = [plan.layouts[RESULT].restored(REDUCE[job.combine](a, 0)) for a in results]
    if job.onto == INPUTS:
        unpad = jax.linear_transpose(job.window.pad, jax.ShapeDtypeStruct(job.shape(operands), wide))
        sums = [unpad(a.reshape(job.shape(padded)))[0] for a in sums]
    rest = dataclasses.replace(job, rooted=job.rooted and not rooted)
    return rest.finished([a.reshape(job.shape(operands)) for a in sums])


def fold(fold: Fold, job: Sum, operands: Operands, valid: jax.Array, rate: jax.Array) -> State:
    step = _step(fold, rate.dtype)
    plan = _plan(job, operands, step)
    parts = _call(functools.partial(FoldKernel, step=step, start=fold.start), plan, job, operands, valid, rate)
    states = (jax.vmap(plan.layouts[RESULT].restored, out_axes=-1)(a) for a in parts)
    return fold.reduce(rate, tuple(a.reshape(len(valid), operands.kernels[0].shape[-1], -1) for a in states), 2)


def pull_back(job: Sum, operands: Operands, pullback: Pullback, valid: jax.Array, each: State) -> State | None:
    if operands.outputs or not (plan := planned_pullback(_problem(job, operands, True), *_machine(operands))):
        return None
    wide = summing_dtype(operands)

    def cotangent(new: Sequence[jax.Array], each: Sequence[jax.Array]) -> list[jax.Array]:
        total, position, valid = new
        return [jnp.where(position < valid, pullback.cotangent(total, *each), 0)]

    formula = _lowered(Formula.of(cotangent, [[wide, np.int32, np.int32], [wide] * len(each)]), wide)
    return _gradients(functools.partial(PullbackKernel, cotangent=formula), plan, job, pullback, operands, valid, each)


def pull_back_at(
    job: Sum, operands: Operands, pullback: Pullback, starts: jax.Array, each: State, wrap: Any
) -> State | None:
    if wrap or operands.inputs[0].size > np.iinfo(np.int32).max:
        return None
    plan = planned_winners(_problem(job, operands, True), _machine(operands)[-1])
    return _gradients(WinnersKernel, plan, job, pullback, operands, starts, (pullback.cotangent(*each),))


def _gradients(
    kind: Callable[..., Kernel],
    plan: Plan,
    job: Sum,
    pullback: Pullback,
    operands: Operands,
    indices: jax.Array,
    each: State,
) -> State:
    wide, onto = summing_dtype(operands), (INPUTS,) * pullback.counts[0] + (KERNELS,) * pullback.counts[2]
    kind = functools.partial(kind, gradients=_lowered(pullback.term, wide), onto=onto)
    more = indices.astype(np.int32), *(a.astype(wide) for a in each)
    sums = _call(kind, plan, dataclasses.replace(job, rooted=False), operands, *more)
    return tuple(a.sum(0).reshape(operands[group][0].shape) for a, group in zip(sums, onto, strict=True))


@functools.lru_cache(256)
def _step(fold: Fold, wide: np.dtype) -> Formula:
    def step(state: State, new: Sequence[jax.Array]) -> list[jax.Array]:
        total, position, valid, rate = new
        appended = fold.append(rate, state, fold.lift(total, position))
        return [jnp.where(position < valid, *pair) for pair in zip(appended, state, strict=True)]

    return _lowered(Formula.of(step, [fold.dtypes(wide), [wide, np.int32, np.int32, wide]]), wide)


@functools.lru_cache(256)
def _lowered(formula: Formula, wide: np.dtype) -> Formula:
    """Without the user's lines, which must not enter a kernel's key."""
    formula = functions.with_positive_powers(formula).rewritten(*_vocabulary(wide))
    return dataclasses.replace(formula, ops=tuple(dataclasses.replace(op, source="") for op in formula.ops))


def _problem(job: Sum, operands: Operands, folds: bool) -> Problem:
    window, batch, (channels, features) = job.window, len(operands.inputs[0]), operands.kernels[0].shape[-2:]
    used = {group for op in job.term.ops for group in op.groups} | (set() if folds else {job.onto})
    unused = frozenset({KERNELS, OUTPUTS} - used)
    return Problem(window.after_padding(), batch, channels, features // window.groups, job.onto, folds, unused)


def _machine(operands: Operands) -> tuple[Any, ...]:
    return summing_dtype(operands).itemsize, processor.host().registers, os.cpu_count()


def _plan(job: Sum, operands: Operands, step: Formula | None = None) -> Plan:
    term = _lowered(job.term, summing_dtype(operands))
    return planned(_problem(job, operands, bool(step)), term, step, *_machine(operands))


def _call(
    kind: Callable[..., Kernel], plan: Plan, job: Sum, operands: Operands, *more: jax.Array
) -> Sequence[jax.Array]:
    wide = summing_dtype(operands)

    def stored(group: int, index: int, a: jax.Array) -> jax.Array:
        """The loops widen half precision for free in what they read once. A mask of the input is not worth a copy."""
        stays = index > 0 if group == INPUTS else group in (plan.held, job.onto)
        return plan.layouts[group].arranged(a if stays and a.dtype in (jnp.bfloat16, jnp.float16) else a.astype(wide))

    operands = Operands(*(tuple(stored(g, *a) for a in enumerate(members)) for g, members in enumerate(operands)))
    types = tuple(tuple(a.dtype for a in members) for members in operands)
    kernel = kind(processor.host(), plan, _lowered(job.term, wide), types, job.combine, job.rooted, job.exact)
    return runtime.call(kernel, [*operands.flat, *more])
