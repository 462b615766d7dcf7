"""The plot of `memconv compare`."""

import itertools
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from memconv.memory._tables import format_bytes

from .errors import UserError

_SUFFIXES = (".png", ".svg", ".pdf")
_COLOURS = {"plain formula": "#d55e00", "ordinary": "#999999"}
_OWN_COLOUR = "#0072b2"
_PANELS = {
    "temp_bytes": "Planned temporaries",
    "peak_bytes": "Planned peak",
    "activation_bytes": "Kept activations, before XLA",
}
# Names come from users, so a $ in one is no formula.
STYLE: dict[Any, Any] = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


def check_path(path: Path) -> None:
    """Refuse, before any compiling, a file that could not be written."""
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise UserError(f"--plot {path}: must be a file that ends in {', '.join(_SUFFIXES)}")
    path.parent.mkdir(parents=True, exist_ok=True)


def _draw(axes: Axes, places: list[float], sizes: list[int | None], colours: list[str]) -> None:
    bars = axes.barh(places, [size or 0 for size in sizes], color=colours)
    axes.bar_label(bars, [format_bytes(size) for size in sizes], padding=3)
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.locator_params(axis="x", nbins=4)
    axes.margins(x=0.3)


@rc_context(STYLE)
def save_plot(rows: list[dict[str, Any]], target: str, path: Path) -> None:
    """Draw a bar for each row in each panel, grouped by config."""
    places: list[float] = []
    headings = {}
    for name, group in itertools.groupby(rows, lambda row: f"{row['config']}, batch {row['batch_size']}"):
        top = places[-1] + 1.3 if places else 0
        headings[top] = name
        places += [top + index for index, _ in enumerate(group, 1)]

    figure = Figure(figsize=(11, 1.3 + 0.3 * places[-1]), layout="constrained")
    figure.suptitle(f"Memory of one training step, compiled for {target}")
    panels = figure.subplots(1, len(_PANELS), sharey=True, gridspec_kw={"wspace": 0.08})
    for axes, (key, title) in zip(panels, _PANELS.items(), strict=True):
        _draw(axes, places, [row[key] for row in rows], [_COLOURS.get(row["form"], _OWN_COLOUR) for row in rows])
        axes.set_title(title, fontsize="medium")
        axes.tick_params(axis="y", length=0)
    panels[0].set_yticks([*headings, *places], [*headings.values(), *(row["form"] for row in rows)])
    for label in panels[0].get_yticklabels()[: len(headings)]:
        label.set_fontweight("bold")
    panels[0].set_ylim(places[-1] + 0.7, -0.5)
    figure.savefig(path, dpi=120)
