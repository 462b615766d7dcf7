"""The parts of a run folder that a trained model is read from.

Format 1:

    run.json                   a `RunRecord`
    checkpoints/STEP/arrays/   an Orbax checkpoint of one flat dict, named as `named_arrays` does

A folder under checkpoints/ gets its number only once it is whole. Every later release must read this format.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
from pydantic import BaseModel, ConfigDict

from memconv.models._errors import UnreadableError
from memconv.models._preprocessing import Preprocessing

if TYPE_CHECKING:
    import orbax.checkpoint as ocp

FORMAT = 1
RECORD = "run.json"
CHECKPOINTS = "checkpoints"
_ARRAYS = "arrays"


class RunRecord(BaseModel):
    """What is fixed when a run starts: its resolved config, what it found in the data, and the packages' versions."""

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    config: dict[str, Any]
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    data_fingerprint: str
    versions: dict[str, str]


def read_record(folder: Path) -> RunRecord:
    path = folder / RECORD
    if not path.is_file():
        raise UnreadableError(f"{folder}: not a run folder: it has no {RECORD}")
    try:
        table = json.loads(path.read_bytes())
        if (version := table["format"]) == FORMAT:
            return RunRecord.model_validate(table)
    except (ValueError, KeyError, TypeError) as error:
        raise UnreadableError(f"{path}: damaged, or not written by memconv ({error})") from error
    raise UnreadableError(f"{path}: has format {version}, but this memconv reads format {FORMAT}; upgrade memconv")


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


def write_arrays(checkpoint: Path, tree: Any) -> None:
    """Save a pytree of NumPy arrays in the folder `checkpoint`."""
    with _checkpointer() as checkpointer:
        checkpointer.save((checkpoint / _ARRAYS).resolve(), named_arrays(tree))


def read_arrays[Tree](checkpoint: Path, like: Tree) -> Tree:
    """The saved NumPy arrays that have the names and shapes of `like`'s leaves."""
    try:
        with _checkpointer() as checkpointer:
            saved = checkpointer.restore((checkpoint / _ARRAYS).resolve())
    except Exception as error:  # Orbax and TensorStore raise errors of many types.
        raise damaged(checkpoint, error) from error
    wanted = named_arrays(like)
    for name, leaf in wanted.items():
        if name not in saved or saved[name].shape != leaf.shape:
            raise UnreadableError(f"{checkpoint}: has no {name} of shape {leaf.shape}, which its {RECORD} calls for")
    return jax.tree.unflatten(jax.tree.structure(like), [saved[name] for name in wanted])


def damaged(checkpoint: Path, error: Exception) -> UnreadableError:
    return UnreadableError(f"{checkpoint}: damaged ({str(error)[:200]}). Remove it to go back to the one before")
