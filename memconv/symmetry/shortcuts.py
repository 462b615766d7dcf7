"""Products with a tied weight that take less arithmetic than expanding it."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from memconv.symmetry.base import Shape
from memconv.symmetry.structured import Circulant, Mirror, Toeplitz, Transpose, unfold

Product = Callable[[jax.Array, jax.Array], jax.Array]

_FFT_FROM = 128  # Rows and columns. Below that, the calls cost more than the arithmetic.
# Measured on a CPU, in multiply-adds of a matrix product: a point of a transform, and an entry of an expansion.
_FFT_COST, _EXPANSION_COST = 200, 80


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


def block_product(product: Product, x: jax.Array, free: jax.Array, symmetry: Transpose) -> jax.Array:
    """`x @ W` block by block, which spares writing `W` and transposing its off-diagonal half."""
    a, b, d = symmetry.blocks(free)
    top, bottom = jnp.split(x, [len(a)], -1)
    return jnp.concatenate([product(top, a) + product(bottom, b.T), product(top, b) + product(bottom, d)], -1)


def _fast_length(least: int) -> int:
    """The first length from `least` on that is a power of two times 1, 3 or 5."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5))


def _fft_length(symmetry: Circulant | Toeplitz, shape: Shape) -> int:
    """A circulant matrix wraps by itself, but one of an awkward size is faster padded, like a Toeplitz one."""
    rows, columns = shape
    wraps = isinstance(symmetry, Circulant) and _fast_length(columns) == columns
    return columns if wraps else _fast_length(rows + columns - 1)


def fft_pays(x: jax.Array, symmetry: Circulant | Toeplitz, shape: Shape) -> bool:
    if len(shape) != 2 or min(shape) < _FFT_FROM or jnp.iscomplexobj(x):
        return False
    batch = math.prod(x.shape[:-1])
    return _FFT_COST * _fft_length(symmetry, shape) * (batch + 1) < math.prod(shape) * (batch + _EXPANSION_COST)


def fft_product(x: jax.Array, free: jax.Array, symmetry: Circulant | Toeplitz, shape: Shape) -> jax.Array:
    """`x @ W`, as a circular convolution of `x` with the values of `W`'s diagonals."""
    length, (rows, columns) = _fft_length(symmetry, shape), shape
    backwards = jnp.flip(symmetry.diagonals(free))
    kernel, start = (backwards[rows - 1 :], 0) if length == columns else (backwards, rows - 1)
    spectrum = jnp.fft.rfft(x, length) * lax.broadcast_to_rank(jnp.fft.rfft(kernel, length), x.ndim)
    return jnp.fft.irfft(spectrum, length)[..., start : start + columns]
