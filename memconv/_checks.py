"""Checks and conversions that the layer functions share."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)


def one_of(name: str, value: Any, options: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in options:
        raise ValueError(f"{name} must be one of {tuple(options)}, got {name}={value!r}")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {name}={value!r}")
    return bool(value)


def real_array(name: str, value: Any) -> jax.Array:
    """`value` as an array of integers, booleans, or floats of 16 bits or more."""
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers, got {name}={value!r:.200}") from error
    if not (array.dtype in _FLOATS or jnp.issubdtype(array.dtype, jnp.integer) or array.dtype == jnp.bool_):
        raise TypeError(f"{name} must hold integers or real floats of 16 bits or more, got {name}.dtype={array.dtype}")
    return array


def floating(**values: ArrayLike) -> tuple[jnp.dtype, list[jax.Array]]:
    """The result's type, and each argument in floating point. Floats keep their type, so that no copy is kept."""
    arrays = [real_array(name, value) for name, value in values.items()]
    floats = [a for a in arrays if a.dtype in _FLOATS]
    dtype = jnp.result_type(*floats) if floats else jnp.dtype(jnp.float32)
    exact = jnp.float64 if dtype == jnp.float64 else jnp.float32
    return dtype, [a if a.dtype in _FLOATS else a.astype(exact) for a in arrays]


def known_value(value: Any) -> np.ndarray | None:
    """`value` as a NumPy array, or None if this process cannot read it while tracing."""
    leaves = [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, jax.Array)]
    if any(isinstance(leaf, jax.core.Tracer) or not leaf.is_fully_addressable for leaf in leaves):
        return None
    return np.asarray(value)
