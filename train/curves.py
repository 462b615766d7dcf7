"""The plot of a run's losses and accuracy."""

import io
from collections.abc import Sequence
from typing import Any


def plot_curves(metrics: Sequence[dict[str, Any]]) -> bytes:
    """A PNG of the lines of metrics.jsonl."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    losses, accuracy = figure.subplots(1, 2, sharex=True)
    epochs = [line["epoch"] for line in metrics]
    for axes, key, colour in (
        (losses, "train_loss", "C0"),
        (losses, "test_loss", "C1"),
        (accuracy, "test_accuracy", "C1"),
    ):
        axes.plot(epochs, [line[key] for line in metrics], ".-", color=colour, label=key.split("_")[0])
        axes.set(xlabel="epoch", ylabel=key.split("_")[1])
        axes.grid(True, alpha=0.3)
        axes.legend()
    accuracy.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=120)
    return png.getvalue()
