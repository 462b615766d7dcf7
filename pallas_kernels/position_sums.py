"""Sums with one result for each position and channel: a layer's output, and its input's gradient.

Both are one correlation of stride 1. Each result has *fixed* operands of its own shape, and reads the *moving*
operands at an offset for each tap. A stride only splits the input into phases (positions with equal remainders): the
output reads from every phase, and the input's gradient is computed phase by phase, from the taps that reach it.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.correlation import Correlation, Taps, Walked, correlate
from pallas_kernels.geometry import Geometry, Shape, fitted, in_groups
from pallas_kernels.tiles import Needs
from pallas_kernels.work import Arrays, Work


class Forward:
    """A layer's operands, as a correlation that has the layer's outputs as its results."""

    def __init__(self, geometry: Geometry, inputs: Arrays, kernels: Arrays) -> None:
        self.geometry, self.inputs, self.kernels = geometry, inputs, kernels
        shift, phase = np.divmod(_taps(geometry) * geometry.dilation, geometry.strides)
        source = np.ravel_multi_index(tuple(phase.T), geometry.strides)
        self.taps = Taps(geometry.window, geometry.output_shape, shift, source, np.zeros_like(source), 1)

    def moving(self, x: jax.Array) -> jax.Array:
        extent = tuple(map(int, self.taps.shift.max(0) + self.taps.extent))
        return _split_phases(x, self.geometry, extent, self.geometry.low_pads, int(self.taps.source.max()) + 1)

    def still(self, a: jax.Array) -> jax.Array:
        return in_groups(a, self.geometry.groups)[None]

    def by_tap(self, kernel: jax.Array) -> jax.Array:
        return _by_tap(kernel, self.geometry)

    def plan(self, work: Work, needs: Needs, by_example: bool = False) -> Correlation:
        moving, kernel = jax.eval_shape(self.moving, self.inputs[0]), jax.eval_shape(self.by_tap, self.kernels[0])
        return Correlation(work, self.taps, moving.shape, kernel.shape, needs, by_example)

    def walked(self, plan: Correlation, statistics: Arrays) -> Walked:
        moving, kernels = list(map(self.moving, self.inputs)), list(map(self.by_tap, self.kernels))
        return plan.walked(moving, kernels, list(map(self.still, statistics)))


def sum_onto_outputs(work: Work, inputs: Arrays, kernels: Arrays, outputs: Arrays, dtypes: Any) -> list[jax.Array]:
    """Σ term over taps and channels, as `(N, *positions, F)`."""
    layer = Forward(work.geometry, inputs, kernels)
    operands = list(map(layer.moving, inputs)), list(map(layer.by_tap, kernels)), list(map(layer.still, outputs))
    return [a.reshape(*a.shape[1:-2], -1) for a in correlate("sum_onto_outputs", work, layer.taps, *operands, dtypes)]


def sum_onto_inputs(work: Work, inputs: Arrays, kernels: Arrays, outputs: Arrays, dtypes: Any) -> list[jax.Array]:
    """Σ term over the taps and filters that meet each input, as `(N, *spatial, C)`."""
    geometry = work.geometry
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
    swapped = dataclasses.replace(work, term=lambda moving, kernels, fixed: work.term(fixed, kernels, moving))
    results = correlate("sum_onto_inputs", swapped, taps, moving, kernels, fixed, dtypes)
    return [_join_phases(a, geometry) for a in results]


def _taps(geometry: Geometry) -> np.ndarray:
    return np.indices(geometry.window).reshape(len(geometry.window), -1).T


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
