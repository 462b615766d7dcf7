"""Filter banks of group convolutions (Cohen and Welling, Group Equivariant Convolutional Networks, 2016)."""

import dataclasses
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from memconv._checks import flag, one_of
from memconv._window import positive_integer
from memconv.symmetry._base import BuiltIn, Shape, as_array

_TURNS = 4


@dataclasses.dataclass(frozen=True)
class _GroupBank(BuiltIn):
    lift: bool = False
    group_size: ClassVar[int]

    def __post_init__(self) -> None:
        flag("lift", self.lift)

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
        # (k, k, channels, flip, half turn, quarter turn, features). A lifting filter has one input element.
        elements = (1, 1, 1) if self.lift else (self.group_size // _TURNS, 2, 2)
        bank = free.reshape(*shape[:2], -1, *elements, free.shape[-1], 1)
        # Each step doubles the bank. Three steps compile several times faster than eight copies made one by one.
        bank = jnp.concatenate([bank, jnp.rot90(bank if self.lift else _elements_turned(bank))], -1)
        bank = jnp.concatenate([bank, jnp.flip(bank, (0, 1, 4))], -1)
        if self.group_size > _TURNS:
            bank = jnp.concatenate([bank, jnp.flip(bank, (1, 3))], -1)
        return bank.reshape(shape)


def _elements_turned(filters: jax.Array) -> jax.Array:
    """A quarter turn moves the unflipped input elements one place forward, and the flipped ones one back."""
    swapped = jnp.flip(filters, 5)
    flip, quarter = (lax.broadcasted_iota(jnp.int32, filters.shape, axis) for axis in (3, 5))
    return jnp.where(flip == quarter, jnp.flip(swapped, 4), swapped)


@jax.tree_util.register_static
class P4(_GroupBank):
    """A bank of the 4 quarter-turns of each free filter. `free` is `(k, k, channels, features // 4)`.

    Channel `4·f + r` holds free filter `f`, turned `r` times counterclockwise, as by `jnp.rot90(filter, r)`.

    Args:
        lift: True for an input with no group axis, such as an image. Otherwise the input's channels are ordered
            (feature, group element), as the output's are.

    >>> corner = jnp.array([[1, 0], [0, 0]]).reshape(2, 2, 1, 1)
    >>> P4(lift=True).expand(corner, (2, 2, 1, 4))[:, :, 0, 1].tolist()
    [[0, 0], [1, 0]]
    """

    group_size = 4


@jax.tree_util.register_static
class P4M(_GroupBank):
    """As `P4`, with the left-right flip of each turn too. `free` is `(k, k, channels, features // 8)`.

    Channel `8·f + 4·m + r` holds free filter `f`, first turned `r` times counterclockwise and then, if `m` is 1,
    flipped left to right. So elements 0 to 3 are `P4`'s, and element `4 + r` is `jnp.fliplr(jnp.rot90(filter, r))`.

    Args:
        lift: as in `P4`.

    >>> corner = jnp.array([[1, 0], [0, 0]]).reshape(2, 2, 1, 1)
    >>> P4M(lift=True).expand(corner, (2, 2, 1, 8))[:, :, 0, 5].tolist()
    [[0, 0], [0, 1]]
    """

    group_size = 8


def split_group_axis(x: jax.Array, group_size: int) -> jax.Array:
    """`(..., features × group_size)` as `(..., features, group_size)`."""
    size = positive_integer("group_size", group_size)
    if x.ndim == 0 or x.shape[-1] % size:
        raise ValueError(f"x must have a multiple of group_size={size} channels, got x.shape={x.shape}")
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def group_pool(x: ArrayLike, group_size: int, *, reduce: Literal["max", "mean"] = "max") -> jax.Array:
    """The `"max"` or `"mean"` of each feature over the group: `(..., features × group_size)` to `(..., features)`.

    The result turns with the image, and its channels no longer permute.

    Args:
        x: a group convolution's output, with channels ordered (feature, group element).
        group_size: 4 after a `P4` layer, and 8 after `P4M`.
        reduce: what to take over the group.

    >>> group_pool(jnp.arange(8.0), P4.group_size).tolist()
    [3.0, 7.0]
    """
    one_of("reduce", reduce, ("max", "mean"))
    grouped = split_group_axis(as_array("x", x), group_size)
    return grouped.max(-1) if reduce == "max" else grouped.mean(-1)
