"""One array in fewer bytes, and back."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

_FEWEST, _MIN_BLOCK, _MAX_BLOCK = 16, 32, 128
_SMALLEST_PACKED_MASK = 2**16
# What a block's largest magnitude becomes. In integers, the next code is infinity, and the lowest of all is NaN.
_LARGEST_CODE = {"int8": 2**7 - 2, "int16": 2**15 - 2, "float16": 2**15, "bfloat16": 2**15}
FORMATS = ("int8", "float16", "bfloat16")

Packed = tuple[jax.Array, ...]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _to_integers(scaled: jax.Array, format: str) -> jax.Array:
    limits = jnp.iinfo(format)
    return jnp.where(jnp.isnan(scaled), limits.min, jnp.round(jnp.clip(scaled, -limits.max, limits.max))).astype(format)


@_to_integers.defjvp
def _no_second_derivative(format: str, primals: Any, tangents: Any) -> Any:
    raise TypeError("compress_residuals with dtype='int8' has no second derivative; use 'bfloat16' or 'float16'")


def _from_integers(codes: jax.Array, dtype: Any) -> jax.Array:
    values, limits = codes.astype(dtype), jnp.iinfo(codes.dtype)
    return jnp.where(codes == limits.min, jnp.nan, jnp.where(jnp.abs(values) == limits.max, values * jnp.inf, values))


def _saturate(values: jax.Array, finite: jax.Array, dtype: Any) -> jax.Array:
    """`values` as `dtype`, where those marked `finite` stay finite."""
    limit = float(jnp.finfo(dtype).max)
    return jnp.where(finite, jnp.clip(values, -limit, limit), values).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Packing:
    """How arrays of the abstract type `aval` are stored in `format`.

    Neighbouring values along the last axes that are not `steep` form a block. It has a scale of its own, so no
    magnitude overflows and an outlier costs only its block's precision. It also has a floor just under its least
    magnitude, from which the codes count, so an offset that its values share costs none. Without blocks, the format
    is bfloat16, which has the range of float32.

    The mean over `mean_axes` is stored too, and survives the rounding. A normalisation's gradient sums to 0 only if
    its centred input does, and a layer whose outputs have a large mean magnifies what is left.
    """

    aval: Any
    format: str
    steep: frozenset[int] = frozenset()
    mean_axes: tuple[int, ...] = ()

    @property
    def _wide(self) -> Any:
        return jnp.promote_types(self.aval.dtype, jnp.float32)

    @functools.cached_property
    def _axes(self) -> tuple[int, ...]:
        """The axes that a block spans."""
        axes: tuple[int, ...] = ()
        for axis in reversed(range(self.aval.ndim)):
            if axis not in self.steep and math.prod(self.aval.shape[i] for i in axes) < _MIN_BLOCK:
                axes = (axis, *axes)
        return axes

    @property
    def has_blocks(self) -> bool:
        return math.prod(self.aval.shape[axis] for axis in self._axes) >= _FEWEST

    @property
    def _pieces(self) -> int:
        """The number of blocks into which the last axis is cut."""
        is_whole = self._axes != (self.aval.ndim - 1,) or self.aval.sharding.spec[-1] is not None
        return 1 if is_whole else math.ceil(self.aval.shape[-1] / _MAX_BLOCK)

    def _blocks(self, x: jax.Array) -> tuple[jax.Array, tuple[int, ...]]:
        """`x` in a shape in which each block spans whole axes, and those axes."""
        if self._pieces == 1:
            return x, self._axes
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % self._pieces)], constant_values=jnp.nan)
        return x.reshape(*x.shape[:-1], self._pieces, -1), (-1,)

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
        """The codes of `x`, and the scales and floors of its blocks."""
        if not self.has_blocks:
            return (_saturate(x, jnp.isfinite(x), self.format),)
        x, axes = self._blocks(x.astype(self._wide))
        finite, magnitudes, limits = jnp.isfinite(x), jnp.abs(jax.lax.stop_gradient(x)), jnp.finfo(x.dtype)
        largest = jnp.where(finite, magnitudes, 0).max(axes, keepdims=True)
        least = jnp.where(finite, magnitudes, limits.max).min(axes, keepdims=True).clip(max=largest)
        # The least magnitude stays clear of the code 0, which has no sign.
        floors = jnp.maximum(least - jnp.maximum((largest - least) / 64, least * (4 * limits.eps)), 0)
        scales = jnp.maximum((largest - floors) / _LARGEST_CODE[self.format], limits.tiny)
        scaled = (x - jnp.sign(x) * floors) / scales
        return _to_integers(scaled, self.format) if "int" in self.format else scaled.astype(self.format), scales, floors

    def _decode(self, packed: Packed) -> jax.Array:
        if not self.has_blocks:
            return packed[0].astype(self.aval.dtype)
        codes, scales, floors = packed
        values = _from_integers(codes, self._wide) if "int" in self.format else codes.astype(self._wide)
        x = _saturate(values * scales + jnp.sign(values) * floors, jnp.isfinite(values), self.aval.dtype)
        return x.reshape(*x.shape[:-2], -1)[..., : self.aval.shape[-1]] if self._pieces > 1 else x


@dataclasses.dataclass(frozen=True)
class Bits:
    """How a large mask of the abstract type `aval` is stored: eight entries to a byte."""

    aval: Any

    @staticmethod
    def suits(aval: Any) -> bool:
        is_large_mask = aval.dtype == bool and aval.size >= _SMALLEST_PACKED_MASK
        return is_large_mask and aval.shape[-1] % 8 == 0 and aval.sharding.spec[-1] is None

    def pack(self, mask: jax.Array) -> Packed:
        bits = mask.reshape(*mask.shape[:-1], -1, 8).astype(jnp.uint8)
        return ((bits << jnp.arange(8, dtype=jnp.uint8)).sum(-1, jnp.uint8),)

    def unpack(self, packed: Packed) -> jax.Array:
        return ((packed[0][..., None] >> jnp.arange(8, dtype=jnp.uint8)) & 1).astype(bool).reshape(self.aval.shape)
