"""`memconv train`: check everything that can be checked, then start or resume a run."""

import contextlib
import dataclasses
from pathlib import Path

import jax
import numpy as np

from memconv.models._run_format import RECORD, Progress, RunRecord, checkpoints, read_record

from .board import open_board
from .config import DIGITS, Config
from .continuing import absolute, continued, differences
from .data.dataset import Dataset, open_dataset
from .data.survey import survey
from .devices import Devices, gather, together
from .display import say
from .errors import UserError, is_out_of_memory
from .loop import Loop, steps_per_epoch
from .run_folder import open_run, versions
from .start import Start, open_start
from .summary import summarize


def with_absolute_paths(config: Config) -> Config:
    """`config` as it means the same from any working folder."""
    data = config.data
    paths = {"path": data.path, "class_names": data.class_names}
    named = {key: path for key, path in paths.items() if isinstance(path, str) and path != DIGITS}
    start = config.train.start_from
    start = absolute(start) if start and Path(absolute(start)).exists() else start  # Else it is a name on the hub.
    return config.replace(data={key: absolute(path) for key, path in named.items()}, train={"start_from": start})


@dataclasses.dataclass(frozen=True)
class Options:
    """What a command chooses that leaves the run's result as it is."""

    memory_limit: int | None = None
    tensorboard: bool = False
    compare: bool = True


def train(config: Config, out: Path, devices: Devices, options: Options) -> None:
    """Run `config` in the folder `out`, from its newest checkpoint if it has one. Every process calls this."""
    stored, has_weights = _stored_record(out, devices), gather(bool(checkpoints(out)))[0]
    with contextlib.ExitStack() as stack:
        with together():
            config = continued(config, stored, out) if stored else config
            _check_batch(config, devices)
            start = open_start(config) if config.train.start_from and not has_weights else None
            config = start.config if start else config
            dataset = open_dataset(config, stored)
            folder = stack.enter_context(open_run(out, config)) if devices.is_first else None
            if folder and folder.record != stored:
                raise UserError(f"{out}: another process has trained in this folder meanwhile; start again")
            saved = folder and folder.progress().model_dump()
        progress = Progress.model_validate(gather(saved)[0])
        steps = steps_per_epoch(config, dataset) * config.train.epochs
        is_finished = progress.step >= steps
        with together():
            if stored:
                _check_data(stored, dataset, out)
            dataset = dataset if is_finished else dataset.decoded()
            record, trained_on = (stored, None) if stored and is_finished else _record(config, dataset, stored, start)
        _check_processes_agree(config, record)
        dataset = dataset.without(record.repeated)
        _introduce(config, dataset, devices, out, progress.step, steps)
        if not is_finished:
            loop = Loop(config, record, dataset, devices, folder, progress)
            with together():
                loop.compile(options.memory_limit or devices.memory_limit())
                if folder:
                    folder.begin(record, progress, trained_on)
            if folder and options.tensorboard:
                loop.log = stack.enter_context(open_board(out))
            _run(loop, start)
        if folder:
            folder.finish(progress)
            summarize(folder, dataset.pin(config), dataset, devices, progress, compare=options.compare)


def _stored_record(out: Path, devices: Devices) -> RunRecord | None:
    with together():
        stored = read_record(out).model_dump() if devices.is_first and (out / RECORD).exists() else None
    stored = gather(stored)[0]
    return RunRecord.model_validate(stored) if stored else None


def _check_batch(config: Config, devices: Devices) -> None:
    unit, size = devices.count * config.train.accumulate, config.train.batch_size
    if size % unit:
        raise UserError(
            f"train.batch_size = {size} cannot be shared equally by {devices.count} devices with train.accumulate = "
            f"{config.train.accumulate}; set train.batch_size={max(size // unit, 1) * unit}, or use fewer --devices"
        )


def _check_data(record: RunRecord, dataset: Dataset, out: Path) -> None:
    if not dataset.is_the_runs or record.class_names != dataset.class_names:
        raise UserError(
            f"{out}: holds a run on other data or class names: those that were at {record.config['data']['path']} when "
            "it started. Choose another --out"
        )


def _record(
    config: Config, dataset: Dataset, stored: RunRecord | None, start: Start | None
) -> tuple[RunRecord, np.ndarray | None]:
    """The run's record, and the digests of its training examples if the folder does not have them yet."""
    resolved = config.model_dump(mode="json")
    if stored and stored.trained_on:
        return stored.model_copy(update={"config": resolved}), None  # The data may have moved.
    found = survey(dataset, start.trained_on if start else None)
    preprocessing = start.normalising(found.preprocessing) if start else found.preprocessing
    record = RunRecord(
        config=resolved,
        class_names=dataset.class_names,
        first_label=dataset.first_label,
        preprocessing=stored.preprocessing if stored else preprocessing,
        data_fingerprint=dataset.fingerprint,
        repeated=found.repeated,
        versions=stored.versions if stored else versions(),
    )
    return record, found.trained_on


def _check_processes_agree(config: Config, record: RunRecord) -> None:
    first, fingerprint = gather([config.model_dump(mode="json"), record.data_fingerprint])[0]
    with together():
        if changed := differences(Config.model_validate(first), config):
            raise UserError(f"process 0 has a different config: {changed}")
        if fingerprint != record.data_fingerprint:
            raise UserError(f"{config.data.path}: process 0 has different data")


def _introduce(config: Config, dataset: Dataset, devices: Devices, out: Path, step: int, steps: int) -> None:
    for note in dataset.notes:
        say(note)
    if config.optimizer.template_factor != 1 and config.model.conv in ("distance", "adder") and not config.model.raw:
        say(f"optimizer.template_factor is not used: {config.model.conv} layers need it only with model.raw=true")
    shape, streamed = "×".join(map(str, dataset.shape)), "" if dataset.resident else ", streamed"
    say(
        f"{config.data.path}: {len(dataset.train):,} training and {len(dataset.test):,} {dataset.split} images of "
        f"{shape}, {len(dataset.class_names):,} classes{streamed}"
    )
    if step == steps:
        say(f"The run in {out} is finished")
    else:
        say(f"{'Resuming' if step else 'Starting'} {out} at step {step:,} of {steps:,} on {devices}; compiling")


def _run(loop: Loop, start: Start | None) -> None:
    try:
        loop.run(start.weights if start else None)
    except jax.errors.JaxRuntimeError as error:
        if is_out_of_memory(error):
            unit = loop.devices.count * loop.config.train.accumulate
            raise UserError(
                "the step's plan fits the device, but the device ran out of memory: another program may be using it. "
                f"Stop that, or try train.batch_size={max(loop.config.train.batch_size // unit // 2, 1) * unit}"
            ) from error
        if jax.process_count() > 1:
            raise UserError(f"another process may have stopped; start all again to resume ({error})") from error
        raise
