"""`memconv train`: check everything that can be checked, then start or resume a run."""

import contextlib
import hashlib
from pathlib import Path

import jax

from memconv.models._run_format import RunRecord

from .config import DIGITS, Config
from .config_files import to_toml
from .data.dataset import Dataset, open_dataset
from .devices import Devices, gather, together
from .display import say
from .errors import UserError
from .loop import Loop, steps_per_epoch
from .planning import is_out_of_memory
from .run_folder import Progress, RunFolder, differences, open_run, versions
from .summary import summarize


def with_absolute_paths(config: Config) -> Config:
    """`config` as it means the same from any working folder."""
    data = config.data
    paths = {"path": data.path, "class_names": data.class_names}
    named = {key: path for key, path in paths.items() if isinstance(path, str) and path != DIGITS}
    return config.replace(data={key: str(Path(path).expanduser().absolute()) for key, path in named.items()})


def default_folder(name: str, config: Config) -> Path:
    """A folder of its own for each config, so that the same command resumes and another starts afresh."""
    return Path("runs") / f"{Path(name).stem}-{hashlib.sha256(to_toml(config).encode()).hexdigest()[:8]}"


def train(config: Config, out: Path, devices: Devices, memory_limit: int | None = None) -> None:
    """Run `config` in the folder `out`, from its newest checkpoint if it has one. Every process calls this."""
    with contextlib.ExitStack() as stack:
        with together():
            _check_batch(config, devices)
            dataset = open_dataset(config)
            folder = stack.enter_context(open_run(out, config)) if devices.is_first else None
            stored = folder and {
                "progress": folder.progress().model_dump(),
                "record": folder.record and folder.record.model_dump(),
            }
        stored = gather(stored)[0]
        progress = Progress.model_validate(stored["progress"])
        steps = steps_per_epoch(config, dataset) * config.train.epochs
        with together():
            if stored["record"]:
                _check_data(RunRecord.model_validate(stored["record"]), dataset, out)
            dataset = dataset.decoded() if progress.step < steps else dataset
            record = _record(config, dataset, stored["record"])
        _check_processes_agree(config, record, dataset)
        _introduce(config, dataset, devices, out, progress.step, steps)
        loop = Loop(config, record, dataset, devices, folder, progress)
        with together():
            if progress.step < steps:
                loop.compile(memory_limit or devices.memory_limit())
            if folder:
                folder.begin(record, progress)
        if progress.step < steps:
            _run(loop)
        if folder:
            _finish(folder, dataset.pin(config), dataset, devices, progress)


def _check_batch(config: Config, devices: Devices) -> None:
    unit, size = devices.count * config.train.accumulate, config.train.batch_size
    if size % unit:
        raise UserError(
            f"train.batch_size = {size} cannot be shared equally by {devices.count} devices with train.accumulate = "
            f"{config.train.accumulate}; set train.batch_size={max(size // unit, 1) * unit}, or use fewer --devices"
        )


def _check_data(record: RunRecord, dataset: Dataset, out: Path) -> None:
    if (record.data_fingerprint, record.class_names) != (dataset.fingerprint, dataset.class_names):
        raise UserError(
            f"{out}: holds a run on other data or class names: those that were at {record.config['data']['path']} when "
            "it started. Choose another --out"
        )


def _record(config: Config, dataset: Dataset, stored: dict[str, object] | None) -> RunRecord:
    resolved = config.model_dump(mode="json")
    if stored:
        return RunRecord.model_validate(stored | {"config": resolved})  # The data may have moved.
    return RunRecord(
        config=resolved,
        class_names=dataset.class_names,
        preprocessing=dataset.measure(),
        data_fingerprint=dataset.fingerprint,
        versions=versions(),
    )


def _check_processes_agree(config: Config, record: RunRecord, dataset: Dataset) -> None:
    first = RunRecord.model_validate(gather(record.model_dump())[0])
    with together():
        if changed := differences(Config.model_validate(first.config), config):
            raise UserError(f"process 0 has a different config: {changed}")
        if first.data_fingerprint != dataset.fingerprint:
            raise UserError(f"{config.data.path}: process 0 has different data")


def _introduce(config: Config, dataset: Dataset, devices: Devices, out: Path, step: int, steps: int) -> None:
    for note in dataset.notes:
        say(note)
    shape, streamed = "×".join(map(str, dataset.shape)), "" if dataset.resident else ", streamed"
    say(
        f"{config.data.path}: {len(dataset.train):,} training and {len(dataset.test):,} {config.data.split} images of "
        f"{shape}, {len(dataset.class_names):,} classes{streamed}"
    )
    if step == steps:
        say(f"The run in {out} is finished")
    else:
        say(f"{'Resuming' if step else 'Starting'} {out} at step {step:,} of {steps:,} on {devices}; compiling")


def _run(loop: Loop) -> None:
    try:
        loop.run()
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


def _finish(folder: RunFolder, config: Config, dataset: Dataset, devices: Devices, progress: Progress) -> None:
    folder.wait()
    folder.plot(progress)
    summarize(folder, config, len(dataset.test), devices, progress)
