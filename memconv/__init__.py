"""Distance, similarity and weight-tied convolutions in the memory of an ordinary one.

The Flax layers are in `memconv.nnx` and `memconv.linen`, and the networks in `memconv.models`.
"""

from memconv import initializers, policies, symmetry
from memconv._ops.accumulate import accumulate
from memconv._ops.adder import adder_conv
from memconv._ops.custom import custom_conv
from memconv._ops.distance import best_match, distance_conv
from memconv._ops.mex import mex_pool
from memconv._ops.similarity import similarity_conv
from memconv._ops.symmetric import symmetric_conv, symmetric_dense
from memconv.memory import compress_residuals, fit_in_memory, memory_report, saved_residuals

__version__ = "0.2.0"

__all__ = [
    "accumulate",
    "adder_conv",
    "best_match",
    "compress_residuals",
    "custom_conv",
    "distance_conv",
    "fit_in_memory",
    "initializers",
    "memory_report",
    "mex_pool",
    "policies",
    "saved_residuals",
    "similarity_conv",
    "symmetric_conv",
    "symmetric_dense",
    "symmetry",
]
