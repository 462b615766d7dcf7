"""Runs a PyTorch function of the inputs."""

import json
import logging
import math
import pathlib
import tempfile
import time
from typing import Any

import numpy as np
import torch
import torch._inductor.compile_fx  # Imported once for all workers, so that it is no part of a compile time.

from benchmarks.contenders.formulas import Function
from benchmarks.program import LEARNING_RATE, VALUE, require_fit
from benchmarks.work import Conv, Step, Work, cotangent_of, inputs_of, is_learned

# On a CPU, each compile would warn that there is no GPU.
logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
# Users probe their C++ compiler once. Each worker has an empty cache, and would add that to its compile time.
torch._inductor.config.cpp.vec_isa_ok = True

# The most arrays of a layer's unreduced output that any form here holds at once.
_LIVE_OUTPUTS = 12


class TorchProgram:
    """On the GPU if PyTorch sees one. `keeps_terms` says that the function may write out an array of all terms."""

    temp_bytes: int | None = None

    def __init__(self, work: Work, function: Function, *, compiled: bool = False, keeps_terms: bool = False) -> None:
        self.work, self.function, self.compiled, self.keeps_terms = work, function, compiled, keeps_terms
        self.platform, self.device = ("gpu", "cuda") if torch.cuda.is_available() else ("cpu", "cpu")
        torch.backends.cudnn.benchmark = True
        # Matrix products of tied weights use TF32 on a GPU, as JAX's do by default.
        torch.set_float32_matmul_precision("high" if self.device == "cuda" and not work.terms else "highest")

    def compile(self, most_bytes: float) -> float:
        """PyTorch compiles on a call, so this is the time of a first call less that of a second."""
        require_fit(self._bound(), most_bytes)
        if not self.compiled:
            return 0.0
        # Unrolled, a short sum over taps fuses with the reduction that follows. More compile threads start a pool of
        # processes, which pays only for a network's many GPU kernels.
        threads = 4 if isinstance(self.work, Step) and self.device == "cuda" else 1
        torch._inductor.config.compile_threads = threads
        options: Any = {"unroll_reductions_threshold": 17}
        self.function = torch.compile(self.function, fullgraph=True, dynamic=False, options=options)
        self.load()
        seconds = self._timed()[1] - self._timed()[1]
        del self.inputs, self.cotangent
        torch.cuda.empty_cache()
        return seconds

    def _bound(self) -> int:
        """The bytes of a run, estimated from the shapes, as PyTorch has no plan."""
        layers = self.work.layers().values() if isinstance(self.work, Step) else [self.work]
        convs = [layer for layer in layers if isinstance(layer, Conv)]
        outputs = sum(math.prod(layer.ordinary().output_shape) for layer in convs)
        windows = sum(layer.terms // layer.features for layer in convs)
        return 4 * (_LIVE_OUTPUTS * outputs + 3 * windows + self.keeps_terms * self.work.terms)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        if array.dtype.name == "bfloat16":
            return self._tensor(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array).to(self.device)

    def load(self) -> None:
        self.inputs = {
            name: self._tensor(a).requires_grad_(is_learned(name)) for name, a in inputs_of(self.work).items()
        }
        self.cotangent = self._tensor(cotangent_of(self.work))

    def _finished(self, result: Any) -> Any:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return result

    def forward(self) -> Any:
        """A compiled function runs its training graph: without gradients it would be compiled again."""
        with torch.set_grad_enabled(self.compiled):
            return self._finished(self.function(self.inputs))

    def forward_backward(self) -> Any:
        learned = {name: tensor for name, tensor in self.inputs.items() if tensor.requires_grad}
        value = self.function(self.inputs)
        grads = torch.autograd.grad(value, list(learned.values()), self.cotangent)
        with torch.no_grad():
            is_step = isinstance(self.work, Step)
            updated = is_step and torch._foreach_add(list(learned.values()), grads, alpha=-LEARNING_RATE)
        return self._finished(({VALUE: value.detach(), **dict(zip(learned, grads, strict=True))}, updated))

    def _timed(self) -> tuple[dict[str, torch.Tensor], float]:
        start = time.perf_counter()
        results, _ = self.forward_backward()
        return results, time.perf_counter() - start

    def first_run(self) -> tuple[dict[str, np.ndarray], float, int]:
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            results, seconds = self._timed()
            peak = torch.cuda.max_memory_allocated()
        else:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
                results, seconds = self._timed()
            peak = _allocated_at_most(run) + sum(tensor.nbytes for tensor in (*self.inputs.values(), self.cotangent))
        return {name: tensor.float().cpu().numpy() for name, tensor in results.items()}, seconds, peak


def _allocated_at_most(run: torch.profiler.profile) -> int:
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "trace.json")
        run.export_chrome_trace(str(path))
        events = json.loads(path.read_text(encoding="utf-8"))["traceEvents"]
    return max(event["args"]["Total Allocated"] for event in events if event.get("name") == "[memory]")
