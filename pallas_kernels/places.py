"""Where a tile's entries lie in a flattened array, so that a kernel can use each operand as it arrives."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import skeleton
from pallas_kernels.tiles import Tile


@dataclasses.dataclass(frozen=True)
class Places:
    """An index for each row of a tile (`axis` 0), for each column (1), or for each entry (None).

    Attributes:
        parts: scalars and arrays that add up to the index. They stay apart, so that what a loop does not change is
            added ahead of it, and a constant becomes part of the instruction.
        conditions: an entry exists where all these hold. Any other reads as 0, and is not written.
        aligned: how many adjacent columns one instruction may move.
    """

    tile: Tile
    axis: int | None
    parts: tuple[Any, ...]
    conditions: tuple[jax.Array, ...] = ()
    aligned: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tile.shape if self.axis is None else (self.tile.shape[self.axis],)

    @property
    def layout(self) -> Any:
        return skeleton.layout(self.tile, self.axis)

    def moved(self, *offsets: Any, conditions: Sequence[jax.Array] = ()) -> Self:
        return dataclasses.replace(self, parts=(*self.parts, *offsets), conditions=(*self.conditions, *conditions))

    def crossed(self, columns: "Places") -> "Places":
        """These rows at those columns."""
        return Places(
            self.tile,
            None,
            tuple(p.spread(part) for p in (self, columns) for part in p.parts),
            tuple(p.spread(condition) for p in (self, columns) for condition in p.conditions),
            columns.aligned,
        )

    def spread(self, value: Any) -> Any:
        """A value for each of these places, as one for each entry of the tile. A scalar stays."""
        return value if self.axis is None or not jnp.ndim(value) else skeleton.spread(self.tile, value, self.axis)

    def arrays(self) -> tuple[jax.Array, list[jax.Array]]:
        """Whether each entry exists, and the parts of its index, all in `layout`."""

        def whole(value: Any) -> jax.Array:
            return plgpu.layout_cast(jnp.broadcast_to(value, self.shape), self.layout)

        exists = functools.reduce(lax.bitwise_and, map(whole, self.conditions or [True]))
        return exists, [whole(jnp.int32(part)) for part in self.parts]


def numbers(tile: Tile, axis: int, first: Any) -> jax.Array:
    """`first`, `first + 1` and so on, along the tile's rows or columns."""
    return first + plgpu.broadcasted_iota(jnp.int32, (tile.shape[axis],), 0, layout=skeleton.layout(tile, axis))


def rows_from(tile: Tile, first: jax.Array, count: int) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """The numbers of a tile's rows, all below `count`, and the conditions that each is met for the first time.

    The last tile moves back to fit. If it cannot, its last row is repeated.
    """
    if count < tile.shape[0]:
        return jnp.minimum(rows := numbers(tile, 0, 0), count - 1), (rows < count,)
    if count % tile.shape[0]:
        return (rows := numbers(tile, 0, jnp.minimum(first, count - tile.shape[0]))), (rows >= first,)
    return numbers(tile, 0, first), ()


def columns_from(tile: Tile, first: jax.Array, count: int) -> Places:
    """A tile's columns, in an array whose rows start at multiples of `count`."""
    columns = numbers(tile, 1, first)
    conditions = (columns < count,) * (tile.padded_columns(count) > count)
    return Places(tile, 1, (columns,), conditions, 1 if count % tile.vector else tile.vector)


def in_own_groups(columns: Places, per_group: int, pitch: int) -> Places:
    """For columns that run over all groups, where each one's group starts, if groups lie `pitch` apart."""
    return Places(columns.tile, 1, (columns.parts[0] // per_group * pitch,), columns.conditions)


def within(coordinates: Sequence[Any], sizes: Sequence[int], doubtful: Sequence[bool]) -> list[jax.Array]:
    """The conditions that `coordinates` lie in an array of `sizes`, along the axes on which that is in doubt."""
    return [(c >= 0) & (c < size) for c, size, check in zip(coordinates, sizes, doubtful, strict=True) if check]
