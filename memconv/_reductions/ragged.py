"""Batches of series with different lengths."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from memconv import _checks
from memconv._window import Padding, Window, padding_name


def checked_lengths(lengths: Any, window: Window, padding: Padding, batch: tuple[int, ...]) -> jax.Array:
    """`lengths` as int32. Their values are checked too, unless they are traced."""
    if window.rank != 1:
        raise ValueError(f"lengths needs 1 spatial axis, but the window has shape {window.shape}")
    array = _checks.real_array("lengths", lengths)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"lengths must hold integers, got lengths.dtype={array.dtype}")
    if array.shape != batch:
        raise ValueError(f"lengths must have the shape of x's batch axes, {batch}, got lengths.shape={array.shape}")
    if array.size and (known := _checks.known_value(lengths)) is not None:
        shortest, longest = int(known.min()), int(known.max())
        if longest > window.input_shape[0]:
            raise ValueError(f"lengths holds {longest}, but the series in x have only {window.input_shape[0]} steps")
        if _position_counts(window, padding, np.int64(shortest)) < 1:
            raise ValueError(f"lengths holds {shortest}, which is shorter than the window: it spans {window.spans[0]}")
    return array.astype(jnp.int32)


def _position_counts(window: Window, padding: Padding, lengths: Any) -> Any:
    if padding_name(padding) in ("SAME", "SAME_LOWER"):
        return -(-lengths // window.strides[0])
    return (lengths > 0) * ((lengths + sum(window.pads[0]) - window.spans[0]) // window.strides[0] + 1)


def padded_alone(x: jax.Array, lengths: jax.Array, window: Window, padding: Padding) -> tuple[jax.Array, jax.Array]:
    """Each series of `(N, steps, C)` padded as if it ended at its length, and how many positions it then has."""
    lengths = jnp.clip(lengths, 0, x.shape[1])[:, None]
    counts, steps = _position_counts(window, padding, lengths), jnp.arange(x.shape[1], dtype=jnp.int32)[None]
    x = jnp.where((steps < lengths)[..., None], x, 0)
    moves_with_length = padding_name(padding) in ("SAME", "SAME_LOWER") and window.strides[0] > 1
    if window.mode == "constant" and not moves_with_length:
        return window.pad(x), counts[:, 0]

    low: Any = window.pads[0][0]
    if moves_with_length:
        missing = jnp.maximum((counts - 1) * window.strides[0] + window.spans[0] - lengths, 0)
        low = (missing + (padding_name(padding) == "SAME_LOWER")) // 2
    source = jnp.arange(window.padded_shape[0], dtype=jnp.int32)[None] - low
    if window.mode == "wrap":
        source %= jnp.maximum(lengths, 1)
    elif window.mode == "reflect":
        period = jnp.maximum(2 * lengths - 2, 1)
        source = jnp.minimum(source % period, -source % period)
    x = jnp.take_along_axis(x, source[..., None], 1, mode="fill", fill_value=0, wrap_negative_indices=False)
    return x, counts[:, 0]
