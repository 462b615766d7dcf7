"""Networks built from memconv's layers, and trained runs of them."""

from memconv.models._classifier import Classifier, load
from memconv.models._errors import UnreadableError
from memconv.models._preprocessing import Preprocessing
from memconv.models._resnet import ResNet18
from memconv.models._spec import ModelSpec

__all__ = ["Classifier", "ModelSpec", "Preprocessing", "ResNet18", "UnreadableError", "load"]
