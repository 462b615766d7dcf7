"""Sums over pooling windows, of terms that also depend on a value for each window."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from memconv._hints import threaded
from memconv._window import Window

Arrays = list[jax.Array]

_UNROLLED_TAPS = 16


def window_sums(
    terms: Callable[..., Arrays], inputs: Arrays, args: Arrays, counted: jax.Array | None, window: Window
) -> Arrays:
    """Each window's sums of `terms(*inputs, *args)`, in memory that does not grow with the window.

    `inputs` are padded already, and `counted` says which of their entries take part. `args` broadcast to the output.
    The first of them has its shape, and stands in for the first input's entries that are left out, so that a NaN
    there stays out of the gradients too.
    """

    def kept(parts: Arrays, keep: jax.Array, args: Arrays) -> Arrays:
        values = terms(jnp.where(keep, parts[0], args[0]), *parts[1:], *args)
        return [jnp.where(keep, value, 0) for value in values]

    # Blocks would waste work on a window such as 3×3 with a stride of 2. Slices do not, but are slow to transpose.
    uneven = any(k % s for k, s in zip(window.shape, window.strides, strict=True))
    add = _by_taps if uneven and window.taps <= _UNROLLED_TAPS and len(inputs) == 1 else _by_blocks
    return add(kept, inputs, args, counted, window)


def _by_taps(
    kept: Callable[..., Arrays], inputs: Arrays, args: Arrays, counted: jax.Array | None, window: Window
) -> Arrays:
    def tap(index: tuple[int, ...]) -> Arrays:
        axes = zip(index, window.output_shape, window.strides, strict=True)
        where = (..., *(slice(i, i + (n - 1) * s + 1, s) for i, n, s in axes), slice(None))
        return kept([array[where] for array in inputs], True if counted is None else counted[where], args)

    return [functools.reduce(jnp.add, values) for values in zip(*map(tap, np.ndindex(window.shape)), strict=True)]


def _by_blocks(
    kept: Callable[..., Arrays], inputs: Arrays, args: Arrays, counted: jax.Array | None, window: Window
) -> Arrays:
    """Each spatial axis is cut into blocks one stride long, and a step of the loop adds one block of every window.

    So a step is no larger than the input, and windows that do not overlap take one. The backward pass recomputes it.
    """
    first, outputs = window.batch_rank(inputs[0]), window.output_shape
    blocks = [k if n == 1 else s for k, s, n in zip(window.shape, window.strides, outputs, strict=True)]
    steps = [-(-k // block) for k, block in zip(window.shape, blocks, strict=True)]
    within = tuple(first + 2 * axis + 1 for axis in range(window.rank))
    blocked = [(n + step - 1, block) for n, step, block in zip(outputs, steps, blocks, strict=True)]

    def cut(array: jax.Array) -> jax.Array:
        extra = [(0, n * block - size, 0) for (n, block), size in zip(blocked, window.input_shape, strict=True)]
        array = lax.pad(array, jnp.zeros((), array.dtype), [(0, 0, 0)] * first + [*extra, (0, 0, 0)])
        return array.reshape(*array.shape[:first], *(n for pair in blocked for n in pair), array.shape[-1])

    arrays = [cut(array) for array in (*inputs, counted) if array is not None]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def block_sums(step: jax.Array) -> Arrays:
        parts, keep = arrays, jnp.ones((1,) * arrays[0].ndim, bool)
        starts = jnp.unravel_index(step, steps)
        for axis, start, n, block, k in zip(within, starts, outputs, blocks, window.shape, strict=True):
            parts = [lax.dynamic_slice_in_dim(part, start, n, axis - 1) for part in parts]
            if k % block:
                taps = start * block + jnp.arange(block)
                keep &= (taps < k).reshape([block if other == axis else 1 for other in range(keep.ndim)])
        keep = keep if counted is None else keep & parts[-1]
        values = kept(parts[: len(inputs)], keep, [jnp.expand_dims(arg, within) for arg in args])
        return [value.sum(within) for value in values]

    def add(sums: Arrays, step: jax.Array) -> tuple[Arrays, None]:
        return jax.tree.map(jnp.add, sums, block_sums(threaded(step) if max(steps) > 1 else step)), None

    zeros = [jnp.zeros_like(args[0]) for _ in jax.eval_shape(block_sums, 0)]
    return lax.scan(add, zeros, jnp.arange(math.prod(steps)))[0]
