"""Test accuracy on 14×14 Fashion-MNIST of small networks that differ in their convolution's class alone.

Usage: python -m benchmarks.accuracy [--data FOLDER] [--networks NAME...] [--seeds 3]
"""

import argparse
import functools
import gzip
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tabulate import tabulate

import memconv.nnx

STEPS, BATCH, TEST_BATCH = 300, 64, 500
LAYERS = {"Conv": nnx.Conv} | {
    name: getattr(memconv.nnx, name) for name in ("SimilarityConv", "DistanceConv", "AdderConv")
}

Examples = tuple[np.ndarray, np.ndarray]
Unit = Callable[..., nnx.Module]


def _flatten(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), -1).astype(jnp.float32)


def three_layers(unit: Unit, rngs: nnx.Rngs) -> nnx.Module:
    layers = unit(1, 16, 3), unit(16, 32, 3, strides=2), unit(32, 32, 3, strides=2)
    return nnx.Sequential(*layers, _flatten, nnx.Linear(4 * 4 * 32, 10, rngs=rngs))


def depthwise(unit: Unit, rngs: nnx.Rngs) -> nnx.Module:
    first = unit(1, 16, 3), unit(16, 16, 3, strides=2, feature_group_count=16), unit(16, 32, 1)
    second = unit(32, 32, 3, strides=2, feature_group_count=32), unit(32, 32, 1)
    return nnx.Sequential(*first, *second, _flatten, nnx.Linear(4 * 4 * 32, 10, rngs=rngs))


def pooled(unit: Unit, rngs: nnx.Rngs) -> nnx.Module:
    pool = functools.partial(nnx.max_pool, window_shape=(2, 2), strides=(2, 2))
    layers = unit(1, 24, 5, nnx.gelu), pool, unit(24, 48, 3, nnx.gelu), pool, unit(48, 96, 3, nnx.gelu, padding="VALID")
    return nnx.Sequential(*layers, _flatten, nnx.Linear(96, 10, rngs=rngs))


class Residual(nnx.Sequential):
    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(x + super().__call__(x))


def residual(unit: Unit, rngs: nnx.Rngs) -> nnx.Module:
    def stage(inputs: int, features: int) -> tuple[nnx.Module, nnx.Module]:
        block = Residual(unit(features, features, 3), unit(features, features, 3, nnx.identity))
        return unit(inputs, features, 3, strides=2), block

    return nnx.Sequential(*stage(1, 16), *stage(16, 32), lambda x: x.mean((1, 2)), nnx.Linear(32, 10, rngs=rngs))


class Network(NamedTuple):
    build: Callable[[Unit, nnx.Rngs], nnx.Module]
    norm: Callable[..., nnx.Module] | None = None
    dtype: Any = None
    optimizer: optax.GradientTransformation = optax.adam(1e-3)


NETWORKS = {
    "three layers": Network(three_layers),
    "three layers, batch norm": Network(three_layers, nnx.BatchNorm),
    "three layers, bfloat16": Network(three_layers, dtype=jnp.bfloat16),
    "depthwise": Network(depthwise),
    "depthwise, batch norm": Network(depthwise, nnx.BatchNorm),
    # The layers' constants were chosen without these two.
    "max pools, GELU, AdamW": Network(pooled, optimizer=optax.adamw(1e-3, weight_decay=0.01)),
    "residual, batch norm, SGD": Network(
        residual, nnx.BatchNorm, optimizer=optax.sgd(optax.cosine_decay_schedule(0.05, STEPS), momentum=0.9)
    ),
}


def read(folder: Path, split: str) -> Examples:
    """Images averaged down to 14×14, from 0 to 1, and their labels."""
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 14, 2, 14, 2, 1).mean((2, 4), np.float32) / 255, labels.astype(np.int32)


def built(network: Network, conv: Callable[..., nnx.Module], key: jax.Array) -> nnx.Module:
    rngs = nnx.Rngs(key)

    def unit(inputs: int, features: int, size: int, activation: Any = nnx.relu, **window: Any) -> nnx.Module:
        layer = conv(inputs, features, (size, size), dtype=network.dtype, rngs=rngs, **window)
        return nnx.Sequential(layer, *([network.norm(features, rngs=rngs)] if network.norm else []), activation)

    return network.build(unit, rngs)


def accuracies(network: Network, conv: Any, train: Examples, test: Examples, seeds: int) -> list[float]:
    """The accuracy in percent after `model.eval()`, for each seed."""

    @nnx.jit
    def start(key: jax.Array) -> tuple[nnx.Module, nnx.Optimizer]:
        model = built(network, conv, key)
        return model, nnx.Optimizer(model, network.optimizer, wrt=nnx.Param)

    @jax.jit
    def step(model: Any, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array) -> tuple[Any, nnx.Optimizer]:
        def loss(model: Any) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

        optimizer.update(model, nnx.grad(loss)(model))
        return model, optimizer

    predict = jax.jit(lambda model, images: model(images).argmax(-1))
    results = []
    for seed in range(seeds):
        model, optimizer = start(jax.random.key(seed))
        for rows in np.random.default_rng(seed).choice(len(train[0]), (STEPS, BATCH), replace=False):
            model, optimizer = step(model, optimizer, train[0][rows], train[1][rows])
        model.eval()
        predicted = [predict(model, images) for images in np.split(test[0], len(test[0]) // TEST_BATCH)]
        results.append(100 * float(np.mean(np.concatenate(predicted) == test[1])))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist", help="holds the .gz files")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    score = functools.partial(
        accuracies, train=read(options.data, "train"), test=read(options.data, "t10k"), seeds=options.seeds
    )
    rows = [[name, *(np.mean(score(NETWORKS[name], conv)) for conv in LAYERS.values())] for name in options.networks]
    print(tabulate(rows, ["Network", *LAYERS], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
