"""Every window of a block of input, written out."""

import jax
import jax.numpy as jnp
from jax import lax

from memconv._window import Window

# Up to this many taps along an axis are cut out one by one; more would be slow to compile.
MOST_SLICES = 12


def patches(x: jax.Array, window: Window) -> jax.Array:
    """`(N, *spatial, C)` to `(N, *positions, groups, taps, C // groups)`.

    Made of slices and reshapes, so its transpose needs no scatter and gives the same bits on every run.
    """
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
    if taps <= count:
        return jnp.moveaxis(_shifted_copies(x, axis, taps, dilation, count, stride), axis, tap_axis)
    return jnp.moveaxis(_shifted_copies(x, axis, count, stride, taps, dilation), axis + 1, tap_axis)


def _shifted_copies(x: jax.Array, axis: int, copies: int, shift: int, count: int, step: int) -> jax.Array:
    """`x[i·shift + j·step]` along new axes (i, j): copies of x end to end, read back in rows longer by `shift`."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    tiled = jnp.broadcast_to(jnp.expand_dims(x, axis), (*before, copies, length, *after))
    widths = [(0, copies * shift if i == axis else 0) for i in range(x.ndim)]
    rows = jnp.pad(lax.collapse(tiled, axis, axis + 2), widths).reshape(*before, copies, length + shift, *after)
    return lax.slice_in_dim(rows, 0, (count - 1) * step + 1, step, axis + 1)
