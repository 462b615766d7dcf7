"""Symmetries of a matrix's layout. They expand by flips, slices and reshapes, so their gradients need no scatter."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from memconv._window import is_integer
from memconv.symmetry._base import BuiltIn, Shape


def unfold(half: jax.Array, axis: int, size: int) -> jax.Array:
    """`half` followed by its mirror image, `size` long in all. An odd size has its middle entry once."""
    return jnp.concatenate([half, jnp.flip(lax.slice_in_dim(half, 0, size // 2, axis=axis), axis)], axis)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Mirror(BuiltIn):
    """Ties entry `i` to entry `n−1−i` along each of `axes`. `free` is the leading corner, `⌈n/2⌉` long on those axes.

    `Mirror((0, 1))` keeps a quarter of a matrix. On a 2-D kernel, `Mirror(1)` makes each filter equal to its
    left-right flip.

    Args:
        axes: the mirrored axes of the full weight. Negative ones count from the end.

    >>> Mirror(0).expand(jnp.array([1, 2, 3]), (5,)).tolist()
    [1, 2, 3, 2, 1]
    """

    axes: int | Sequence[int]

    def __post_init__(self) -> None:
        axes: Any = self.axes if isinstance(self.axes, Sequence) else (self.axes,)
        if not axes or not all(map(is_integer, axes)):
            raise ValueError(f"axes must be an integer or a non-empty sequence of integers, got axes={self.axes!r}")
        object.__setattr__(self, "axes", tuple(map(int, axes)))

    def axes_of(self, shape: Shape) -> list[int]:
        """The mirrored axes of a weight of `shape`, counted from 0."""
        given: Any = self.axes
        axes = {axis % len(shape) for axis in given if -len(shape) <= axis < len(shape)}
        if len(axes) != len(given):
            raise self._cannot_tie(shape, f"distinct axes from {-len(shape)} to {len(shape) - 1}")
        return sorted(axes)

    def _free_shape(self, shape: Shape) -> Shape:
        axes = self.axes_of(shape)
        return tuple((n + 1) // 2 if axis in axes else n for axis, n in enumerate(shape))

    def _expand(self, free: jax.Array, shape: Shape) -> jax.Array:
        for axis in reversed(self.axes_of(shape)):
            free = unfold(free, axis, shape[axis])
        return free


class _OfMatrices(BuiltIn):
    """Ties the last two axes. A kernel so has one matrix of channels for each tap."""

    def _matrix(self, shape: Shape, *, square: bool) -> tuple[int, int]:
        if len(shape) < 2:
            raise self._cannot_tie(shape, "at least two axes")
        if square and shape[-2] != shape[-1]:
            raise self._cannot_tie(shape, "a square matrix in the last two axes")
        return shape[-2], shape[-1]


def _from_triangle(square: jax.Array, *, lower: bool) -> jax.Array:
    row, column = (lax.broadcasted_iota(jnp.int32, square.shape, square.ndim - back) for back in (2, 1))
    return jnp.where(row >= column if lower else row <= column, square, square.mT)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Transpose(_OfMatrices):
    """`W = Wᵀ` in the last two axes. `free` packs the `n(n+1)/2` values in a `(⌈n/2⌉, 2⌊n/2⌋ + 1)` rectangle.

    With `W = [[A, B], [Bᵀ, D]]` and `A` of size `⌈n/2⌉`, the last `⌊n/2⌋` columns are `B`. The others hold `A` on and
    below their diagonal, and `D`'s upper triangle above it.

    >>> Transpose().expand(jnp.array([[1, 2, 3]]), (2, 2)).tolist()
    [[1, 3], [3, 2]]
    """

    def _free_shape(self, shape: Shape) -> Shape:
        n, _ = self._matrix(shape, square=True)
        return (*shape[:-2], (n + 1) // 2, n // 2 * 2 + 1)

    def blocks(self, free: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """`A`, `B` and `D`."""
        first, second = free.shape[-2], free.shape[-1] // 2
        a = _from_triangle(free[..., :first], lower=True)
        d = _from_triangle(free[..., :second, 1 : second + 1], lower=False)
        return a, free[..., second + 1 :], d

    def _expand(self, free: jax.Array, shape: Shape) -> jax.Array:
        a, b, d = self.blocks(free)
        return jnp.block([[a, b], [b.mT, d]])


def _from_diagonals(values: jax.Array, rows: int, columns: int) -> jax.Array:
    """`W[..., i, j] = values[..., i − j + columns − 1]`.

    Copies of the values, laid end to end and cut into rows one entry longer, start one entry later in each row.
    """
    *lead, count = values.shape
    if rows > columns:  # The copies take rows × count entries.
        return _from_diagonals(jnp.flip(values, -1), columns, rows).mT
    copies = jnp.broadcast_to(values[..., None, :], (*lead, rows + 1, count)).reshape(*lead, -1)
    shifted = copies[..., : rows * (count + 1)].reshape(*lead, rows, count + 1)
    return jnp.flip(shifted[..., :columns], -1)


class _OfDiagonals(_OfMatrices):
    @abc.abstractmethod
    def diagonals(self, free: jax.Array) -> jax.Array:
        """The value of each diagonal, from the top right corner to the bottom left one."""

    def _expand(self, free: jax.Array, shape: Shape) -> jax.Array:
        return _from_diagonals(self.diagonals(free), *shape[-2:])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Toeplitz(_OfDiagonals):
    """Ties each diagonal of the last two axes: `W[i, j] = free[i − j + n − 1]` for `n` columns.

    For `m` rows, `free` is `(*leading, m + n − 1)`.

    >>> Toeplitz().expand(jnp.array([1, 2, 3, 4]), (2, 3)).tolist()
    [[3, 2, 1], [4, 3, 2]]
    """

    def _free_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], sum(self._matrix(shape, square=False)) - 1)

    def diagonals(self, free: jax.Array) -> jax.Array:
        return free


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Circulant(_OfDiagonals):
    """Ties each wrapped diagonal of a square matrix: `W[i, j] = free[(i − j) mod n]`.

    `free` is `(*leading, n)`: the first column of the matrix in the last two axes.

    >>> Circulant().expand(jnp.array([1, 2, 3]), (3, 3)).tolist()
    [[1, 3, 2], [2, 1, 3], [3, 2, 1]]
    """

    def _free_shape(self, shape: Shape) -> Shape:
        self._matrix(shape, square=True)
        return shape[:-1]

    def diagonals(self, free: jax.Array) -> jax.Array:
        return jnp.concatenate([free[..., 1:], free], -1)
