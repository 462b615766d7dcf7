"""The Pallas back end: hands a windowed sum to `pallas_kernels`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from memconv.contraction.blocks import in_blocks
from memconv.contraction.sums import INPUTS, KERNELS, OUTPUTS, Operands, Sum
from pallas_kernels.cards import Card
from pallas_kernels.geometry import Geometry

# Elements in a block's input or output. It bounds the kernels' copies of them, and keeps their indices in 32 bits.
_BLOCK = 2**23


def run(job: Sum, operands: Operands, card: Card, interpret: Any) -> Sequence[jax.Array]:
    compute = functools.partial(_run_in_blocks, job, card=card, interpret=interpret)
    if not interpret:
        return compute(operands)
    # The interpreter has side effects, which jax.checkpoint and shard_map refuse; a callback keeps them to itself.
    results = [jax.ShapeDtypeStruct(job.shape(operands), dtype) for dtype in job.dtypes]
    return jax.pure_callback(jax.jit(compute), results, operands)


def _run_in_blocks(job: Sum, operands: Operands, card: Card, interpret: Any) -> list[jax.Array]:
    from pallas_kernels import kernel_sums, position_sums  # Importing Mosaic takes a second, which a CPU never needs.

    launch = {
        INPUTS: position_sums.sum_onto_inputs,
        KERNELS: kernel_sums.sum_onto_kernels,
        OUTPUTS: position_sums.sum_onto_outputs,
    }[job.onto]

    def run_block(block: Sum, operands: Operands) -> Sequence[jax.Array]:
        w = block.window
        geometry = Geometry(w.shape, w.input_shape, w.output_shape, w.strides, w.dilation, w.low_pads, w.groups)
        with jax.enable_x64(False):
            return launch(block.term, *operands, geometry, block.dtypes, card, interpret)

    widest = max(operands.inputs[0].shape[-1], operands.kernels[0].shape[-1])
    return list(in_blocks(run_block, job, operands, _BLOCK // widest))
