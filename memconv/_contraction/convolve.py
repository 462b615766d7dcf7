"""A layer made of a term."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from memconv import _names
from memconv._contraction.backend import Backend
from memconv._contraction.backends import reference
from memconv._contraction.primitive import contract
from memconv._contraction.sums import IDENTITY, OUTPUTS, Combine, Operands, Sum, summing_dtype
from memconv._sharding import over_batch
from memconv._window import Window

Arrays = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Convolution:
    """`term(x, *kernels, *outputs)`, combined over each window. Only a sum takes in zero padding."""

    term: Callable[..., ArrayLike]
    window: Window
    backend: Backend
    dtype: jnp.dtype
    combine: Combine = "sum"
    rooted: bool = False

    def _term(self, inputs: Arrays, kernels: Arrays, outputs: Arrays, inside: jax.Array) -> list[ArrayLike]:
        if self.combine == "sum" or not self.window.has_zeros:
            return [self.term(*inputs, *kernels, *outputs)]
        # A term that is left out may have an infinite slope, which its cotangent of 0 would turn into NaN.
        others = [jnp.where(inside, a, lax.stop_gradient(a)) for a in (*kernels, *outputs)]
        return [jnp.where(inside, self.term(*inputs, *others), IDENTITY[self.combine])]

    def job(self, operands: Operands) -> Sum:
        dtype = self.dtype if self.combine == "sum" else summing_dtype(operands)  # Their gradients need all its digits.
        return Sum(
            self._term, OUTPUTS, self.window, (dtype,), self.combine, self.rooted, self.combine in ("max", "min")
        )

    def __call__(self, x: jax.Array, *kernels: jax.Array, outputs: Arrays = ()) -> jax.Array:
        """The layer on `x` of shape `(N, *spatial, C)`."""
        operands = Operands((x,), kernels, tuple(outputs))
        if self.backend.implementation == "reference":
            return reference.run(self.job(operands), operands)[0].astype(self.dtype)
        return contract(self.job(operands), operands, self.backend)[0].astype(self.dtype)

    def on_any_batch(self, x: jax.Array, *kernels: jax.Array) -> jax.Array:
        """The layer on `x` of shape `(*batch, *spatial, C)`, tagged for checkpoint policies."""
        return checkpoint_name(over_batch(self, self.window.batch_rank(x), [x], kernels), _names.LAYER_OUTPUT)


# Layers of one shape are traced and lowered once. Only for a term that closes over nothing.
convolve = jax.jit(Convolution.on_any_batch, static_argnums=0)
