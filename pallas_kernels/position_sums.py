"""Sums with one result for each position and channel: a layer's output, and its input's gradient.

Both are one correlation of stride 1. Each result has *fixed* operands of its own shape, and reads the *moving*
operands at an offset for each tap. A stride only splits the input into phases (positions with equal remainders): the
output reads from every phase, and the input's gradient is computed phase by phase, from the taps that reach it.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.cards import Card
from pallas_kernels.correlation import Taps, correlate
from pallas_kernels.geometry import Geometry, Shape, fitted, in_groups
from pallas_kernels.skeleton import Arrays, Term


def sum_onto_outputs(
    term: Term,
    inputs: Arrays,
    kernels: Arrays,
    outputs: Arrays,
    geometry: Geometry,
    dtypes: Any,
    card: Card,
    interpret: Any,
    combine: str,
) -> list[jax.Array]:
    """Σ term over taps and channels, as `(N, *positions, F)`."""
    shift, phase = np.divmod(_taps(geometry) * geometry.dilation, geometry.strides)
    source = np.ravel_multi_index(tuple(phase.T), geometry.strides)
    extent = tuple(map(int, shift.max(0) + geometry.output_shape))
    moving = [_split_phases(a, geometry, extent, geometry.low_pads, int(source.max()) + 1) for a in inputs]
    taps = Taps(geometry.window, geometry.output_shape, shift, source, np.zeros_like(source), 1)
    fixed = [in_groups(a, geometry.groups)[None] for a in outputs]
    kernels = [_by_tap(a, geometry) for a in kernels]
    results = correlate("sum_onto_outputs", term, taps, moving, kernels, fixed, dtypes, card, interpret, combine)
    return [a.reshape(*a.shape[1:-2], -1) for a in results]


def sum_onto_inputs(
    term: Term,
    inputs: Arrays,
    kernels: Arrays,
    outputs: Arrays,
    geometry: Geometry,
    dtypes: Any,
    card: Card,
    interpret: Any,
) -> list[jax.Array]:
    """Σ term over the taps and filters that meet each input, as `(N, *spatial, C)`."""
    # Through a tap, position p reads entry p + ahead of one phase.
    ahead, phase = np.divmod(_taps(geometry) * geometry.dilation - geometry.low_pads, geometry.strides)
    target = np.ravel_multi_index(tuple(phase.T), geometry.strides)
    phases = int(target.max()) + 1
    extent = tuple(-(-n // s) for n, s in zip(geometry.input_shape, geometry.strides, strict=True))
    low, shift = ahead.max(0), ahead.max(0) - ahead
    size = (outputs[0].shape[0], *(shift.max(0) + extent).tolist(), outputs[0].shape[-1])
    moving = [in_groups(fitted(a, size, (0, *low.tolist(), 0)), geometry.groups)[None] for a in outputs]
    taps = Taps(geometry.window, extent, shift, np.zeros_like(target), target, phases)
    fixed = [_split_phases(a, geometry, extent, (0,) * len(extent), phases) for a in inputs]
    kernels = [_by_tap(a, geometry).mT for a in kernels]

    def swapped(moving: Arrays, kernels: Arrays, fixed: Arrays) -> Arrays:
        return term(fixed, kernels, moving)

    results = correlate("sum_onto_inputs", swapped, taps, moving, kernels, fixed, dtypes, card, interpret)
    return [_join_phases(a, geometry) for a in results]


def _taps(geometry: Geometry) -> np.ndarray:
    return np.array(list(np.ndindex(geometry.window)))


def _by_tap(kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """`(*window, C, F)` to `(groups, taps, C, F // groups)`, in float32."""
    kernel = in_groups(kernel.reshape(-1, *kernel.shape[-2:]), geometry.groups)
    return jnp.moveaxis(kernel, 2, 0).astype(jnp.float32)


def _split_phases(x: jax.Array, geometry: Geometry, extent: Shape, low: Shape, phases: int) -> jax.Array:
    """`(N, *spatial, C)`, moved up by `low`, to its first phases: `(phases, N, *extent, groups, C // groups)`."""
    pairs = list(zip(extent, geometry.strides, strict=True))
    x = fitted(x, (x.shape[0], *(n * s for n, s in pairs), x.shape[-1]), (0, *low, 0))
    x = x.reshape(x.shape[0], *(n for pair in pairs for n in pair), x.shape[-1])
    x = jnp.moveaxis(x, range(2, x.ndim - 1, 2), range(len(pairs)))
    return in_groups(x.reshape(-1, *x.shape[len(pairs) :]), geometry.groups)[:phases]


def _join_phases(x: jax.Array, geometry: Geometry) -> jax.Array:
    """The inverse of `_split_phases`, with zeros for the phases that are left out."""
    rank, (_, batch, *extent, _, _) = len(geometry.strides), x.shape
    x = fitted(x, (math.prod(geometry.strides), *x.shape[1:])).reshape(*geometry.strides, batch, *extent, -1)
    x = jnp.moveaxis(x, range(rank), range(2, x.ndim - 1, 2))
    x = x.reshape(batch, *(n * s for n, s in zip(extent, geometry.strides, strict=True)), -1)
    return fitted(x, (batch, *geometry.input_shape, x.shape[-1]))
