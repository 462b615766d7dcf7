"""One array in fewer bytes, and back."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

_MIN_BLOCK, _MAX_BLOCK = 32, 128
# What a block's largest magnitude becomes. In int8, ±127 stand for the infinities and −128 for NaN.
_LARGEST_CODE = {"int8": 126, "float16": 2**15, "bfloat16": 2**15}
_INFINITY, _NAN = 127, -128
FORMATS = tuple(_LARGEST_CODE)

Packed = tuple[jax.Array, ...]


@jax.custom_jvp
def _to_int8(scaled: jax.Array) -> jax.Array:
    codes = jnp.round(jnp.clip(scaled, -_INFINITY, _INFINITY))
    return jnp.where(jnp.isnan(scaled), _NAN, codes).astype(jnp.int8)


@_to_int8.defjvp
def _no_second_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError("compress_residuals with dtype='int8' has no second derivative; use 'bfloat16' or 'float16'")


def _from_int8(codes: jax.Array, dtype: Any) -> jax.Array:
    values = codes.astype(dtype)
    return jnp.where(codes == _NAN, jnp.nan, jnp.where(jnp.abs(values) == _INFINITY, values * jnp.inf, values))


def _saturate(values: jax.Array, finite: jax.Array, dtype: Any) -> jax.Array:
    """`values` as `dtype`, where those marked `finite` stay finite."""
    limit = float(jnp.finfo(dtype).max)
    return jnp.where(finite, jnp.clip(values, -limit, limit), values).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Packing:
    """How arrays of the abstract type `aval` are stored in `format`.

    Neighbouring values along the last axes form a block with a scale of its own, so no magnitude overflows, an
    outlier costs only its block's precision, and leading axes keep their sharding. bfloat16 has the range of
    float32, and needs no scales for it.

    The mean over `mean_axes` is stored too, and survives the rounding. A normalisation's gradient sums to 0 only if
    its centred input does, and a layer whose outputs have a large mean magnifies what is left.
    """

    aval: Any
    format: str
    mean_axes: tuple[int, ...] = ()

    @property
    def _wide(self) -> Any:
        return jnp.promote_types(self.aval.dtype, jnp.float32)

    @property
    def _pieces(self) -> int:
        """The number of blocks into which the last axis is cut."""
        is_sharded = self.aval.sharding.spec[-1] is not None
        return 1 if is_sharded else math.ceil(self.aval.shape[-1] / _MAX_BLOCK)

    def _blocks(self, x: jax.Array) -> tuple[jax.Array, tuple[int, ...]]:
        """`x` in a shape in which each block spans whole axes, and those axes."""
        if self._pieces > 1:
            x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % self._pieces)])
            return x.reshape(*x.shape[:-1], self._pieces, -1), (-1,)
        count = next((n for n in range(1, x.ndim) if math.prod(x.shape[-n:]) >= _MIN_BLOCK), x.ndim)
        return x, tuple(range(-count, 0))

    def _mean(self, x: jax.Array) -> jax.Array:
        return x.mean(self.mean_axes, self._wide, keepdims=True)

    def pack(self, x: jax.Array) -> Packed:
        return (*self._encode(x), self._mean(x)) if self.mean_axes else self._encode(x)

    def unpack(self, packed: Packed) -> jax.Array:
        """The array that `pack` was given, to the format's precision."""
        if not self.mean_axes:
            return self._decode(packed)
        x = self._decode(packed[:-1])
        return (x + (packed[-1] - self._mean(x))).astype(x.dtype)

    def _encode(self, x: jax.Array) -> Packed:
        """The codes of `x`, and their scales if it needs them."""
        if self.format == "bfloat16" and self._wide == jnp.float32:
            return (_saturate(x, jnp.isfinite(x), jnp.bfloat16),)
        x, axes = self._blocks(x.astype(self._wide))
        largest = jnp.where(jnp.isfinite(x), jnp.abs(jax.lax.stop_gradient(x)), 0).max(axes, keepdims=True)
        scales = jnp.maximum(largest / _LARGEST_CODE[self.format], jnp.finfo(x.dtype).tiny)
        return _to_int8(x / scales) if self.format == "int8" else (x / scales).astype(self.format), scales

    def _decode(self, packed: Packed) -> jax.Array:
        if len(packed) == 1:
            return packed[0].astype(self.aval.dtype)
        codes, scales = packed
        values = _from_int8(codes, self._wide) if self.format == "int8" else codes.astype(self._wide)
        x = _saturate(values * scales, jnp.isfinite(values), self.aval.dtype)
        return x.reshape(*x.shape[:-2], -1)[..., : self.aval.shape[-1]] if self._pieces > 1 else x
