"""The table and the plot of docs/fitting.md: `fit_in_memory` beside `jax.checkpoint` placed by hand.

Usage: python -m benchmarks.memory.fitting [--target CARD] [--plot FILE] [--step FILE] [NETWORK ...]
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from matplotlib.figure import Figure

import memconv
from benchmarks.memory import networks
from memconv.memory import BudgetError, Fitted, MemoryReport
from memconv.memory._costs import total_flops
from memconv.memory._tables import short_line

NETWORKS = ("transformer", "unet", "recurrent", "similarity_resnet", "graph_network", "wavenet")
POLICIES = ("nothing_saveable", "dots_with_no_batch_dims_saveable", "dots_saveable")


class Point(NamedTuple):
    """A gradient's plan, and the share by which its operations exceed the plain gradient's."""

    report: MemoryReport
    extra: float


def _flops(loss: Callable[..., Any], args: tuple[Any, ...]) -> int:
    return total_flops(jax.make_jaxpr(jax.grad(loss))(*args).jaxpr)


def by_hand(network: networks.Network, policy: str, target: Any) -> Point:
    wrap = functools.partial(jax.checkpoint, policy=getattr(jax.checkpoint_policies, policy))
    loss, args = functools.partial(network.loss, wrap=wrap), network.shapes()
    report = memconv.memory_report(jax.grad(loss), *args, target=target)
    return Point(report, _flops(loss, args) / _flops(network.loss, args) - 1)


def _show(name: str, placement: str, point: Point, budget: float | None = None, compiles: int | None = None) -> None:
    report = point.report
    held = sum(row.nbytes for row in report.at_peak) / report.peak_bytes
    largest = next(row for row in report.at_peak if row.kind == "temporary")
    cells = [name, placement, f"{budget / 1e6:,.0f}" if budget else "", f"{report.peak_bytes / 1e6:,.0f}"]
    cells += [f"{point.extra:.1%}", str(compiles or ""), f"{held:.0%}", short_line(largest.source)]
    print("|", " | ".join(cells), "|", flush=True)


def measure(name: str, target: Any) -> list[Point]:
    """Print the rows of a network. Returns its plain point, its fitted ones and the hand's."""
    network, points = getattr(networks, name)(), []
    hand = by_hand(network, POLICIES[0], target)
    plain = memconv.memory_report(jax.grad(network.loss), *network.shapes(), target=target)
    _show(name, "plain", Point(plain, 0))
    _show(name, "by hand", hand)
    budgets = {"halfway": (plain.peak_bytes + hand.report.peak_bytes) / 2, "the hand's peak": hand.report.peak_bytes}
    if name == "transformer":
        budgets["half its temporaries"] = hand.report.peak_bytes - hand.report.temp_bytes / 2
    for label, budget in budgets.items():
        try:
            fitted = memconv.fit_in_memory(network.loss, *network.shapes(), budget=budget, target=target)
        except BudgetError as error:
            print(f"| {name} | {label} | {budget / 1e6:,.0f} | not met: {error.report.peak_bytes / 1e6:,.0f} |")
            continue
        assert isinstance(fitted, Fitted)
        points.append(Point(fitted.report, fitted.extra_flops / fitted.flops))
        _show(name, label, points[-1], budget, fitted.compiles)
    return [Point(plain, 0), *points, hand]


def plot(fitted: list[Point], policies: dict[str, Point], title: str, path: str) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([100 * p.extra for p in fitted], [p.report.peak_bytes / 1e9 for p in fitted], "o-", label="fit_in_memory")
    for (name, point), marker in zip(policies.items(), "s^D", strict=True):
        axes.plot(100 * point.extra, point.report.peak_bytes / 1e9, marker, label=f"each block, {name}")
    axes.set(xlabel="Extra operations, % of the plain gradient's", ylabel="Planned peak, GB", ylim=0, title=title)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", choices=NETWORKS, help="all of them by default")
    parser.add_argument("--target", help="the card to plan for")
    parser.add_argument("--plot", help="a file for the plot of the first network")
    parser.add_argument("--step", help="a file for the plot of its memory over the step, placed by hand")
    options = parser.parse_args()
    print("| Network | Placement | Budget | Peak | Extra work | Compiles | Rows hold | Largest temporary |")
    print("|---|---|---|---|---|---|---|---|")
    for index, name in enumerate(options.networks or NETWORKS):
        *fitted, hand = measure(name, options.target)
        if options.step and not index:
            hand.report.plot(options.step)
        if options.plot and not index:
            others = {policy: by_hand(getattr(networks, name)(), policy, options.target) for policy in POLICIES[1:]}
            plot(fitted, {POLICIES[0]: hand} | others, f"The {name} on {hand.report.target}", options.plot)


if __name__ == "__main__":
    main()
