"""Layers for flax.linen."""

from memconv.linen._conv import AdderConv, CustomConv, DistanceConv, SimilarityConv
from memconv.linen._convert import from_conv
from memconv.linen._loops import WeightedSum
from memconv.linen._symmetric import GroupBatchNorm, SymmetricConv, SymmetricDense

__all__ = [
    "AdderConv",
    "CustomConv",
    "DistanceConv",
    "GroupBatchNorm",
    "SimilarityConv",
    "SymmetricConv",
    "SymmetricDense",
    "WeightedSum",
    "from_conv",
]
