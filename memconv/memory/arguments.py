"""Arguments of any kind (arrays, shapes, Flax modules, strings, flags) as JAX's tracers want them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is an array, or the shape and type of one."""
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic)


def split_arrays(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The arrays in `tree`, and a function that rebuilds `tree` around others. Other leaves stay as they are."""
    leaves, structure = jax.tree.flatten(tree)
    others = {index: leaf for index, leaf in enumerate(leaves) if not is_array(leaf)}

    def rebuild(arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        return structure.unflatten(others[i] if i in others else next(given) for i in range(structure.num_leaves))

    return [leaf for leaf in leaves if is_array(leaf)], rebuild


def check_callable(fn: Any) -> None:
    """Refuse a result that was passed in place of its function."""
    if not callable(fn):
        raise TypeError(f"fn must be a function, got a value of type {type(fn).__name__}")
