"""Windows of an input, written out."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from memconv._window import Window

# Up to this many taps along an axis are cut out one by one; more would be slow to compile.
MOST_SLICES = 12


def patches(x: jax.Array, window: Window) -> jax.Array:
    """Every window: `(N, *spatial, C)` to `(N, *positions, groups, taps, C // groups)`."""
    x = window.pad(x)
    x = x.reshape(*x.shape[:-1], window.groups, x.shape[-1] // window.groups)
    for i in reversed(range(window.rank)):
        geometry = window.output_shape[i], window.strides[i], window.shape[i], window.dilation[i]
        x = _unfold(x, 1 + i, window.rank + 2, *geometry)
    return lax.collapse(x, window.rank + 2, x.ndim - 1)


def _unfold(x: jax.Array, axis: int, tap_axis: int, count: int, stride: int, taps: int, dilation: int) -> jax.Array:
    """Replace `axis` by `count` positions, and insert their taps at `tap_axis`."""
    if (span := (taps - 1) * dilation + 1) <= stride:  # The windows do not overlap.
        widths = [(0, count * stride - n if i == axis else 0, 0) for i, n in enumerate(x.shape)]
        x = lax.pad(x, jnp.zeros((), x.dtype), widths).reshape(*x.shape[:axis], count, stride, *x.shape[axis + 1 :])
        return jnp.moveaxis(lax.slice_in_dim(x, 0, span, dilation, axis + 1), axis + 1, tap_axis)
    if taps <= MOST_SLICES:
        starts = range(0, taps * dilation, dilation)
        cuts = [lax.slice_in_dim(x, start, start + (count - 1) * stride + 1, stride, axis) for start in starts]
        return jnp.stack(cuts, tap_axis)
    index = stride * jnp.arange(count, dtype=jnp.int32)[:, None] + dilation * jnp.arange(taps, dtype=jnp.int32)[None]
    return jnp.moveaxis(jnp.take(x, index, axis, mode="clip"), axis + 1, tap_axis)


def window_starts(x: jax.Array, window: Window, position: jax.Array, group: jax.Array) -> jax.Array:
    """Where a group's window at a flat output position begins, in one flattened example of a padded `x`."""
    corners = enumerate(zip(jnp.unravel_index(position, window.output_shape), window.strides, strict=True))
    return sum(p * stride * math.prod(x.shape[axis + 2 :]) for axis, (p, stride) in corners) + group * (
        x.shape[-1] // window.groups
    )


def windows_at(
    x: jax.Array, window: Window, example: jax.Array, position: jax.Array, group: jax.Array | None = None
) -> jax.Array:
    """The windows of a padded `x` at flat output positions: `(..., taps, C // groups)` of each one's `group`, or with
    none `(..., groups, taps, C // groups)`. The three indices have one rank, and broadcast together."""
    if group is None:
        example, position = example[..., None], position[..., None]
        group = lax.broadcast_to_rank(jnp.arange(window.groups, dtype=jnp.int32), position.ndim)
    pitches = [math.prod(x.shape[axis + 2 :]) for axis in range(window.rank)]
    taps = np.tensordot(np.multiply(pitches, window.dilation), np.indices(window.shape), 1).reshape(-1, 1)
    within = lax.broadcast_to_rank((taps + np.arange(x.shape[-1] // window.groups)).astype(np.int32), group.ndim + 2)
    index = example[..., None, None], window_starts(x, window, position, group)[..., None, None] + within
    return lax.collapse(x, 1).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
