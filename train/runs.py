"""`memconv runs`: trained runs side by side, in one table and one plot."""

import argparse
import json
from pathlib import Path
from typing import Any

from memconv.memory._tables import format_bytes, make_table
from memconv.models._run_format import RECORD, checkpoints, read_divergence, read_progress, read_record

from .compare_plot import check_path
from .config_files import as_toml
from .continuing import stored_config
from .curves import plot_runs
from .display import console, say
from .errors import UserError, describe, is_user_error
from .run_folder import read_summary
from .text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", type=Path, nargs="*", metavar="DIR", help="run folders, or folders of them (default: runs)"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw their curves into a .png, .svg or .pdf file")


def run(args: argparse.Namespace) -> None:
    if args.plot:
        check_path(args.plot.expanduser())
    rows, failures = [], []
    for folder in _run_folders([folder.expanduser() for folder in args.folders or [Path("runs")]]):
        try:
            rows.append(_row(folder))
        except Exception as error:
            if not is_user_error(error):
                raise
            failures.append(describe(error))
    if len({(row["data_fingerprint"], row["split"], row["config"]["data.held_out"]) for row in rows}) > 1:
        say("These runs may be scored on different images, so compare their accuracies with care")
    if args.json:
        print(json.dumps({"format": 1, "rows": rows}, indent=2))
    elif rows:
        _show(rows)
    if args.plot and rows:
        plot_runs({row["run"]: row["metrics"] for row in rows}, args.plot.expanduser())
    if failures:
        raise UserError("\n".join(failures))


def _run_folders(paths: list[Path]) -> list[Path]:
    """A path that is no run and holds none stays, to be named as such."""
    inner = {path: [] if (path / RECORD).exists() else sorted(path.glob(f"*/{RECORD}")) for path in paths}
    return list(dict.fromkeys(run for path in paths for run in [file.parent for file in inner[path]] or [path]))


def _row(folder: Path) -> dict[str, Any]:
    record, saved = read_record(folder), checkpoints(folder)
    config, progress = stored_config(record, folder), read_progress(saved[-1]) if saved else None
    metrics = progress.metrics if progress else []
    state = "finished" if len(metrics) == config.train.epochs else "unfinished"
    return {
        "run": str(folder),
        "state": "diverged" if read_divergence(folder) else state,
        "split": (read_summary(folder) or {}).get("split", config.data.split),
        "accuracy": metrics[-1]["test_accuracy"] if metrics else None,
        "step_seconds": progress and progress.step_seconds,
        "peak_bytes": progress and progress.memory.get("peak_bytes"),
        "data_fingerprint": record.data_fingerprint,
        "config": config.flat(),
        "metrics": metrics,
    }


def _show(rows: list[dict[str, Any]]) -> None:
    """The figures, and under each run's name the keys in which the runs differ."""
    keys = [key for key, value in rows[0]["config"].items() if any(row["config"][key] != value for row in rows)]
    cells = []
    for row in rows:
        name = [row["run"], *(f"  {key}={as_toml(row['config'][key])}" for key in keys)]
        epochs = f"{len(row['metrics'])}/{row['config']['train.epochs']}" + ", diverged" * (row["state"] == "diverged")
        accuracy = "" if row["accuracy"] is None else f"{row['accuracy']:.2%} {row['split']}"
        step = f"{row['step_seconds'] * 1000:,.1f} ms" if row["step_seconds"] else ""
        cells.append(["\n".join(map(printable, name)), epochs, accuracy, step, format_bytes(row["peak_bytes"])])
    headings = ("run", "epochs", "accuracy", "step", "peak")
    console().print(make_table(headings, cells, title="Runs, after their last epoch", numeric=headings[1:]))
