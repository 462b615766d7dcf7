"""Working with what an initialiser returns: an array, or one with the partitioning that either Flax API adds."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from memconv import initializers


def map_initial(fn: Callable[..., jax.Array], first: Any, *others: Any) -> Any:
    """`fn` of the arrays, with the annotations of the first."""
    if isinstance(first, nnx.VariableMetadata):
        return dataclasses.replace(first, raw_value=fn(*(value.raw_value for value in (first, *others))))
    return jax.tree.map(fn, first, *others)


def is_from_data(init: Any) -> bool:
    """Whether `init` is one of `memconv.initializers`, which give values in the input's units."""
    return getattr(init, "__module__", None) == initializers.__name__
