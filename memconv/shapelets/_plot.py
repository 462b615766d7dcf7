"""Shapelets drawn on their best matches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from memconv.shapelets._bank import Shapelet
from memconv.shapelets._search import FEATURES, Matches
from memconv.shapelets._series import filled


def _draw_match(axes: Axes, shapelet: Shapelet, one: np.ndarray, start: int) -> None:
    """A normalised shapelet is drawn at the level and scale of its match."""
    one, steps, values = one[list(shapelet.channels)], shapelet.steps(start), shapelet.values
    if shapelet.differenced:
        one = np.diff(one, append=one[:, -1:])
        axes.set_ylabel("change")
    if shapelet.normalized:
        match = filled(one).take(steps, 1, mode="clip")
        values = match.mean(1, keepdims=True) + match.std(1, keepdims=True) * values
    axes.plot(one.T, color="0.65", linewidth=1)
    for channel, row in zip(shapelet.channels, values, strict=True):
        axes.plot(steps, row, marker="o", markersize=3, color=f"C{channel + 3}")


def plot(
    shapelets: Sequence[Shapelet], titles: Sequence[str], series: Sequence[np.ndarray], y: Any, matches: Matches
) -> Figure:
    """A row for each shapelet: the series that it matches best, and then its features in each class of `y`."""
    names, classes = np.unique([""] * len(series) if y is None else y, return_inverse=True)
    figure, grid = pyplot.subplots(
        len(shapelets),
        1 + len(FEATURES),
        figsize=(12, max(2, 0.6 + 0.16 * len(names)) * len(shapelets)),
        width_ratios=[3] + [1] * len(FEATURES),
        layout="constrained",
        squeeze=False,
    )
    heights = classes + np.random.default_rng(0).uniform(-0.25, 0.25, len(classes))
    for index, (left, *strips) in enumerate(grid):
        row = matches.features[:, index, FEATURES.index("distance")].argmin()
        _draw_match(left, shapelets[index], series[row], matches.starts[row, index])
        of_class = "" if y is None else f" (class {names[classes[row]]})"
        left.set_title(f"{titles[index]}, on series {row}{of_class}", loc="left", fontsize=10, parse_math=False)
        for axes, name, values in zip(strips, FEATURES, matches.features[:, index].T, strict=True):
            axes.scatter(values, heights, s=6, color=[f"C{c}" for c in classes])
            axes.set_title(name, fontsize=10)
            axes.set_yticks([])
        strips[0].set_yticks(range(len(names)), names, parse_math=False, fontsize=8)
    return figure
