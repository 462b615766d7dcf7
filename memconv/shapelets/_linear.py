"""The linear model on the shapelets' features."""

import dataclasses
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special
from sklearn.linear_model import Ridge, RidgeCV
from threadpoolctl import threadpool_limits

# Penalties, in units of the mean squared length of a series' features.
_PENALTIES = np.logspace(-3, 1, 9)
# Leaving one out takes cubic time, so no more series than this choose the penalty.
_CHOOSING = 2048
# Probabilities are calibrated on as many of the folds as give this many series.
_FOLDS, _CALIBRATING = 5, 200
_RELEVANCE = 0.75


def standardize(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Overwrites `(series, ...)` with z-scores. Returns the mean and the gain, which is 0 for a constant feature."""
    mean = features.mean(0, dtype=float).astype(features.dtype)
    features -= mean
    deviation = np.sqrt(np.einsum("n...,n...->...", features, features) / len(features))
    gain = 1 / np.where(deviation > 1e-5 * (1 + abs(mean)), deviation, np.inf)
    features *= gain
    return mean, gain


@dataclasses.dataclass(frozen=True)
class Linear:
    """A logit for each class, from `(series, shapelets, features)`."""

    mean: np.ndarray  # (shapelets, features)
    bounds: tuple[np.ndarray, np.ndarray]
    weights: np.ndarray  # (classes, shapelets, features)
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        centred = features.clip(*self.bounds) - self.mean
        # In float64, so that a series' logits do not depend on the series beside it.
        return np.einsum("nsf,csf->nc", centred, self.weights, dtype=float) + self.bias


def bounds(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's range, widened. One that hardly varied in training could otherwise outvote all the others."""
    low, high = features.min(0), features.max(0)
    return low - (high - low) / 2, high + (high - low) / 2


def class_means(features: np.ndarray, classes: np.ndarray) -> np.ndarray:
    members = (classes == np.arange(classes.max() + 1)[:, None]).astype(features.dtype)
    return np.tensordot(members / members.sum(1, keepdims=True), features, 1)


def relevance(z: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """From z-scores, a scale for each feature that grows with the share of its variance that the classes explain."""
    shares = (np.bincount(classes) / len(classes)).astype(z.dtype)
    return np.tensordot(shares, np.square(class_means(z, classes)), 1) ** _RELEVANCE


def sample(classes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` series, or one of each class if that is more, in a random order that takes the classes in turn."""
    order = np.lexsort((rng.random(len(classes)), classes))
    turns = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    return order[np.argsort(turns, kind="stable")][: max(count, classes.max() + 1)]


def _ridge(z: np.ndarray, classes: np.ndarray, weights: np.ndarray, penalty: float | None) -> tuple[Any, Any, float]:
    """Coefficients, intercepts and the penalty: by default the best if one series is left out. It overwrites `z`."""
    z *= (scales := relevance(z, classes))
    targets = 2 * np.eye(classes.max() + 1, dtype=z.dtype)[classes] - 1
    unit = float(np.einsum("nf,nf->n", z, z).mean()) or 1
    model = RidgeCV(unit * _PENALTIES) if penalty is None else Ridge(unit * penalty, copy_X=False)
    model.fit(z, targets, weights.astype(z.dtype))
    return model.coef_ * scales, model.intercept_, penalty or model.alpha_ / unit


def _sharpness(z: np.ndarray, classes: np.ndarray, weights: np.ndarray, penalty: float) -> float:
    """The factor that makes the scores of unseen series the likeliest logits.

    Leaving one out would not do: that series' label has already shaped the features' relevance.
    """
    order, scores, labels = np.argsort(classes, kind="stable"), [], list[int]()
    order = order[np.bincount(classes)[classes[order]] > 1]  # No fold may take a whole class.
    for fold in range(_FOLDS):
        if len(held := order[fold::_FOLDS]) and len(labels) < _CALIBRATING:
            rest = np.delete(np.arange(len(z)), held)
            mean = (others := z[rest]).mean(0)
            others -= mean
            coefficients, bias, _ = _ridge(others, classes[rest], weights[rest], penalty)
            scores.append((z[held] - mean) @ coefficients.T + bias)
            labels.extend(classes[held])
    if not labels:
        return 1.0
    unseen, doubt, count = np.vstack(scores), 1 / (len(labels) + 2), classes.max() + 1
    truth = (1 - doubt) * np.eye(count)[labels] + doubt / count  # As in Platt's scaling, no label is certain.

    def loss(log_factor: float) -> float:
        return -(truth * scipy.special.log_softmax(np.exp(log_factor) * unseen, 1)).sum()

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=(-3, 5)).x))


def classifier(features: np.ndarray, classes: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Linear:
    """A ridge classifier that penalises a feature less, the more relevant it is. It overwrites `features`."""
    limits, (mean, gain) = bounds(features), standardize(features)
    z, rows = features.reshape(len(features), -1), sample(classes, _CHOOSING, rng)
    with threadpool_limits(1, "blas"):  # On busy cores, threads make this size of eigenproblem 30 times dearer.
        coefficients, bias, penalty = _ridge(z[rows], classes[rows], weights[rows], None)
        factor = _sharpness(z[rows], classes[rows], weights[rows], penalty)
    if len(rows) < len(z):
        coefficients, bias, _ = _ridge(z, classes, weights, penalty)
    return Linear(mean, limits, factor * coefficients.reshape(-1, *mean.shape) * gain, factor * bias)
