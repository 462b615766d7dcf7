"""What the layers with tied weights do, whichever Flax API holds their parameters."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from memconv._layers.conv import ConvLayer, Initializer, Parameters, ParameterSpec
from memconv._layers.initial import map_initial, map_partitioning
from memconv._ops.symmetric import symmetric_conv, symmetric_dense
from memconv.symmetry import Mirror, Symmetry, group_size
from memconv.symmetry._base import Shape
from memconv.symmetry._groups import split_group_axis
from memconv.symmetry._products import conv_shape

DENSE_DEFAULT = Mirror((0, 1))
CONV_DEFAULT = Mirror(-3)  # The last spatial axis.

_LARGEST_DRAW = 2**26


def free_partitioning(names: Sequence[Any], shape: Shape, free_shape: Shape) -> tuple[Any, ...]:
    """The full weight's mesh axes, for each axis of `free` that is the whole or a half of the weight's."""
    same_rank = len(free_shape) == len(shape)
    kept = [
        name if n == full or (same_rank and 2 * n == full) else None
        for name, n, full in zip(names, free_shape, shape, strict=False)
    ]
    return (*kept, *[None] * (len(free_shape) - len(kept)))


def _drawn_as_full(init: Initializer, shape: Shape) -> Initializer:
    """An initialiser of free values, each drawn as `init` draws an entry of the full weight.

    A weight of more than `_LARGEST_DRAW` entries is drawn with fewer features, and so the same fan-in.
    """
    fan_in = math.prod(shape[:-1])

    def init_free(key: jax.Array, free_shape: Shape, dtype: DTypeLike) -> jax.Array:
        count = math.prod(free_shape)
        features = min(shape[-1], -(-max(count, _LARGEST_DRAW) // fan_in))
        draws = -(-count // (fan_in * features))  # More than one only if `free` is larger than the weight.
        keys = [key] if draws == 1 else jax.random.split(key, draws)
        values = [init(key, (*shape[:-1], features), dtype) for key in keys]
        free = map_initial(lambda *full: jnp.stack(full).ravel()[:count].reshape(free_shape), *values)
        return map_partitioning(lambda names: free_partitioning(names, shape, free_shape), free)

    return init_free


def parameter_specs(
    symmetry: Symmetry, shape: Shape, kernel_init: Initializer, bias_init: Initializer, use_bias: bool
) -> dict[str, ParameterSpec]:
    """`free` and `bias`, for a full weight of `shape`. Channels that are copies of one feature share their bias."""
    copies = group_size(symmetry)
    specs = {"free": ParameterSpec(_drawn_as_full(kernel_init, shape), tuple(symmetry.free_shape(shape)))}
    if use_bias:
        specs["bias"] = ParameterSpec(bias_init, (shape[-1] // copies,))
    return specs


class TiedLayer:
    """What the dense layers and the convolutions share."""

    symmetry: Symmetry
    precision: Any  # The two Flax APIs give it different types.

    def _stored_symmetry(self) -> Symmetry:
        """`symmetry`, with any table that it has read from the layer's state."""
        raise NotImplementedError

    def _add_bias(self, y: jax.Array, bias: jax.Array) -> jax.Array:
        each_channel = lax.broadcast_in_dim(bias, (bias.size, group_size(self.symmetry)), (0,)).ravel()
        return y + lax.broadcast_to_rank(each_channel, y.ndim)


class TiedDense(TiedLayer):
    """Calls `symmetric_dense`."""

    def _refuse_other_product(self, **products: Callable[..., Any] | None) -> None:
        for name, product in products.items():
            if product not in (None, lax.dot_general):
                raise ValueError(f"{type(self).__name__} cannot use another matrix product, got {name}={product!r}")

    def _forward(self, features: int, x: jax.Array, free: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        y = symmetric_dense(x, free, self._stored_symmetry(), features, precision=self.precision)
        return y if bias is None else self._add_bias(y, bias)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class TiedConv(TiedLayer, ConvLayer):
    """Calls `symmetric_conv`."""

    symmetry: Symmetry = CONV_DEFAULT

    def _features(self) -> int:
        raise NotImplementedError

    def _checked_kernel_shape(self, in_features: int, out_features: int) -> Shape:
        super()._checked_kernel_shape(in_features, out_features)
        return conv_shape(self.symmetry, self.kernel_size, in_features, out_features, self.feature_group_count)

    def _parameter_specs(self, kernel_shape: Shape) -> dict[str, ParameterSpec]:
        return parameter_specs(self.symmetry, kernel_shape, self.kernel_init, self.bias_init, self.use_bias)

    def _convolve(self, x: jax.Array, params: Parameters, **options: Any) -> jax.Array:
        symmetry, features = self._stored_symmetry(), self._features()
        return symmetric_conv(
            x, params["free"], symmetry, self.kernel_size, features, precision=self.precision, **options
        )


def normalize_by_group(
    batch_norm: Callable[..., jax.Array], x: jax.Array, size: int, axis: int, mask: jax.Array | None
) -> jax.Array:
    """`batch_norm(x, mask=mask)`, with each channel's `size` group elements moved in front of the feature axis."""
    if axis != -1:
        raise ValueError(f"GroupBatchNorm needs its channels last, got axis={axis}")
    if mask is not None:
        mask = split_group_axis(jnp.broadcast_to(mask, x.shape), size).mT
    return batch_norm(split_group_axis(x, size).mT, mask=mask).mT.reshape(x.shape)
