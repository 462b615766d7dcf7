"""Networks built from memconv's layers."""

from memconv.models.resnet import ResNet18
from memconv.models.spec import ModelSpec

__all__ = ["ModelSpec", "ResNet18"]
