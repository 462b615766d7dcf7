"""The constructor and parameter storage of every `flax.nnx` convolution layer."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn import dtypes, linear
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from memconv._layers.conv import ConvLayer, Initializer, Shape
from memconv._window import Ints, Padding, positive_integer

_NO_METADATA: Mapping[str, Any] = MappingProxyType({})


def _hashable(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value


@dataclasses.dataclass(eq=False, repr=False)
class ConvBase(ConvLayer, nnx.Module):
    """Takes the arguments of `flax.nnx.Conv`. `kernel_metadata` skips a custom term's scalars and `(F,)`s."""

    in_features: int
    out_features: int
    kernel_size: int | Sequence[int]
    strides: Ints = 1
    _: dataclasses.KW_ONLY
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
    bias_init: Initializer = linear.default_bias_init
    conv_general_dilated: Callable[..., Any] | None = lax.conv_general_dilated
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype
    preferred_element_type: DTypeLike | None = None
    rngs: dataclasses.InitVar[nnx.Rngs]
    kernel_metadata: dataclasses.InitVar[Mapping[str, Any]] = _NO_METADATA
    bias_metadata: dataclasses.InitVar[Mapping[str, Any]] = _NO_METADATA

    if TYPE_CHECKING:
        kernel: nnx.Param = dataclasses.field(init=False)
        bias: nnx.Param | None = dataclasses.field(init=False)

    def __post_init__(
        self, rngs: nnx.Rngs, kernel_metadata: Mapping[str, Any], bias_metadata: Mapping[str, Any]
    ) -> None:
        self.kernel_shape = self._own_kernel_shape()
        self.kernel_size = self.kernel_shape[:-2]
        for name in ("kernel_size", "strides", "padding", "input_dilation", "kernel_dilation"):
            setattr(self, name, nnx.static(_hashable(getattr(self, name))))

        specs = self._parameter_specs(self.kernel_shape)
        self._parameter_names = tuple(specs)
        for name, (init, shape) in specs.items():
            is_weight = len(shape) > 1 or name == "free"
            metadata = bias_metadata if name == "bias" else kernel_metadata if is_weight else {}
            setattr(self, name, nnx.Param(init(rngs.params(), shape, self.param_dtype), **metadata))
        if "bias" not in specs:
            self.bias = nnx.data(None)

        self._settle()
        # A kept initialiser would hold on to the data that it samples, and two layers made with equal but distinct
        # ones would differ in structure, so that each would be compiled anew.
        for name in [name for name in vars(self) if name.endswith("_init")]:
            setattr(self, name, None)

    def _own_kernel_shape(self) -> Shape:
        return self._checked_kernel_shape(
            positive_integer("in_features", self.in_features), positive_integer("out_features", self.out_features)
        )

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> jax.Array:
        """`(*batch, *spatial, in_features)` to `(*batch, *out, out_features)`."""
        return self._call(inputs, out_sharding)

    def _call(self, inputs: ArrayLike, out_sharding: Any, **call_options: Any) -> jax.Array:
        if self._input_features(inputs) != self.in_features:
            raise ValueError(
                f"inputs must have in_features={self.in_features} channels last, got inputs.shape={jnp.shape(inputs)}"
            )
        values = [getattr(self, name)[...] for name in self._parameter_names]
        self._check_stored(dict(zip(self._parameter_names, map(jnp.shape, values), strict=True)), self.kernel_shape)
        arrays = self.promote_dtype((inputs, *values), dtype=self.dtype)
        if self.preferred_element_type is not None:
            arrays = [array.astype(jnp.promote_types(array.dtype, self.preferred_element_type)) for array in arrays]
        y = self._forward(arrays[0], dict(zip(self._parameter_names, arrays[1:], strict=True)), **call_options)
        if self.preferred_element_type is not None:
            y = y.astype(self.preferred_element_type)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)
