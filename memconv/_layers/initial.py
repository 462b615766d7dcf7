"""Working with what an initialiser returns: an array, or one with the partitioning that either Flax API adds."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen, nnx

from memconv import initializers


def map_initial(fn: Callable[..., jax.Array], first: Any, *others: Any) -> Any:
    """`fn` of the arrays, with the annotations of the first."""
    if isinstance(first, nnx.VariableMetadata):
        return dataclasses.replace(first, raw_value=fn(*(value.raw_value for value in (first, *others))))
    return jax.tree.map(fn, first, *others)


def map_metadata(fn: Callable[..., tuple[Any, ...]], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """An NNX variable's metadata, with `fn` of its mesh axes."""
    names = metadata.get("out_sharding")
    if isinstance(names, jax.NamedSharding):
        return {**metadata, "out_sharding": names.update(spec=jax.P(*fn(names.spec)))}
    if names:
        return {**metadata, "out_sharding": jax.P(*fn(names)) if isinstance(names, jax.P) else fn(names)}
    return dict(metadata)


def map_partitioning(fn: Callable[..., tuple[Any, ...]], value: Any) -> Any:
    """`value`, with `fn` of its mesh axes if it has any."""
    if isinstance(value, nnx.VariableMetadata):
        return dataclasses.replace(value, metadata=map_metadata(fn, value.metadata))
    return dataclasses.replace(value, names=fn(value.names)) if isinstance(value, linen.Partitioned) else value


def is_from_data(init: Any) -> bool:
    """Whether `init` is one of `memconv.initializers`, which give values in the input's units."""
    return getattr(init, "__module__", None) == initializers.__name__
