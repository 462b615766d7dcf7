"""`memconv compare`: the memory of configs side by side, each beside its plain formula and an ordinary convolution."""

import argparse
import functools
import itertools
import json
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

import jax

from memconv.memory._residuals import saved_residuals
from memconv.memory._tables import format_bytes, make_table
from memconv.memory._targets import TARGETS, target_devices

from .budget import loss_function
from .cli import byte_size, split_overrides
from .compare_measure import COLUMNS, measure, title_and_caption
from .compare_plot import check_path, save_plot
from .config import Config
from .config_files import load_config
from .display import console, say
from .errors import UserError
from .planning import largest_batch, plan_if_possible, twins
from .step import abstract_training, tree_bytes, with_shape

_BYTE_COLUMNS = {
    "parameter_bytes": "params",
    "optimizer_bytes": "optimiser",
    "activation_bytes": "kept",
    "temp_bytes": "temporary",
    "peak_bytes": "peak",
}


class _Network(NamedTuple):
    name: str
    form: str
    config: Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s CONFIG... [section.key=value ...] [options]"
    parser.add_argument(
        "words", nargs="+", metavar="CONFIG", help="TOML files or shipped configs; overrides apply to all"
    )
    parser.add_argument("--target", type=str.lower, choices=TARGETS, help="plan for this card, without having one")
    parser.add_argument("--fit", type=byte_size, metavar="SIZE", help="find the largest batch that fits, as in 16GB")
    parser.add_argument("--measure", action="store_true", help="also run each on this machine, in a new process")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them into a .png, .svg or .pdf file")


def run(args: argparse.Namespace) -> None:
    networks = _networks(*split_overrides(args.words))
    if args.plot:
        check_path(args.plot.expanduser())
    configs: dict[Config, str] = {}  # Networks that are the same are compiled once.
    for name, form, config in networks:
        configs.setdefault(config, f"{name} ({form})")

    # Measuring comes first: once this process starts JAX, it reserves most of a GPU.
    measured = {config: measure(config, label) for config, label in configs.items() if args.measure}
    _check_target(args.target)
    # One network compiles while the next is traced, except on a real GPU, whose memory the compiler uses.
    with ThreadPool(2 if args.target or jax.default_backend() == "cpu" else 1) as pool:
        plans = pool.starmap(functools.partial(_plan, target=args.target, fit=args.fit), configs.items(), chunksize=1)
    planned = dict(zip(configs, plans, strict=True))
    for config, figures in measured.items():
        planned[config]["measured"] = figures

    rows = [{"config": name, "form": form, **planned[config]} for name, form, config in networks]
    target = args.target or jax.default_backend()
    if args.json:
        print(json.dumps({"format": 1, "target": target, "fit_bytes": args.fit, "rows": rows}, indent=2))
    else:
        _show(rows, target, args.fit)
    if args.plot:
        save_plot(rows, target, args.plot.expanduser())
    # A plain formula may well be too large, and with --fit so may any: the table then answers the question.
    unplanned = [row for row in rows if row["peak_bytes"] is None and row["form"] != "plain formula"]
    if unplanned and args.fit is None:
        raise UserError(
            f"{unplanned[0]['config']}: a step at train.batch_size = {unplanned[0]['batch_size']} is too large for XLA "
            f"to compile for {target}. Lower it, or plan for a card with --target"
        )


def _networks(names: list[str], overrides: list[str]) -> list[_Network]:
    if not names:
        raise UserError("compare needs at least one config; `memconv configs` lists the shipped ones")
    networks = []
    for name in dict.fromkeys(names):
        config = with_shape(load_config(name, overrides))
        networks.append(_Network(name, config.model.conv, config))
        networks += [_Network(name, form, twin) for form, twin in twins(config).items()]
    return networks


def _check_target(target: str | None) -> None:
    try:
        if target:
            target_devices(target)
    except ImportError as error:
        raise UserError(str(error)) from error


def _plan(config: Config, label: str, target: str | None, fit: int | None) -> dict[str, Any]:
    """The figures that need no run."""
    say(f"Planning {label}")
    state = abstract_training(config).abstract_state
    loss, args = loss_function(config, target)
    plan = plan_if_possible(config, target)
    figures = {
        "batch_size": config.train.batch_size,
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(state.params)),
        "parameter_bytes": tree_bytes(state.params),
        "optimizer_bytes": tree_bytes(state.opt_state),
        "activation_bytes": saved_residuals(loss, *args, argnums=0, target=target).activation_bytes,
        "temp_bytes": plan and plan.temp_bytes,
        "peak_bytes": plan and plan.peak_bytes,
        "host_temp_bytes": plan and plan.host_temp_bytes,
    }
    if fit is not None:
        say(f"Searching for the largest batch of {label}")
        figures["largest_batch"] = largest_batch(config, fit, target)
    return figures


def _print_table(rows: list[dict[str, Any]], columns: dict[str, Any], title: str, caption: str) -> None:
    """A table with a heading line for each config, and one column for each function of a row in `columns`."""
    cells = []
    for name, group in itertools.groupby(rows, lambda row: row["config"]):
        cells.append([name])
        cells += [[f"  {row['form']}", *(cell(row) for cell in columns.values())] for row in group]
    console().print(make_table(["network", *columns], cells, title=title, caption=caption, numeric=list(columns)))


def _bytes_cell(key: str, row: dict[str, Any]) -> str:
    return format_bytes(row[key])


def _show(rows: list[dict[str, Any]], target: str, fit: int | None) -> None:
    columns = {heading: functools.partial(_bytes_cell, key) for key, heading in _BYTE_COLUMNS.items()}
    caption = "Kept activations are counted before XLA optimises.\nTemporaries and the peak are XLA's plan."
    batches = list({row["config"]: str(row["batch_size"]) for row in rows}.values())
    batch = batches[0] if len(set(batches)) == 1 else ", ".join(batches)
    _print_table(rows, columns, f"Memory of one training step at batch {batch}, compiled for {target}", caption)
    if fit is not None:
        largest = {"largest batch": lambda row: f"{row['largest_batch'] or 'none fits'}"}
        _print_table(rows, largest, f"Planned to fit {format_bytes(fit)} on {target}", "")
    if "measured" in rows[0]:
        _print_table(rows, COLUMNS, *title_and_caption(rows))
