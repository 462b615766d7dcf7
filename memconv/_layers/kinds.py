"""The options and parameters of the similarity, distance and adder layers, for both Flax APIs."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from memconv._layers.conv import ConvLayer, Initializer, Parameters, ParameterSpec
from memconv._ops.adder import adder_conv
from memconv._ops.distance import distance_conv
from memconv._ops.similarity import similarity_conv

Implementation = Literal["auto", "pallas", "xla", "reference"]


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Similarity(ConvLayer):
    """Calls `similarity_conv`, with `kernel` as its weights."""

    metric: Literal["l1", "squared_l2"] = "l1"
    # Spread over the range of normalised activations. Templates of 0 behind a ReLU never see the kink of |x − t|.
    templates_init: Initializer = jax.nn.initializers.normal(1.0)  # noqa: RUF009
    implementation: Implementation = "auto"

    def _parameter_specs(self, kernel_shape: tuple[int, ...]) -> dict[str, ParameterSpec]:
        # Templates draw their key last, so that a seed gives the kernel and bias that it gives a Conv.
        return super()._parameter_specs(kernel_shape) | {"templates": ParameterSpec(self.templates_init, kernel_shape)}

    def _check_mask(self, mask_shape: tuple[int, ...], kernel_shape: tuple[int, ...]) -> None:
        if mask_shape != kernel_shape:
            raise ValueError(f"mask must have the kernel's shape {kernel_shape}, got mask.shape={mask_shape}")

    def _convolve(self, x: jax.Array, params: Parameters, **options: Any) -> jax.Array:
        weights = params["kernel"]
        if self.mask is not None:
            weights = weights * jnp.asarray(self.mask, weights.dtype)
        return similarity_conv(
            x, params["templates"], weights, metric=self.metric, implementation=self.implementation, **options
        )


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Distance(ConvLayer):
    """Calls `distance_conv`."""

    metric: Literal["l1", "l2", "squared_l2"] = "l2"
    per_channel: bool = False
    reduce: Literal["min", "mean", "softmin"] | None = None
    temperature: ArrayLike = 1.0
    normalize: bool = False
    implementation: Implementation = "auto"

    def _convolve(self, x: jax.Array, params: Parameters, **options: Any) -> jax.Array:
        if options["lengths"] is not None and max(self._input_dilation()) > 1:
            raise ValueError(f"lengths cannot be combined with input_dilation={self.input_dilation!r}")
        own = {field.name: getattr(self, field.name) for field in dataclasses.fields(Distance)}
        return distance_conv(x, params["kernel"], **own, **options)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Adder(ConvLayer):
    """Calls `adder_conv`."""

    eta: float | None = 0.2
    implementation: Implementation = "auto"

    def _convolve(self, x: jax.Array, params: Parameters, **options: Any) -> jax.Array:
        return adder_conv(x, params["kernel"], eta=self.eta, implementation=self.implementation, **options)
