"""Cutting work into blocks that a loop takes one at a time, so that only one block's temporaries are held.

A *block* is such a part of the work. A *tile* is the part of a block that a kernel holds in registers.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from memconv._hints import threaded
from memconv._window import Window


def even_share(total: int, limit: int) -> int:
    """The size of equal blocks that cover `total`, about `limit` at most, and exactly if a near size can."""
    blocks = -(-total // max(limit, 1))
    return -(-total // next((n for n in range(blocks, blocks * 3 // 2 + 1) if total % n == 0), blocks))


def block_shape(window: Window, batch: int, positions: int) -> tuple[int, int]:
    """(examples, rows of the first spatial axis) of a block of about `positions` output positions."""
    height, *others = window.output_shape
    rows = positions // math.prod(others)
    return even_share(batch, rows // height), even_share(height, rows)


def map_blocks(fn: Callable[[Any], Any], arrays: Any, size: int) -> Any:
    """`fn(arrays)`, on `size` entries of their first axis at a time. The backward pass computes each block again."""
    total = jax.tree.leaves(arrays)[0].shape[0]
    if size >= total:
        return jax.checkpoint(fn)(arrays)

    def stacked(a: jax.Array) -> jax.Array:
        return jnp.pad(a, [(0, -total % size)] + [(0, 0)] * (a.ndim - 1)).reshape(-1, size, *a.shape[1:])

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def block(step: tuple[jax.Array, Any]) -> Any:
        always = threaded(step[0]) >= 0
        return fn(jax.tree.map(lambda a: jnp.where(always, a, 0), step[1]))

    results = lax.map(block, (jnp.arange(-(-total // size)), jax.tree.map(stacked, arrays)))
    return jax.tree.map(lambda a: lax.collapse(a, 0, 2)[:total], results)


def map_windows(
    fn: Callable[[Window, jax.Array, jax.Array, Any], Any],
    window: Window,
    x: jax.Array,
    counts: jax.Array,
    each: Any,
    positions: int,
) -> Any:
    """`fn(window, x, counts, each)` on blocks of about `positions` positions, cut along the batch and the first axis.

    `x` is padded already, `counts` says how many rows of positions are valid in each example, and `each` holds further
    arrays with an entry for each example. Results of shape `(examples, ...)` come back as `(N, blocks, ...)`.
    """
    batch, height, stride = x.shape[0], window.output_shape[0], window.strides[0]
    examples, rows = block_shape(window, batch, positions) if batch else (0, height)
    # Neighbours share the rows of one window. Shorter blocks would hold too many copies of each.
    rows = min(max(rows, window.spans[0] // stride), height)
    part, down = window.first_rows(rows), -(-height // rows)
    if down > 1:
        counts = jnp.clip(counts[:, None] - rows * jnp.arange(down, dtype=counts.dtype)[None], 0, rows).ravel()
        x = lax.collapse(_overlapping(x, down, rows * stride, part.input_shape[0]), 0, 2)
        each = jax.tree.map(lambda a: jnp.repeat(a, down, 0), each)
    results = map_blocks(lambda arrays: fn(part, *arrays), (x, counts, each), examples)
    return jax.tree.map(lambda a: a.reshape(batch, down, *a.shape[1:]), results)


def _overlapping(x: jax.Array, count: int, step: int, length: int) -> jax.Array:
    """`(N, count, length, ...)`: stretches of axis 1 that begin `step` apart, with zeros past its end."""
    batch, height, *rest = x.shape
    reach = -(-length // step)
    widths = [(0, (count + reach - 1) * step - height if axis == 1 else 0, 0) for axis in range(x.ndim)]
    x = lax.pad(x, jnp.zeros((), x.dtype), widths).reshape(batch, -1, step, *rest)
    return jnp.concatenate([x[:, i : i + count, : length - i * step] for i in range(reach)], 2)
