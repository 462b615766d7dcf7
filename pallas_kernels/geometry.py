"""A convolution's geometry, as offsets into flat arrays."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Along each axis, tap k of position p reads the input at p·stride + k·dilation − low_pad, or 0 outside it."""

    window: Shape
    input_shape: Shape
    output_shape: Shape
    strides: Shape
    dilation: Shape
    low_pads: Shape
    groups: int

    @property
    def padded_axes(self) -> list[bool]:
        """Along each axis, whether some tap reads outside the input."""
        axes = zip(
            self.window, self.input_shape, self.output_shape, self.strides, self.dilation, self.low_pads, strict=True
        )
        return [low > 0 or (n - 1) * s + (k - 1) * d - low >= size for k, size, n, s, d, low in axes]


def pitches(shape: Sequence[int]) -> Shape:
    """The distance between neighbours along each axis of a flattened array."""
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def digits(index: jax.Array, counts: Sequence[int]) -> list[jax.Array]:
    """A flat index into an array of shape `counts`, as one index for each axis."""
    found = []
    for count in reversed(counts[1:]):
        index, digit = lax.div(index, count), lax.rem(index, count)
        found.append(digit)
    return [index, *reversed(found)]


def weighted(values: Sequence[Any], steps: Sequence[int]) -> Any:
    """Σ value·step."""
    return functools.reduce(operator.add, (value * step for value, step in zip(values, steps, strict=True)))


def flattened(arrays: Sequence[Any]) -> list[Any]:
    """None, which stands for an array of ones, stays."""
    return jax.tree.map(jnp.ravel, list(arrays))


def fitted(a: jax.Array, shape: Sequence[int], low: Sequence[int] | None = None) -> jax.Array:
    """`a`, moved up by `low`, then filled with zeros or cropped to `shape`."""
    widths = [(lo, want - have - lo, 0) for lo, want, have in zip(low or [0] * a.ndim, shape, a.shape, strict=True)]
    return lax.pad(a, jnp.zeros((), a.dtype), widths)


def in_groups(a: jax.Array, groups: int) -> jax.Array:
    """`(..., C)` to `(..., groups, C // groups)`."""
    return a.reshape(*a.shape[:-1], groups, -1)
