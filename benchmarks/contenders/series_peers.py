"""STUMPY's and aeon's sliding distances, in float64. They have no gradients, so only their forward pass is timed."""

import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks import machine
from benchmarks.program import VALUE
from benchmarks.work import Conv, inputs_of

# From series as `(N, steps)` and shapelets as `(F, length)` to the `(N, F)` least distances.
Search = Callable[[np.ndarray, np.ndarray], np.ndarray]


class SeriesProgram:
    platform = "cpu"
    temp_bytes: int | None = None

    def __init__(self, layer: Conv, search: Search) -> None:
        x, kernel = (a.astype(np.float64) for a in inputs_of(layer).values())
        self.search, self.arrays = search, (x[..., 0], np.ascontiguousarray(kernel[:, 0].T))

    def compile(self, most_bytes: float) -> float:
        """Numba compiles on a first call."""
        start = time.perf_counter()
        self.search(*(a[:2] for a in self.arrays))
        return time.perf_counter() - start

    def load(self) -> None:
        """NumPy's arrays are in place."""

    def forward(self) -> Any:
        return self.search(*self.arrays)

    forward_backward = forward

    def first_run(self) -> tuple[dict[str, np.ndarray], float, int]:
        tracemalloc.start()
        start, value = time.perf_counter(), self.forward()
        seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return {VALUE: value}, seconds, peak + sum(a.nbytes for a in self.arrays)


def _on_all_cores(least: Callable[[np.ndarray], np.ndarray], shapelets: np.ndarray) -> np.ndarray:
    with ThreadPoolExecutor(machine.cores()) as pool:
        return np.stack(list(pool.map(least, shapelets)), 1)


def _stumpy(series: np.ndarray, shapelets: np.ndarray) -> np.ndarray:
    """One call for each shapelet, on all series end to end."""
    import stumpy

    length = shapelets.shape[1]
    joined = np.pad(series.ravel(), (0, length - 1))

    def least(shapelet: np.ndarray) -> np.ndarray:
        profile = stumpy.mass(shapelet, joined, normalize=False)
        return profile.reshape(series.shape)[:, : series.shape[1] - length + 1].min(1)

    return _on_all_cores(least, shapelets)


def _aeon_l2(series: np.ndarray, shapelets: np.ndarray) -> np.ndarray:
    from aeon.similarity_search.subsequence import MASS

    search = MASS(length=shapelets.shape[1], normalize=False).fit(series[:, None])
    return np.sqrt(_on_all_cores(lambda shapelet: search.compute_distance_profile(shapelet[None]).min(1), shapelets))


def _aeon_l1(series: np.ndarray, shapelets: np.ndarray) -> np.ndarray:
    """The loop of `RandomDilatedShapeletTransform`, which itself takes no given shapelets."""
    from aeon.transformations.collection.shapelet_based._dilated_shapelet_transform import dilated_shapelet_transform

    ones, unused = np.ones(len(shapelets), np.int32), np.zeros((len(shapelets), 1))
    lengths, normalised = ones * shapelets.shape[1], ones == 0
    bank = shapelets[:, None], ones, lengths, ones, unused[:, 0], normalised, unused, unused, ones
    return dilated_shapelet_transform(np.ascontiguousarray(series[:, None]), bank)[:, ::3]


def with_stumpy(layer: Conv) -> SeriesProgram:
    return SeriesProgram(layer, _stumpy)


def with_aeon(layer: Conv) -> SeriesProgram:
    return SeriesProgram(layer, _aeon_l1 if layer.metric == "l1" else _aeon_l2)
