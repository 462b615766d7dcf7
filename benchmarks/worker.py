"""A process for one contender on one case, so that a crash, a thread pool or a memory pool stays with its owner."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import jax

from benchmarks import machine
from benchmarks.contenders import REFERENCE, Contender
from benchmarks.measure import Samples, measure, sampled, timed_again
from benchmarks.program import Program
from benchmarks.results import Machine, Measurement
from benchmarks.work import Work

T = TypeVar("T")

_CONTEXT = multiprocessing.get_context("forkserver")
_compiled: list[Program] = []


def describe_machine() -> Machine:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, ({},)) as process:
        return process.submit(machine.describe).result()


def preload(contenders: Iterable[Contender], platform: str) -> None:
    """Has the libraries imported once, in the process that workers are forked from. Call it before any worker.

    On a GPU each worker imports PyTorch and Triton itself: they may start CUDA, which does not survive a fork.
    """
    modules = [
        c.module for c in contenders if not c.needs or (platform == "cpu" and c.installed and platform in c.platforms)
    ]
    _CONTEXT.set_forkserver_preload([__name__, REFERENCE.module, *modules])


def _start(environment: dict[str, str]) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    os.environ.update(environment)
    if "JAX_PLATFORMS" in environment:
        jax.config.update("jax_platforms", environment["JAX_PLATFORMS"])
    jax.config.update("jax_enable_compilation_cache", False)


class Worker(ProcessPoolExecutor):
    """Runs the functions below in a new process, with further environment variables."""

    def __init__(self, **environment: str) -> None:
        # Several workers share a GPU, so none takes its memory ahead of use.
        environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "KINETO_LOG_LEVEL": "6"}
        super().__init__(1, _CONTEXT, _start, (environment,))

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return self.submit(function, *args).result()


def compile_program(contender: Contender, work: Work, platform: str, most_bytes: float) -> float:
    """Compiles the contender's program and keeps it for `measure_program`. Returns the compile time."""
    program = contender.build(work)
    if program.platform != platform:
        raise RuntimeError(f"its library was built for the {program.platform}, not the {platform}")
    _compiled.append(program)
    return program.compile(most_bytes)


def measure_program(work: Work, expected: Samples | None, exact: bool) -> Measurement:
    return measure(_compiled[-1], work, expected, exact=exact)


def time_program_again(found: Measurement) -> Measurement:
    return timed_again(_compiled[-1], found)


def reference_samples(work: Work, most_bytes: float) -> Samples:
    with jax.enable_x64():
        program = REFERENCE.build(work)
        program.compile(most_bytes)
        program.load()
        return sampled(program.first_run()[0])
