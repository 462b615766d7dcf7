"""The constructor and parameter storage of every `flax.linen` convolution layer."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.linen import dtypes, linear
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from memconv._layers.conv import ConvLayer, Initializer
from memconv._window import Ints, Padding, positive_integer


class ConvBase(ConvLayer, linen.Module):
    """Takes the arguments of `flax.linen.Conv`."""

    features: int
    kernel_size: int | Sequence[int]
    strides: Ints = 1
    padding: Padding = "SAME"
    input_dilation: Ints = 1
    kernel_dilation: Ints = 1
    feature_group_count: int = 1
    use_bias: bool = True
    mask: jax.Array | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: Initializer = linear.default_kernel_init
    bias_init: Initializer = linen.initializers.zeros_init()
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype
    conv_general_dilated: Callable[..., Any] | None = None
    conv_general_dilated_cls: Any = None

    def __call__(self, inputs: ArrayLike) -> jax.Array:
        """`(*batch, *spatial, C)` to `(*batch, *out, features)`."""
        return self._call(inputs)

    @linen.compact
    def _call(self, inputs: ArrayLike, **call_options: Any) -> jax.Array:
        if self.conv_general_dilated_cls is not None:
            raise ValueError(
                f"{type(self).__name__} cannot use another convolution function, "
                f"got conv_general_dilated_cls={self.conv_general_dilated_cls!r}"
            )
        features = positive_integer("features", self.features)
        kernel_shape = self._checked_kernel_shape(self._input_features(inputs), features)
        specs = self._parameter_specs(kernel_shape)
        stored: Any = {name: self.get_variable("params", name) for name in specs if self.has_variable("params", name)}
        self._check_stored({name: jnp.shape(linen.meta.unbox(value)) for name, value in stored.items()}, kernel_shape)
        values = [self.param(name, init, shape, self.param_dtype) for name, (init, shape) in specs.items()]
        x, *values = self.promote_dtype(inputs, *values, dtype=self.dtype)
        return self._forward(x, dict(zip(specs, values, strict=True)), **call_options)
