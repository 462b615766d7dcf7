"""Checks one compiled program against the reference, and then times it."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.program import VALUE, Program
from benchmarks.results import Measurement
from benchmarks.work import Conv, Step, Work

Samples = dict[str, np.ndarray]

_SAMPLED_ENTRIES = 2**16
_LEAST_SECONDS = {"cpu": 0.2, "gpu": 0.05}
_ONE_RUN_FROM_SECONDS, _MOST_SECONDS, _FEWEST_REPEATS = 5.0, 1.0, 3


def sampled(results: dict[str, np.ndarray]) -> Samples:
    """Small arrays whole, and the same seeded entries of a large one in every process, in float64."""

    def sample(array: np.ndarray) -> np.ndarray:
        if array.size <= _SAMPLED_ENTRIES:
            return array
        return array.flat[np.random.default_rng(0).integers(array.size, size=_SAMPLED_ENTRIES)]

    return {name: np.asarray(sample(array), np.float64) for name, array in results.items()}


def tolerance(work: Work, name: str, platform: str) -> float:
    """The largest relative error that rounding explains."""
    if work.dtype == "bfloat16":
        return 2e-2
    if isinstance(work, Step):  # Rounding flips a few signs and ReLUs, and each layer passes that on.
        return 1e-2 if name == VALUE else 1e-1
    if (
        isinstance(work, Conv) and (work.reduce == "min" or work.metric == "dilation") and name != VALUE
    ):  # Of two near ties, either may win.
        return 2e-2
    uses_tf32 = platform == "gpu" and not work.terms
    return 5e-3 if uses_tf32 else 1e-3


def _relative_error(found: np.ndarray | None, expected: np.ndarray) -> float:
    if found is None or found.shape != expected.shape or not np.isfinite(found).all():
        return math.inf
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1))


def _are_enough(times: list[float], platform: str) -> bool:
    """A first run is cold, so only a very slow one stands alone."""
    repeats = times[1:]
    if not repeats:
        return sum(times) >= _ONE_RUN_FROM_SECONDS
    return sum(repeats) >= (_LEAST_SECONDS[platform] if len(repeats) >= _FEWEST_REPEATS else _MOST_SECONDS)


def _least_time(run: Callable[[], Any], platform: str, first: float | None = None) -> tuple[float, int]:
    """The least time of several runs, `first` among them, and their number."""
    times = [] if first is None else [first]
    while not _are_enough(times, platform):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times), len(times)


def is_worth_repeating(found: Measurement) -> bool:
    return found.forward_backward is not None and found.forward_backward < _ONE_RUN_FROM_SECONDS


def timed_again(program: Program, found: Measurement) -> Measurement:
    """`found`, with the times of further runs taken in."""
    both, runs = _least_time(program.forward_backward, program.platform)
    least = {"forward_backward": min(both, found.forward_backward or both), "runs": runs + (found.runs or 0)}
    if found.forward:
        least["forward"] = min(found.forward, _least_time(program.forward, program.platform)[0])
    return found.model_copy(update=least)


def measure(program: Program, work: Work, expected: Samples | None, *, exact: bool = True) -> Measurement:
    """Times `program` if it gives `expected`, or if it is not meant to be `exact`.

    With nothing expected, its results need only be finite.
    """
    program.load()
    results, first, peak = program.first_run()
    found, error = sampled(results), None
    del results
    if expected is None:
        faults = [f"{name} is not finite" for name, array in found.items() if not np.isfinite(array).all()]
    else:
        errors = {name: _relative_error(found.get(name), expected[name]) for name in (VALUE, *expected)}
        wrong = [name for name in errors if exact and not errors[name] <= tolerance(work, name, program.platform)]
        faults = [f"{name if name == VALUE else f'gradient of {name}'} is off by {errors[name]:.2g}" for name in wrong]
        error = min(max(errors.values()), float(np.finfo(np.float32).max))  # JSON has no infinity.
    if faults:
        return Measurement(status="wrong", detail=faults[0], error=error)
    both, runs = _least_time(program.forward_backward, program.platform, first)
    forward = None if isinstance(work, Step) else _least_time(program.forward, program.platform)[0]
    return Measurement(
        status="ok",
        forward=forward,
        forward_backward=both,
        runs=runs,
        first_run=first,
        peak_bytes=peak,
        temp_bytes=program.temp_bytes,
        error=error,
    )
