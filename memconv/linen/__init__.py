"""Layers for flax.linen."""

from memconv.linen.conv import AdderConv, DistanceConv, SimilarityConv
from memconv.linen.loops import WeightedSum
from memconv.linen.symmetric import GroupBatchNorm, SymmetricConv, SymmetricDense

__all__ = [
    "AdderConv",
    "DistanceConv",
    "GroupBatchNorm",
    "SimilarityConv",
    "SymmetricConv",
    "SymmetricDense",
    "WeightedSum",
]
