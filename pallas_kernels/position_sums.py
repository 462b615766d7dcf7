"""Sums with one result for each position and channel: a layer's output, and its input's gradient.

Both are one correlation. Each result has *fixed* operands of its own shape, and reads the *moving* operands at an
offset for each tap. A stride splits the input into phases (positions with equal remainders), and the input's gradient
is computed phase by phase, from the taps that reach it.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from pallas_kernels.correlation import Correlation, Taps, correlate
from pallas_kernels.geometry import Geometry, in_groups
from pallas_kernels.tiles import Needs
from pallas_kernels.work import Arrays, Work


def _offsets(geometry: Geometry) -> np.ndarray:
    """`(taps, axes)`: where in the input each tap of the first position reads."""
    return np.indices(geometry.window).reshape(len(geometry.window), -1).T * geometry.dilation - geometry.low_pads


def _forward_taps(geometry: Geometry) -> Taps:
    shift, positions = _offsets(geometry), geometry.output_shape
    return Taps(geometry.window, positions, geometry.strides, shift, (1,) * len(positions), 0 * shift[:, 0], positions)


def _by_tap(kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """`(*window, C, F)` as `(taps, C, groups, F // groups)`."""
    return in_groups(kernel.reshape(-1, *kernel.shape[-2:]), geometry.groups)


def forward_plan(work: Work, x: jax.Array, kernel: Any, needs: Needs, by_example: bool = False) -> Correlation:
    """The correlation that has a layer's outputs as its results."""
    shape = jax.eval_shape(lambda a: _by_tap(a, work.geometry), kernel).shape
    return Correlation(work, _forward_taps(work.geometry), x.shape, shape, needs, by_example)


def sum_onto_outputs(
    work: Work, inputs: Arrays, kernels: Arrays, outputs: Arrays, dtypes: Any, statistics: Arrays = ()
) -> list[jax.Array]:
    """Σ term over taps and channels, as `(N, *positions, F)`. `statistics` are `(N, *positions, C)`."""
    kernels = [_by_tap(a, work.geometry) for a in kernels]
    return correlate(
        "sum_onto_outputs", work, _forward_taps(work.geometry), inputs, kernels, outputs, dtypes, statistics
    )


def sum_onto_inputs(work: Work, inputs: Arrays, kernels: Arrays, outputs: Arrays, dtypes: Any) -> list[jax.Array]:
    """Σ term over the taps and filters that meet each input, as `(N, *spatial, C)`."""
    geometry = work.geometry
    # Through a tap, position p reads entry p + ahead of one phase.
    ahead, digits = np.divmod(_offsets(geometry), geometry.strides)
    phase = np.ravel_multi_index(tuple(digits.T), geometry.strides)
    extent = tuple(-(-n // s) for n, s in zip(geometry.input_shape, geometry.strides, strict=True))
    taps = Taps(geometry.window, extent, (1,) * len(extent), -ahead, geometry.strides, phase, geometry.input_shape)
    kernels = [_by_tap(a, geometry).swapaxes(1, 3) for a in kernels]
    swapped = dataclasses.replace(work, term=lambda moving, kernels, fixed: work.term(fixed, kernels, moving))
    return correlate("sum_onto_inputs", swapped, taps, outputs, kernels, inputs, dtypes)
