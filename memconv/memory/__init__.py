"""Tools that show where a JAX function's memory goes, and that lower it."""

from memconv.memory import offload
from memconv.memory._buffers import Buffer
from memconv.memory._compress import compress_residuals
from memconv.memory._fit import BudgetError, Fitted, fit_in_memory
from memconv.memory._report import MemoryReport, memory_report
from memconv.memory._residuals import Residual, SavedResiduals, saved_residuals

__all__ = [
    "BudgetError",
    "Buffer",
    "Fitted",
    "MemoryReport",
    "Residual",
    "SavedResiduals",
    "compress_residuals",
    "fit_in_memory",
    "memory_report",
    "offload",
    "saved_residuals",
]
