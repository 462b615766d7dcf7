"""The Pallas back end: hands a windowed sum to `pallas_kernels`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from memconv._contraction.blocks import in_blocks
from memconv._contraction.formula import Formula
from memconv._contraction.rewrites import REWRITES
from memconv._contraction.simplify import hoisted, zero_without_outputs
from memconv._contraction.sums import INPUTS, KERNELS, OUTPUTS, Operands, Sum, summing_dtype
from pallas_kernels.cards import Card, announced
from pallas_kernels.geometry import Geometry

# The kernels copy the operand that their taps slide over. In elements, a block's copy may be twice the input,
# within these bounds; and nothing in a block may outgrow the kernels' 32-bit indices.
_SMALLEST_COPY, _LARGEST_COPY, _LARGEST_ARRAY = 2**21, 2**25, 2**29
_FEWEST_COLUMNS = 4
_NATIVE = frozenset(
    """abs add and bitcast_convert_type convert_element_type cos div eq exp exp2 ge gt le log lt max min mul ne neg not
    or round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sin sqrt sub tanh
    xor""".split()  # noqa: SIM905
)


def suits(job: Sum, operands: Operands) -> bool:
    """Whether the kernels should beat XLA's reductions. A gradient with only a few columns leaves their tiles empty."""
    channels, features = operands.kernels[0].shape[-2:]
    return (job.combine == "sum" and job.onto == OUTPUTS) or (
        channels if job.onto == INPUTS else features // job.window.groups
    ) >= _FEWEST_COLUMNS


def why_not(term: Formula) -> str | None:
    """Why the kernels cannot compute `term`, or None if they can."""
    op = term.missing(_NATIVE, REWRITES)
    return f"the kernels have no {op.name}, which the term uses at {op.source}" if op else None


@dataclasses.dataclass(frozen=True)
class Kernels:
    card: Card
    interpret: Any

    def run(self, job: Sum, operands: Operands) -> Sequence[jax.Array]:
        x, features = operands.inputs[0], operands.kernels[0].shape[-1]
        channels = x.shape[-1] * math.prod(job.window.strides)
        padded = x.shape[0] * math.prod(job.window.padded_shape) * x.shape[-1]
        copy = min(max(2 * padded, _SMALLEST_COPY), _LARGEST_COPY)
        copied = features if job.onto == INPUTS else x.shape[-1]
        positions = min(copy // copied, _LARGEST_ARRAY // max(channels, features))
        return self._call(lambda operands: list(in_blocks(self._run_block, job, operands, positions)), operands)

    def fold(self, *args: Any) -> Any:
        from memconv._contraction.backends.xla import Xla

        return Xla(True).fold(*args)

    def _call(self, fn: Callable[..., Any], *args: Any) -> Any:
        if not self.interpret:
            return fn(*args)
        # The interpreter has side effects, which jax.checkpoint and shard_map refuse. A callback keeps them to itself.
        return jax.pure_callback(jitted := jax.jit(fn), jitted.eval_shape(*args), *args)

    def _run_block(self, job: Sum, operands: Operands) -> Sequence[jax.Array]:
        from pallas_kernels import kernel_sums, position_sums  # Importing Mosaic takes a second. A CPU never needs it.

        launch: Any = {
            INPUTS: position_sums.sum_onto_inputs,
            KERNELS: kernel_sums.sum_onto_kernels,
            OUTPUTS: functools.partial(position_sums.sum_onto_outputs, combine=job.combine),
        }[job.onto]
        w, dtypes = job.window, (summing_dtype(operands),) if job.rooted else job.dtypes
        geometry = Geometry(w.shape, w.input_shape, w.output_shape, w.strides, w.dilation, w.low_pads, w.groups)
        with jax.enable_x64(False), announced(self.card):
            job, operands = hoisted(job, operands, OUTPUTS)
            term = (job.term if job.onto == OUTPUTS else zero_without_outputs(job.term)).rewritten(_NATIVE, REWRITES)
            term = term.unfused if job.exact else term
            return job.finished(launch(term, *operands, geometry, dtypes, self.card, self.interpret))
