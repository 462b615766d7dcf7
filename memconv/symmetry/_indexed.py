"""Symmetries with no structure: each entry of the weight names its position in `free`."""

import abc
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from memconv._window import is_integer, positive_integer
from memconv.symmetry._base import BuiltIn, Shape

_MAX_SIZE = 2**31 - 1


def _checked_size(size: Any) -> int:
    if positive_integer("size", size) > _MAX_SIZE:
        raise ValueError(f"size must be at most {_MAX_SIZE}, got size={size}")
    return int(size)


def _coordinates(shape: Shape, after: Any) -> list[jax.Array]:
    """One int32 array of `shape` for each axis, which XLA takes to be unknown until `after` is.

    Otherwise it would compute an index once, and hold it from the forward pass to the backward one.
    """
    _, origin = lax.optimization_barrier((lax.stop_gradient(after), jnp.int32(0)))
    return [lax.broadcasted_iota(jnp.int32, shape, axis) + origin for axis in range(len(shape))]


@jax.jit
def _unfused_on_cpu(positions: jax.Array) -> jax.Array:
    """A CPU computes positions in vectors only apart from the gather. A GPU does better with the two fused."""
    return lax.platform_dependent(positions, cpu=lax.optimization_barrier, default=lambda fused: fused)


class LookedUp(BuiltIn):
    """A symmetry that can expand some columns without the others."""

    @property
    def computes_all_positions(self) -> bool:
        """Whether each call of `columns` computes the positions of the whole weight."""
        return False

    @abc.abstractmethod
    def columns(self, free: jax.Array, shape: Shape, start: jax.Array | int, width: int) -> jax.Array:
        """`W[..., start : start + width]`."""

    def _expand(self, free: jax.Array, shape: Shape) -> jax.Array:
        return self.columns(free, shape, 0, shape[-1])


