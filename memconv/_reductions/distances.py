"""The distance between each window and each filter."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from memconv._chunking import map_windows
from memconv._contraction.backend import Backend
from memconv._contraction.convolve import Convolution
from memconv._contraction.folding import fold_positions
from memconv._contraction.metrics import root
from memconv._contraction.sums import Fold, Operands, State, Sum, summing_dtype
from memconv._patches import patches
from memconv._reductions.normalization import standardized, window_statistics, z_normalized
from memconv._window import Window

# Elements in the largest array that a block makes, and the most taps of a normalised window that is written out.
_BLOCK, _SHORT_WINDOW = 2**20, 128


def channels_as_groups(window: Window, kernel: jax.Array) -> tuple[Window, jax.Array]:
    """The layer in which every channel is a group with its own filters, ordered (group, channel, filter)."""
    *shape, channels, features = kernel.shape
    kernel = kernel.reshape(*shape, channels, window.groups, features // window.groups).swapaxes(-3, -2)
    # XLA can take minutes to fuse this reordering with a normalisation.
    kernel = lax.optimization_barrier(kernel.reshape(*shape, 1, -1))
    return dataclasses.replace(window, groups=window.groups * channels), kernel


def by_channel(y: jax.Array, groups: int, channels: int) -> jax.Array:
    """A result of that layer as `(..., channels, F)`."""
    y = y.reshape(*y.shape[:-1], groups, channels, y.shape[-1] // groups // channels).swapaxes(-3, -2)
    return lax.collapse(y, -2)


@dataclasses.dataclass(frozen=True)
class Distance:
    """Σ term(x, kernel), or its square root, optionally between z-normalised windows and filters."""

    term: Callable[..., jax.Array]
    rooted: bool
    normalize: bool
    backend: Backend

    @property
    def plain(self) -> bool:
        return self.backend.implementation == "reference"

    def filters(self, kernel: jax.Array) -> jax.Array:
        """`kernel` as the other methods take it."""
        if not self.normalize:
            return kernel
        return z_normalized(kernel.reshape(-1, *kernel.shape[-2:]), 0).reshape(kernel.shape)

    def finish(self, sums: jax.Array) -> jax.Array:
        return root(sums) if self.rooted else sums

    def _normalizing_term(self, x: jax.Array, t: jax.Array, *statistics: jax.Array) -> jax.Array:
        return self.term(standardized(x, *statistics), t)

    def _writes_windows(self, window: Window) -> bool:
        return self.normalize and (self.plain or window.taps <= _SHORT_WINDOW)

    def __call__(self, window: Window, x: jax.Array, filters: jax.Array, dtype: jnp.dtype) -> jax.Array:
        """`(N, *positions, F)`. With `normalize`, its temporaries are several times that size: see `in_blocks`."""
        channels, features = filters.shape[-2:]
        if self._writes_windows(window):
            x = lax.collapse(z_normalized(patches(x, window), -2), window.rank + 1)
            filters = filters.reshape(*(1,) * window.rank, -1, features)
            window = Window.of(x.shape, filters.shape, feature_group_count=window.groups)
        elif self.normalize:
            statistics = [
                jnp.repeat(a, features // window.groups, -1) for a in window_statistics(x, window, self.backend)
            ]
            each, filters = channels_as_groups(window, filters)
            layer = Convolution(self._normalizing_term, each, self.backend, summing_dtype(x, filters))
            sums = by_channel(layer(x, filters, outputs=statistics), window.groups, channels).sum(-2)
            return self.finish(sums).astype(dtype)
        return Convolution(self.term, window, self.backend, dtype, rooted=self.rooted)(x, filters)

    def in_blocks(
        self,
        fn: Callable[..., Any],
        window: Window,
        x: jax.Array,
        filters: jax.Array,
        counts: jax.Array,
        each: Any = (),
    ) -> Any:
        """`fn(distances, valid, each)` of each block, as `map_windows` returns it. `x` is padded already.

        The distances are `(examples, positions, F)` in float32 or wider, and `valid` broadcasts to them.
        """

        def block(part: Window, x: jax.Array, counts: jax.Array, each: Any) -> Any:
            distances = lax.collapse(self(part, x, filters, summing_dtype(x, filters)), 1, -1)
            index = lax.broadcasted_iota(jnp.int32, (1, distances.shape[1], 1), 1)
            return fn(distances, index < counts[:, None, None] * math.prod(part.output_shape[1:]), each)

        if self.plain:
            return jax.tree.map(lambda a: a[:, None], block(window, x, counts, each))
        width = filters.shape[-1]
        if self.normalize:
            width = max(width, x.shape[-1] * window.taps) if self._writes_windows(window) else 4 * filters[0].size
        return map_windows(block, window, x, counts, each, _BLOCK // width)

    def job(self, window: Window, x: jax.Array, filters: jax.Array) -> tuple[Sum, Operands]:
        """The distances as a `Fold` takes them."""
        operands = Operands((x,), (filters,))
        if self.normalize:  # The barrier keeps the fold's copies from being made while the statistics are.
            operands = lax.optimization_barrier(operands._replace(outputs=window_statistics(x, window, self.backend)))
        term = self._normalizing_term if self.normalize else self.term
        layer = Convolution(term, window, self.backend, summing_dtype(x, filters), rooted=self.rooted)
        return layer.job(operands), operands

    def fold(
        self, fold: Fold, window: Window, x: jax.Array, filters: jax.Array, counts: jax.Array, rate: Any = 0
    ) -> State:
        """`fold` of the distances at the first `counts` rows of each example. It has no gradient."""
        x, filters, dtype = *lax.stop_gradient((x, filters)), summing_dtype(x, filters)
        if self.plain:
            distances, valid = self.in_blocks(lambda *arrays: arrays[:2], window, x, filters, counts)
            lifted = fold.lift(distances, lax.broadcasted_iota(jnp.int32, distances.shape, 2))
            states = tuple(jnp.where(valid, *pair)[:, 0] for pair in zip(lifted, fold.start, strict=True))
            return fold.reduce(lax.stop_gradient(jnp.asarray(rate, dtype)), states, 1)
        job, operands = self.job(window, x, filters)
        return fold_positions(fold, job, operands, counts * math.prod(window.output_shape[1:]), rate, self.backend)

    def between(self, windows: jax.Array, filters: jax.Array) -> jax.Array:
        """The distance from each filter to its own window; both end in `(taps, C, F)`."""
        windows = z_normalized(windows, 1) if self.normalize else windows
        return self.finish(self.term(windows, filters.astype(windows.dtype)).sum((1, 2)))
