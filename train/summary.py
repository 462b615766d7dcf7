"""What a finished run shows: its accuracy, its times, and its memory beside two other networks'."""

import json
from typing import Any

from memconv.memory._tables import format_bytes, make_table
from memconv.models._run_format import Progress

from .config import Config
from .data.dataset import Dataset
from .devices import Devices
from .display import console, say
from .fit import per_device
from .planning import plan_if_possible, twins
from .run_folder import SUMMARY, RunFolder, read_summary


def summarize(
    folder: RunFolder, config: Config, dataset: Dataset, devices: Devices, progress: Progress, *, compare: bool
) -> None:
    """Show the summary, after writing it to the folder if it is not there yet."""
    if (summary := read_summary(folder.path)) is None:
        others = _twins(per_device(config, devices.count)) if compare else {}
        summary = {
            "split": dataset.split,
            "examples": len(dataset.test),
            "accuracy": progress.metrics[-1]["test_accuracy"],
            "step_seconds": progress.step_seconds,
            "compile_seconds": progress.compile_seconds,
            "devices": str(devices),
            "batch_size": config.train.batch_size,
            "memory": {f"this run ({config.model.conv})": progress.memory} | others,
        }
        folder.write(SUMMARY, json.dumps(summary, indent=2) + "\n")
    _show(summary, folder)


def _twins(config: Config) -> dict[str, dict[str, int | None]]:
    others = {name.replace("ordinary", "ordinary convolution"): twin for name, twin in twins(config).items()}
    if others:
        say(f"Compiling the {' and the '.join(others)}, to compare their memory")
    plans = {name: plan_if_possible(twin) for name, twin in others.items()}
    return {
        name: {key: getattr(plan, key, None) for key in ("temp_bytes", "peak_bytes")} for name, plan in plans.items()
    }


def _show(summary: dict[str, Any], folder: RunFolder) -> None:
    accuracy, examples = summary["accuracy"], summary["examples"]
    where = f"batch {summary['batch_size']} on {summary['devices']}"
    figures = {
        f"{summary['split']} accuracy": f"{accuracy:.2%} ({round(accuracy * examples):,} of {examples:,})",
        "step time": f"{summary['step_seconds'] * 1000:,.1f} ms ({where})",
        "compile time": f"{summary['compile_seconds']:.1f} s",
        "run folder": str(folder.path),
    }
    terminal = console()
    for name, figure in figures.items():
        terminal.print(f"{name:<20}{figure}", soft_wrap=True)
    rows = [(name, *map(format_bytes, plan.values())) for name, plan in summary["memory"].items()]
    headings = ("network", "temporaries", "peak")
    terminal.print()
    terminal.print(make_table(headings, rows, title="Memory of one step, from XLA's plan", numeric=headings[1:]))
