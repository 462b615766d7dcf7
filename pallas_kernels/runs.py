"""Cutting positions into runs that lie side by side in a flattened array, so that a tile's rows are one slice."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from pallas_kernels.geometry import Shape, fitted, offset_of, pitches


@dataclasses.dataclass(frozen=True)
class Runs:
    """The batch and spatial axes are flattened in `order`; the first `outer` of them number the runs.

    The array that is read has margins for the taps. A run over several axes passes through those too, and the
    results there are dropped.
    """

    order: Shape
    outer: int
    wanted: Shape  # The results' axes, in `order`.
    stored: Shape  # The same with margins.

    @classmethod
    def ways(cls, wanted: Shape, stored: Shape) -> list["Runs"]:
        """Batch first suits long series and small batches; batch last makes long runs out of small images."""
        orders = (tuple(range(len(wanted))), (*range(1, len(wanted)), 0))
        return [
            cls(order, outer, tuple(wanted[i] for i in order), tuple(stored[i] for i in order))
            for order in orders
            for outer in reversed(range(len(order)))
        ]

    @property
    def count(self) -> int:
        return math.prod(self.wanted[: self.outer])

    @property
    def length(self) -> int:
        return math.prod(self._covered[self.outer :])

    @property
    def _covered(self) -> Shape:
        return self.wanted[: self.outer + 1] + self.stored[self.outer + 1 :]

    @property
    def along_batch(self) -> bool:
        """Whether each run is the batch at one position. The results then keep the batch as their leading axis."""
        return self.order[self.outer :] == (0,)

    def in_place(self, height: int) -> bool:
        """Whether tiles of `height` rows can use the results' own layout, so that nothing is copied."""
        return (self.along_batch or (self.order[0] == 0 and self._covered == self.wanted)) and self.length >= height

    @property
    def spatial_pitches(self) -> Shape:
        return tuple(pitches(self.stored)[self.order.index(axis)] for axis in range(1, len(self.order)))

    def start(self, run: jax.Array) -> jax.Array:
        return offset_of(run, self.wanted[: self.outer], pitches(self.stored)[: self.outer])

    @property
    def last_start(self) -> int:
        return sum((n - 1) * pitch for n, pitch in zip(self.wanted[: self.outer], pitches(self.stored), strict=False))

    def index(self, run: object, rows: object) -> tuple[object, object]:
        """The two middle entries of an index into, or of the shape of, what `cut` returns."""
        return (rows, run) if self.along_batch else (run, rows)

    @property
    def _axes(self) -> list[int]:
        return [1 + axis for axis in (sorted(self.order) if self.along_batch else self.order)]

    def _shape(self, positions: Shape, like: jax.Array) -> Shape:
        positions = (positions[-1], *positions[:-1]) if self.along_batch else positions
        return (like.shape[0], *positions, *like.shape[-2:])

    def cut(self, a: jax.Array) -> jax.Array:
        """`(phases, N, *spatial, groups, columns)` with its positions as the two axes of `index`."""
        a = fitted(a.transpose(0, *self._axes, -2, -1), self._shape(self._covered, a))
        return a.reshape(self._shape((self.count, self.length), a))

    def join(self, a: jax.Array) -> jax.Array:
        """The inverse of `cut`. Rows past the end of a run are dropped."""
        a = fitted(a, self._shape((self.count, self.length), a)).reshape(self._shape(self._covered, a))
        return jnp.moveaxis(fitted(a, self._shape(self.wanted, a)), range(1, a.ndim - 2), self._axes)
