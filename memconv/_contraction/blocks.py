"""Cutting a windowed sum into blocks of positions, so that a back end's copies have a bounded size."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from memconv._chunking import block_shape
from memconv._contraction.formula import Formula
from memconv._contraction.simplify import Run, zero_without_outputs
from memconv._contraction.sums import INPUTS, KERNELS, OUTPUTS, Operands, Sum, summing_dtype
from memconv._hints import threaded


def in_blocks(run: Run, job: Sum, operands: Operands, positions: int) -> Sequence[jax.Array]:
    """`run(job, operands)` on about `positions` output positions at a time. `run` meets only zero padding."""
    window, batch = job.window, operands.inputs[0].shape[0]
    examples, rows = block_shape(window, batch, positions)
    height = window.output_shape[0]
    if window.mode != "constant" or (rows < height and window != window.after_padding()):
        return _with_padding_written(run, job, operands, positions)
    if (examples, rows) == (batch, height):
        return run(job, operands)

    dtype = summing_dtype(operands)
    adds = job.onto == KERNELS or (job.onto == INPUTS and (rows < height or batch % examples > 0))
    part = dataclasses.replace(
        job, window=window.first_rows(rows), dtypes=(dtype,) * len(job.dtypes) if adds else job.dtypes
    )
    row_blocks = -(-height // rows)

    def cut(a: jax.Array, start: Sequence[jax.Array], length: int) -> jax.Array:
        return lax.dynamic_slice(a, start, (examples, length, *a.shape[2:]), allow_negative_indices=False)

    def step(index: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        # Else XLA moves each term's slice of a kernel out of this loop, and a CPU does not vectorise so many arrays.
        index, kernels = lax.optimization_barrier((threaded(index), operands.kernels))
        # The last block along an axis moves back to fit, and so repeats positions of the one before it.
        wanted = index // row_blocks * examples, index % row_blocks * rows
        example, row = jnp.minimum(wanted[0], batch - examples), jnp.minimum(wanted[1], height - rows)
        rest = [jnp.zeros_like(index)] * window.rank
        starts = {INPUTS: [example, row * window.strides[0], *rest], OUTPUTS: [example, row, *rest]}
        inputs = tuple(cut(a, starts[INPUTS], part.window.input_shape[0]) for a in operands.inputs)
        outputs = tuple(cut(a, starts[OUTPUTS], rows) for a in operands.outputs)
        if adds and (batch % examples or height % rows):
            new = (example + jnp.arange(examples) >= wanted[0])[:, None] & (row + jnp.arange(rows) >= wanted[1])[None]
            outputs = tuple(jnp.where(lax.expand_dims(new, range(2, a.ndim)), a, 0) for a in outputs)

        def stored(total: jax.Array, block: jax.Array) -> jax.Array:
            if job.onto == KERNELS:
                return total + block
            block = block + cut(total, starts[job.onto], block.shape[1]) if adds else block
            return lax.dynamic_update_slice(total, block, starts[job.onto], allow_negative_indices=False)

        return list(map(stored, totals, run(part, Operands(inputs, kernels, outputs))))

    # The zeros wait for the operands. Else XLA fills every layer's totals at the start of a step, and holds them all.
    zero, operands = lax.optimization_barrier((jnp.zeros(()), operands))
    totals = [jnp.full(job.shape(operands), zero, dtype) for dtype in part.dtypes]
    totals = lax.fori_loop(0, -(-batch // examples) * row_blocks, step, totals)
    return [total.astype(dtype) for total, dtype in zip(totals, job.dtypes, strict=True)]


def _with_padding_written(run: Run, job: Sum, operands: Operands, positions: int) -> Sequence[jax.Array]:
    window, dtype = job.window, summing_dtype(operands)
    padded = operands._replace(inputs=tuple(map(window.pad, operands.inputs)))
    inner = dataclasses.replace(job, window=window.after_padding())
    if job.onto != INPUTS:
        return in_blocks(run, inner, padded, positions)
    fold = jax.linear_transpose(window.pad, jax.ShapeDtypeStruct(job.shape(operands), dtype))
    results = in_blocks(run, dataclasses.replace(inner, dtypes=(dtype,) * len(job.dtypes)), padded, positions)
    return [fold(result)[0].astype(dtype) for result, dtype in zip(results, job.dtypes, strict=True)]


def reversed_sum(job: Sum, operands: Operands) -> tuple[Sum, Operands]:
    """A sum onto the inputs, at stride 1, as a layer that slides the reversed kernels over the outputs."""
    w, term = job.window, zero_without_outputs(job.term)
    pads = tuple((span - 1 - low, span - 1 - high) for span, (low, high) in zip(w.spans, w.pads, strict=True))

    def turned(kernel: jax.Array) -> jax.Array:
        kernel = jnp.flip(kernel, range(w.rank)).reshape(*kernel.shape[:-1], w.groups, -1)
        return lax.collapse(kernel.swapaxes(-3, -1), -2)

    return (
        Sum(
            Formula.of(lambda g, kernels, x: term(x, kernels, g), term.dtypes[::-1]),
            OUTPUTS,
            dataclasses.replace(w, input_shape=w.output_shape, pads=pads),
            job.dtypes,
            exact=job.exact,
        ),
        Operands(operands.outputs, tuple(map(turned, operands.kernels)), operands.inputs),
    )
