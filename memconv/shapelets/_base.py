"""What the two estimators share."""

import numbers
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from memconv._window import positive_integer
from memconv.shapelets import _distilling, _linear
from memconv.shapelets._bank import Bank
from memconv.shapelets._drawing import draw
from memconv.shapelets._progress import Progress
from memconv.shapelets._search import FEATURES, Matches, gathered
from memconv.shapelets._series import Scaling, Series, checked, is_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOTTED = 6


class ShapeletEstimator(BaseEstimator):
    max_shapelets: int
    n_candidates: int
    shapelet_lengths: int | Sequence[int] | None
    random_state: Any
    verbose: bool | None
    shapelets_: Bank

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "shapelets_")

    def _checked(self, X: Any, fitting: bool) -> list[np.ndarray]:
        """A table of whole series fixes the width of later tables: another width is most often a stray column."""
        if fitting:
            for name in ("shapelets_", "n_features_in_", "feature_names_in_"):
                self.__dict__.pop(name, None)
        if not is_table(X):
            return checked(X)
        X = X.astype(float).filled(np.nan) if np.ma.isMaskedArray(X) else X
        table = check_array(X, dtype=[float, np.float32], ensure_all_finite="allow-nan", input_name="X", estimator=self)
        if fitting and not np.isnan(table[:, -1]).any():
            validate_data(self, X, skip_check_array=True)
        elif hasattr(self, "n_features_in_"):
            try:
                validate_data(self, X, skip_check_array=True, reset=False)
            except ValueError as error:
                raise ValueError(f"{error} If the lengths are meant to differ, pass (series, 1, steps).") from None
        return checked(table)

    def _new_series(self, X: Any) -> tuple[list[np.ndarray], Series]:
        check_is_fitted(self)
        series, scaling = self._checked(X, fitting=False), self.shapelets_.scaling
        if len(series[0]) != len(scaling.mean):
            raise ValueError(
                f"X has {len(series[0])} channels, but {type(self).__name__} was fitted on {len(scaling.mean)}. "
                f"Its first series has (channels, steps) = {series[0].shape}"
            )
        return series, Series.of(series, scaling)

    def _lengths(self, longest: int) -> list[int] | None:
        if (given := self.shapelet_lengths) is None:
            return None
        lengths = [positive_integer("shapelet_lengths", n) for n in (given if isinstance(given, Iterable) else [given])]
        if not lengths or max(lengths) > longest:
            raise ValueError(f"shapelet_lengths must be lengths up to the longest series' {longest}, got {given!r}")
        return lengths

    def _learn(
        self, series: list[np.ndarray], classes: np.ndarray, weights: np.ndarray, *, classify: bool
    ) -> tuple[Bank, Any, Any]:
        """The shapelets; and with `classify`, the linear model on them and each class's mean features."""
        count, candidates = (positive_integer(name, getattr(self, name)) for name in ("max_shapelets", "n_candidates"))
        if not isinstance(self.verbose, numbers.Integral | np.bool_ | None):
            raise ValueError(f"verbose must be True, False or None, got verbose={self.verbose!r}")
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31 - 1))
        distils = classes.any() and count < min(candidates, _distilling.MOST + 1)
        scaling = Scaling.of(series)
        scaled = Series.of(series, scaling)
        lengths = self._lengths(scaled.lengths.max())
        bank = draw(scaled, scaling, classes, candidates if distils else count, lengths, rng)
        if not (distils or classify):
            return bank, None, None
        with Progress(self.verbose).running() as progress:
            rows, features, starts = gathered(bank, scaled, progress.stage(f"Matching {len(bank):,} shapelets"))
            rows = _linear.sample(classes, _distilling.MOST_SERIES, rng) if distils else rows[:0]
            real, means = Matches(rows, features[rows], starts[rows]), _linear.class_means(features, classes)
            advance = progress.stage("Fitting the classifier")
            linear = _linear.classifier(features, classes, weights, rng)
            advance(1)
            if not distils:
                return bank, linear, means
            del features, starts
            advance = progress.stage("Matching variants of the series")
            lesson = _distilling.Lesson.of(bank, linear, [series[i] for i in rows], classes[rows], real, rng, advance)
            advance = progress.stage(f"Picking and refining {count} shapelets")
            bank, linear, features = _distilling.distil(lesson, classes[rows], count, advance)
        return bank, linear, _linear.class_means(features, classes[rows])

    def _matches(self, series: Series, shapelets: Any = None) -> Matches:
        bank = self.shapelets_ if shapelets is None else self.shapelets_.only(self._indices(shapelets))
        with Progress(self.verbose).running() as progress:
            return gathered(bank, series, progress.stage(f"Matching {len(bank):,} shapelets"))

    def _indices(self, shapelets: Any) -> np.ndarray:
        if not np.size(shapelets):
            raise ValueError("shapelets is empty")
        return np.arange(len(self.shapelets_))[shapelets].ravel()

    def _foremost(self) -> np.ndarray:
        return np.arange(min(PLOTTED, len(self.shapelets_)))

    def _title(self, index: int) -> str:
        return f"Shapelet {index}"

    def best_match(self, X: Any, shapelets: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Each shapelet's least distance to each series, and the step at which that match begins.

        Args:
            X: series, in any of the layouts that `fit` takes.
            shapelets: indices into `shapelets_`; by default, all.

        Returns:
            Two arrays of shape `(series, shapelets)`. A distance is Euclidean, between z-scores for a normalised
            shapelet, and otherwise in deviations of each channel of the training series.
        """
        matches = self._matches(self._new_series(X)[1], shapelets)
        return matches.features[..., FEATURES.index("distance")].copy(), matches.starts

    def plot(self, X: Any, y: Any = None, shapelets: Any = None) -> "Figure":
        """A pyplot figure of shapelets, each on its best match in `X` and beside its three features in every series.

        Args:
            X: series, in any of the layouts that `fit` takes.
            y: their labels, to show the features class by class.
            shapelets: indices into `shapelets_`. By default six: a classifier's most important, else the first.
        """
        from memconv.shapelets._plot import plot  # Importing pyplot is slow.

        series, scaled = self._new_series(X)
        check_consistent_length(series, y := None if y is None else column_or_1d(y))
        indices = self._foremost() if shapelets is None else self._indices(shapelets)
        titles = [self._title(index) for index in indices]
        return plot(self.shapelets_[indices], titles, series, y, self._matches(scaled, indices))
