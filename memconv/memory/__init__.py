"""Tools that show where a JAX function's memory goes, and that lower it."""

from memconv.memory import offload
from memconv.memory._compress import compress_residuals
from memconv.memory._report import MemoryReport, memory_report
from memconv.memory._residuals import Residual, SavedResiduals, saved_residuals

__all__ = [
    "MemoryReport",
    "Residual",
    "SavedResiduals",
    "compress_residuals",
    "memory_report",
    "offload",
    "saved_residuals",
]
