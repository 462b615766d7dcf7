"""Layers for flax.nnx."""

from memconv.nnx._conv import AdderConv, CustomConv, DistanceConv, SimilarityConv
from memconv.nnx._fixed import Fixed
from memconv.nnx._loops import WeightedSum
from memconv.nnx._symmetric import GroupBatchNorm, SymmetricConv, SymmetricDense

__all__ = [
    "AdderConv",
    "CustomConv",
    "DistanceConv",
    "Fixed",
    "GroupBatchNorm",
    "SimilarityConv",
    "SymmetricConv",
    "SymmetricDense",
    "WeightedSum",
]
