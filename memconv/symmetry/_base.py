"""What a symmetry is, and the checks that all of them share."""

import abc
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from memconv._names import EXPANDED_WEIGHT
from memconv._window import is_integer
from memconv.symmetry._sealed import sealed_call

Shape = tuple[int, ...]


@runtime_checkable
class Symmetry(Protocol):
    """Any object with these two methods. It need not inherit from this class."""

    def free_shape(self, shape: Shape) -> Shape:
        """The shape of the stored values, for a full weight of `shape`."""

    def expand(self, free: jax.Array, shape: Shape) -> jax.Array:
        """The full weight of `shape`, as a differentiable function of `free`."""


def checked_symmetry(symmetry: Any) -> Symmetry:
    if isinstance(symmetry, type) or not isinstance(symmetry, Symmetry):
        raise TypeError(
            "symmetry must be an instance with the methods free_shape(shape) and expand(free, shape), "
            f"such as Mirror((0, 1)) or Transpose(), got symmetry={symmetry!r}"
        )
    return symmetry


def group_size(symmetry: Symmetry) -> int:
    """How many consecutive output channels are copies of one feature: 4 for `P4`, 8 for `P4M`, otherwise 1.

    A symmetry of your own declares it with an attribute `group_size`.

    >>> from memconv.symmetry import P4M, Transpose
    >>> group_size(P4M(lift=True)), group_size(Transpose())
    (8, 1)
    """
    return getattr(checked_symmetry(symmetry), "group_size", 1)


def as_array(name: str, value: Any) -> jax.Array:
    """`value` as an array. Outside `jit`, `jnp.asarray` would copy one that is differentiated, and keep the copy."""
    try:
        return value if isinstance(value, jax.Array) else jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers, got {name}={value!r:.200}") from error


def checked_free(symmetry: Symmetry, free: ArrayLike, shape: Shape) -> jax.Array:
    free, expected = as_array("free", free), tuple(checked_symmetry(symmetry).free_shape(shape))
    if free.shape != expected:
        raise ValueError(
            f"free must have shape {expected} for {symmetry!r} and a full weight of shape {shape}, "
            f"got free.shape={free.shape}"
        )
    return free


def widened(values: jax.Array) -> jax.Array:
    """Half precision as float32, for sums. Any other type is left as it is."""
    is_half = jnp.issubdtype(values.dtype, jnp.floating) and values.dtype.itemsize < 4
    return values.astype(jnp.float32) if is_half else values


class BuiltIn(abc.ABC):
    """The public methods of the built-in symmetries. A subclass writes the two private ones."""

    def free_shape(self, shape: Sequence[int]) -> Shape:
        """The shape of the stored values, for a full weight of `shape`. Raises if that shape cannot be tied."""
        if not isinstance(shape, Sequence) or not shape or not all(is_integer(n) and n >= 1 for n in shape):
            raise ValueError(f"shape must be a sequence of positive integers, got shape={shape!r}")
        return self._free_shape(tuple(shape))

    def expand(self, free: ArrayLike, shape: Sequence[int]) -> jax.Array:
        """The full weight of `shape`, in `free`'s type. The gradients of tied entries are summed in float32."""

        def expansion(free: jax.Array) -> jax.Array:
            return checkpoint_name(self._expand(widened(free), tuple(shape)).astype(free.dtype), EXPANDED_WEIGHT)

        return sealed_call(expansion, checked_free(self, free, shape))  # type: ignore[arg-type]

    def _cannot_tie(self, shape: Shape, need: str) -> ValueError:
        return ValueError(f"{self!r} cannot tie a weight of shape={shape}: it needs {need}")

    @abc.abstractmethod
    def _free_shape(self, shape: Shape) -> Shape: ...

    @abc.abstractmethod
    def _expand(self, free: jax.Array, shape: Shape) -> jax.Array: ...
