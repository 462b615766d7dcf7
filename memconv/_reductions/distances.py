"""The distance between each window and each filter."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from memconv._contraction.backend import Backend
from memconv._contraction.convolve import Convolution
from memconv._contraction.metrics import Metric, root
from memconv._contraction.sums import summing_dtype
from memconv._hints import cotangent_written, written
from memconv._patches import patches
from memconv._window import Window

# Elements in the largest array that a piece makes.
_CPU_PIECE, _ACCELERATOR_PIECE = 2**20, 2**21
_SHORT_WINDOW, _FEWEST_LANES = 32, 32


@dataclasses.dataclass(frozen=True)
class Distance:
    """Σ metric(x − kernel), or its square root, optionally between z-normalised windows and filters."""

    metric: Metric
    rooted: bool
    normalize: bool
    backend: Backend
    for_cpu: bool

    @property
    def plain(self) -> bool:
        return self.backend.implementation == "reference"

    def filters(self, kernel: jax.Array) -> jax.Array:
        """`kernel` as `grouped_sums` and `between` take it."""
        if not self.normalize:
            return kernel
        return z_normalized(kernel.reshape(-1, *kernel.shape[-2:]), 0).reshape(kernel.shape)

    def grouped_sums(self, window: Window, x: jax.Array, filters: jax.Array, read_once: bool) -> jax.Array:
        """The distances before the root, in float32 or wider: `(N, positions, 1, F)`, or with F split into groups.

        If one elementwise loop reads those of short windows, a CPU computes them inside it and never writes them.
        That loop stays vectorised only if it has the same axes as theirs, and ends before they are reshaped.
        """
        wide = filters.shape[-1] // window.groups >= _FEWEST_LANES
        fusable = read_once and wide and self.for_cpu and not self.normalize
        sums = dataclasses.replace(self, rooted=False)(window, x, filters, summing_dtype(x, filters), fusable)
        groups = window.groups if fusable else 1
        sums = sums.reshape(len(x), math.prod(window.output_shape), groups, sums.shape[-1] // groups)
        return cotangent_written(sums) if fusable else sums

    def __call__(
        self, window: Window, x: jax.Array, filters: jax.Array, dtype: jnp.dtype, fusable: bool = False
    ) -> jax.Array:
        """`(N, *positions, F)`. With `normalize`, this writes out every window of `x`."""
        if self.normalize:
            x = _normalized_windows(x, window)
            filters = filters.reshape(*(1,) * window.rank, -1, filters.shape[-1])
            window = Window.of(x.shape, filters.shape, feature_group_count=window.groups)
        return Convolution(self.metric, window, self.backend, dtype, self.rooted, fusable)(x, filters)

    def finish(self, sums: jax.Array) -> jax.Array:
        return root(sums) if self.rooted else sums

    def between(self, windows: jax.Array, filters: jax.Array) -> jax.Array:
        """The distance from each filter to its own window; `windows` is `(N, taps, C, F)`."""
        windows = windows.astype(summing_dtype(windows, filters))
        windows = z_normalized(windows, 1) if self.normalize else windows
        filters = filters.reshape(1, *windows.shape[1:]).astype(windows.dtype)
        return self.finish(self.metric.value(windows - filters).sum((1, 2)))

    def piece_positions(self, window: Window, filters: jax.Array) -> int:
        """How many positions to take at a time, where the distances or the windows must not be held whole."""
        width = max(filters.shape[-1], window.groups * math.prod(filters.shape[:-1]) if self.normalize else 1)
        return (_CPU_PIECE if self.for_cpu else _ACCELERATOR_PIECE) // width

    def needs_pieces(self, filters: jax.Array) -> bool:
        """Whether to compute even an unreduced map in pieces, each again in the backward pass. Normalised windows
        are written out. A root's gradient is as large as the map, and a CPU recomputes short windows for less."""
        short = math.prod(filters.shape[:-1]) <= _SHORT_WINDOW
        return not self.plain and (self.normalize or (self.rooted and self.for_cpu and short))


def _normalized_windows(x: jax.Array, window: Window) -> jax.Array:
    """`(N, *positions, groups × taps × channels)`. XLA reduces several times faster with a long axis after the taps."""
    windows = jnp.moveaxis(patches(x, window), -2, 1)
    windows = written(z_normalized(lax.collapse(written(windows), 2), 1)).reshape(windows.shape)
    return lax.collapse(jnp.moveaxis(windows, 1, -2), window.rank + 1)


def z_normalized(a: jax.Array, axis: int) -> jax.Array:
    """Mean 0 and population deviation 1 along `axis`; zeros where `a` is constant along it."""
    a, axis = a.astype(summing_dtype(a)), axis % a.ndim
    # Neither shift nor scale changes the result. The shift is exact on data far from zero, where a mean is not, and
    # leaves exact zeros of a constant; after the scale, no square overflows or vanishes.
    a = a - lax.stop_gradient(lax.index_in_dim(a, 0, axis))
    largest = lax.stop_gradient(jnp.abs(a).max(axis, keepdims=True))
    constant = largest == 0
    a = a / jnp.where(constant, 1, largest)
    a = a - a.mean(axis, keepdims=True)
    return a * jnp.where(constant, 0, lax.rsqrt(jnp.where(constant, 1, (a * a).mean(axis, keepdims=True))))
