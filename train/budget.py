"""A step that recomputes as much as `train.memory_budget` calls for."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from memconv.memory import BudgetError, MemoryReport, fit_in_memory
from memconv.memory._tables import format_bytes
from memconv.memory._targets import compile_for

from .config import Config
from .errors import UserError
from .step import Training, TrainState, abstract_training, tree_bytes

_SEARCHES = 3
_LEAST_CUT = 0.02


class Step(NamedTuple):
    """A jitted step that donates its state, the shapes of its `(state, images, labels)`, and the loss inside it."""

    jitted: Any
    shapes: tuple[TrainState, Any, Any]
    loss: Callable[..., Any]


def make_step(training: Training, shapes: Any, budget: int | None, target: str | None = None, **options: Any) -> Step:
    """The step whose planned peak is within `budget` on each device. `options` are for `jax.jit`."""

    def step_of(loss: Callable[..., Any]) -> Step:
        return Step(jax.jit(functools.partial(training.step, loss=loss), donate_argnums=0, **options), shapes, loss)

    def plan(step: Step) -> MemoryReport:
        return MemoryReport.from_compiled(compile_for(target, step.jitted, *shapes, assemble=False), target)

    step = step_of(training.loss)
    if budget is None or (least := plan(step).peak_bytes) <= budget:
        return step
    (state, images, labels), train = shapes, training.config.train
    part = [
        jax.ShapeDtypeStruct((train.part_size, *array.shape[1:]), dtype, sharding=array.sharding)
        for array, dtype in ((images, jnp.float32), (labels, labels.dtype))
    ]
    # The search plans the gradient alone. What else the step holds is guessed first, and then read from its plan.
    beside, fills = tree_bytes(state.opt_state) + tree_bytes(state.params) * (train.accumulate > 1), ""
    for _ in range(_SEARCHES):
        try:
            room = max(budget - beside, 1)
            step = step_of(fit_in_memory(training.loss, state.params, state.stats, *part, budget=room, target=target))
        except BudgetError as error:
            assert error.report
            least = min(least, error.report.peak_bytes + beside)
            fills = f". Its gradient takes:\n{error.report}"
            break
        if (peak := plan(step).peak_bytes) <= budget:
            return step
        least, beside = min(least, peak), beside + max(peak - budget, int(_LEAST_CUT * room))
    raise UserError(
        f"a step at train.batch_size = {train.batch_size} does not fit in {format_bytes(budget)} on each device: with "
        f"recomputation, the least that was found is about {format_bytes(least)}. Raise train.memory_budget or "
        f"train.accumulate, or lower train.batch_size{fills}"
    )


@functools.lru_cache(8)
def abstract_step(config: Config, target: str | None = None) -> Step:
    """The step of `config` on one device: this machine's, or the card `target`."""
    training = abstract_training(config)
    shapes = training.abstract_state, *training.abstract_batch(config.train.batch_size)
    return make_step(training, shapes, config.train.memory_budget, target)


def loss_function(config: Config, target: str | None = None) -> tuple[Callable[..., jax.Array], tuple[Any, ...]]:
    """The loss that the step differentiates, and the shapes of its arguments `(params, stats, images, labels)`."""
    _, (state, *_), loss = abstract_step(config, target)
    batch = abstract_training(config).abstract_batch(config.train.part_size, jnp.float32)
    return lambda *args: loss(*args)[0], (state.params, state.stats, *batch)