def _scramble(word: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finaliser."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Hashed(LookedUp):
    """Ties entries to `size` buckets by a hash of `seed` and their flat index. No table is stored.

    The hash is the same on every platform and in every release.

    Args:
        size: the number of free values. `free` is `(size,)`.
        seed: from 0 to 2³² − 1. Give each layer its own.

    >>> sorted(set(Hashed(2, seed=1).expand(jnp.array([5, 7]), (4, 4)).ravel().tolist()))
    [5, 7]
    """

    size: int
    seed: int = 0

    def __post_init__(self) -> None:
        _checked_size(self.size)
        if not is_integer(self.seed) or not 0 <= self.seed < 2**32:
            raise ValueError(f"seed must be an integer from 0 to 2**32 - 1, got seed={self.seed!r}")

    def _free_shape(self, shape: Shape) -> Shape:
        if math.prod(shape) > 2**32:
            raise self._cannot_tie(shape, "at most 2**32 entries, past which the hash would repeat")
        return (int(self.size),)

    def columns(self, free: jax.Array, shape: Shape, start: jax.Array | int, width: int) -> jax.Array:
        flat = jnp.uint32(0)
        for coordinate, length in zip(_coordinates((*shape[:-1], width), (free, start)), shape, strict=True):
            flat = flat * np.uint32(length) + coordinate.astype(jnp.uint32)
        word = _scramble((flat + jnp.uint32(start)) * np.uint32(0x9E3779B1) + _scramble(jnp.uint32(self.seed)))
        buckets = _unfused_on_cpu(lax.rem(word, np.uint32(self.size)).astype(jnp.int32))
        return free.at[buckets].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _check_range(low: Any, high: Any, size: int) -> None:
    if isinstance(low, jax.core.Tracer):
        return
    if int(low) < 0 or int(high) >= size:
        raise ValueError(f"index is out of range for size={size}: it runs from {low} to {high}, not 0 to {size - 1}")


def _checked_table(index: Any, size: int) -> jax.Array:
    table = index if isinstance(index, jax.Array) else np.asarray(index)
    if not jnp.issubdtype(table.dtype, jnp.integer) or table.size == 0:
        raise TypeError(
            f"index must be a function or a non-empty table of integers, got dtype {table.dtype}, shape {table.shape}"
        )
    with jax.ensure_compile_time_eval():
        _check_range(table.min(), table.max(), size)
        return jnp.asarray(table)


def _positions(index: Callable[..., Any], coordinates: Sequence[jax.Array]) -> jax.Array:
    positions, shape = jnp.asarray(index(*coordinates)), coordinates[0].shape
    if not jnp.issubdtype(positions.dtype, jnp.integer) or positions.shape not in (shape, ()):
        raise TypeError(
            f"index must return integers of shape {shape}, got dtype {positions.dtype}, shape {positions.shape}"
        )
    return jnp.broadcast_to(positions, shape)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Indexed(LookedUp):
    """`W = free[index]`. `free` is `(size,)`, or `(size, *rest)` if the index leaves out the weight's last axes.

    A position outside `0 … size − 1` raises. In a table that is traced, whose values are not known yet, it gives NaN.

    This is a pytree whose leaf is the table: pass it to a jitted function as an argument, and the table is not
    compiled in.

    Args:
        index: an integer table of the weight's shape, or a function from one index array per axis to positions,
            written in `jax.numpy`. A table or a function of the leading axes alone picks whole rows.
        size: the length of `free`'s first axis.

    >>> Indexed(lambda i, j: abs(i - j), 3).expand(jnp.array([5, 6, 7]), (2, 3)).tolist()
    [[5, 6, 7], [6, 5, 6]]
    >>> Indexed([1, 0, 1], 2).expand(jnp.array([[1, 2], [3, 4]]), (3, 2)).tolist()
    [[3, 4], [1, 2], [3, 4]]
    """

    index: Any
    size: int
    # Whether `index` is callable does not tell: a Flax variable, which can stand in for the table, is too.
    _function: Callable[..., Any] | None = dataclasses.field(default=None, init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", _checked_size(self.size))
        if callable(self.index):
            object.__setattr__(self, "_function", self.index)
        else:
            object.__setattr__(self, "index", _checked_table(self.index, self.size))

    def __repr__(self) -> str:
        function = f"<function {getattr(self.index, '__name__', type(self.index).__name__)}>"
        index = function if self._function else f"<table of shape {getattr(self.index, 'shape', None)}>"
        return f"Indexed(index={index}, size={self.size})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Indexed) and self.index is other.index and self.size == other.size

    def __hash__(self) -> int:
        return hash((id(self.index), self.size))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, int]]:
        if self._function is not None:
            return [], (self._function, self.size)
        return [(jax.tree_util.GetAttrKey("index"), self.index)], (None, self.size)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, int], tables: tuple[Any, ...]) -> "Indexed":
        """Checks nothing: JAX rebuilds pytrees around leaves that are no arrays."""
        function, size = static
        rebuilt = object.__new__(cls)
        vars(rebuilt).update(index=tables[0] if tables else function, size=size, _function=function)
        return rebuilt

    def _rank(self, shape: Shape) -> int:
        """How many leading axes of the weight the index covers."""
        if self._function is None:
            return self.index.ndim
        kinds = [parameter.kind for parameter in inspect.signature(self._function).parameters.values()]
        if inspect.Parameter.VAR_POSITIONAL in kinds:
            return len(shape)
        return min(len(shape), sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds))

    def _free_shape(self, shape: Shape) -> Shape:
        rank = self._rank(shape)
        if not rank or (self._function is None and self.index.shape != shape[:rank]):
            raise self._cannot_tie(shape, "an index table of that shape, or of its leading axes")
        if self._function:
            _check_function(self, shape[:rank])
        return (self.size, *shape[rank:])

    @property
    def computes_all_positions(self) -> bool:
        """A function may read its arguments' shape or other entries, so it always gets the whole weight's."""
        return self._function is not None

    def columns(self, free: jax.Array, shape: Shape, start: jax.Array | int, width: int) -> jax.Array:
        rank = self._rank(shape)
        table = _positions(self.index, _coordinates(shape[:rank], (free, start))) if self._function else self.index
        if rank == len(shape):
            table = lax.dynamic_slice_in_dim(table, start, width, rank - 1)
        else:
            free = lax.dynamic_slice_in_dim(free, start, width, free.ndim - 1)
        positions = _unfused_on_cpu(table)
        if positions.dtype.itemsize < 4:  # Too narrow to be compared with `size`.
            positions = positions.astype(jnp.int32)
        return free.at[positions].get(mode="fill", wrap_negative_indices=False)


def _serialised(static: tuple[Any, int]) -> bytes:
    if static[0] is not None:
        raise TypeError("an Indexed with a function cannot be an argument of an exported function: close over it")
    return str(static[1]).encode()


jax.export.register_pytree_node_serialization(
    Indexed,
    serialized_name="memconv.symmetry.Indexed",
    serialize_auxdata=_serialised,
    deserialize_auxdata=lambda size: (None, int(size)),
)


@functools.lru_cache(maxsize=256)
def _check_function(symmetry: Indexed, shape: Shape) -> None:
    """Runs the index function at once, even under `jit`, unless it reads values that are not known yet."""

    def extremes() -> tuple[jax.Array, jax.Array]:
        positions = _positions(symmetry.index, tuple(jnp.indices(shape, jnp.int32)))
        return positions.min(), positions.max()

    if not any(isinstance(value, jax.core.Tracer) for value in jax.make_jaxpr(extremes)().consts):
        with jax.core.eval_context():
            low, high = jax.jit(extremes)()
        _check_range(low, high, symmetry.size)
