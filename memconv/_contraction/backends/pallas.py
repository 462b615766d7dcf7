"""The Pallas back end: hands a windowed sum to `pallas_kernels`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from memconv._contraction.blocks import in_blocks
from memconv._contraction.sums import INPUTS, KERNELS, OUTPUTS, Operands, Sum
from memconv._jaxprs import Graph
from pallas_kernels.cards import Card, announced
from pallas_kernels.geometry import Geometry

# The kernels copy the operand that their taps slide over. In elements, a block's copy may be twice the input,
# within these bounds; and nothing in a block may outgrow the kernels' 32-bit indices.
_SMALLEST_COPY, _LARGEST_COPY, _LARGEST_ARRAY = 2**21, 2**25, 2**29
_FEWEST_COLUMNS = 4


def suits(job: Sum, operands: Operands) -> bool:
    """Whether the kernels should beat XLA's reductions. A gradient with only a few columns leaves their tiles empty."""
    channels, features = operands.kernels[0].shape[-2:]
    return job.onto == OUTPUTS or (channels if job.onto == INPUTS else features // job.window.groups) >= _FEWEST_COLUMNS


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
        with jax.enable_x64(False), announced(card):
            return launch(
                functools.partial(_in_plain_operations, block.term), *operands, geometry, block.dtypes, card, interpret
            )

    x, features = operands.inputs[0], operands.kernels[0].shape[-1]
    channels = x.shape[-1] * math.prod(job.window.strides)
    copy = min(max(2 * x.shape[0] * math.prod(job.window.padded_shape) * x.shape[-1], _SMALLEST_COPY), _LARGEST_COPY)
    copied = features if job.onto == INPUTS else x.shape[-1]
    return list(in_blocks(run_block, job, operands, min(copy // copied, _LARGEST_ARRAY // max(channels, features))))


def _in_plain_operations(fn: Callable[..., Any], *args: Any) -> list[jax.Array]:
    """The results of `fn(*args)`, without what autodiff leaves in a term and Mosaic cannot lower."""
    graph = Graph(jax.make_jaxpr(fn)(*args), inlined=("jit", "custom_jvp_call"))
    return graph.run(
        jax.tree.leaves(args), lambda step, a: [jax.lax.add(*a)] if step.name == "add_any" else step.run(a)
    )
