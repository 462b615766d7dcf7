"""z-normalisation: mean 0 and population deviation 1 for each channel of a window, or zeros if it is constant.

Neither shift nor scale changes the result. Each window is first shifted by its first value, which is exact on data far
from zero, where a mean is not, and leaves exact zeros of a constant. It is then scaled by its largest magnitude, after
which no square overflows or vanishes.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from memconv._contraction.backend import Backend
from memconv._contraction.convolve import Convolution
from memconv._contraction.sums import summing_dtype
from memconv._window import Window

Statistics = tuple[jax.Array, jax.Array, jax.Array]
Slopes = Callable[[jax.Array, jax.Array], Sequence[jax.Array]]


def _statistics(first: jax.Array, over_window: Callable[..., jax.Array], taps: int) -> Statistics:
    """`over_window(combine, term, *values)` combines `term(x, *values)` over each window.

    Neither `first` nor a maximum may have a gradient.
    """
    largest = over_window("max", lambda x, first: jnp.abs(x - first), first)
    constant = largest < jnp.finfo(largest.dtype).tiny
    scale = 1 / jnp.where(constant, 1, largest)
    mean = over_window("sum", lambda x, first, scale: (x - first) * scale, first, scale) / taps
    variance = over_window("sum", lambda *args: jnp.square(standardized(*args)), first, scale, mean) / taps
    gain = jnp.where(constant, 0, lax.rsqrt(jnp.where(constant, 1, variance)))
    return first, scale * gain, mean * gain


def standardized(x: jax.Array, first: jax.Array, scale: jax.Array, mean: jax.Array) -> jax.Array:
    """An entry of a window, normalised by that window's statistics."""
    return (x - first) * scale - mean


def _of_axis(a: jax.Array, axis: int) -> Statistics:
    still = lax.stop_gradient(a)

    def over_axis(combine: str, term: Callable[..., jax.Array], *values: jax.Array) -> jax.Array:
        return getattr(jnp, combine)(term(a if combine == "sum" else still, *values), axis, keepdims=True)

    return _statistics(lax.index_in_dim(still, 0, axis), over_axis, a.shape[axis])


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def z_normalized(a: jax.Array, axis: int) -> jax.Array:
    """`a`, whose windows lie along `axis`, in float32 or wider."""
    a = a.astype(summing_dtype(a))
    return standardized(a, *_of_axis(a, axis))


@z_normalized.defjvp
def _z_normalized_jvp(axis: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    a, change = (b[0].astype(summing_dtype(primals)) for b in (primals, tangents))
    z = standardized(a, *(statistics := _of_axis(a, axis)))
    means = (b.mean(axis, keepdims=True) for b in (change, change * z))
    return z, _projected(change, z, statistics, *means)


def _projected(change: jax.Array, z: jax.Array, statistics: Statistics, *means: jax.Array) -> jax.Array:
    """The normalisation's derivative, which is its own transpose. `means` are those of `change` and of `change·z`."""
    return statistics[1] * (change - means[0] - z * means[1])


def window_statistics(x: jax.Array, window: Window, backend: Backend) -> Statistics:
    """What `standardized` takes, as `(N, *positions, C)`, for an `x` that is padded already. It copies no window."""
    window, dtype = dataclasses.replace(window, groups=x.shape[-1]), summing_dtype(x)
    unused = jnp.zeros((*window.shape, 1, x.shape[-1]), dtype)

    def over_window(combine: Any, term: Callable[..., jax.Array], *values: jax.Array) -> jax.Array:
        layer = Convolution(lambda x, _, *values: term(x, *values), window, backend, dtype, combine)
        return layer(x if combine == "sum" else lax.stop_gradient(x), unused, outputs=values)

    first = x[:, *(slice(0, (n - 1) * s + 1, s) for n, s in zip(window.output_shape, window.strides, strict=True))]
    return _statistics(lax.stop_gradient(first).astype(dtype), over_window, window.taps)


def through_normalization(slopes: Slopes, first: jax.Array, over_window: Callable[..., jax.Array], taps: int) -> Slopes:
    """`slopes(x, t)`, a term's gradients in x and t, made those of the term of the normalised x.

    `over_window(combine, term)` combines `term(x, t)` over one channel of each window, whose first value is `first`.
    """
    statistics = _statistics(
        first, lambda combine, term, *values: over_window(combine, lambda x, _: term(x, *values)), taps
    )

    def z(x: jax.Array) -> jax.Array:
        return standardized(x, *statistics)

    mean = over_window("sum", lambda x, t: slopes(z(x), t)[0]) / taps
    along = over_window("sum", lambda x, t: slopes(z(x), t)[0] * z(x)) / taps

    def normalized(x: jax.Array, t: jax.Array) -> Sequence[jax.Array]:
        dz, dt = slopes(z(x), t)
        return _projected(dz, z(x), statistics, mean, along), dt

    return normalized
