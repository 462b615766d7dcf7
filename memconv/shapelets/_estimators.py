"""The scikit-learn estimators."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import scipy.special
from sklearn.base import ClassifierMixin, TransformerMixin
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import assert_all_finite, check_is_fitted

from memconv.shapelets._base import PLOTTED, ShapeletEstimator
from memconv.shapelets._progress import Progress
from memconv.shapelets._search import FEATURES, search


class ShapeletClassifier(ClassifierMixin, ShapeletEstimator):
    """Classifies series by how well, where and how often short patterns match them.

    `X` is `(series, steps)`, `(series, channels, steps)`, or a list of `(channels, steps)` arrays of any lengths.
    NaN marks a gap, or padding at a series' end. The model is a ridge classifier on `ShapeletTransform`'s features.

    >>> X = np.random.default_rng(0).normal(0, 0.1, (40, 30))
    >>> X[::2, 10:15] += 1
    >>> y = ["bump", "flat"] * 20
    >>> model = ShapeletClassifier(max_shapelets=1000, random_state=0).fit(X[:36], y[:36])
    >>> model.predict(X[36:]).tolist(), model.importances_.shape
    (['bump', 'flat', 'bump', 'flat'], (2, 1000))

    Args:
        max_shapelets: how many shapelets the model has. Up to 512 are picked from the candidates and refined by
            gradients; more are drawn at random from the training series.
        n_candidates: how many are drawn to pick from. If it is no more than `max_shapelets`, none is picked or refined.
        shapelet_lengths: the numbers of values that a shapelet may have; by default 7, 9 and 11, or fewer in short
            series. Dilation stretches them up to a whole series.
        class_weight: a weight for each label, or "balanced" to weigh all classes alike.
        random_state: an integer makes the fit repeatable.
        verbose: whether to show progress on standard error. By default a terminal or notebook shows it after 2 seconds.

    Attributes:
        classes_: the labels, sorted.
        shapelets_: a sequence of `Shapelet`.
        importances_: `(classes, shapelets)`: how much more each shapelet adds to a class's logit on that class's
            training series than on the other classes', on average. With two classes, the rows are equal.
    """

    def __init__(
        self,
        max_shapelets: int = 5000,
        *,
        n_candidates: int = 5000,
        shapelet_lengths: int | Sequence[int] | None = None,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool | None = None,
    ) -> None:
        self.max_shapelets = max_shapelets
        self.n_candidates = n_candidates
        self.shapelet_lengths = shapelet_lengths
        self.class_weight = class_weight
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any) -> Self:
        """Learns shapelets and their weights from series and their labels, which may be numbers or text."""
        series, y = self._checked(X, fitting=True), column_or_1d(y, warn=True)
        check_consistent_length(series, y)
        assert_all_finite(y, input_name="y")
        if None in (labels := y.tolist()):
            raise ValueError(f"series {labels.index(None)} has no label: y holds None")
        check_classification_targets(y)
        self.classes_, classes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y holds only one class, {self.classes_[0]}; a classifier needs two")
        weights = compute_sample_weight(self.class_weight, y)
        self.shapelets_, self._linear, means = self._learn(series, classes, weights, classify=True)
        others = (means.sum(0) - means) / (len(means) - 1)
        self.importances_ = (self._linear.weights * (means - others)).sum(-1)
        return self

    def _logits(self, X: Any) -> np.ndarray:
        series = self._new_series(X)[1]
        logits = np.empty((len(series), len(self.classes_)))
        with Progress(self.verbose).running() as progress:
            for rows, features, _ in search(self.shapelets_, series, progress.stage("Classifying")):
                logits[rows] = self._linear(features)
        return logits

    def decision_function(self, X: Any) -> np.ndarray:
        """The logits, `(series, classes)`. With two classes, the second's less the first's: `(series,)`."""
        logits = self._logits(X)
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        """`(series, classes)`: the softmax of the logits."""
        return scipy.special.softmax(self._logits(X), 1)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each series."""
        likeliest = self._logits(X).argmax(1)
        return self.classes_[likeliest]

    def _foremost(self) -> np.ndarray:
        """Each class's most important shapelet, then each one's second, and so on."""
        ranked = np.argsort(-self.importances_, kind="stable")[:, :PLOTTED].T.ravel()
        return np.array(list(dict.fromkeys(ranked))[:PLOTTED])

    def _title(self, index: int) -> str:
        importances = self.importances_[:, index]
        whose = f" for class {self.classes_[importances.argmax()]}" if len(self.classes_) > 2 else ""
        return f"Shapelet {index} (importance {importances.max():.2g}{whose})"


class ShapeletTransform(TransformerMixin, ShapeletEstimator):
    """Turns series into three features for each shapelet, for any model on tables.

    Shapelet `i` gives columns `3i` to `3i + 2`: its least distance to a window of the series, the place of that window
    from 0 to 1, and the count of windows that are nearer than its threshold. They are not scaled.

    >>> X = [np.sin(np.arange(steps))[None] for steps in (20, 25, 30)]
    >>> ShapeletTransform(max_shapelets=2, random_state=0).fit_transform(X).shape
    (3, 6)

    Args:
        max_shapelets, n_candidates, shapelet_lengths, random_state, verbose: as in `ShapeletClassifier`. Shapelets are
            picked and refined only if `fit` is given class labels.

    Attributes:
        shapelets_: a sequence of `Shapelet`.
    """

    def __init__(
        self,
        max_shapelets: int = 5000,
        *,
        n_candidates: int = 5000,
        shapelet_lengths: int | Sequence[int] | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool | None = None,
    ) -> None:
        self.max_shapelets = max_shapelets
        self.n_candidates = n_candidates
        self.shapelet_lengths = shapelet_lengths
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learns shapelets from series in any layout that `ShapeletClassifier` takes. It uses `y` if that is labels."""
        series = self._checked(X, fitting=True)
        check_consistent_length(series, y := None if y is None else np.asarray(y))
        labelled = y is not None and type_of_target(y, "y") in ("binary", "multiclass")
        classes = np.unique(y.ravel(), return_inverse=True)[1] if labelled else np.zeros(len(series), int)
        self.shapelets_ = self._learn(series, classes, np.ones(len(series)), classify=False)[0]
        return self

    def transform(self, X: Any) -> np.ndarray:
        """`(series, 3 × shapelets)` of float32."""
        features = self._matches(self._new_series(X)[1]).features
        return features.reshape(len(features), -1)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The columns' names: "shapelet0_distance", "shapelet0_place", "shapelet0_count" and so on."""
        check_is_fitted(self)
        return np.array([f"shapelet{i}_{name}" for i in range(len(self.shapelets_)) for name in FEATURES], object)
