"""Loss and accuracy over a split, with each example counted exactly once."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .data.batches import Feeder
from .devices import Devices


class Score(NamedTuple):
    examples: int
    correct: int
    loss: float

    @property
    def accuracy(self) -> float:
        return self.correct / self.examples


def make_scorer(logits: Callable[[Any, jax.Array], jax.Array], devices: Devices) -> Any:
    """A jitted function from `(weights, images, labels)` to each example's loss and whether it was right."""

    def scorer(weights: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        result = logits(weights, images)
        return jnp.stack([optax.softmax_cross_entropy_with_integer_labels(result, labels), result.argmax(-1) == labels])

    return jax.jit(scorer, out_shardings=devices.replicated)


def evaluate(scorer: Callable[..., jax.Array], weights: Any, feeder: Feeder, batch_size: int) -> Score:
    count = len(feeder.split)
    order = np.resize(np.arange(count, dtype=np.int32), (math.ceil(count / batch_size), batch_size))
    results: list[Any] = []
    for batch in feeder.batches(order):
        results.append(scorer(weights, *batch))
        jax.block_until_ready(results[-2:-1])  # Keeps streamed batches from piling up on the device.
    losses, right = np.concatenate(results, axis=1, dtype=np.float64)[:, :count]  # Drops what filled the last batch.
    return Score(count, int(right.sum()), float(losses.mean()))
