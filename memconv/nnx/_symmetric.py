"""Layers with tied weights for `flax.nnx`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes, linear
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from memconv._layers.conv import Initializer, Shape
from memconv._layers.initial import map_metadata
from memconv._layers.tied import (
    CONV_DEFAULT,
    DENSE_DEFAULT,
    TiedConv,
    TiedDense,
    free_partitioning,
    normalize_by_group,
    parameter_specs,
)
from memconv._window import positive_integer
from memconv.nnx._base import ConvBase
from memconv.nnx._fixed import held, hold
from memconv.symmetry import Symmetry


def _free_metadata(metadata: Mapping[str, Any], symmetry: Symmetry, shape: Shape) -> dict[str, Any]:
    return map_metadata(lambda names: free_partitioning(names, shape, symmetry.free_shape(shape)), metadata)


class SymmetricDense(TiedDense, nnx.Module):
    """`y = x @ symmetry.expand(free, (in_features, out_features)) + bias`, in place of `flax.nnx.Linear`.

    Takes `Linear`'s arguments, and a `symmetry` from `memconv.symmetry`: `Mirror((0, 1))` unless given. `kernel_init`
    sees the full weight's shape. An index table is held in a `Fixed` variable, one for all layers that are given it.

    >>> from memconv.symmetry import Circulant
    >>> layer = SymmetricDense(6, 6, symmetry=Circulant(), rngs=nnx.Rngs(0))
    >>> layer.free.shape, layer(jnp.ones((2, 6))).shape
    ((6,), (2, 6))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        symmetry: Symmetry = DENSE_DEFAULT,
        *,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer = linear.default_kernel_init,
        bias_init: Initializer = linear.default_bias_init,
        dot_general: Callable[..., Any] = lax.dot_general,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self._refuse_other_product(dot_general=dot_general)
        self.in_features = positive_integer("in_features", in_features)
        self.out_features = positive_integer("out_features", out_features)
        self.use_bias, self.dtype, self.param_dtype, self.precision = use_bias, dtype, param_dtype, precision
        self.promote_dtype, self.preferred_element_type = promote_dtype, preferred_element_type
        self.symmetry = hold(symmetry, shared=True)

        weight_shape = (self.in_features, self.out_features)
        specs = parameter_specs(symmetry, weight_shape, kernel_init, bias_init, use_bias)
        metadata = {"free": _free_metadata(kernel_metadata or {}, symmetry, weight_shape), "bias": bias_metadata or {}}
        params = {
            name: nnx.Param(init(rngs.params(), shape, param_dtype), **metadata[name])
            for name, (init, shape) in specs.items()
        }
        self.free, self.bias = params["free"], nnx.data(params.get("bias"))

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> jax.Array:
        """`(*batch, in_features)` to `(*batch, out_features)`."""
        if jnp.shape(inputs)[-1:] != (self.in_features,):
            raise ValueError(
                f"inputs must have in_features={self.in_features} channels last, got inputs.shape={jnp.shape(inputs)}"
            )
        values = [param[...] for param in (self.free, self.bias) if param is not None]
        arrays = self.promote_dtype((inputs, *values), dtype=self.dtype)
        result_type = self.preferred_element_type or arrays[0].dtype
        y = self._forward(self.out_features, *(a.astype(jnp.promote_types(a.dtype, result_type)) for a in arrays))
        y = y.astype(result_type)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)

    def _stored_symmetry(self) -> Symmetry:
        return held(self.symmetry)


@dataclasses.dataclass(eq=False, repr=False)
class SymmetricConv(TiedConv, ConvBase):
    """A convolution whose kernel is `symmetry.expand(free, kernel_shape)`, in place of `flax.nnx.Conv`.

    Takes `Conv`'s arguments but `mask`, and by keyword a `symmetry` from `memconv.symmetry`: unless given, a mirror
    along the last spatial axis. `kernel_init` sees the full kernel's shape. Under `P4` and `P4M`, `out_features`
    counts all channels, and the copies of a feature share one bias.

    >>> from memconv.symmetry import P4
    >>> layer = SymmetricConv(3, 8, (3, 3), symmetry=P4(lift=True), rngs=nnx.Rngs(0))
    >>> layer.free.shape, layer.bias.shape, layer(jnp.ones((4, 9, 9, 3))).shape
    ((3, 3, 3, 2), (2,), (4, 9, 9, 8))
    """

    symmetry: Symmetry = dataclasses.field(default=CONV_DEFAULT, kw_only=True, metadata={"static": False})

    def __post_init__(
        self, rngs: nnx.Rngs, kernel_metadata: Mapping[str, Any], bias_metadata: Mapping[str, Any]
    ) -> None:
        shape = self._own_kernel_shape()
        super().__post_init__(rngs, _free_metadata(kernel_metadata, self.symmetry, shape), bias_metadata)
        self.symmetry = hold(self.symmetry, shared=True)

    def _features(self) -> int:
        return self.out_features

    def _stored_symmetry(self) -> Symmetry:
        return held(self.symmetry)


class GroupBatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm` with statistics, scale and bias shared across the group axis, which keeps it equivariant.

    `num_features` counts all channels. `group_size` is 4 after a `P4` layer and 8 after `P4M`.

    >>> norm = GroupBatchNorm(8, group_size=4, rngs=nnx.Rngs(0))
    >>> norm.scale.shape, norm(jnp.ones((2, 5, 5, 8))).shape
    ((2,), (2, 5, 5, 8))
    """

    def __init__(self, num_features: int, *, group_size: int, **options: Any) -> None:
        self.group_size = positive_integer("group_size", group_size)
        if positive_integer("num_features", num_features) % group_size:
            raise ValueError(
                f"num_features must be a multiple of group_size={group_size}, got num_features={num_features}"
            )
        super().__init__(num_features // group_size, **options)

    def __call__(
        self, x: jax.Array, use_running_average: bool | None = None, *, mask: jax.Array | None = None
    ) -> jax.Array:
        if x.shape[-1:] != (channels := self.num_features * self.group_size,):
            raise ValueError(f"x must have num_features={channels} channels last, got x.shape={x.shape}")
        batch_norm = functools.partial(super().__call__, use_running_average=use_running_average)
        return normalize_by_group(batch_norm, x, self.group_size, self.axis, mask)
