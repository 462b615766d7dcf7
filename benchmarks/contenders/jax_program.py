"""Runs a JAX function of the inputs."""

import time
from typing import Any

import jax
import numpy as np

from benchmarks.contenders.formulas import Function
from benchmarks.program import LEARNING_RATE, VALUE, require_fit
from benchmarks.work import Inputs, Step, Work, cotangent_of, inputs_of, is_learned
from memconv.memory._report import MemoryReport


class JaxProgram:
    """Compiled ahead of time, so that it is sized by XLA's plan before anything is put on the device.

    `options` go to XLA's compiler.
    """

    temp_bytes: int | None = None

    def __init__(self, work: Work, function: Function, *, float64: bool = False, options: Any = None) -> None:
        self.work, self.function, self.float64, self.options = work, function, float64, options
        self.platform = jax.default_backend()
        self.inputs = {name: self._widened(array) for name, array in inputs_of(work).items()}

    def _widened(self, array: np.ndarray) -> np.ndarray:
        return array.astype(np.float64) if self.float64 and array.dtype != np.int32 else array

    def both_passes(self, inputs: Inputs, cotangent: jax.Array) -> tuple[Inputs, Inputs]:
        learned = {name: array for name, array in inputs.items() if is_learned(name)}
        value, pullback = jax.vjp(lambda learned: self.function(inputs | learned), learned)
        (grads,) = pullback(cotangent)
        updated = {name: learned[name] - LEARNING_RATE * grads[name] for name in grads if isinstance(self.work, Step)}
        return {VALUE: value, **grads}, updated

    def compile(self, most_bytes: float) -> float:
        cotangent = jax.ShapeDtypeStruct(self.work.output_shape, np.float64 if self.float64 else self.work.dtype)
        start = time.perf_counter()
        self._both = jax.jit(self.both_passes).lower(self.inputs, cotangent).compile(self.options)
        seconds = time.perf_counter() - start
        plan = MemoryReport.from_compiled(self._both)
        self._peak_bytes, self.temp_bytes = plan.peak_bytes, plan.temp_bytes
        require_fit(self._peak_bytes, most_bytes)
        if not (self.float64 or isinstance(self.work, Step)):
            self._forward = jax.jit(self.function).lower(self.inputs).compile(self.options)
        return seconds

    def load(self) -> None:
        arguments = jax.device_put((self.inputs, self._widened(cotangent_of(self.work))))
        self.inputs, self.cotangent = jax.block_until_ready(arguments)

    def forward(self) -> Any:
        return self._forward(self.inputs).block_until_ready()

    def forward_backward(self) -> Any:
        return jax.block_until_ready(self._both(self.inputs, self.cotangent))

    def first_run(self) -> tuple[dict[str, np.ndarray], float, int]:
        start = time.perf_counter()
        results, _ = self.forward_backward()
        seconds = time.perf_counter() - start
        return jax.device_get(results), seconds, self._peak_bytes
