"""Products with a tied weight that take less arithmetic than expanding it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from memconv.symmetry.base import Shape
from memconv.symmetry.structured import Circulant, Mirror, Toeplitz, unfold

Product = Callable[[jax.Array, jax.Array], jax.Array]

FFT_FROM = 256
"""A circulant or Toeplitz matrix with at least this many rows and columns is applied by FFT."""


def _fold(x: jax.Array) -> jax.Array:
    """Each of the first ⌈n/2⌉ channels plus its mirror image. A middle channel has none."""
    kept = (x.shape[-1] + 1) // 2
    widths = [(0, 0)] * (x.ndim - 1) + [(0, x.shape[-1] % 2)]
    return x[..., :kept] + jnp.pad(jnp.flip(x[..., kept:], -1), widths)


def folded_product(product: Product, x: jax.Array, free: jax.Array, symmetry: Mirror, shape: Shape) -> jax.Array:
    """`product(x, W)`, with mirrored input channels added first, and mirrored output channels computed once."""
    axes, rank = symmetry.axes_of(shape), len(shape)
    for axis in axes:
        if axis < rank - 2:
            free = unfold(free, axis, shape[axis])
    y = product(_fold(x) if rank - 2 in axes else x, free)
    return unfold(y, y.ndim - 1, shape[-1]) if rank - 1 in axes else y


def _fast_length(least: int) -> int:
    """The first length from `least` on that is a power of two times 1, 3 or 5."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5))


def fft_product(x: jax.Array, free: jax.Array, symmetry: Circulant | Toeplitz, shape: Shape) -> jax.Array:
    """`x @ W` as a circular convolution of `x` with `W`'s first row."""
    rows, columns = shape
    if isinstance(symmetry, Circulant):
        length, start, row = columns, 0, jnp.roll(jnp.flip(free), 1)
    else:
        length, start, row = _fast_length(rows + columns - 1), rows - 1, jnp.flip(free)
    spectrum = jnp.fft.rfft(x, length) * jnp.expand_dims(jnp.fft.rfft(row, length), range(x.ndim - 1))
    return jnp.fft.irfft(spectrum, length)[..., start : start + columns]
