"""MEX pooling: the mean, the maximum, the minimum and all that lies between them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from memconv import arguments
from memconv import window as geometry
from memconv.contraction.sums import summing_dtype
from memconv.window import Ints, Padding, Window

# Below this, (eᵘ − 1)/u and log(1 + u)/u are summed as series: their quotients' derivatives cancel near 0.
_SERIES_RADIUS = 0.25


def mex_pool(
    x: ArrayLike,
    window_shape: int | Sequence[int],
    *,
    beta: ArrayLike,
    strides: Ints = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
) -> jax.Array:
    """`log(mean(exp(beta·x))) / beta` over each window: the pooling of SimNets (Cohen, Sharir and Shashua, 2016).

    It is the mean at `beta=0`, the maximum at `beta=inf` and the minimum at `beta=-inf`, where equal extremes share
    the gradient equally. Memory does not grow with the window, forward or backward.

    Args:
        x: `(*batch, *spatial, C)`.
        window_shape: 1 to 3 sizes. An integer means a 1-D window.
        beta: a scalar, or `(C,)` for one per channel. It may be traced, and has a gradient, at 0 too.
        strides: 1 by default, as in Flax's `avg_pool`.
        padding: any that a convolution takes.
        count_include_pad: whether a padded position counts as a 0, as in `avg_pool`, or is left out.

    Returns:
        `(*batch, *out, C)`, of x's type, or float32 for integers.

    >>> x = jnp.array([[1.0], [3.0], [2.0], [8.0]])
    >>> [mex_pool(x, 2, beta=beta, strides=2)[:, 0].tolist() for beta in (-jnp.inf, 0.0, jnp.inf)]
    [[1.0, 2.0], [2.0, 5.0], [3.0, 8.0]]
    """
    _, (x,) = arguments.floating(x=x)
    beta = arguments.real_array("beta", beta)
    window = _pooling_window(x.shape, window_shape, strides, padding)
    if beta.shape not in ((), (1,), x.shape[-1:]):
        raise ValueError(f"beta must be a scalar or have shape {x.shape[-1:]}, got beta.shape={beta.shape}")
    with jax.named_scope("mex_pool"):
        return _mex_pool(x, beta, window, arguments.flag("count_include_pad", count_include_pad))


def _pooling_window(shape: tuple[int, ...], sizes: int | Sequence[int], strides: Ints, padding: Padding) -> Window:
    sizes = geometry.window_shape("window_shape", sizes)
    if len(shape) <= len(sizes):
        raise ValueError(
            f"x must have shape (*batch, *spatial, channels) with {len(sizes)} spatial axes to match "
            f"window_shape={sizes}, got x.shape={shape}"
        )
    try:
        return Window.of((*shape[:-1], 1), (*sizes, 1, 1), strides=strides, padding=padding, name="pool")
    except ValueError as error:
        raise ValueError(f"cannot pool x.shape={shape} with window_shape={sizes}: {error}") from None


@functools.partial(jax.jit, static_argnums=(2, 3))
def _mex_pool(x: jax.Array, beta: jax.Array, window: Window, count_include_pad: bool) -> jax.Array:
    """Uses `mex(x) = c + mex(x − c)`, with a centre c that keeps every exponential in range."""
    dtype = summing_dtype(x)
    beta = beta.astype(dtype).reshape((1,) * (x.ndim - 1) + (-1,))

    # A negative beta pools −x with −beta. A rate whose square overflows is as good as infinite.
    sign = jnp.where(beta < 0, -1, 1).astype(dtype)
    infinite = sign * beta > math.sqrt(jnp.finfo(dtype).max)
    rate = jnp.where(infinite, 1, sign * beta)

    z = window.pad(sign * x.astype(dtype))
    inside = jnp.ones((1,) * window.batch_rank(x) + (*window.input_shape, 1), bool)
    counted = None if count_include_pad else window.pad(inside)
    window = window.after_padding()
    count = window.taps if counted is None else _reduce(counted.astype(dtype), 0, lax.add, window)

    centre = _centre(*lax.stop_gradient((z, rate)), infinite, counted, count, window)
    sums = _window_sums(_terms, z, counted, (centre, rate, infinite), window)
    offset = _log_mean(sums[0] / count, sums[1] / count, rate)
    offset = jnp.where(infinite, offset - lax.stop_gradient(offset), offset)
    return (sign * (centre + offset)).astype(x.dtype)


def _reduce(z: jax.Array, start: float, combine: Callable[..., jax.Array], window: Window) -> jax.Array:
    batch = (1,) * window.batch_rank(z)
    sizes, strides = (*batch, *window.shape, 1), (*batch, *window.strides, 1)
    return lax.reduce_window(z, np.array(start, z.dtype), combine, sizes, strides, "VALID")


def _centre(
    z: jax.Array, rate: jax.Array, infinite: jax.Array, counted: jax.Array | None, count: ArrayLike, window: Window
) -> jax.Array:
    """Each window's mean where the result is close to that, else its maximum."""
    top = _reduce(z if counted is None else jnp.where(counted, z, -jnp.inf), -np.inf, lax.max, window)
    mean = _reduce(z / window.taps, 0, lax.add, window) * (window.taps / count)
    return jnp.where((rate == 0) | (~infinite & (rate * jnp.abs(top - mean) <= 1)), mean, top)


