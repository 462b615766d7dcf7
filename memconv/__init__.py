"""Distance, similarity and weight-tied convolutions in the memory of an ordinary one."""

import importlib
from typing import Any

from memconv.memory.report import memory_report as memory_report

_HOMES = {
    "similarity_conv": "similarity", "distance_conv": "distance", "best_match": "distance", "adder_conv": "adder",
    "mex_pool": "mex", "symmetric_dense": "symmetric", "symmetric_conv": "symmetric", "accumulate": "loops",
    "saved_residuals": "memory.residuals", "memory_report": "memory.report", "compress_residuals": "memory.compress",
}  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"memconv.{_HOMES[name]}"), name)
    if name in ("symmetry", "policies", "initializers"):
        return importlib.import_module(f"memconv.{name}")
    raise AttributeError(name)
