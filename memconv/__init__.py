"""Distance, similarity and weight-tied convolutions in the memory of an ordinary one.

The Flax layers are in `memconv.nnx` and `memconv.linen`, and the networks in `memconv.models`.
"""

from memconv import initializers, policies, symmetry
from memconv.adder import adder_conv
from memconv.distance import best_match, distance_conv
from memconv.loops import accumulate
from memconv.memory.compress import compress_residuals
from memconv.memory.report import memory_report
from memconv.memory.residuals import saved_residuals
from memconv.mex import mex_pool
from memconv.similarity import similarity_conv
from memconv.symmetric import symmetric_conv, symmetric_dense

__all__ = [
    "accumulate",
    "adder_conv",
    "best_match",
    "compress_residuals",
    "distance_conv",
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
