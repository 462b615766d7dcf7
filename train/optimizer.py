"""The optimiser and its schedule."""

from typing import Any

import jax
import optax

from train.config import Config, OptimizerConfig


def make_schedule(options: OptimizerConfig, steps: int) -> optax.Schedule:
    """The learning rate at each of `steps` steps. No step has a rate of 0."""
    peak, warmup = options.learning_rate, int(options.warmup * steps)
    rise = optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1))
    fall = optax.cosine_decay_schedule(peak, steps - warmup, alpha=0 if options.schedule == "cosine" else 1)
    return optax.join_schedules([rise, fall], [warmup])


def decay_mask(config: Config, params: Any) -> Any:
    """Whether weight decay applies to each parameter."""

    def decays(path: tuple[Any, ...], _: Any) -> bool:
        layer, name = (entry.key for entry in path[-2:])
        # A distance layer's kernel is its templates: pulling them to 0 would move them away from the data.
        return name in ("kernel", "free") and not (layer == "conv" and config.model.conv == "distance")

    return jax.tree.map_with_path(decays, params)


def make_optimizer(config: Config, params: Any, steps: int) -> optax.GradientTransformation:
    options = config.optimizer
    schedule, mask = make_schedule(options, steps), decay_mask(config, params)
    if options.name == "adamw":
        return optax.adamw(schedule, b1=options.momentum, weight_decay=options.weight_decay, mask=mask)
    return optax.chain(
        optax.add_decayed_weights(options.weight_decay, mask), optax.sgd(schedule, options.momentum, nesterov=True)
    )
