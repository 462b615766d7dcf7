"""The arithmetic that takes a layer's raw sums to its centred output."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from memconv._contraction.metrics import root, root_slope
from memconv._names import LAYER_OUTPUT


def over_window(terms: jax.Array) -> jax.Array:
    """The sum of each filter's terms: `(*window, C, F)` to `(F,)`."""
    return terms.sum(tuple(range(terms.ndim - 1)))


def less(y: jax.Array, offset: jax.Array) -> jax.Array:
    return y - lax.broadcast_to_rank(offset, y.ndim)


def _common(y: jax.Array, groups: int) -> jax.Array:
    """`(..., F)` to `(..., groups)`. Fused with its neighbours, this sum makes a CPU hold a second copy of `y`."""
    m = y.shape[-1] // groups
    if m == 1:
        return jnp.zeros_like(y, shape=(1,) * y.ndim)
    sums = lax.optimization_barrier(y).reshape(*y.shape[:-1], groups, m).sum(-1)
    return lax.optimization_barrier(sums) * ((m - 1) / m**2)


def _for_each_filter(common: jax.Array, features: int) -> jax.Array:
    shape = (*common.shape, features // common.shape[-1])
    return lax.broadcast_in_dim(common, shape, range(common.ndim)).reshape(*shape[:-2], features)


def contrast(y: jax.Array, groups: int) -> jax.Array:
    """`y`, with the mean over the `m` filters of each group divided by `m`.

    That mean mostly measures the window's own size, and drowns what tells the filters apart. With a part of it left,
    no information is lost, and a group of one filter stays as it is.
    """
    return y - _for_each_filter(_common(y, groups), y.shape[-1])


def as_output(y: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`y` in the layer's type, tagged for checkpoint policies. The barrier keeps XLA from holding the wide array."""
    return checkpoint_name(y if y.dtype == dtype else lax.optimization_barrier(y.astype(dtype)), LAYER_OUTPUT)


def contrast_of_roots(sums: jax.Array, offset: jax.Array, groups: int, gain: float, dtype: DTypeLike) -> jax.Array:
    """`gain · contrast(√sums − offset)` in `dtype`.

    The backward pass finds the roots again from the result, which the next layer keeps anyway.
    """
    return _of_roots(groups, gain, dtype, sums, offset)[0]


def _with_common(groups: int, gain: float, dtype: DTypeLike, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    common = _common(y, groups)
    # The barrier makes every later step read this result, so that XLA lets go of the roots.
    return lax.optimization_barrier((gain * (y - _for_each_filter(common, y.shape[-1]))).astype(dtype)), common


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _of_roots(groups: int, gain: float, dtype: DTypeLike, sums: jax.Array, offset: jax.Array) -> Any:
    return _with_common(groups, gain, dtype, less(root(sums), offset))


@_of_roots.defjvp
def _of_roots_jvp(groups: int, gain: float, dtype: DTypeLike, primals: Any, tangents: Any) -> Any:
    y, common = _of_roots(groups, gain, dtype, *primals)
    y = checkpoint_name(y, LAYER_OUTPUT)

    @jax.checkpoint
    def through_roots(change: jax.Array, y: jax.Array, common: jax.Array, offset: jax.Array) -> jax.Array:
        part = y.astype(change.dtype) / gain
        roots = less(part + _for_each_filter(common, y.shape[-1]), -offset)
        # Rounding must not make a small root smaller, and so its slope steeper.
        rounding = less(jnp.finfo(dtype).eps * jnp.abs(part), -jnp.finfo(offset.dtype).eps * offset)
        return change * root_slope(jnp.maximum(roots, rounding))

    change = less(through_roots(tangents[0], y, common, primals[1]), tangents[1])
    return (y, common), _with_common(groups, gain, dtype, change)
