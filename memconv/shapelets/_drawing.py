"""Shapelets drawn at random from the training series, after Guillaume, Vrain and Elloumi's RDST (2022)."""

from collections.abc import Sequence

import numpy as np

from memconv.shapelets._bank import Bank
from memconv.shapelets._series import Scaling, Series
from memconv.shapelets._windows import Kinds, windows_at

LENGTHS = (7, 9, 11)
# The shapelets of one kind, if there are enough for `_FEWEST_KINDS`.
PER_KIND, _FEWEST_KINDS = 64, 64
_NORMALIZED, _DIFFERENCED, _MOST_CHANNELS = 0.8, 0.3, 12
# A threshold lies between these quantiles of the distances to `_PROBES` windows.
_QUANTILES, _PROBES = (0.05, 0.1), 64


def _kinds(series: Series, count: int, lengths: Sequence[int] | None, rng: np.random.Generator) -> Kinds:
    """Dilations are spread evenly on a log scale. Irrational strides spread the other choices evenly over them."""
    steps, channels, index = int(np.quantile(series.lengths, 0.75)), len(series.values), np.arange(count)
    first, second, third = (index * np.sqrt([[2], [3], [5]]) + rng.random((3, 1))) % 1
    choices = np.array(lengths) if lengths else np.minimum(LENGTHS, min(steps, max(steps // 2, 3)))
    length = choices[(first * len(choices)).astype(int)]
    differenced = (second < _DIFFERENCED) & (length < steps)
    widest = np.maximum((steps - 1 - differenced) / np.maximum(length - 1, 1), 1)
    dilation = widest ** ((index + rng.random(count)) / count)

    width = min(channels, _MOST_CHANNELS)
    widths = np.where(rng.random(count) < 0.5, width, ((width + 1) ** rng.random(count)).astype(int))
    chosen = rng.permuted(np.tile(np.arange(channels), (count, 1)), axis=1)[:, :width]
    for row, used in zip(chosen, widths, strict=True):
        row[:used].sort()
    used = (np.arange(width) < widths[:, None])[..., None] & (np.arange(choices.max()) < length[:, None])[:, None]
    whole = (a.astype(np.int32) for a in (length, dilation, (third < _NORMALIZED) & (length > 2), differenced))
    return Kinds(chosen.astype(np.int32), used.astype(np.float32), *whole)


def draw(
    series: Series,
    scaling: Scaling,
    classes: np.ndarray,
    count: int,
    lengths: Sequence[int] | None,
    rng: np.random.Generator,
) -> Bank:
    """`count` windows as shapelets. Each class, of `classes` from 0 on, gives an equal share."""
    total = max(-(-count // PER_KIND), min(count, _FEWEST_KINDS))
    kinds, kind = _kinds(series, total, lengths, rng), np.arange(count) * total // count
    shares = 1 / np.bincount(classes)[classes]

    def windows(kinds: Kinds, shape: tuple[int, ...]) -> np.ndarray:
        rows = rng.choice(len(series), shape, p=shares / shares.sum())
        return windows_at(series, kinds, rows, rng.integers(kinds.positions(series.lengths[rows])))

    values, probes = windows(kinds.at(kind), (count,)), windows(kinds.at(np.s_[:, None]), (total, _PROBES))
    squares = np.vstack([np.square(values[kind == i, None] - probes[i]).sum((2, 3)) for i in range(total)])
    ranks = (rng.uniform(*_QUANTILES, count) * _PROBES).astype(int)
    # Just above that probe's distance, so that rounding does not decide whether it and its equals count.
    thresholds = 1.001 * np.sqrt(np.sort(squares)[np.arange(count), ranks]) + 1e-3
    return Bank(scaling, kinds, kind, values, thresholds.astype(np.float32))
