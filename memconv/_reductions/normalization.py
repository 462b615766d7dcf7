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
from memconv._contraction.primitive import traced
from memconv._contraction.shortcut import computed
from memconv._contraction.sums import Operands, summing_dtype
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
    first, scale, mean = _of_windows(x, _Windows(dataclasses.replace(window, groups=x.shape[-1]), backend))
    return lax.stop_gradient(first), scale, mean


@dataclasses.dataclass(frozen=True)
class _Windows:
    """Each channel's windows."""

    window: Window
    backend: Backend

    def _layer(self, x: jax.Array, combine: Any, term: Callable[..., jax.Array]) -> tuple[Convolution, jax.Array]:
        """That layer, and a kernel that it does not use."""
        dtype = summing_dtype(x)
        layer = Convolution(lambda x, _, *values: term(x, *values), self.window, self.backend, dtype, combine)
        return layer, jnp.zeros((*self.window.shape, 1, x.shape[-1]), dtype)

    def combined(self, x: jax.Array, combine: str, term: Callable[..., jax.Array], *values: jax.Array) -> jax.Array:
        layer, unused = self._layer(x, combine, term)
        return layer(x, unused, outputs=values)

    def pass_by_pass(self, x: jax.Array) -> list[jax.Array]:
        axes = zip(self.window.output_shape, self.window.strides, strict=True)
        first = x[:, *(slice(0, (n - 1) * s + 1, s) for n, s in axes)].astype(summing_dtype(x))
        return list(_statistics(first, functools.partial(self.combined, x), self.window.taps))

    def in_one_kernel(self, platform: str, backend: Backend, x: jax.Array) -> Sequence[jax.Array] | None:
        layer, unused = self._layer(x, "sum", lambda x: jnp.square(standardized(x, x, x, x)))
        operands = Operands((x,), (unused,))
        return backend.special("over_windows", platform, *traced(layer.job(operands), operands), _statistics, 3)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _of_windows(x: jax.Array, windows: _Windows) -> Sequence[jax.Array]:
    like = jax.typeof(x).update(shape=(len(x), *windows.window.output_shape, x.shape[-1]), dtype=summing_dtype(x))
    return computed(windows.pass_by_pass, windows.in_one_kernel, windows.backend, [like] * 3, x)


@_of_windows.defjvp
def _of_windows_jvp(windows: _Windows, primals: Any, tangents: Any) -> Any:
    """Each window's shift is held still."""
    first, scale, mean = statistics = window_statistics(primals[0], windows.window, windows.backend)

    def change_of_mean(term: Callable[..., jax.Array]) -> jax.Array:
        change = jax.jvp(lambda x: windows.combined(x, "sum", term, *statistics), primals, tangents)[1]
        return change / windows.window.taps

    along = change_of_mean(lambda *args: jnp.square(standardized(*args))) / 2
    return list(statistics), [jnp.zeros_like(first), -scale * along, change_of_mean(standardized) - mean * along]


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
