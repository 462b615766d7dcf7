"""Networks built from memconv's layers, and trained runs of them."""

from memconv.models.classifier import Classifier, load
from memconv.models.errors import UnreadableError
from memconv.models.preprocessing import Preprocessing
from memconv.models.resnet import ResNet18
from memconv.models.spec import ModelSpec

__all__ = ["Classifier", "ModelSpec", "Preprocessing", "ResNet18", "UnreadableError", "load"]
