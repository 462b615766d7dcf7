"""Products with a tied weight that take less arithmetic or memory than expanding it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from memconv._sharding import over_batch
from memconv.symmetry._base import Shape, widened
from memconv.symmetry._indexed import LookedUp
from memconv.symmetry._structured import Circulant, Mirror, Toeplitz, Transpose, unfold

Product = Callable[[jax.Array, jax.Array], jax.Array]

_FFT_FROM = 128  # Rows and columns. Below that, the calls cost more than the arithmetic.
# Measured on a CPU, in multiply-adds of a matrix product: a point of a transform, and an entry of an expansion.
_FFT_COST, _EXPANSION_COST = 200, 80
# Entries of a looked-up weight that exist at once: a CPU's cache, and enough to hide a GPU's launches.
_CPU_STRIP, _GPU_STRIP, _FEWEST_COLUMNS = 2**20, 2**24, 128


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


@jax.jit(static_argnames=("product", "shape"))  # Outside `jit`, each call would compile the loop anew.
def strip_product(product: Product, x: jax.Array, free: jax.Array, symmetry: LookedUp, shape: Shape) -> jax.Array:
    """`x @ W`, in a loop over strips of columns."""
    rows, columns = shape
    wide_x = widened(x)  # The loop sums the gradient of `x` in the type in which it receives it.

    def in_strips(entries: int, fewest: int) -> jax.Array:
        count = max(fewest, 1 if symmetry.computes_all_positions else -(-rows * columns // entries))
        width = max(_FEWEST_COLUMNS, -(-columns // count))
        count = -(-columns // width)
        width = -(-columns // count)

        def strip(start: Any) -> jax.Array:
            return product(wide_x.astype(x.dtype), symmetry.columns(free, shape, start, width).astype(x.dtype))

        if count == 1:
            return strip(0)
        # The last strip ends at the last column, so it can overlap the one before.
        starts = jnp.minimum(jnp.arange(count) * width, columns - width)
        strips = lax.map(jax.checkpoint(strip, prevent_cse=False), starts)
        whole = jnp.moveaxis(strips[:-1], 0, -2).reshape(*x.shape[:-1], (count - 1) * width)
        return jnp.concatenate([whole, strips[-1, ..., count * width - columns :]], -1)

    # A CPU's scheduler ignores barriers, and only a loop keeps it from computing all layers' positions at the start.
    return lax.platform_dependent(cpu=lambda: in_strips(_CPU_STRIP, 2), default=lambda: in_strips(_GPU_STRIP, 1))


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
    batch = 1 if jax.export.is_symbolic_dim(batch) else batch  # Only the speed rests on it.
    return _FFT_COST * _fft_length(symmetry, shape) * (batch + 1) < math.prod(shape) * (batch + _EXPANSION_COST)


def fft_product(x: jax.Array, free: jax.Array, symmetry: Circulant | Toeplitz, shape: Shape) -> jax.Array:
    """`x @ W`, as a circular convolution of `x` with the values of `W`'s diagonals."""
    length, (rows, columns) = _fft_length(symmetry, shape), shape
    backwards = jnp.flip(symmetry.diagonals(free))
    kernel, start = (backwards[rows - 1 :], 0) if length == columns else (backwards, rows - 1)

    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        spectrum = jnp.fft.rfft(x, length) * jnp.fft.rfft(kernel, length)[None]
        return jnp.fft.irfft(spectrum, length)[:, start : start + columns]

    return over_batch(convolve, x.ndim - 1, [x], [kernel])  # jax 0.11.2 gathers a sharded batch for an FFT.
