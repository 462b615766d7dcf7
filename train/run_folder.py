"""Writing a run folder so that a kill or a power cut at any moment leaves it whole.

A checkpoint holds the metrics up to its step, and is on disk before their lines reach metrics.jsonl. So the file
never has a line that a resumed run would write again, and a missing line is restored from the checkpoint.
"""

import concurrent.futures
import contextlib
import hashlib
import importlib.metadata
import io
import json
import os
import platform
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from memconv.models import _run_format as run_format
from memconv.models._run_format import CHECKPOINTS, DIVERGED, RECORD, TRAINED_ON, Divergence, Progress, RunRecord

from .config import Config
from .config_files import to_toml
from .curves import plot_curves
from .errors import UserError

CONFIG, METRICS, CURVES, SUMMARY = "config.toml", "metrics.jsonl", "curves.png", "summary.json"
_KEPT_CHECKPOINTS = 2
_SECONDS_BETWEEN_PLOTS = 30
_PACKAGES = ("memconv", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


def versions() -> dict[str, str]:
    installed = ((name, next(iter(importlib.metadata.distributions(name=name)), None)) for name in _PACKAGES)
    return {"python": platform.python_version()} | {name: found.version for name, found in installed if found}


def read_summary(folder: Path) -> dict[str, Any] | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return json.loads((folder / SUMMARY).read_bytes())
    return None


@contextlib.contextmanager
def open_run(path: Path, config: Config) -> Iterator["RunFolder"]:
    """The folder at `path`, for this process alone."""
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / ".lock")  # The system releases it when its process dies.
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"{path}: another process is training in this folder") from None
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as writer:
            folder = RunFolder(path, config, writer)
            yield folder
            folder.wait()
    finally:
        lock.release()


class RunFolder:
    """A locked run folder. Checkpoints are written in the background, one at a time."""

    def __init__(self, path: Path, config: Config, writer: concurrent.futures.Executor) -> None:
        self.path, self._config, self._writer = path, config, writer
        self._saving: concurrent.futures.Future[None] | None = None
        self._plotted_at = time.monotonic()
        self.record = run_format.read_record(path) if (path / RECORD).exists() else None
        taken = [name for name in (CONFIG, METRICS, CURVES, SUMMARY, CHECKPOINTS) if (path / name).exists()]
        if taken and self.record is None:
            raise UserError(f"{path}: is no run folder, and a run would overwrite its {taken[0]}; choose another --out")

    def progress(self) -> Progress:
        """That of the newest checkpoint."""
        if not (saved := run_format.checkpoints(self.path)):
            if self.record and (self.path / METRICS).exists() and (self.path / METRICS).stat().st_size:
                raise UserError(f"{self.path}: has metrics but no checkpoint to resume from; choose another --out")
            return Progress()
        return run_format.read_progress(saved[-1])

    def restore(self, like: Any) -> Any:
        return run_format.read_arrays(run_format.checkpoints(self.path)[-1], like)

    def begin(self, record: RunRecord, progress: Progress, trained_on: np.ndarray | None = None) -> None:
        """Write what a run starts with, or what a stopped one did not get to."""
        (self.path / SUMMARY).unlink(missing_ok=True)  # Of fewer epochs.
        if trained_on is not None:
            content = io.BytesIO()
            np.save(content, trained_on)
            self.write(TRAINED_ON, content.getvalue())
            record = record.model_copy(update={"trained_on": hashlib.sha256(content.getvalue()).hexdigest()})
        self.write(RECORD, record.model_dump_json(indent=2) + "\n")
        self.write(CONFIG, to_toml(self._config))
        self.write(METRICS, _lines(progress.metrics))

    def finish(self, progress: Progress) -> None:
        self.wait()
        self.write(METRICS, _lines(progress.metrics))
        if not ((self.path / SUMMARY).exists() and (self.path / CURVES).exists()):
            self.plot(progress)

    def diverged(self, divergence: Divergence) -> None:
        self.write(DIVERGED, divergence.model_dump_json() + "\n")

    def write(self, name: str, content: str | bytes) -> None:
        """Replace a file all at once, if it differs."""
        content, path = content.encode() if isinstance(content, str) else content, self.path / name
        if path.exists() and path.read_bytes() == content:
            return
        partial = self.path / f".{name}.partial"
        partial.write_bytes(content)
        _publish(partial, path)

    def plot(self, progress: Progress) -> None:
        self.write(CURVES, plot_curves(progress.metrics))
        self._plotted_at = time.monotonic()

    def save(self, arrays: Any, progress: Progress, *, ends_epoch: bool) -> None:
        """Start to write a checkpoint of NumPy arrays, and after it the line of the epoch that it ends."""
        self.wait()
        self._saving = self._writer.submit(self._save, arrays, progress.model_copy(deep=True), ends_epoch)

    def wait(self) -> None:
        """Finish the save in progress, and raise its error if it failed."""
        saving, self._saving = self._saving, None
        try:
            if saving:
                saving.result()
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise UserError(f"{self.path}: cannot write a checkpoint, and the earlier ones stand: {error}") from error

    def _save(self, arrays: Any, progress: Progress, ends_epoch: bool) -> None:
        partial = self.path / CHECKPOINTS / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        run_format.write_checkpoint(partial, arrays, progress)
        _publish(partial, partial.with_name(str(progress.step)))
        if ends_epoch:
            with (self.path / METRICS).open("ab") as file:
                file.write(_lines(progress.metrics[-1:]).encode())
        for old in run_format.checkpoints(self.path)[:-_KEPT_CHECKPOINTS]:
            shutil.rmtree(old.rename(partial))  # Renamed first, so that a numbered folder is always whole.
        if ends_epoch and time.monotonic() - self._plotted_at > _SECONDS_BETWEEN_PLOTS:
            self.plot(progress)


def _lines(metrics: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(line) + "\n" for line in metrics)


def _publish(partial: Path, path: Path) -> None:
    """Give a file or a folder its name, once all of it is on disk."""
    for entry in (*partial.rglob("*"), partial):
        _flush(entry)
    partial.replace(path)
    _flush(path.parent)


def _flush(path: Path) -> None:
    if os.name == "posix":  # Elsewhere a folder cannot be opened.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
