"""Filter banks of group convolutions (Cohen and Welling, Group Equivariant Convolutional Networks, 2016).

Channels are ordered (feature, group element). Element `4·m + r` turns an image `r` times by `jnp.rot90`, and then,
if `m` is 1, flips it left to right.
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from memconv.symmetry.base import BuiltIn, Shape
from memconv.window import positive_integer

_TURNS = 4


@dataclasses.dataclass(frozen=True)
class _GroupBank(BuiltIn):
    lift: bool = False
    group_size: ClassVar[int]

    def __post_init__(self) -> None:
        if not isinstance(self.lift, bool):
            raise TypeError(f"lift must be True or False, got lift={self.lift!r}")

    def _free_shape(self, shape: Shape) -> Shape:
        if len(shape) != 4 or shape[0] != shape[1]:
            raise self._cannot_tie(shape, "a square 2-D kernel, (k, k, channels, features)")
        if shape[3] % self.group_size:
            raise self._cannot_tie(shape, f"features that are a multiple of {self.group_size}")
        if not self.lift and shape[2] % self.group_size:
            raise self._cannot_tie(
                shape, f"channels that are a multiple of {self.group_size}, or lift=True if the input has no group axis"
            )
        return (*shape[:3], shape[3] // self.group_size)

    def _expand(self, free: jax.Array, shape: Shape) -> jax.Array:
        # (k, k, channels, flip, turn, features). A lifting filter has one input element, which nothing permutes.
        elements = (1, 1) if self.lift else (self.group_size // _TURNS, _TURNS)
        filters = free.reshape(*shape[:2], -1, *elements, free.shape[-1])
        bank = [_turned(filters, turns) for turns in range(_TURNS)]
        if self.group_size > _TURNS:
            bank += [jnp.flip(turned, (1, 3)) for turned in bank]
        return jnp.stack(bank, -1).reshape(shape)


def _turned(filters: jax.Array, turns: int) -> jax.Array:
    """A turn moves the unflipped input elements forward, and the flipped ones back."""
    halves = [jnp.roll(half, turns * (-1) ** flip, axis=3) for flip, half in enumerate(jnp.unstack(filters, axis=3))]
    return jnp.rot90(jnp.stack(halves, axis=3), turns)


@jax.tree_util.register_static
class P4(_GroupBank):
    """A bank of the 4 quarter-turns of each free filter. `free` is `(k, k, channels, features // 4)`.

    `lift=True` is for an input with no group axis, such as an image. Otherwise the input's channels are ordered
    (feature, group element), as the output's are.
    """

    group_size = 4


@jax.tree_util.register_static
class P4M(_GroupBank):
    """As `P4`, with the left-right flip of each turn too. `free` is `(k, k, channels, features // 8)`."""

    group_size = 8


def split_group_axis(x: jax.Array, group_size: int) -> jax.Array:
    """`(..., features × group_size)` as `(..., features, group_size)`."""
    size = positive_integer("group_size", group_size)
    if x.ndim == 0 or x.shape[-1] % size:
        raise ValueError(f"x must have a multiple of group_size={size} channels, got x.shape={x.shape}")
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def group_pool(x: ArrayLike, group_size: int, *, reduce: str = "max") -> jax.Array:
    """The `"max"` or `"mean"` of each feature over the group: `(..., features × group_size)` to `(..., features)`.

    `group_size` is 4 after a `P4` layer and 8 after `P4M`. The result turns with the image, and its channels no
    longer permute.

    >>> group_pool(jnp.arange(8.0), P4.group_size).tolist()
    [3.0, 7.0]
    """
    if reduce not in ("max", "mean"):
        raise ValueError(f"reduce must be 'max' or 'mean', got reduce={reduce!r}")
    grouped = split_group_axis(jnp.asarray(x), group_size)
    return grouped.max(-1) if reduce == "max" else grouped.mean(-1)
