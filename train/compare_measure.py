"""A config's step time and true peak. An allocator's peak cannot be reset, so each gets a new process."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any

import jax
import numpy as np

from memconv.memory._report import MemoryReport
from memconv.memory._tables import format_bytes
from memconv.memory._targets import compile_here

from .budget import abstract_step
from .config import Config
from .devices import Devices
from .display import say
from .errors import is_out_of_memory
from .step import abstract_training

_MOST_STEPS, _MOST_SECONDS = 20, 2.0
_UNMEASURED = dict.fromkeys(("device", "skipped", "step_seconds", "allocated_bytes", "reserved_bytes", "process_bytes"))


def _step_time(row: dict[str, Any]) -> str:
    seconds = row["measured"]["step_seconds"]
    return "not run" if seconds is None else f"{seconds * 1000:,.1f} ms"


COLUMNS: dict[str, Callable[[dict[str, Any]], str]] = {
    "step": _step_time,
    "allocated": lambda row: format_bytes(row["measured"]["allocated_bytes"]),
    "reserved": lambda row: format_bytes(row["measured"]["reserved_bytes"]),
    "process": lambda row: format_bytes(row["measured"]["process_bytes"]),
}


def title_and_caption(rows: list[dict[str, Any]]) -> tuple[str, str]:
    device = next(filter(None, (row["measured"]["device"] for row in rows)), "this machine")
    notes = [
        f"{row['config']} ({row['form']}): {row['measured']['skipped']}" for row in rows if row["measured"]["skipped"]
    ]
    meaning = "Peaks of the device's allocator, and of the process in the host's memory, compiler included."
    return f"Measured on {device}", "\n".join([meaning, *notes])


def measure(config: Config, label: str) -> dict[str, Any]:
    """The figures of `config` from a new process. Those that are missing are None, and "skipped" says why."""
    say(f"Measuring {label}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        try:
            return _UNMEASURED | child.submit(_figures, config).result()
        except BrokenExecutor:
            return _UNMEASURED | {"skipped": "its process died, perhaps for lack of memory"}


def random_batch(config: Config) -> tuple[jax.Array, jax.Array]:
    """Images and labels of the shapes that `config`'s step takes."""
    training, random = abstract_training(config), np.random.default_rng(0)
    images, labels = training.abstract_batch(config.train.batch_size)
    pixels = random.integers(256, size=images.shape, dtype=images.dtype)
    return jax.device_put((pixels, random.integers(training.classes, size=labels.shape, dtype=labels.dtype)))


def too_large(needed: int) -> str | None:
    """Why `needed` bytes do not fit this machine's first device, or None if they do."""
    limit = Devices(1).memory_limit()
    if limit is None or needed <= limit:
        return None
    return f"it needs {format_bytes(needed)}, and the device has {format_bytes(limit)}"


def _process_peak() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _run_steps(config: Config) -> dict[str, Any]:
    jitted, shapes, _ = abstract_step(config)
    step = compile_here(jitted, *shapes)
    if reason := too_large(MemoryReport.from_compiled(step).peak_bytes):
        return {"skipped": reason}
    state, batch = jax.jit(abstract_training(config).first_state)(), random_batch(config)
    seconds: list[float] = []
    while len(seconds) <= _MOST_STEPS and sum(seconds[1:]) < _MOST_SECONDS:
        started = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, *batch))
        seconds.append(time.perf_counter() - started)
    allocator = jax.local_devices()[0].memory_stats() or {}
    return {
        "step_seconds": statistics.median(seconds[1:]),  # The first step warms up.
        "allocated_bytes": allocator.get("peak_bytes_in_use"),
        "reserved_bytes": allocator.get("peak_pool_bytes"),
        "process_bytes": _process_peak(),
    }


def _figures(config: Config) -> dict[str, Any]:
    try:
        figures = _run_steps(config)
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        figures = {"skipped": "the device ran out of memory"}
    return figures | {"device": jax.local_devices()[0].device_kind}
