"""A group convolution in half the arithmetic.

Each filter of a `P4` or `P4M` bank has its half turn in the bank too. Call the input channels that a half turn swaps
`u` and `v`, and a filter's weights for them `A` and `B`. With `k'` the tap opposite `k`, the two filters' outputs are

    y  = Σ_k A[k]·u[p + k] + B[k']·v[p + k']
    y' = Σ_k B[k']·u[p + k] + A[k]·v[p + k']

So `y ± y' = Σ_k (A[k] ± B[k'])·(u[p + k] ± v[p + k'])`: two products, each a quarter of the bank's.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from memconv._window import Window
from memconv.symmetry._base import Shape, Symmetry, widened
from memconv.symmetry._groups import P4, P4M

_FEWEST_CHANNELS = 128  # On each side. Below that, a CPU spends more on the additions than the products save.


def half_turn_pays(x: jax.Array, symmetry: Symmetry, shape: Shape, window: Window) -> bool:
    """On a CPU."""
    if (type(symmetry) is not P4 and type(symmetry) is not P4M) or symmetry.lift:
        return False
    is_whole = not any([*jax.typeof(x).sharding.spec][window.batch_rank(x) :])
    return is_whole and window.groups == max(window.strides) == 1 and min(shape[2:]) >= _FEWEST_CHANNELS


def _halves(array: jax.Array, axis: int) -> list[jax.Array]:
    """The channels of the first two quarter-turns, and those of the other two."""
    before, after = array.shape[:axis], array.shape[axis + 1 :]
    turns = array.reshape(*before, array.shape[axis] // 4, 2, 2, *after)
    return [half.reshape(*before, array.shape[axis] // 2, *after) for half in jnp.unstack(turns, axis=axis + 1)]


def half_turn_product(window: Window, precision: lax.PrecisionLike, x: jax.Array, bank: jax.Array) -> jax.Array:
    """The convolution of `x` with an expanded bank, one tap at a time."""
    a, b = _halves(_halves(widened(bank), 3)[0] / 2, 2)
    b = jnp.flip(b, (0, 1))
    u, v = map(window.pad, _halves(widened(x), x.ndim - 1))
    size, first_axis = window.shape[0], window.batch_rank(x)
    matmul = functools.partial(jnp.matmul, precision=precision)

    def under(channels: jax.Array, tap: jax.Array) -> jax.Array:
        offsets = [place * step for place, step in zip(jnp.divmod(tap, size), window.dilation, strict=True)]
        starts: list[Any] = [*[0] * first_axis, *offsets, 0]
        sizes = (*x.shape[:first_axis], *window.output_shape, a.shape[2])
        return lax.dynamic_slice(channels, starts, sizes, allow_negative_indices=False)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def products(tap: jax.Array, plus: jax.Array, minus: jax.Array) -> tuple[jax.Array, jax.Array]:
        here, opposite = under(u, tap), under(v, window.taps - 1 - tap)
        return matmul(here + opposite, plus), matmul(here - opposite, minus)

    def add_tap(totals: Any, step: Any) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, totals, products(*step)), None

    steps = jnp.arange(window.taps), lax.collapse(a + b, 0, 2), lax.collapse(a - b, 0, 2)
    zeros = jax.tree.map(jnp.zeros_like, products(*(array[0] for array in steps)))  # Sharded as the products are.
    total, difference = lax.scan(add_tap, zeros, steps)[0]
    positions, features = total.shape[:-1], bank.shape[3]
    pairs = [y.reshape(*positions, features // 4, 2) for y in (total + difference, total - difference)]
    return jnp.concatenate(pairs, -1).reshape(*positions, features).astype(x.dtype)
