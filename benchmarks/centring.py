"""The time and planned memory of centred layers, as ratios to `raw=True`, forward with backward.

Usage: python -m benchmarks.centring [--networks NAME...] [--target h100] [--repeats 7]
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from tabulate import tabulate

import memconv
from memconv.memory import MemoryReport
from memconv.models import ResNet18
from memconv.nnx import AdderConv, DistanceConv, SimilarityConv


class Network(NamedTuple):
    build: Callable[[Any], nnx.Module]
    input_shape: tuple[int, ...]


NETWORKS = {
    "layer": Network(lambda conv: conv(64, 64, (3, 3), rngs=nnx.Rngs(0)), (32, 32, 32, 64)),
    "ResNet-18": Network(ResNet18, (32, 32, 32, 3)),
}


def loss(model: Any, x: jax.Array) -> jax.Array:
    return (nnx.clone(model)(x) ** 2).mean()


def ratios(network: Network, conv: Any, target: str, repeats: int) -> tuple[float, ...]:
    """Of the time, as the median over pairs of runs, and of the planned peaks here and on `target`."""
    rng, step = np.random.default_rng(0), jax.value_and_grad(loss, (0, 1))
    # CPU time depends little on what else the machine does.
    clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter
    runs, peaks = [], []
    for form in (conv, functools.partial(conv, raw=True)):
        model = nnx.eval_shape(functools.partial(network.build, form))
        shapes = model, jax.ShapeDtypeStruct(network.input_shape, np.float32)
        compiled = jax.jit(step).lower(*shapes).compile()
        reports = MemoryReport.from_compiled(compiled), memconv.memory_report(step, *shapes, target=target)
        peaks.append([report.peak_bytes for report in reports])
        arguments = jax.tree.map(lambda leaf: jax.device_put(rng.random(leaf.shape, np.float32) - 0.5), shapes)
        runs.append(functools.partial(compiled, *arguments))

    def seconds(run: Callable[[], Any]) -> float:
        start = clock()
        jax.block_until_ready(run())
        return clock() - start

    times = np.array([[seconds(run) for run in runs] for _ in range(repeats + 1)])[1:]
    return float(np.median(times[:, 0] / times[:, 1])), *np.divide(*peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--target", default="h100", help="a GPU to plan for, beside this machine's device")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    rows = [
        [name, conv.__name__, *ratios(NETWORKS[name], conv, options.target, options.repeats)]
        for name in options.networks
        for conv in (SimilarityConv, DistanceConv, AdderConv)
    ]
    print(tabulate(rows, ["Network", "Layer", "Time", "Peak", f"Peak, {options.target}"], "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
