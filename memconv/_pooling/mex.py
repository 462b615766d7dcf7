"""The MEX operator and its derivatives, accurate from `beta = 0` to infinity."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from memconv._contraction.sums import summing_dtype
from memconv._pooling.window_sums import window_sums
from memconv._window import Window

# Below this, quotients such as (eᵘ − 1)/u are summed as series: their numerators cancel near 0.
_SERIES_RADIUS = 0.25


@functools.partial(jax.jit, static_argnums=(2, 3))
def mex(x: jax.Array, beta: jax.Array, window: Window, count_include_pad: bool) -> jax.Array:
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
    count = jnp.array(window.taps, dtype) if counted is None else _reduce(counted.astype(dtype), 0, lax.add, window)

    centre = _centre(*lax.stop_gradient((z, rate)), infinite, counted, count, window)
    offset = _offset(window, z, centre, rate, infinite, counted, count)
    offset = jnp.where(infinite, offset - lax.stop_gradient(offset), offset)
    return (sign * (centre + offset)).astype(x.dtype)


def _reduce(z: jax.Array, start: float, combine: Callable[..., jax.Array], window: Window) -> jax.Array:
    batch = (1,) * window.batch_rank(z)
    sizes, strides = (*batch, *window.shape, 1), (*batch, *window.strides, 1)
    return lax.reduce_window(z, np.array(start, z.dtype), combine, sizes, strides, "VALID")


def _centre(
    z: jax.Array, rate: jax.Array, infinite: jax.Array, counted: jax.Array | None, count: jax.Array, window: Window
) -> jax.Array:
    """Each window's mean where the result is close to that, else its maximum."""
    top = _reduce(z if counted is None else jnp.where(counted, z, -jnp.inf), -np.inf, lax.max, window)
    mean = _reduce(z / window.taps, 0, lax.add, window) * (window.taps / count)
    return jnp.where((rate == 0) | (~infinite & (rate * jnp.abs(top - mean) <= 1)), mean, top)


def _series(u: jax.Array, coefficient: Callable[[int], float]) -> jax.Array:
    """`Σ_n coefficient(n)·uⁿ` to the precision of u's type, for coefficients that fall like 1/n!."""
    total = jnp.zeros_like(u)
    for n in reversed(range(jnp.finfo(u.dtype).nmant // 5 + 3)):
        total = total * u + coefficient(n)
    return total


class _Entry(NamedTuple):
    """An entry's part in its window. One that has no weight has a `d` and a `power` of 0."""

    d: jax.Array  # z − centre − offset
    power: jax.Array  # exp(rate·d)
    near: jax.Array  # Whether rate·d is within the series' radius.
    divisor: jax.Array  # The rate, wherever a quotient by it is used.

    @classmethod
    def of(cls, z: jax.Array, centre: jax.Array, rate: jax.Array, infinite: jax.Array, offset: Any = 0) -> "_Entry":
        vanishes = jnp.isinf(z) | jnp.isinf(z - centre) | (infinite & (z < centre))
        d = jnp.where(vanishes, 0, z - centre - offset)
        near = ~vanishes & (jnp.abs(rate * d) < _SERIES_RADIUS)
        return cls(d, jnp.where(vanishes, 0, jnp.exp(rate * d)), near, jnp.where(near | (rate == 0), 1, rate))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _offset(
    window: Window,
    z: jax.Array,
    centre: jax.Array,
    rate: jax.Array,
    infinite: jax.Array,
    counted: jax.Array | None,
    count: jax.Array,
) -> jax.Array:
    """`mex(z − centre)`, as `log(power) / rate` with `power = mean(exp(rate·d)) = 1 + rate·excess`."""

    def terms(z: jax.Array, centre: jax.Array, rate: jax.Array, infinite: jax.Array) -> list[jax.Array]:
        d, power, near, divisor = _Entry.of(z, centre, rate, infinite)
        series = d * _series(rate * d, lambda n: 1 / math.factorial(n + 1))
        return [power, jnp.where(near, series, (power - 1) / divisor)]

    power, excess = (total / count for total in window_sums(terms, [z], [centre, rate, infinite], counted, window))
    # Near 1, only `excess` has the digits that matter. A power of 0 belongs to a window whose centre is infinite.
    u = rate * excess
    log = jnp.where(jnp.abs(u) < _SERIES_RADIUS, jnp.log1p(u), jnp.log(jnp.where(power == 0, 1, power)))
    return jnp.where(jnp.abs(u) < jnp.finfo(u.dtype).eps, excess, log / rate)


@_offset.defjvp
def _offset_jvp(window: Window, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """With `d = z − mex(z)` and `u = rate·d`, the slope in z is `eᵘ / count`, and in the rate it is the mean of
    `(u·eᵘ − eᵘ + 1) / rate²`. No term of that mean is negative, so it does not cancel."""
    (z, centre, rate, infinite, counted, count), (dz, _, d_rate, *_) = primals, tangents
    offset = _offset(window, *primals)

    def through_z(z: jax.Array, dz: jax.Array, *args: jax.Array) -> list[jax.Array]:
        return [_Entry.of(z, *args).power * dz]

    def slope_in_rate(z: jax.Array, centre: jax.Array, rate: jax.Array, *args: jax.Array) -> list[jax.Array]:
        d, power, near, divisor = _Entry.of(z, centre, rate, *args)
        small = jnp.where(near, d, 0)
        series = small * small * _series(rate * small, lambda n: (n + 1) / math.factorial(n + 2))
        return [jnp.where(near, series, (power * d + (1 - power) / divisor) / divisor)]

    args = [centre, rate, infinite, offset]
    (change,) = window_sums(through_z, [z, dz], args, counted, window)
    (slope,) = window_sums(slope_in_rate, [z], args, counted, window)
    return offset, (change + slope * d_rate) / count
