"""The XLA back end: a windowed sum as a reduction over one axis, a block of positions at a time.

Axes go by letter: `p` position, `g` group, `k` tap and channel within the group, `f` filter within the group.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from memconv._chunking import even_share
from memconv._contraction.blocks import in_blocks, reversed_sum
from memconv._contraction.simplify import hoisted
from memconv._contraction.sums import (
    IDENTITY,
    INPUTS,
    KERNELS,
    MERGE,
    OUTPUTS,
    REDUCE,
    Fold,
    Operands,
    State,
    Sum,
    summing_dtype,
)
from memconv._hints import threaded
from memconv._patches import patches, windows_at

_AXES = {INPUTS: "pgk", KERNELS: "kgf", OUTPUTS: "pgf"}
_SUMMED = {INPUTS: "f", KERNELS: "p", OUTPUTS: "k"}
# Elements in the largest array of a block: enough to fill an accelerator, or few enough to stay in a CPU's cache.
_FUSED_BLOCK, _CPU_BLOCK = 2**22, 2**19
# The most terms, and about the most operations, in a step of a CPU's loop; and too few terms to repay its compilation.
_STEP_TERMS, _STEP_OPERATIONS, _FEW_TERMS = 16, 256, 2**17


@dataclasses.dataclass(frozen=True)
class Xla:
    fuses: bool  # whether the compiler computes terms inside their reduction, as it does but on a CPU

    def _positions(self, job: Sum, operands: Operands) -> int:
        """How many a block may have."""
        kernel, x = operands.kernels[0], operands.inputs[0]
        # Each block reads all the kernels, so a block smaller than they are saves nothing.
        entries = max(_FUSED_BLOCK if self.fuses else _CPU_BLOCK, kernel.size)
        return max(entries // max(kernel.shape[-1], x.shape[-1] * job.window.taps), 1)

    def run(self, job: Sum, operands: Operands) -> Sequence[jax.Array]:
        window, channels, features = job.window, operands.inputs[0].shape[-1], operands.kernels[0].shape[-1]
        # This form writes nothing for each window, but reads the outputs once for each tap.
        if job.onto == INPUTS and window.mode == "constant" and max(window.strides) == 1 and features <= 4 * channels:
            return self.run(*reversed_sum(job, operands))
        return in_blocks(functools.partial(_run_block, self.fuses), job, operands, self._positions(job, operands))

    def fold(self, fold: Fold, job: Sum, operands: Operands, valid: jax.Array, rate: jax.Array) -> State:
        window, batch, kernel = job.window, len(valid), operands.kernels[0]
        total, most = math.prod(window.output_shape), self._positions(job, operands)
        examples, count = even_share(batch, most // total), even_share(total, most)
        across, shape = -(-total // count), (window.groups, window.taps, kernel.shape[-2], 1)

        def summed_first(a: jax.Array) -> jax.Array:
            a = jnp.broadcast_to(a, (*a.shape[:2], *shape[1:3], a.shape[-1]))
            return jnp.moveaxis(lax.collapse(a, 2, 4), 2, 0)

        def step(index: jax.Array, state: State) -> State:
            index = threaded(index)
            example = index // across * examples + jnp.arange(examples, dtype=jnp.int32)
            position = index % across * count + jnp.arange(count, dtype=jnp.int32)
            n, p = jnp.minimum(example, batch - 1)[:, None], jnp.minimum(position, total - 1)[None]
            groups = (
                [windows_at(a, window, n, p).reshape(-1, *shape) for a in operands.inputs],
                [jnp.moveaxis(a.reshape(1, *shape[1:3], window.groups, -1), 3, 1) for a in operands.kernels],
                [a.reshape(batch, total, -1)[n, p].reshape(-1, shape[0], 1, *shape[2:]) for a in operands.outputs],
            )
            full = (examples * count, *shape[:3], kernel.shape[-1] // window.groups)
            groups = jax.tree.map(lambda a: a.astype(rate.dtype), groups)
            if self.fuses:
                sums = job.term(*jax.tree.map(lambda a: jnp.broadcast_to(a, full), groups))[0].sum((2, 3))
            else:
                (sums,) = lax.optimization_barrier(_in_steps(job, jax.tree.map(summed_first, groups)))
            sums = job.finished([sums])[0].reshape(examples, count, -1)
            counted = jnp.broadcast_to((position[None] < valid[n])[..., None], sums.shape)
            lifted = fold.lift(sums, jnp.broadcast_to(position[None, :, None], sums.shape))
            states = tuple(jnp.where(counted, *pair) for pair in zip(lifted, fold.start, strict=True))
            merged = fold.append(rate, tuple(a[n[:, 0]] for a in state), fold.reduce(rate, states, 1))
            return tuple(a.at[example].set(b, mode="drop") for a, b in zip(state, merged, strict=True))

        blocks = jnp.int32(-(-batch // examples) * across)
        return lax.fori_loop(jnp.int32(0), blocks, step, fold.empty((batch, kernel.shape[-1]), rate.dtype))


def _run_block(fuses: bool, job: Sum, operands: Operands) -> list[jax.Array]:
    dtype, shape = summing_dtype(operands), job.shape(operands)
    job, operands = hoisted(job, jax.tree.map(lambda a: a.astype(dtype), operands), OUTPUTS)
    sums = _summed(fuses, job, operands)
    if job.onto == INPUTS:
        fold = jax.linear_transpose(lambda x: patches(x, job.window).ravel(), jax.ShapeDtypeStruct(shape, dtype))
        sums = [fold(total.ravel())[0] for total in sums]
    return job.finished([total.reshape(shape) for total in sums])


def _summed(fuses: bool, job: Sum, operands: Operands) -> list[jax.Array]:
    """GPUs and TPUs fuse a term into its reduction, unless two reductions share it: the barriers keep them apart."""
    window, kernel, order = job.window, operands.kernels[0], _SUMMED[job.onto] + _AXES[job.onto]
    term = job.term.unfused if job.exact else job.term
    sizes = {
        "p": len(operands.inputs[0]) * math.prod(window.output_shape),
        "g": window.groups,
        "k": math.prod(kernel.shape[:-1]),
        "f": kernel.shape[-1] // window.groups,
    }

    def spread(axes: str, a: jax.Array) -> jax.Array:
        places = sorted(map(order.index, axes))
        a = a.reshape([sizes[axis] for axis in axes]).transpose([axes.index(order[i]) for i in places])
        return lax.broadcast_in_dim(a, [sizes[axis] if fuses or axis in axes else 1 for axis in order], places)

    operands = operands._replace(inputs=tuple(patches(x, window) for x in operands.inputs))
    if not fuses:
        return _in_steps(job, [[spread(_AXES[kind], a) for a in group] for kind, group in enumerate(operands)])
    sums = []
    for i in range(len(job.dtypes)):
        operands = lax.optimization_barrier(operands)
        groups = [[spread(_AXES[kind], a) for a in group] for kind, group in enumerate(operands)]
        sums.append(REDUCE[job.combine](term(*groups)[i], 0))
    return sums


def _in_steps(job: Sum, groups: Sequence[Sequence[jax.Array]]) -> list[jax.Array]:
    """The terms of arrays that broadcast together, combined along their first axis.

    A CPU would write out the terms of a reduction, but it fuses a few that are added one by one.
    """
    term, groups = job.term.unfused if job.exact else job.term, lax.optimization_barrier(groups)
    length, *shape = jnp.broadcast_shapes(*(a.shape for a in jax.tree.leaves(groups)))
    if length * math.prod(shape) <= _FEW_TERMS:
        values = term(*jax.tree.map(lambda a: jnp.broadcast_to(a, (length, *shape)), groups))
        return [REDUCE[job.combine](a, 0) for a in values]
    count = min(max(_STEP_OPERATIONS // len(term.ops), 1), _STEP_TERMS)

    def added(sums: list[jax.Array], start: Any, count: int) -> list[jax.Array]:
        def cut(a: jax.Array) -> jax.Array:
            return a if len(a) == 1 else lax.dynamic_slice_in_dim(a, start, count, allow_negative_indices=False)

        parts = jax.tree.map(cut, groups)
        for i in range(count):
            values = term(*jax.tree.map(lambda a, i=i: jnp.broadcast_to(a[i % len(a)], shape), parts))
            sums = list(map(MERGE[job.combine], sums, values))
        return sums

    sums = [jnp.full(shape, IDENTITY[job.combine], summing_dtype(groups))] * len(term.results)
    if steps := length // count:
        sums = lax.fori_loop(0, steps, lambda step, sums: added(sums, threaded(step) * count, count), sums)
    return added(sums, steps * count, length % count) if length % count else sums
