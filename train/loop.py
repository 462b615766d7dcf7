"""The training loop: compiled steps, an evaluation after each epoch, and checkpoints."""

import collections
import math
import time
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from memconv.memory import Fitted, MemoryReport
from memconv.memory._tables import format_bytes
from memconv.memory._targets import compile_here
from memconv.models._run_format import Divergence, Progress, RunRecord

from .board import Log
from .budget import make_step
from .config import Config
from .data.batches import Feeder, training_order
from .data.dataset import Dataset
from .devices import Devices, from_first, together
from .display import say, track
from .errors import AgreedError, is_out_of_memory
from .evaluation import evaluate, make_scorer
from .fit import does_not_fit
from .run_folder import RunFolder
from .step import Training

# The host reads each loss this many steps late, so that the device never waits for it.
_STEPS_AHEAD = 4
_BATCHES_FOR_STATISTICS = 16
_STEPS_TO_SETTLE = 100


def steps_per_epoch(config: Config, dataset: Dataset) -> int:
    return math.ceil(len(dataset.train) / config.train.batch_size)


class Loop:
    """Takes a run from `progress` to its last step. Only the first process has a folder."""

    def __init__(
        self,
        config: Config,
        record: RunRecord,
        dataset: Dataset,
        devices: Devices,
        folder: RunFolder | None,
        progress: Progress,
    ) -> None:
        self.config, self.dataset, self.devices = dataset.pin(config), dataset, devices
        self.folder, self.progress = folder, progress
        self.epoch_steps = steps_per_epoch(config, dataset)
        self.steps = self.epoch_steps * config.train.epochs
        self.training = Training(config, record.preprocessing, len(record.class_names), self.steps)
        self.log: Log | None = None
        first_schedule = self.epoch_steps * min(config.train.restarts, default=config.train.epochs)
        self._averages_lag = config.model.raw or config.model.is_own or first_schedule < _STEPS_TO_SETTLE

    def compile(self, memory_limit: int | None) -> None:
        """Compile the step from shapes alone, and refuse it if its plan is more than a device has."""
        started, training, devices = time.perf_counter(), self.training, self.devices
        state = _placed(training.abstract_state, devices.replicated)
        dtype, options = self.dataset.train.images.dtype, self.config.train
        batch, part = (
            _placed(training.abstract_batch(size, dtype), devices.sharded)
            for size in (options.batch_size, options.part_size)
        )
        limit = None if memory_limit is None else memory_limit - self.dataset.device_bytes
        budget: int | None = options.memory_budget
        report = None
        if budget and limit is not None:
            budget = min(budget, max(limit, 0))
        try:
            with jax.set_mesh(devices.mesh):
                step = make_step(training, (state, *batch), budget, out_shardings=devices.replicated)
                self._step = compile_here(step.jitted, *step.shapes)
            report = MemoryReport.from_compiled(self._step)
        except jax.errors.JaxRuntimeError as error:
            if limit is None or not is_out_of_memory(error):
                raise
        if limit is not None and (report is None or report.peak_bytes > limit):
            raise does_not_fit(self.config, devices.count, report.peak_bytes if report else None, limit)
        assert report
        if isinstance(step.loss, Fitted):
            share = step.loss.extra_flops / step.loss.flops
            say(f"To fit in {format_bytes(budget)}, the step recomputes: {share:.0%} more operations")
        with jax.set_mesh(devices.mesh):
            if self._averages_lag:
                statistics = jax.jit(training.statistics, out_shardings=devices.replicated)
                self._statistics = statistics.lower(state, part[0]).compile()
            self._scorer = make_scorer(training.logits, devices).lower(state, *part).compile()
        self.progress.memory = {"temp_bytes": report.temp_bytes, "peak_bytes": report.peak_bytes}
        self.progress.compile_seconds = time.perf_counter() - started

    def run(self, weights: Any = None) -> None:
        """`weights` are those of a trained body, for a run that has no checkpoint yet."""
        options, progress = self.config.train, self.progress
        self._state = self._restore() if progress.step else self._initialize(weights)
        train, test = (
            Feeder(split, self.devices, self.dataset.resident) for split in (self.dataset.train, self.dataset.test)
        )
        while progress.step < self.steps:
            epoch, done = divmod(progress.step, self.epoch_steps)
            order = training_order(len(self.dataset.train), options.batch_size, options.seed, epoch)
            stretch = order[done : done + options.checkpoint_steps]
            title = f"Epoch {epoch + 1}/{options.epochs}"
            self._take_steps(track(train.batches(stretch), title, total=self.epoch_steps, completed=done))
            if self._averages_lag:
                self._measure_statistics(train, epoch)
            if ends_epoch := progress.step % self.epoch_steps == 0:
                self._end_epoch(test, title)
            self._save(ends_epoch)

    def _initialize(self, weights: Any) -> Any:
        # This runs once, and on a CPU, optimising its random numbers would take as long as compiling the step.
        options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
        first_state = jax.jit(
            self.training.first_state, out_shardings=self.devices.replicated, compiler_options=options
        )
        return first_state(jax.device_get(weights))

    def _restore(self) -> Any:
        like = self.training.abstract_state
        with together():
            state = (
                self.folder.restore(like) if self.folder else jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), like)
            )
        return self.devices.replicate(from_first(state))

    def _take_steps(self, batches: Any) -> None:
        started, first_step = time.perf_counter(), self.progress.step
        unread: collections.deque[jax.Array] = collections.deque()
        for images, labels in batches:
            self._state, loss = self._step(self._state, images, labels)
            unread.append(loss)
            if len(unread) > _STEPS_AHEAD:
                self._count(unread.popleft())
        for loss in unread:
            self._count(loss)
        self.progress.step_seconds = (time.perf_counter() - started) / (self.progress.step - first_step)

    def _count(self, loss: jax.Array) -> None:
        self.progress.step += 1
        self.progress.loss_sum += float(loss)
        if self.log:
            self.log(self.progress.step, {"train/loss": float(loss)})
        self._require_finite("the loss", self.progress.loss_sum)

    def _measure_statistics(self, train: Feeder, epoch: int) -> None:
        """Give batch norm the statistics of the current weights.

        Its running average needs some steps to forget its start. And it never catches up with a raw sum of distances,
        whose mean is far larger than its spread and moves with every update. A user's own layer may be such a sum.
        """
        options = self.config.train
        order = training_order(len(train.split), options.part_size, options.seed, epoch)[:_BATCHES_FOR_STATISTICS]
        batches = [jax.device_get(self._statistics(self._state, images)) for images, _ in train.batches(order)]
        means = self.devices.replicate(jax.tree.map(lambda *values: np.mean(values, axis=0), *batches))
        stats = flatten_dict(self._state.stats) | flatten_dict(means)
        self._state = self._state._replace(stats=unflatten_dict(stats))

    def _end_epoch(self, test: Feeder, title: str) -> None:
        progress = self.progress
        score = evaluate(self._scorer, self._state, test, self.config.train.part_size)
        self._require_finite("the test loss", score.loss)
        loss, progress.loss_sum = progress.loss_sum / self.epoch_steps, 0
        progress.metrics.append(
            {
                "epoch": progress.step // self.epoch_steps,
                "step": progress.step,
                "train_loss": loss,
                "test_loss": score.loss,
                "test_accuracy": score.accuracy,
            }
        )
        split = self.dataset.split
        if self.log:
            self.log(progress.step, {f"{split}/loss": score.loss, f"{split}/accuracy": score.accuracy})
        say(f"{title}: train loss {loss:.4f}, {split} loss {score.loss:.4f}, {split} accuracy {score.accuracy:.2%}")

    def _save(self, ends_epoch: bool) -> None:
        arrays = jax.tree.map(np.array, jax.device_get(self._state))  # Copies: the next step reuses the buffers.
        for array in jax.tree.leaves(arrays):
            self._require_finite("a weight or a statistic", array)
        if self.folder:
            self.folder.save(arrays, self.progress, ends_epoch=ends_epoch)

    def _require_finite(self, what: str, value: Any) -> None:
        if not np.isfinite(value).all():
            if self.folder:
                self.folder.diverged(Divergence(what=what, step=self.progress.step))
            raise AgreedError(
                f"{what} is not finite at step {self.progress.step}, so the run has stopped, and nothing from after "
                "its last good checkpoint was saved. Try a lower optimizer.learning_rate, with another --out"
            )


def _placed(shapes: Any, sharding: jax.sharding.Sharding) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), shapes)
