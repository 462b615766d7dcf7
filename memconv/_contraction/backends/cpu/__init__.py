"""The back end for CPUs: a windowed sum as a sum over one axis, a block of positions at a time."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax

from memconv._contraction.backends.cpu.passes import one_pass, sum_in_passes
from memconv._contraction.backends.cpu.plan import Plan
from memconv._contraction.backends.cpu.views import View, gathered_windows
from memconv._contraction.blocks import in_blocks, reversed_sum
from memconv._contraction.simplify import hoisted, zero_without_outputs
from memconv._contraction.sums import INPUTS, KERNELS, OUTPUTS, Operands, Sum, summing_dtype
from memconv._hints import unpaired, written
from memconv._patches import MOST_SLICES, patches

_AXES = {INPUTS: "pgk", KERNELS: "kgf", OUTPUTS: "pgf"}
_SUMMED = {INPUTS: "f", KERNELS: "p", OUTPUTS: "k"}

# Elements in the largest array of a block: on a CPU it stays in cache, elsewhere it must fill the chip.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**20, 2**22
# A CPU's program holds a table of a block's positions.
_POSITIONS = 2**15
# The fewest channels that fill a vector register.
_WIDE = 8


def suits(job: Sum) -> bool:
    """Passes fill the summed axis with zeros, so the term must be 0 there."""
    plain = job.onto != OUTPUTS or {op.name for op in job.term.ops} <= {"operand", "abs", "sub", "mul", "neg", "square"}
    return job.combine == "sum" and not job.exact and plain and (job.onto != OUTPUTS or not job.term.dtypes[2])


def fold(*args):  # type: ignore[no-untyped-def]  # noqa: ANN002, ANN202
    from memconv._contraction.backends.xla import Xla

    return Xla(False).fold(*args)


def run(job: Sum, operands: Operands) -> Sequence[jax.Array]:
    window, channels, features = job.window, operands.inputs[0].shape[-1], operands.kernels[0].shape[-1]
    # This form writes nothing for each window, but reads the outputs once for each tap, and transposes the kernels.
    reversible = job.onto == INPUTS and window.mode == "constant" and max(window.strides) == 1
    few_positions = operands.inputs[0].size < channels * features // window.groups
    if reversible and features <= channels * (4 if channels >= _WIDE else 2) and not few_positions:
        return run(*reversed_sum(*hoisted(job, operands, OUTPUTS)))
    if job.onto == OUTPUTS:
        plan, views = _planned(job, operands)
        if plan.direct:
            sums = written(job.finished(unpaired(one_pass(plan, job.term, views)(0, 0))))
            return [a.reshape(job.shape(operands)) for a in sums]
    width = max(features, channels * (window.taps if job.onto == INPUTS else math.prod(window.strides)))
    # Each block reads all the kernels, so a block smaller than they are saves nothing.
    return in_blocks(_run_block, job, operands, min(max(_CPU_BLOCK, operands.kernels[0].size) // width, _POSITIONS))


def _widened(operands: Operands) -> Operands:
    return jax.tree.map(lambda a: a.astype(summing_dtype(operands)), operands)


def _planned(job: Sum, operands: Operands) -> tuple[Plan, list[list[View]]]:
    groups = [[View.of(kind, a, job.window) for a in group] for kind, group in enumerate(_widened(operands))]
    return Plan.of(list(itertools.chain(*groups)), len(job.dtypes), _SUMMED[job.onto], _AXES[job.onto]), groups


def _run_block(job: Sum, operands: Operands) -> list[jax.Array]:
    dtype, shape = summing_dtype(operands), job.shape(operands)
    if job.onto != OUTPUTS:
        job, operands = hoisted(job, operands, OUTPUTS)
        job = dataclasses.replace(job, term=zero_without_outputs(job.term))
    plan, views = _planned(job, operands)
    sums = sum_in_passes(plan, job.term, len(job.dtypes), views, _AXES[job.onto])
    if job.onto == INPUTS:
        # A CPU scatters in order, on one core. That beats slices only where there would be too many of those.
        unfold = gathered_windows if max(job.window.shape) > MOST_SLICES else patches
        fold = jax.linear_transpose(lambda x: unfold(x, job.window).ravel(), jax.ShapeDtypeStruct(shape, dtype))
        sums = [fold(total.ravel())[0] for total in sums]
    return job.finished([total.reshape(shape) for total in sums])
