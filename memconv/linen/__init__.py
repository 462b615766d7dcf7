"""Layers for flax.linen."""

from memconv.linen._conv import AdderConv, DistanceConv, SimilarityConv
from memconv.linen._loops import WeightedSum
from memconv.linen._symmetric import GroupBatchNorm, SymmetricConv, SymmetricDense

__all__ = [
    "AdderConv",
    "DistanceConv",
    "GroupBatchNorm",
    "SimilarityConv",
    "SymmetricConv",
    "SymmetricDense",
    "WeightedSum",
]
