"""The memory that a config's step will need, beside other ways of computing it."""

import functools
import itertools
import math

import jax

from memconv.memory._report import MemoryReport, memory_report

from .budget import abstract_step
from .config import MAX_BATCH, Config
from .errors import is_out_of_memory
from .step import with_shape

_INTERPOLATIONS = 8


def twins(config: Config) -> dict[str, Config]:
    """The networks that a config's memory is set beside. A user's own layer has no known plain formula."""
    if config.model.conv == "ordinary":
        return {}
    config = config.without_budget()
    return ({} if config.model.is_own else {"plain formula": _plain(config)}) | {"ordinary": _ordinary(config)}


def _plain(config: Config) -> Config:
    """The same network, with each layer written as its plain formula."""
    return config.replace(model={"implementation": "reference"})


def _ordinary(config: Config) -> Config:
    """The same network, policy and compression, with ordinary convolutions."""
    return config.replace(model={"conv": "ordinary", "metric": "auto", "implementation": "auto", "split_signs": False})


@functools.cache
def plan(config: Config, target: str | None = None) -> MemoryReport:
    """XLA's plan for one training step on one device: this machine's, or the card `target`."""
    step = abstract_step(config, target)
    return memory_report(step.jitted, *step.shapes, target=target)


def plan_if_possible(config: Config, target: str | None = None) -> MemoryReport | None:
    """`plan`, or None where the compiler itself runs out of memory, as it may while it tunes kernels on a GPU."""
    try:
        return plan(config, target)
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return None


def largest_batch(config: Config, limit_bytes: int, target: str | None = None, *, exact: bool = True) -> int:
    """The largest batch whose planned peak is within `limit_bytes` on one device, or 0 if none is.

    Each try compiles the step, so the search follows the line through its last two tries: a few are enough.
    Without `exact`, it stops at the first batch that fits.
    """
    config, parts = with_shape(config).without_budget(), config.train.accumulate
    fits, too_large = 0, MAX_BATCH // parts + 1
    size, last = config.train.part_size, None
    for attempt in itertools.count():
        report = plan_if_possible(config.replace(train={"batch_size": size * parts}), target)
        fits, too_large = (size, too_large) if report and report.peak_bytes <= limit_bytes else (fits, size)
        if too_large - fits == 1 or (fits and not exact):
            break
        guess = math.isqrt(max(fits, 1) * too_large)
        if report and attempt < _INTERPOLATIONS:
            last_size, last_peak = last or (0, report.alias_bytes)
            if (slope := (report.peak_bytes - last_peak) / (size - last_size)) > 0:
                guess = math.floor(size + (limit_bytes - report.peak_bytes) / slope)
            last = size, report.peak_bytes
        size = min(max(guess, fits + 1), too_large - 1)
    return fits * parts
