"""Plots of the lines of metrics.jsonl: of one run, and of several."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .text import printable

Metrics = Sequence[dict[str, Any]]


def _draw(curves: Sequence[tuple[str, Metrics, str, str]], target: Path | io.BytesIO) -> None:
    """Each curve is a label, its lines, their key and a style. Losses go on the left, and accuracies on the right."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    from .compare_plot import STYLE

    with rc_context(STYLE):
        labels: dict[str, Any] = dict.fromkeys(label for label, *_ in curves)
        figure = Figure(figsize=(9, 3.5 + 0.11 * len(labels)), layout="constrained")
        panels = dict(zip(("loss", "accuracy"), figure.subplots(1, 2, sharex=True), strict=True))
        for label, metrics, key, style in curves:
            axes = panels[quantity := key.split("_")[1]]
            (labels[label],) = axes.plot([line["epoch"] for line in metrics], [line[key] for line in metrics], style)
            axes.set(xlabel="epoch", ylabel=quantity)
            axes.grid(True, alpha=0.3)
        panels["accuracy"].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panels["accuracy"].yaxis.set_major_formatter(PercentFormatter(1))
        figure.legend(list(labels.values()), list(labels), loc="outside lower center", ncols=2, frameon=False)
        figure.savefig(target, dpi=120)


def plot_curves(metrics: Metrics) -> bytes:
    """A PNG of one run."""
    png, styles = io.BytesIO(), {"train_loss": "C0.-", "test_loss": "C1.-", "test_accuracy": "C1.-"}
    _draw([(key.split("_")[0], metrics, key, style) for key, style in styles.items()], png)
    return png.getvalue()


def plot_runs(runs: Mapping[str, Metrics], path: Path) -> None:
    """The training loss and the accuracy of each run."""
    curves = [
        (printable(name), metrics, key, f"C{index % 10}.{('-', '--', ':')[index // 10 % 3]}")
        for index, (name, metrics) in enumerate(runs.items())
        for key in ("train_loss", "test_accuracy")
    ]
    _draw(curves, path)
