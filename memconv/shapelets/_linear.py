"""The linear model on the shapelets' features."""

import dataclasses

import numpy as np
import scipy.optimize
import scipy.special
from sklearn.linear_model import Ridge, RidgeCV

# Penalties, in units of the mean squared length of a series' features.
_PENALTIES = np.logspace(-3, 1, 9)
# Leaving one out takes cubic time, so no more series than this choose the penalty.
_CHOOSING = 2048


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
    """From z-scores, the root of the share of each feature's variance that the classes explain."""
    shares = (np.bincount(classes) / len(classes)).astype(z.dtype)
    return np.sqrt(np.tensordot(shares, np.square(class_means(z, classes)), 1))


def regression(z: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
    """Ridge regression on `(series, features)`, with the penalty that is best when one series is left out.

    Returns the coefficients, the intercepts, the series that chose the penalty, and what was predicted for each of
    those without it.
    """
    rows = np.random.default_rng(0).permutation(len(z))[:_CHOOSING] if len(z) > _CHOOSING else np.s_[:]
    penalties = _PENALTIES * max(float(np.einsum("nf,nf->n", z, z).mean()), 1)
    model = RidgeCV(penalties, scoring="neg_mean_squared_error", store_cv_results=True)
    model.fit(z[rows], targets[rows], None if weights is None else weights[rows])
    left_out = model.cv_results_[..., np.argmin(abs(penalties - model.alpha_))]
    if len(z) > _CHOOSING:
        model = Ridge(model.alpha_, copy_X=False).fit(z, targets, weights)
    return model.coef_, model.intercept_, np.arange(len(z))[rows], left_out


def _sharpness(scores: np.ndarray, classes: np.ndarray) -> float:
    """The factor that makes `scores` the likeliest logits. As in Platt's scaling, no label is taken to be certain."""
    doubt = 1 / (len(scores) + 2)
    truth = (1 - doubt) * np.eye(scores.shape[1])[classes] + doubt / scores.shape[1]

    def loss(log_factor: float) -> float:
        return -(truth * scipy.special.log_softmax(np.exp(log_factor) * scores, 1)).sum()

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=(-3, 5)).x))


def classifier(features: np.ndarray, classes: np.ndarray, weights: np.ndarray | None) -> Linear:
    """A ridge classifier that penalises a feature less, the more of its variance the classes explain.

    It overwrites `features`.
    """
    limits, (mean, gain) = bounds(features), standardize(features)
    features *= (scales := relevance(features, classes))
    targets = 2 * np.eye(classes.max() + 1, dtype=features.dtype)[classes] - 1
    coefficients, bias, rows, left_out = regression(features.reshape(len(features), -1), targets, weights)
    factor = _sharpness(left_out, classes[rows])
    return Linear(mean, limits, factor * coefficients.reshape(-1, *mean.shape) * (gain * scales), factor * bias)
