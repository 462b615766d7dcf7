"""Mapping a function over pieces of a batch, each recomputed in the backward pass, so that one is held at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from memconv._contraction.blocks import block_shape
from memconv._hints import threaded
from memconv._patches import patches
from memconv._window import Window

# With `round_up`, many rows are rounded up to a multiple of this, which spares the back end a padded copy.
_ROUND = 32
# The `checkpoint_name` of a small summary that the backward pass should not compute again.
KEPT = "memconv_piece_summary"


def map_pieces(
    fn: Callable[[Window, jax.Array, jax.Array], Any],
    window: Window,
    x: jax.Array,
    counts: jax.Array,
    positions: int,
    *,
    round_up: bool,
) -> Any:
    """`fn(window, x, counts)` on pieces of about `positions` positions, cut along the batch and the first axis.

    `x` is padded already, and `counts` says how many rows of positions are valid in each example; a piece gets its
    own share of both. Results of shape `(examples, ...)` come back as `(N, pieces of one example, ...)`.
    """
    batch, height = x.shape[0], window.output_shape[0]
    examples, rows = block_shape(window, batch, positions) if batch else (0, height)
    if (examples, rows) == (batch, height):
        return jax.tree.map(lambda a: a[:, None], jax.checkpoint(fn, static_argnums=0)(window, x, counts))

    if round_up and rows >= 16 * _ROUND:
        rows += -rows % _ROUND
    part, down, across = window.first_rows(rows), -(-height // rows), -(-batch // examples)
    counts = jnp.clip(counts[:, None] - rows * jnp.arange(down, dtype=counts.dtype)[None], 0, rows)
    x = _overlapping(x, down, rows * window.strides[0], part.input_shape[0]) if rows != height else x[:, None]

    def stacked(a: jax.Array) -> jax.Array:
        a = jnp.pad(a, [(0, across * examples - batch)] + [(0, 0)] * (a.ndim - 1))
        return lax.collapse(a.reshape(across, examples, *a.shape[1:]).swapaxes(1, 2), 0, 2)

    def unstacked(a: jax.Array) -> jax.Array:
        return lax.collapse(a.reshape(across, down, *a.shape[1:]).swapaxes(1, 2), 0, 2)[:batch]

    @functools.partial(jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names(KEPT))
    def piece(arrays: tuple[jax.Array, jax.Array]) -> Any:
        x, counts = arrays
        return fn(part, jnp.where(threaded(counts[0]) >= 0, x, 0), counts)  # Always x, but on all cores.

    return jax.tree.map(unstacked, lax.map(piece, (stacked(x), stacked(counts))))


def _overlapping(x: jax.Array, count: int, step: int, length: int) -> jax.Array:
    """`(N, count, length, ...)`: stretches of axis 1 that begin `step` apart, with zeros past its end."""
    batch, height, *rest = x.shape
    reach = -(-length // step)
    chunks = count + reach - 1
    widths = [(0, chunks * step - height if axis == 1 else 0, 0) for axis in range(x.ndim)]
    x = lax.pad(x, jnp.zeros((), x.dtype), widths).reshape(batch, chunks, step * math.prod(rest))
    stretches = patches(x, Window.of(x.shape, (reach, x.shape[-1], 1), padding="VALID"))
    return stretches.reshape(batch, count, reach * step, *rest)[:, :, :length]
