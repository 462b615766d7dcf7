"""The options and parameters of the similarity, distance and adder layers, for both Flax APIs."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax import lax
from jax.typing import ArrayLike

from memconv._contraction.backend import Implementation
from memconv._contraction.metrics import root
from memconv._contraction.sums import summing_dtype
from memconv._layers.centring import Centred, fan_in, filters_of, unmarked
from memconv._layers.contrast import contrast, contrast_of_roots, less, over_window
from memconv._layers.conv import Initializer, Parameters, ParameterSpec, Shape
from memconv._layers.initial import is_from_data
from memconv._ops.adder import adder_conv
from memconv._ops.distance import Metric, Reduce, distance_conv
from memconv._ops.similarity import similarity_conv

# Spread over the range of normalised activations. Templates of 0 behind a ReLU never see the kink of |x − t|.
_TEMPLATES_INIT = jax.nn.initializers.normal(1.0)
_CONV_INITS = (nnx.nn.linear.default_kernel_init, linen.linear.default_kernel_init)
# |x − t| − |t| varies less than x does, and a batch norm's running variance is slow to come down from 1.
_WEIGHTS_INIT = jax.nn.initializers.variance_scaling(3, "fan_in", "truncated_normal")
_GAIN = 2  # The same for distances and adders, which have no weights.


def _at_zero(metric: str, templates: jax.Array) -> jax.Array:
    """Each term of a window of zeros."""
    return jnp.abs(-templates) if metric == "l1" else jnp.square(templates)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Similarity(Centred):
    """Calls `similarity_conv`, with `kernel` as its weights."""

    metric: Literal["l1", "squared_l2"] = "l1"
    templates_init: Initializer = _TEMPLATES_INIT
    raw: bool | None = None
    implementation: Implementation = "auto"

    _marked = "templates"

    def _unmarked_specs(self, kernel_shape: Shape) -> dict[str, ParameterSpec]:
        # Templates draw their key last, so that the kernel and the bias get the keys that they get in a Conv.
        specs = super()._unmarked_specs(kernel_shape) | {"templates": ParameterSpec(self.templates_init, kernel_shape)}
        by_default = self.kernel_init in _CONV_INITS and self.templates_init is _TEMPLATES_INIT
        if by_default and self.metric == "l1" and not self._is_raw():
            specs["kernel"] = ParameterSpec(_WEIGHTS_INIT, kernel_shape)
        return specs

    def _check_mask(self, mask_shape: Shape, kernel_shape: Shape) -> None:
        if mask_shape != kernel_shape:
            raise ValueError(f"mask must have the kernel's shape {kernel_shape}, got mask.shape={mask_shape}")

    def _masked(self, weights: jax.Array) -> jax.Array:
        return weights if self.mask is None else weights * jnp.asarray(self.mask, weights.dtype)

    def _sums(self, x: jax.Array, templates: jax.Array, weights: jax.Array, **options: Any) -> jax.Array:
        return similarity_conv(x, templates, weights, metric=self.metric, implementation=self.implementation, **options)

    def _raw(self, x: jax.Array, params: Parameters, **options: Any) -> jax.Array:
        return self._sums(x, params["templates"], self._masked(params["kernel"]), **options)

    def _centred(self, x: jax.Array, params: Parameters, **options: Any) -> jax.Array:
        @self._keeping_arguments
        def centred(x: jax.Array, templates: jax.Array, kernel: jax.Array) -> jax.Array:
            templates, weights = unmarked(templates), self._masked(kernel)
            at_zero = over_window(weights * _at_zero(self.metric, templates.astype(summing_dtype(templates))))
            y = less(self._sums(x, templates, weights, **options), at_zero)
            return y if self.metric == "l1" else y / 2

        return centred(x, params["templates"], params["kernel"])


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Distance(Centred):
    """Calls `distance_conv`."""

    metric: Metric = "l2"
    per_channel: bool = False
    reduce: Reduce = None
    temperature: ArrayLike = 1.0
    normalize: bool = False
    raw: bool | None = None
    implementation: Implementation = "auto"

    def _raw_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("reduce", "per_channel", "normalize") if getattr(self, name)}

    def _is_raw(self) -> bool:
        return super()._is_raw() or (self.raw is None and is_from_data(self.kernel_init))

    def _raw(self, x: jax.Array, params: Parameters, **options: Any) -> jax.Array:
        if options["lengths"] is not None and max(self._input_dilation()) > 1:
            raise ValueError(f"lengths cannot be combined with input_dilation={self.input_dilation!r}")
        own = {field.name: getattr(self, field.name) for field in dataclasses.fields(Distance) if field.name != "raw"}
        return distance_conv(x, params["kernel"], **own, **options)

    def _centred(self, x: jax.Array, params: Parameters, **options: Any) -> jax.Array:
        term = "squared_l2" if self.metric == "l2" else self.metric

        @self._keeping_arguments
        def sums(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
            filters = filters_of(kernel)
            y = distance_conv(x, filters, metric=term, implementation=self.implementation, **options)
            return y, over_window(_at_zero(term, filters))

        y, at_zero = sums(x, params["kernel"])
        if self.metric == "l2":
            return contrast_of_roots(y, root(at_zero), self.feature_group_count, -_GAIN, x.dtype)
        # A square's slope is twice the L1 distance's, and does not level off, so a deep network would blow up.
        unit = math.sqrt(fan_in(params["kernel"].shape[:-1])) * (1 if term == "l1" else 4)
        return contrast(less(y, at_zero), self.feature_group_count) * (-_GAIN / unit)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Adder(Centred):
    """Calls `adder_conv`."""

    eta: float | Literal["auto"] | None = "auto"
    raw: bool | None = None
    implementation: Implementation = "auto"

    def _raw_options(self) -> dict[str, Any]:
        return {} if self.eta in ("auto", None) else {"eta": self.eta}

    def _raw(self, x: jax.Array, params: Parameters, **options: Any) -> jax.Array:
        eta: dict[str, Any] = {} if self.eta == "auto" else {"eta": self.eta}
        return adder_conv(x, params["kernel"], implementation=self.implementation, **eta, **options)

    def _centred(self, x: jax.Array, params: Parameters, **options: Any) -> jax.Array:
        @self._keeping_arguments
        def sums(x: jax.Array, kernel: jax.Array) -> jax.Array:
            filters = filters_of(kernel)
            y = adder_conv(x, filters, eta=None, implementation=self.implementation, **options)
            halves = jnp.square(filters) / 2  # AdderNet's gradient for a filter is that of half the squared difference.
            return less(y, -over_window(lax.stop_gradient(jnp.abs(filters)) + (halves - lax.stop_gradient(halves))))

        unit = math.sqrt(fan_in(params["kernel"].shape[:-1]))
        return contrast(sums(x, params["kernel"]), self.feature_group_count) * (_GAIN / unit)
