"""`memconv profile`: what fills a config's peak, its kept bytes by layer, a trace and a device memory profile."""

import argparse
import collections
import io
from pathlib import Path
from typing import Any

import jax
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from rich.console import Console

from memconv.memory import Fitted, memory_report
from memconv.memory._residuals import Residual, SavedResiduals, saved_residuals
from memconv.memory._tables import format_bytes
from memconv.memory._targets import compile_here

from .budget import abstract_step, loss_function
from .cli import split_overrides
from .compare_measure import random_batch, too_large
from .compare_plot import STYLE
from .config import Config
from .config_files import load_config
from .display import console, say
from .errors import UserError
from .step import abstract_training, with_shape

_TRACED_STEPS = 3
_PARTS = {"conv": "convolution", "norm": "normalisation"}
_OTHER_PART = "activation and the rest"
_FILES = {
    "peak.png": "memory over the step",
    "peak.txt": "what is alive at the peak, by line, and what a budget recomputes",
    "kept.png": "kept bytes by layer",
    "kept.txt": "each kept array, and XLA's plan",
    "trace": "a few steps, with each layer's name: open it with xprof",
    "memory.prof": "what is alive between the two passes without jit: open it with pprof",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s CONFIG [section.key=value ...] [--out DIR]"
    parser.add_argument("words", nargs="+", metavar="CONFIG", help="a TOML file or a shipped config, then overrides")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the folder to write (default: profiles/CONFIG)")


def run(args: argparse.Namespace) -> None:
    names, overrides = split_overrides(args.words)
    if len(names) != 1:
        raise UserError(f"profile takes one config, then overrides as section.key=value; got {' '.join(args.words)}")
    config = with_shape(load_config(names[0], overrides))
    out = args.out.expanduser() if args.out else Path("profiles", Path(names[0]).stem)
    out.mkdir(parents=True, exist_ok=True)

    say("Compiling the step")
    step = abstract_step(config)
    plan = memory_report(step.jitted, *step.shapes)
    _write(out / "peak.txt", plan.by_line(None), *[step.loss] * isinstance(step.loss, Fitted))
    plan.plot(out / "peak.png")
    console().print(plan)
    loss, loss_shapes = loss_function(config)
    kept = SavedResiduals(saved_residuals(loss, *loss_shapes, argnums=0), lambda: plan)
    _write(out / "kept.txt", kept.plan, kept.table(limit=None))
    _plot(kept, names[0], out / "kept.png")

    _require(plan.peak_bytes, "the step", out)
    say("Tracing")
    state = _trace(compile_here(step.jitted, *step.shapes), config, out / "trace")
    _require(kept.activation_bytes + plan.peak_bytes, "the forward pass without jit", out)
    say("Taking the memory profile")
    _profile_memory(config, state, out / "memory.prof")

    console().print(kept.summary(), soft_wrap=True)
    for name, meaning in _FILES.items():
        console().print(f"{out / name}: {meaning}", soft_wrap=True)


def _require(needed: int, work: str, out: Path) -> None:
    if reason := too_large(needed):
        raise UserError(
            f"{work} does not fit: {reason}. Lower train.batch_size; {out} has the peak and the kept bytes already"
        )


def _write(path: Path, *tables: Any) -> None:
    text = io.StringIO()
    Console(file=text, width=200, color_system=None).print(*tables)
    path.write_text(text.getvalue(), encoding="utf-8")


def _layer_and_part(row: Residual) -> tuple[str, str]:
    """Such as ("stage1/block2/first", "normalisation")."""
    scopes = row.layer.split("/")
    for index, scope in enumerate(scopes):
        if scope in _PARTS:
            return "/".join(scopes[:index]), _PARTS[scope]
    return row.layer or "loss", _OTHER_PART


@rc_context(STYLE)
def _plot(kept: SavedResiduals, name: str, path: Path) -> None:
    sizes: collections.Counter[tuple[str, str]] = collections.Counter()
    for row in kept:
        if row.kind != "argument":
            sizes[_layer_and_part(row)] += row.nbytes
    layers = list(dict.fromkeys(layer for layer, _ in sizes))
    layers.sort(key=lambda layer: (layer != "stem", not layer.startswith("stage"), layer))
    figure = Figure(figsize=(9, 1.8 + 0.22 * len(layers)), layout="constrained")
    axes = figure.subplots()
    totals = [0] * len(layers)
    for part in (*_PARTS.values(), _OTHER_PART):
        bars = axes.barh(layers, [sizes[layer, part] for layer in layers], left=totals, label=part)
        totals = [total + sizes[layer, part] for total, layer in zip(totals, layers, strict=True)]
    axes.bar_label(bars, [format_bytes(total) for total in totals], padding=3, fontsize="small")
    axes.set(xlim=(0, 1.15 * max(totals)), ylim=(len(layers) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.set_title(
        f"{name}: kept for the backward pass, by the layer that made it\n{kept.summary()}", fontsize="medium"
    )
    figure.legend(loc="outside lower center", ncols=len(_PARTS) + 1, frameon=False)
    figure.savefig(path, dpi=120)


def _trace(step: jax.stages.Compiled, config: Config, folder: Path) -> Any:
    """Trace a few steps after one that warms up, and return the state."""
    state, batch = jax.jit(abstract_training(config).first_state)(), random_batch(config)
    state, _ = jax.block_until_ready(step(state, *batch))
    with jax.profiler.trace(folder):
        for number in range(_TRACED_STEPS):
            with jax.profiler.StepTraceAnnotation("train", step_num=number):
                state, _ = jax.block_until_ready(step(state, *batch))
    return state


def _profile_memory(config: Config, state: Any, path: Path) -> None:
    """The profile names the Python call that made each array. Under jit that is the step, so this runs without."""
    training = abstract_training(config)
    images, labels = (array[: config.train.part_size] for array in random_batch(config))
    images = training.preprocessing.normalize(images)
    _, pullback = jax.vjp(lambda params: training.loss(params, state.stats, images, labels)[0], state.params)
    jax.block_until_ready(pullback)
    jax.profiler.save_device_memory_profile(str(path))
