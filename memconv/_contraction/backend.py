"""Which back end runs: what the caller asked for, and what the card and the installed JAX allow."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

# The one private import: JAX has a public switch for interpret mode, but no public way to read it.
from jax._src.config import pallas_tpu_interpret_mode_context_manager as _interpret_mode

from memconv._contraction.backends import pallas, xla
from memconv._contraction.sums import Operands, Sum, summing_dtype
from pallas_kernels.cards import Card, current_card, why_unsupported

IMPLEMENTATIONS = ("auto", "pallas", "xla", "reference")


@dataclasses.dataclass(frozen=True)
class Backend:
    """An implementation with its circumstances, fixed when a layer is traced so that its gradients agree."""

    implementation: str
    card: Card
    interpret: Any

    @classmethod
    def of(cls, implementation: str, dtype: jnp.dtype) -> "Backend":
        if not isinstance(implementation, str) or implementation not in IMPLEMENTATIONS:
            raise ValueError(f"implementation must be one of {IMPLEMENTATIONS}, got implementation={implementation!r}")
        card = current_card()
        if implementation == "pallas" and (reason := why_unsupported(card, dtype)):
            raise ValueError(f"implementation='pallas' cannot run: {reason}. Use 'auto' or 'xla'")
        return cls(implementation, card, _interpret_mode.value if implementation == "pallas" else None)

    def run(self, platform: str, job: Sum, operands: Operands) -> Sequence[jax.Array]:
        """`job` in the form that suits `platform`."""
        if self.implementation == "pallas" and platform != "cuda" and not self.interpret:
            raise ValueError(
                "implementation='pallas' cannot run: it needs an NVIDIA GPU, and this program is being compiled for "
                f"{'a CPU' if platform == 'cpu' else 'another platform'}. Use 'auto' or 'xla', or run the kernels in "
                "interpret mode under jax.experimental.pallas.mosaic_gpu.force_gpu_interpret_mode()"
            )
        if any(a.size == 0 for a in jax.tree.leaves(operands)):
            return [jnp.zeros(job.shape(operands), dtype) for dtype in job.dtypes]
        kernels_run = platform == "cuda" and not why_unsupported(self.card, summing_dtype(operands))
        if self.implementation == "pallas" or (
            self.implementation == "auto" and kernels_run and pallas.suits(job, operands)
        ):
            return pallas.run(job, operands, self.card, self.interpret)
        return xla.run(job, operands, cpu=platform == "cpu")
