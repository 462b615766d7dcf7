"""Arrays that a `flax.nnx` layer reads and never learns."""

import weakref
from typing import Any

import jax
from flax import nnx


class Fixed(nnx.Variable):
    """State that is no parameter: it gets no gradient and no optimiser slots, and reaches `jit` as an argument.

    Layers hold index tables and the `fixed` arrays of a `WeightedSum` in such variables.

    >>> mask = Fixed(jax.numpy.ones(3))
    >>> len(nnx.state(nnx.List([mask]), nnx.Param))
    0
    """

    __slots__ = ("__weakref__",)


_holders: weakref.WeakValueDictionary[int, Fixed] = weakref.WeakValueDictionary()


def is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _shared_holder(table: jax.Array) -> Fixed:
    holder = _holders.get(id(table))
    # A variable belongs to the transform in which it was made.
    if holder is None or holder.get_raw_value() is not table or not holder._can_update:
        holder = _holders[id(table)] = Fixed(table)
    return holder


def hold(tree: Any, *, shared: bool) -> Any:
    """`tree` as an attribute of a module, with each array or variable as a `Fixed` variable.

    If `shared`, layers that are given the same array get one variable, and so one copy in a checkpoint.
    """

    def fixed(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return _shared_holder(leaf) if shared else Fixed(leaf)
        return Fixed(leaf[...]) if is_variable(leaf) and not isinstance(leaf, Fixed) else leaf

    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree)):
        return nnx.static(tree)
    return nnx.data(jax.tree.map(fixed, tree, is_leaf=is_variable))


def held(tree: Any) -> Any:
    """What was given to `hold`, with the variables' present values."""
    return jax.tree.map(
        lambda node: jax.lax.stop_gradient(node[...]) if is_variable(node) else node, tree, is_leaf=is_variable
    )
