"""The plot of the page: each peer's time over memconv's, a row for each case."""

import pathlib

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks import report
from benchmarks.contenders import CONTENDERS, OURS
from benchmarks.results import Results

_MARKERS = "os^vDP<X*ph>d8H"


def write_plot(results: Results, path: pathlib.Path) -> None:
    cases = {name: result for table in report.tables(results).values() for name, result in table.items()}
    figure = Figure(figsize=(9, 2 + 0.17 * len(cases)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=1, label="memconv")
    for index, peer in enumerate(contender for contender in CONTENDERS if contender is not OURS):
        leads = {row: lead for row, result in enumerate(cases.values()) if (lead := result.lead_over(peer.name))}
        is_rival = peer.role in ("exact", "kernel")
        style = {"color": f"C{index}", "markerfacecolor": None if is_rival else "none", "markersize": 5}
        if leads:
            label = peer.title if is_rival else f"{peer.title} (not a rival)"
            axes.plot(list(leads.values()), list(leads), _MARKERS[index], label=label, **style)  # type: ignore[arg-type]
    axes.set(xscale="log", ylim=(len(cases), -1), xlabel="time over memconv's, forward with backward (right is slower)")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}×", minor_formatter=NullFormatter())
    axes.set_yticks(range(len(cases)), list(cases), fontsize=8)
    axes.set_title(results.machine.hardware, parse_math=False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=4, fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)
