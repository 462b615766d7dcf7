"""The optimiser and its schedule."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import optax

from .config import Config, OptimizerConfig


def make_schedule(options: OptimizerConfig, steps: int, restarts: Sequence[int] = ()) -> optax.Schedule:
    """The learning rate at each of `steps` steps, from its start again after each of `restarts`. None is 0."""
    if restarts:
        stretches = itertools.pairwise((0, *restarts, steps))
        return optax.join_schedules([make_schedule(options, end - start) for start, end in stretches], restarts)
    peak, warmup = options.learning_rate, int(options.warmup * steps)
    rise = optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1))
    fall = optax.cosine_decay_schedule(peak, steps - warmup, alpha=0 if options.schedule == "cosine" else 1)
    return optax.join_schedules([rise, fall], [warmup])


def _role(config: Config, path: tuple[Any, ...]) -> Literal["template", "weight", "other"]:
    """A template is compared with activations, and a weight multiplies them. Centred filters act as weights."""
    names, conv = [entry.key for entry in path], config.model.conv
    compares = config.model.raw and (conv == "distance" or (conv == "adder" and "stem" not in names))
    if names[-1] == "templates" or (compares and names[-2:] == ["conv", "kernel"]):
        return "template"
    return "weight" if names[-1] in ("kernel", "free") else "other"


def decay_mask(config: Config, params: Any) -> Any:
    """Whether weight decay applies to each parameter. Pulling templates to 0 would move them away from the data."""
    return jax.tree.map_with_path(lambda path, _: _role(config, path) == "weight", params)


def make_optimizer(config: Config, params: Any, steps: int) -> optax.GradientTransformation:
    options = config.optimizer
    restarts = [epoch * steps // config.train.epochs for epoch in config.train.restarts]
    schedule, mask = make_schedule(options, steps, restarts), decay_mask(config, params)
    if options.name == "adamw":
        optimizer = optax.adamw(schedule, b1=options.momentum, weight_decay=options.weight_decay, mask=mask)
    else:
        decay = optax.add_decayed_weights(options.weight_decay, mask)
        optimizer = optax.chain(decay, optax.sgd(schedule, options.momentum, nesterov=True))

    def scaled(path: tuple[Any, ...], change: jax.Array) -> jax.Array:
        return change * options.template_factor if _role(config, path) == "template" else change

    # Not one more link of a chain: that would rename the state's arrays, which checkpoints store by name.
    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        changes, state = optimizer.update(grads, state, params)
        return jax.tree.map_with_path(scaled, changes), state

    return optax.GradientTransformation(optimizer.init, update)
