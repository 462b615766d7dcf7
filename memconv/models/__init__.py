"""Networks built from memconv's layers, and trained runs of them."""

from memconv.models._classifier import Classifier, load
from memconv.models._errors import UnreadableError
from memconv.models._preprocessing import Preprocessing
from memconv.models._pretrained import pretrained
from memconv.models._resnet import ResNet, ResNet18, ResNet50
from memconv.models._spec import ModelSpec

__all__ = [
    "Classifier",
    "ModelSpec",
    "Preprocessing",
    "ResNet",
    "ResNet18",
    "ResNet50",
    "UnreadableError",
    "load",
    "pretrained",
]
