"""Arrays that a `flax.nnx` layer reads and never learns."""

import weakref
from typing import Any

import jax
from flax import nnx


class Fixed(nnx.Variable):
    """State that is no parameter: it gets no gradient and no optimiser slots, and reaches `jit` as an argument."""

    __slots__ = ("__weakref__",)


_holders: weakref.WeakValueDictionary[int, Fixed] = weakref.WeakValueDictionary()


def _holder(array: jax.Array) -> Fixed:
    """Layers that are given the same array share one variable, and so one copy in a checkpoint or on a device."""
    holder = _holders.get(id(array))
    # A variable belongs to the transform in which it was made.
    if holder is None or holder.get_raw_value() is not array or not holder._can_update:
        holder = _holders[id(array)] = Fixed(array)
    return holder


def hold(tree: Any) -> Any:
    """`tree` as an attribute of a module, with each array in a `Fixed` variable."""
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree)):
        return nnx.static(tree)
    return nnx.data(jax.tree.map(lambda leaf: _holder(leaf) if isinstance(leaf, jax.Array) else leaf, tree))


def held(tree: Any) -> Any:
    """What was given to `hold`, with the variables' present values."""

    def is_fixed(node: Any) -> bool:
        return isinstance(node, Fixed)

    return jax.tree.map(
        lambda node: jax.lax.stop_gradient(node[...]) if is_fixed(node) else node, tree, is_leaf=is_fixed
    )
