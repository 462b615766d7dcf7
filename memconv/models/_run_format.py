"""The parts of a run folder that a trained model is read from.

    run.json                          a `RunRecord`
    trained-on.npy                    sorted 64-bit digests of the training examples
    diverged.json                     a `Divergence`, if there was one
    checkpoints/STEP/arrays/          an Orbax checkpoint of one flat dict, named as `named_arrays` does
    checkpoints/STEP/progress.json    a `Progress`
    checkpoints/STEP/checksums.json   the SHA-256 of each other file there

That is format 2. Format 1 has no digests, divergence or checksums, and `_migrate` says how its record differs.
A folder under checkpoints/ gets its number only once it is whole. Every later release must read both formats.
"""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from pydantic import BaseModel, ConfigDict

from memconv.models._errors import UnreadableError
from memconv.models._preprocessing import Preprocessing

if TYPE_CHECKING:
    import orbax.checkpoint as ocp

FORMAT = 2
RECORD, TRAINED_ON, DIVERGED, CHECKPOINTS = "run.json", "trained-on.npy", "diverged.json", "checkpoints"
_ARRAYS, _PROGRESS, _CHECKSUMS = "arrays", "progress.json", "checksums.json"


class RunRecord(BaseModel):
    """What is fixed when a run starts: its resolved config, what it found in the data, and the packages' versions.

    Attributes:
        first_label: the stored label of the first class, if labels are numbers.
        trained_on: the SHA-256 of trained-on.npy. A run of format 1 has none until it trains again.
        repeated: the places in the test split of examples that are also training examples.
    """

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    config: dict[str, Any]
    class_names: tuple[str, ...]
    first_label: int | None = None
    preprocessing: Preprocessing
    data_fingerprint: str
    trained_on: str | None = None
    repeated: tuple[int, ...] = ()
    versions: dict[str, str]


class Progress(BaseModel):
    """How far a run has come.

    Attributes:
        step: the steps taken.
        loss_sum: of this epoch's steps so far.
        metrics: a line for each finished epoch.
        step_seconds: the mean over the latest stretch between checkpoints.
        compile_seconds, memory: of the latest start.
    """

    step: int = 0
    loss_sum: float = 0
    metrics: list[dict[str, Any]] = []
    step_seconds: float = 0
    compile_seconds: float = 0
    memory: dict[str, int] = {}

    @property
    def epoch(self) -> int:
        """The epoch of the last step, from 1."""
        return len(self.metrics) + (not self.metrics or self.metrics[-1]["step"] != self.step)


class Divergence(BaseModel):
    """What was not finite, and at which step."""

    what: str
    step: int


def read_record(folder: Path) -> RunRecord:
    path = folder / RECORD
    if not path.is_file():
        raise UnreadableError(f"{folder}: not a run folder: it has no {RECORD}")
    try:
        table = json.loads(path.read_bytes())
        if (version := table["format"]) in (1, FORMAT):
            return RunRecord.model_validate(_migrate(table) if version == 1 else table)
    except (ValueError, KeyError, TypeError) as error:
        raise UnreadableError(f"{path}: damaged, or not written by memconv ({error})") from error
    raise UnreadableError(f"{path}: has format {version}, but this memconv reads formats 1 and 2; upgrade memconv")


def _migrate(table: dict[str, Any]) -> dict[str, Any]:
    """A record of format 1 as one of format 2 that gives the same predictions."""
    config = table["config"] | {"format": FORMAT, "model": table["config"]["model"] | {"raw": True}}
    return table | {"format": FORMAT, "config": config, "preprocessing": table["preprocessing"] | {"eight_bits": True}}


def read_trained_on(folder: Path, record: RunRecord) -> np.ndarray:
    path = folder / TRAINED_ON
    if not path.is_file() or sha256(path) != record.trained_on:
        raise UnreadableError(f"{path}: missing or damaged, so the run's training images cannot be told from others")
    return np.load(path)


def read_divergence(folder: Path) -> Divergence | None:
    """What stopped the run, unless it has gone past that step since."""
    if not (path := folder / DIVERGED).exists():
        return None
    try:
        divergence = Divergence.model_validate_json(path.read_bytes())
    except ValueError as error:
        raise UnreadableError(f"{path}: damaged ({error})") from error
    return None if any(int(saved.name) >= divergence.step for saved in checkpoints(folder)) else divergence


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checkpoints(folder: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    numbered = (path for path in (folder / CHECKPOINTS).glob("*") if path.name.isdecimal())
    return sorted(numbered, key=lambda path: int(path.name))


def named_arrays(tree: Any) -> dict[str, Any]:
    """Each leaf under its path, such as "params.classifier.kernel", so that no library's classes are stored."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _checkpointer() -> "ocp.Checkpointer":
    """Works for this process alone: each process of a run holds all the arrays."""
    import orbax.checkpoint as ocp

    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


def write_checkpoint(checkpoint: Path, tree: Any, progress: Progress) -> None:
    """Save a pytree of NumPy arrays in the folder `checkpoint`."""
    with _checkpointer() as checkpointer:
        checkpointer.save((checkpoint / _ARRAYS).resolve(), named_arrays(tree))
    (checkpoint / _PROGRESS).write_text(progress.model_dump_json())
    files = sorted(filter(Path.is_file, checkpoint.rglob("*")))
    checksums = {file.relative_to(checkpoint).as_posix(): sha256(file) for file in files}
    (checkpoint / _CHECKSUMS).write_text(json.dumps(checksums, indent=2))


def read_progress(checkpoint: Path) -> Progress:
    """A checkpoint's progress, once every file of it has been found whole."""
    try:
        if (checkpoint / _CHECKSUMS).exists():
            for name, checksum in dict(json.loads((checkpoint / _CHECKSUMS).read_bytes())).items():
                if sha256(checkpoint / name) != checksum:
                    raise ValueError(f"{name} has changed since it was saved")
        return Progress.model_validate_json((checkpoint / _PROGRESS).read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise _damaged(checkpoint, error) from error


def read_arrays[Tree](checkpoint: Path, like: Tree) -> Tree:
    """The saved NumPy arrays that have the names and shapes of `like`'s leaves. Call `read_progress` first."""
    try:
        with _checkpointer() as checkpointer:
            saved = checkpointer.restore((checkpoint / _ARRAYS).resolve())
    except Exception as error:  # Orbax and TensorStore raise errors of many types.
        raise _damaged(checkpoint, error) from error
    wanted = named_arrays(like)
    for name, leaf in wanted.items():
        if name not in saved or saved[name].shape != leaf.shape:
            raise UnreadableError(f"{checkpoint}: has no {name} of shape {leaf.shape}, which its {RECORD} calls for")
    return jax.tree.unflatten(jax.tree.structure(like), [saved[name] for name in wanted])


def _damaged(checkpoint: Path, error: Exception) -> UnreadableError:
    older = [path.name for path in checkpoints(checkpoint.parent.parent) if int(path.name) < int(checkpoint.name)]
    offer = "The run has no older checkpoint"
    if older:
        offer = f"Use the older checkpoint with --step={older[-1]}, or remove this one to resume from step {older[-1]}"
    return UnreadableError(f"{checkpoint}: damaged ({str(error)[:200]}). {offer}")