def _series(u: jax.Array, coefficient: Callable[[int], float], bits_per_term: int) -> jax.Array:
    """`Σ_n coefficient(n)·uⁿ`, to the precision of u's type if each term adds `bits_per_term` bits."""
    total = jnp.zeros_like(u)
    for n in reversed(range(jnp.finfo(u.dtype).nmant // bits_per_term + 3)):
        total = total * u + coefficient(n)
    return total


def _terms(z: jax.Array, centre: jax.Array, rate: jax.Array, infinite: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`exp(rate·d)` and `(exp(rate·d) − 1) / rate`, for `d = z − centre`. The second is d at a rate of 0."""
    d = z - centre
    vanishes = jnp.isinf(z) | jnp.isinf(d) | (infinite & (d < 0))
    d = jnp.where(vanishes, 0, d)
    power = jnp.where(vanishes, 0, jnp.exp(rate * d))
    near = ~vanishes & (jnp.abs(rate * d) < _SERIES_RADIUS)
    d = jnp.where(near, d, 0)
    series = d * _series(rate * d, lambda n: 1 / math.factorial(n + 1), bits_per_term=4)
    return power, jnp.where(near, series, (power - 1) / jnp.where(near | (rate == 0), 1, rate))


@jax.checkpoint
def _log_mean(power: jax.Array, excess: jax.Array, rate: jax.Array) -> jax.Array:
    """`log(power) / rate`, given `power = 1 + rate·excess`. Near 1, only `excess` has the digits that matter."""
    near = jnp.abs(rate * excess) < _SERIES_RADIUS
    excess = jnp.where(near, excess, 0)
    series = excess * _series(rate * excess, lambda n: (-1) ** n / (n + 1), bits_per_term=2)
    # A power of 0 belongs to a window whose centre, and so its result, is infinite.
    direct = jnp.log(jnp.where(power == 0, 1, power)) / jnp.where(near, 1, rate)
    return jnp.where(near, series, direct)


def _window_sums(
    terms: Callable[..., tuple[jax.Array, ...]],
    z: jax.Array,
    counted: jax.Array | None,
    args: tuple[jax.Array, ...],
    window: Window,
) -> Any:
    """The sum over each window of `terms(z, *args)`. `args` broadcast to the output, whose shape the first one has.

    Each spatial axis is cut into blocks one stride long, and a step of the loop adds one block of every window. So
    a step is no larger than the input, and windows that do not overlap take one step. The backward pass recomputes it.
    """
    first = window.batch_rank(z)
    outputs = window.output_shape
    blocks = [k if n == 1 else s for k, s, n in zip(window.shape, window.strides, outputs, strict=True)]
    steps = [-(-k // block) for k, block in zip(window.shape, blocks, strict=True)]
    within = tuple(first + 2 * axis + 1 for axis in range(window.rank))
    blocked = [(n + step - 1, block) for n, step, block in zip(outputs, steps, blocks, strict=True)]

    def cut(array: jax.Array) -> jax.Array:
        extra = [(0, n * block - size, 0) for (n, block), size in zip(blocked, window.input_shape, strict=True)]
        array = lax.pad(array, jnp.zeros((), array.dtype), [(0, 0, 0)] * first + [*extra, (0, 0, 0)])
        return array.reshape(*array.shape[:first], *(n for pair in blocked for n in pair), array.shape[-1])

    z_blocks, counted_blocks = cut(z), None if counted is None else cut(counted)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def block_sums(step: jax.Array) -> Any:
        part, keep = z_blocks, jnp.ones((1,) * z_blocks.ndim, bool) if counted_blocks is None else counted_blocks
        starts = jnp.unravel_index(step, steps)
        for axis, start, n, block, k in zip(within, starts, outputs, blocks, window.shape, strict=True):
            part = lax.dynamic_slice_in_dim(part, start, n, axis - 1)
            if counted_blocks is not None:
                keep = lax.dynamic_slice_in_dim(keep, start, n, axis - 1)
            if k % block:
                taps = start * block + jnp.arange(block)
                keep &= (taps < k).reshape([block if other == axis else 1 for other in range(part.ndim)])
        # What is left out is replaced first, so that a NaN there stays out of the gradients too.
        spread = [jnp.expand_dims(arg, within) for arg in args]
        values = terms(jnp.where(keep, part, spread[0]), *spread)
        return tuple(jnp.where(keep, value, 0).sum(within) for value in values)

    def add(sums: Any, step: jax.Array) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, sums, block_sums(step)), None

    return lax.scan(add, (jnp.zeros_like(args[0]),) * 2, jnp.arange(math.prod(steps)))[0]
