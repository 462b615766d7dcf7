"""Layers for flax.nnx."""

from memconv.nnx.conv import AdderConv, DistanceConv, SimilarityConv
from memconv.nnx.fixed import Fixed
from memconv.nnx.loops import WeightedSum
from memconv.nnx.symmetric import GroupBatchNorm, SymmetricConv, SymmetricDense

__all__ = [
    "AdderConv",
    "DistanceConv",
    "Fixed",
    "GroupBatchNorm",
    "SimilarityConv",
    "SymmetricConv",
    "SymmetricDense",
    "WeightedSum",
]
