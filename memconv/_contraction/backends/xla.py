"""The XLA back end: a windowed sum as a sum over one axis, a block of positions at a time. `views` names the axes."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from memconv._contraction.backends.cpu.passes import one_pass, sum_in_passes
from memconv._contraction.backends.cpu.plan import Plan
from memconv._contraction.backends.cpu.views import View, gathered_windows
from memconv._contraction.blocks import in_blocks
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


def run(job: Sum, operands: Operands, *, cpu: bool) -> Sequence[jax.Array]:
    window, channels, features = job.window, operands.inputs[0].shape[-1], operands.kernels[0].shape[-1]
    # This form writes nothing for each window, but reads the outputs once for each tap, and transposes the kernels.
    reversible = job.onto == INPUTS and window.mode == "constant" and max(window.strides) == 1
    few_positions = operands.inputs[0].size < channels * features // window.groups
    if reversible and features <= channels * (4 if channels >= _WIDE else 2) and not (cpu and few_positions):
        return run(*_reversed(job, operands), cpu=cpu)
    if cpu and job.onto == OUTPUTS:
        plan, views = _planned(job, operands)
        if plan.direct:
            return _in_one_loop(job, plan, views, job.shape(operands))
    # Only a CPU reads windows where they lie, and even there the sum onto each window is written out.
    width = max(features, channels * (window.taps if job.onto == INPUTS or not cpu else math.prod(window.strides)))
    # Each block reads all the kernels, so a block smaller than they are saves nothing.
    positions = max(_CPU_BLOCK if cpu else _ACCELERATOR_BLOCK, operands.kernels[0].size) // width
    return in_blocks(
        functools.partial(_run_block, cpu=cpu), job, operands, min(positions, _POSITIONS) if cpu else positions
    )


def _reversed(job: Sum, operands: Operands) -> tuple[Sum, Operands]:
    """A sum onto the inputs, at stride 1, as a layer that slides the reversed kernels over the outputs."""
    w = job.window
    pads = tuple((span - 1 - low, span - 1 - high) for span, (low, high) in zip(w.spans, w.pads, strict=True))

    def turned(kernel: jax.Array) -> jax.Array:
        kernel = jnp.flip(kernel, range(w.rank)).reshape(*kernel.shape[:-1], w.groups, -1)
        return lax.collapse(kernel.swapaxes(-3, -1), -2)

    return (
        Sum(
            lambda g, kernels, x: job.term(x, kernels, g),
            OUTPUTS,
            dataclasses.replace(w, input_shape=w.output_shape, pads=pads),
            job.dtypes,
        ),
        Operands(operands.outputs, tuple(map(turned, operands.kernels)), operands.inputs),
    )


def _widened(operands: Operands) -> Operands:
    return jax.tree.map(lambda a: a.astype(summing_dtype(operands)), operands)


def _planned(job: Sum, operands: Operands) -> tuple[Plan, list[list[View]]]:
    groups = [[View.of(kind, a, job.window) for a in group] for kind, group in enumerate(_widened(operands))]
    return Plan.of(list(itertools.chain(*groups)), len(job.dtypes), _SUMMED[job.onto], _AXES[job.onto]), groups


def _in_one_loop(job: Sum, plan: Plan, views: list[list[View]], shape: tuple[int, ...]) -> list[jax.Array]:
    """Short windows need no blocks on a CPU: each result is written once, from where its window lies."""
    sums = unpaired(one_pass(plan, job.term, views)(0, 0))
    sums = [(job.after(a) if job.after else a).astype(dtype) for a, dtype in zip(sums, job.dtypes, strict=True)]
    return [a.reshape(shape) for a in (sums if job.fusable else written(sums))]


def _run_block(job: Sum, operands: Operands, *, cpu: bool) -> list[jax.Array]:
    dtype, shape = summing_dtype(operands), job.shape(operands)
    if cpu:
        plan, views = _planned(job, operands)
        sums = sum_in_passes(plan, job.term, len(job.dtypes), views, _AXES[job.onto])
    else:
        sums = _sum_at_once(job, _widened(operands))
    if job.onto == INPUTS:
        # A CPU scatters in order, on one core. That beats slices only where there would be too many of those.
        unfold = gathered_windows if cpu and max(job.window.shape) > MOST_SLICES else patches
        fold = jax.linear_transpose(lambda x: unfold(x, job.window).ravel(), jax.ShapeDtypeStruct(shape, dtype))
        sums = [fold(total.ravel())[0] for total in sums]
    return [total.reshape(shape).astype(dtype) for total, dtype in zip(sums, job.dtypes, strict=True)]


def _sum_at_once(job: Sum, operands: Operands) -> list[jax.Array]:
    """GPUs and TPUs fuse a term into its reduction, unless two reductions share it: the barriers keep them apart."""
    window, kernel, order = job.window, operands.kernels[0], _SUMMED[job.onto] + _AXES[job.onto]
    sizes = {
        "p": len(operands.inputs[0]) * math.prod(window.output_shape),
        "g": window.groups,
        "k": math.prod(kernel.shape[:-1]),
        "f": kernel.shape[-1] // window.groups,
    }

    def spread(axes: str, a: jax.Array) -> jax.Array:
        places = sorted(map(order.index, axes))
        a = a.reshape([sizes[axis] for axis in axes]).transpose([axes.index(order[i]) for i in places])
        return lax.broadcast_in_dim(a, [sizes[axis] for axis in order], places)

    operands = operands._replace(inputs=tuple(patches(x, window) for x in operands.inputs))
    sums = []
    for i in range(len(job.dtypes)):
        operands = lax.optimization_barrier(operands)
        groups = [[spread(_AXES[kind], a) for a in group] for kind, group in enumerate(operands)]
        sums.append(job.term(*groups)[i].sum(0))
    return sums
