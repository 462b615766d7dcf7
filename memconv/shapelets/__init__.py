"""Scikit-learn estimators that classify and describe time series by shapelets: short patterns that match anywhere."""

from memconv.shapelets._bank import Shapelet
from memconv.shapelets._estimators import ShapeletClassifier, ShapeletTransform
from memconv.shapelets._files import read_ucr

__all__ = ["Shapelet", "ShapeletClassifier", "ShapeletTransform", "read_ucr"]
