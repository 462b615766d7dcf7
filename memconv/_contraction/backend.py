"""Which back end runs: what the caller asked for, and what the platform and the term allow."""

import dataclasses
import functools
import typing
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

# The one private import: JAX has a public switch for interpret mode, but no public way to read it.
from jax._src.config import pallas_tpu_interpret_mode_context_manager as _interpret_mode

from memconv import _checks
from memconv._contraction.backends import pallas, unrolled, xla
from memconv._contraction.derivatives import finite_or_zero
from memconv._contraction.formula import Formula
from memconv._contraction.simplify import hoisted, run_simplified, simplified
from memconv._contraction.sums import OUTPUTS, Counts, Fold, Operands, State, Sum, summing_dtype
from pallas_kernels.cards import Card, current_card, why_unsupported

Implementation = Literal["auto", "cpu", "pallas", "xla", "reference"]


@dataclasses.dataclass(frozen=True)
class Backend:
    """An implementation with its circumstances, fixed when a layer is traced so that its gradients agree."""

    implementation: Implementation
    card: Card
    interpret: Any

    @classmethod
    def of(cls, implementation: Implementation, dtype: jnp.dtype) -> "Backend":
        _checks.one_of("implementation", implementation, typing.get_args(Implementation))
        card = current_card()
        if implementation == "pallas" and (reason := why_unsupported(card, dtype)):
            raise _cannot_run(reason)
        return cls(implementation, card, _interpret_mode.value if implementation == "pallas" else None)

    def run(self, platform: str, job: Sum, operands: Operands) -> Sequence[jax.Array]:
        """`job` in the form that suits `platform`."""
        count, (job, operands) = len(operands.inputs), _with_padding_marked(job, operands, platform)
        chosen = self._chosen(platform, job, operands)
        if any(a.size == 0 for a in operands.flat):
            return [jnp.zeros(part.shape(operands), dtype) for part in job.apart() for dtype in part.dtypes]
        if job.onto == OUTPUTS:
            return self._run(platform, chosen, job, operands)
        if platform != "cpu" or self.interpret:
            # XLA fuses this with whatever makes the cotangent. A CPU's loops do it block by block.
            job, operands = min((job, operands), hoisted(job, operands, OUTPUTS), key=lambda pair: len(pair[1].outputs))
        together = (
            job.shared and hasattr(chosen, "shares_a_pass") and chosen.shares_a_pass(*simplified(job, operands)[:2])
        )
        results: list[jax.Array] = []
        for part in [job] if together else job.apart():
            # With this barrier XLA holds one rearranged copy of an operand at a time, and none from the forward pass.
            inputs, marks = operands.inputs[:count], operands.inputs[count:]
            results, given, one = jax.lax.optimization_barrier(
                (results, operands._replace(inputs=inputs), jnp.ones(()))
            )
            operands = given._replace(inputs=(*given.inputs, *(jnp.full_like(a, one) for a in marks)))
            results += self._run(platform, chosen, part, operands)
        return results

    def _run(self, platform: str, chosen: Any, job: Sum, operands: Operands) -> Sequence[jax.Array]:
        if platform != "cpu" and isinstance(chosen, xla.Xla) and unrolled.suits(job, operands):
            chosen = unrolled
        hoists = hasattr(chosen, "hoists") and chosen.hoists(job, operands)
        run = functools.partial(run_simplified, chosen.run, hoist=not hoists, scales=hasattr(chosen, "scales"))
        if job.combine != "logsumexp":
            return run(job, operands)

        def shifted(inputs: Any, kernels: Any, outputs: Any) -> list[jax.Array]:
            return [jnp.exp(job.term(inputs, kernels, outputs)[0] - finite_or_zero(outputs[-1]))]

        (shift,) = run(dataclasses.replace(job, combine="max"), operands)
        operands = operands._replace(outputs=(*operands.outputs, shift))
        term = Formula.of(shifted, [[shift.dtype] * count for count in operands.counts])
        return [shift + jnp.log(run(dataclasses.replace(job, term=term, combine="sum"), operands)[0])]

    def fold(self, platform: str, fold: Fold, job: Sum, operands: Operands, valid: jax.Array, rate: jax.Array) -> State:
        """`fold` of `job` in the form that suits `platform`."""
        job, operands = _with_padding_marked(job, operands, platform)
        chosen = self._chosen(platform, job, operands)
        if not valid.size:
            return fold.empty((0, operands.kernels[0].shape[-1]), rate.dtype)
        arguments = fold, job, operands, valid, rate
        return chosen.fold(*arguments) or xla.Xla(fuses=True).fold(*arguments)

    def special(self, name: str, platform: str, job: Sum, operands: Operands, *more: Any) -> Any:
        """The method `name` of the back end for `platform`, on the `Sum` of a `Fold`; None if it has no such method."""
        job, operands = _with_padding_marked(job, operands, platform)
        method = getattr(self._chosen(platform, job, operands), name, None)
        return method(job, operands, *more) if method and operands.inputs[0].size else None

    def _chosen(self, platform: str, job: Sum, operands: Operands) -> Any:
        """What has this platform's `run` and `fold`."""
        if self.implementation == "pallas" or (self.implementation == "auto" and platform == "cuda"):
            reason = why_unsupported(self.card, summing_dtype(operands)) or pallas.why_not(job.term)
            if platform != "cuda" and not self.interpret:
                reason = (
                    "it needs an NVIDIA GPU or jax.experimental.pallas.mosaic_gpu.force_gpu_interpret_mode(), and this "
                    f"program is being compiled for {'a CPU' if platform == 'cpu' else 'another platform'}"
                )
            if reason and self.implementation == "pallas":
                raise _cannot_run(reason)
            if not reason:
                return pallas.Kernels(self.card, self.interpret)
        if self.implementation == "cpu" or (self.implementation == "auto" and platform == "cpu"):
            from memconv._contraction.backends import cpu  # It loads LLVM.

            reason = cpu.why_not(job.term) if platform == "cpu" else "this program is not being compiled for a CPU"
            if reason and self.implementation == "cpu":
                raise _cannot_run(reason, "cpu")
            if not reason:
                return cpu
        return xla.Xla(fuses=platform != "cpu")


def _cannot_run(reason: str, implementation: Implementation = "pallas") -> ValueError:
    return ValueError(f"implementation={implementation!r} cannot run: {reason}. Use 'auto' or 'xla'")


def with_formula(job: Sum, counts: Counts) -> Sum:
    """`job`, with its term as a formula of four groups: the operands, and whether the tap lies inside the input."""
    if isinstance(job.term, Formula):
        return job
    dtypes = [*([job.term.dtype] * count for count in counts), [bool]]
    return dataclasses.replace(job, term=Formula.of(lambda *groups: job.term(*groups[:3], *groups[3]), dtypes))


def _with_padding_marked(job: Sum, operands: Operands, platform: str) -> tuple[Sum, Operands]:
    """The job as back ends take it. A term that asks whether a tap is inside the input gets an input of ones."""
    job = with_formula(job, operands.counts)
    formula: Formula = job.term
    if not any(3 in op.groups for op in formula.ops):
        return dataclasses.replace(job, term=dataclasses.replace(formula, dtypes=formula.dtypes[:3])), operands
    operands = operands._replace(
        inputs=(*operands.inputs, jnp.ones_like(operands.inputs[0], jnp.int8 if platform == "cuda" else jnp.bfloat16))
    )
    dtypes = [[summing_dtype(operands)] * count for count in operands.counts]
    term = Formula.of(lambda *groups: formula(*groups, [groups[0][-1] != 0]), dtypes)
    return dataclasses.replace(job, term=term), operands
