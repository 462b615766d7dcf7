"""Series as users give them, checked, and as the search takes them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.utils import check_array

_LAYOUTS = "(series, steps), (series, channels, steps), or a list of (channels, steps) arrays"
# In deviations of the training series. Its square, over a small threshold, still fits float32.
_LARGEST = 1e12


def is_table(x: Any) -> bool:
    """Whether `x` is `(series, steps)`, or no collection of series at all, which scikit-learn's checks then name."""
    if isinstance(x, list | tuple) or (getattr(x, "ndim", None) == 1 and x.dtype == object):
        shapes = {np.asarray(one, object).shape if isinstance(one, list | tuple) else np.shape(one) for one in x}
        return len(shapes) <= 1 and all(len(shape) < 1 + isinstance(x, list | tuple) for shape in shapes)
    return len(x.shape if hasattr(x, "shape") else np.asarray(x).shape) < 3


def checked(x: Any) -> list[np.ndarray]:
    """Each series as `(channels, steps)` of floats, without the NaN that pad its end."""
    series = []
    for index, one in enumerate(x if isinstance(x, list | tuple) else np.asanyarray(x)):
        try:
            series.append(checked_one(one))
        except ValueError as error:
            raise ValueError(f"series {index} of X: {error}") from None
    if not series:
        raise ValueError("X holds no series")
    if len(channels := {len(one) for one in series}) > 1:
        raise ValueError(f"X holds series of {min(channels)} and of {max(channels)} channels. It must be {_LAYOUTS}")
    if len(series[0]) > 1 and all(one.shape[1] == 1 for one in series):
        raise ValueError(f"X has {len(series[0])} channels of 1 step. It must be {_LAYOUTS}: swap its last two axes")
    return series


def checked_one(one: Any) -> np.ndarray:
    if np.ma.isMaskedArray(one):
        one = one.astype(float).filled(np.nan)
    if not (isinstance(one, np.ndarray) and one.dtype.kind == "f"):
        one = check_array(np.atleast_1d(one), dtype=float, ensure_all_finite=False, ensure_2d=False, allow_nd=True)
    if one.ndim not in (1, 2) or not one.size:
        raise ValueError(f"it has shape {one.shape}. X must be {_LAYOUTS}")
    one = np.atleast_2d(one)
    if np.isinf(one).any():
        raise ValueError("it holds an infinity. Mark a missing value with NaN")
    if not (known := np.flatnonzero(~np.isnan(one).all(0))).size:
        raise ValueError("all its values are NaN")
    return one[:, : known[-1] + 1]


@dataclasses.dataclass(frozen=True)
class Scaling:
    """The mean and the deviation of each channel of the training series, as `(channels, 1)`."""

    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def of(cls, series: Sequence[np.ndarray]) -> "Scaling":
        values = np.ma.masked_invalid(np.concatenate(series, 1, dtype=float), copy=False)
        unit = np.maximum(abs(values).max(1, keepdims=True).filled(1), np.finfo(float).tiny)  # Squares could overflow.
        values /= unit
        deviation = values.std(1, keepdims=True).filled(0)
        return cls(values.mean(1, keepdims=True).filled(0) * unit, np.where(deviation > 0, deviation * unit, 1))

    def __call__(self, one: np.ndarray) -> np.ndarray:
        return np.clip((one - self.mean) / self.deviation, -_LARGEST, _LARGEST)


def filled(one: np.ndarray) -> np.ndarray:
    """A series with a straight line across each gap. A channel that is all gap stays so."""
    if not np.isnan(one).any():
        return one
    steps, known = np.arange(one.shape[1]), ~np.isnan(one)
    lines = [np.interp(steps, steps[k], row[k]) if k.any() else row for row, k in zip(one, known, strict=True)]
    return np.array(lines, float)


@dataclasses.dataclass(frozen=True)
class Series:
    """Scaled series, end to end. Each has its own median taken out, so that float32 keeps its shape at any level."""

    values: np.ndarray  # (channels, all steps), with the gaps filled
    gaps: np.ndarray | None  # the same shape
    levels: np.ndarray  # (series, channels): those medians
    noise: np.ndarray  # (series, channels): a deviation that rounding alone could cause
    lengths: np.ndarray

    @classmethod
    def of(cls, series: Sequence[np.ndarray], scaling: Scaling) -> "Series":
        values, levels = [], []
        for one in series:
            one = np.nan_to_num(filled(scaling(one)), copy=False)
            levels.append(np.median(one, 1))
            values.append((one - levels[-1][:, None]).astype(np.float32))
        gaps = np.hstack([np.isnan(one) for one in series])
        noise = np.array([np.maximum(2e-6 * np.median(abs(one), 1), 1e-15) for one in values], np.float32)
        lengths = np.array([one.shape[1] for one in series], np.int32)
        return cls(np.hstack(values), gaps if gaps.any() else None, np.array(levels, np.float32), noise, lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def index(self, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Where `steps` of the series `rows` lie in `values`. Past its end, a series keeps its last value."""
        starts = self.lengths.cumsum() - self.lengths
        return starts[rows] + np.minimum(steps, self.lengths[rows] - 1)
