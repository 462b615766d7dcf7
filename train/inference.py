"""`memconv eval` and `memconv predict`."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from memconv.models import Classifier, Preprocessing, UnreadableError
from memconv.models._arrays import Layout, Range
from memconv.models._classifier import Saved, find_checkpoint, restore
from memconv.models._run_format import RunRecord
from memconv.models._spec import import_layer

from .config import Config
from .config_files import apply_overrides
from .continuing import stored_config
from .data.batches import Feeder
from .data.dataset import open_for_scoring
from .data.folders import images_under
from .data.survey import find_repeated
from .devices import Devices
from .display import say
from .errors import UserError
from .evaluation import evaluate, make_scorer
from .history import training_history
from .text import printable

_CHUNK = 32
_OF_ONE_DATA_SET = {"folders": None, "layout": "auto", "range": None, "first_label": None}
_EVAL_KEYS = tuple(f"data.{key}" for key in ("path", "split", *_OF_ONE_DATA_SET, "resident_mb"))


class StoredRun(NamedTuple):
    """A run folder, the step of one of its checkpoints, and the import path of its layer if that is the user's."""

    folder: Path
    step: int | None
    layer: str | None

    def open(self) -> tuple[Saved, Classifier]:
        saved = find_checkpoint(self.folder, self.step)
        if saved.caveat:
            say(saved.caveat)
        return saved, restore(saved, import_layer(self.layer) if self.layer else None)


def _scoring_config(record: RunRecord, folder: Path, overrides: Sequence[str]) -> Config:
    trained = stored_config(record, folder)
    if others := [text for text in overrides if text.partition("=")[0].strip() not in _EVAL_KEYS]:
        raise UserError(f"{others[0]}: eval takes only {', '.join(_EVAL_KEYS)}")
    config = apply_overrides(trained, overrides)
    if (trained.data.split, config.data.split) == ("test", "validation"):
        raise UserError(f"{folder}: has no validation split: it was trained on all of the training examples")
    if _resolved(config) == _resolved(trained):
        return config
    folders = trained.data.folders or ()
    kept = {"folders": folders} if folders and all((_resolved(config) / name).is_dir() for name in folders) else {}
    return apply_overrides(trained.replace(data=_OF_ONE_DATA_SET | kept), overrides)


def _resolved(config: Config) -> Path:
    return Path(config.data.path).expanduser().resolve()


def evaluate_run(run: StoredRun, overrides: Sequence[str], *, as_json: bool) -> None:
    """Score a checkpoint on the run's test split, or on the data that the overrides name."""
    folder, (saved, classifier) = run.folder, run.open()
    config = _scoring_config(saved.record, folder, overrides)
    record, trained_on = training_history(folder, saved.record)
    dataset = open_for_scoring(config, record)
    if trained_on is None and dataset.is_the_runs:  # They have moved.
        record, trained_on = training_history(folder, record, config)
    if not dataset.is_the_runs and _resolved(config) == _resolved(stored_config(record, folder)):
        if trained_on is None:
            raise UserError(f"{config.data.path}: has changed, and {folder} does not record what it trained on")
        say(f"{config.data.path}: has changed since {folder} was trained")
    dataset = dataset.decoded(only_test=True)
    repeated = () if trained_on is None else find_repeated(dataset, trained_on)
    dataset, split = dataset.without(repeated), "unverified"
    for note in dataset.notes:
        say(note)
    if trained_on is None:
        say(f"{folder}: its training data are gone or changed, and format 1 does not record them. They may be scored")
    else:
        split = dataset.split

    devices = Devices(1)
    with jax.set_mesh(devices.mesh):
        scorer = make_scorer(lambda model, images: model(images), devices)
        weights = jax.device_put(classifier, devices.replicated)
        score = evaluate(scorer, weights, Feeder(dataset.test, devices, resident=False), config.train.part_size)
    if not math.isfinite(score.loss):
        raise UserError(f"{saved.checkpoint}: its logits are not finite: the run diverged, or the pixels are too large")
    step, epoch, left_out = saved.progress.step, saved.progress.epoch, 0 if split == "training" else len(repeated)
    if as_json:
        facts = {"split": split, "step": step, "epoch": epoch, "left_out": left_out}
        print(json.dumps(facts | {"accuracy": score.accuracy} | score._asdict()))
    else:
        counts = f"{score.correct:,} of {score.examples:,}"
        counts += f"; {left_out:,} training images left out" if left_out else ""
        print(f"{split} accuracy {score.accuracy:.2%} ({counts}), loss {score.loss:.4f}, at step {step:,}")


def predict_files(run: StoredRun, files: Sequence[Path], layout: Layout, units: Range | None, *, as_json: bool) -> None:
    """Print a line for each image. A file that cannot be read is named, and does not stop the others."""
    _, classifier = run.open()
    failures: list[str] = []
    images = _named_images(classifier.preprocessing, _files(files, failures), layout, units, failures)
    for chunk in itertools.batched(images, _CHUNK):
        names, pixels = zip(*chunk, strict=True)
        for name, row in zip(names, classifier.probabilities(np.stack(pixels)), strict=True):
            best, probability = classifier.class_names[row.argmax()], float(row.max())
            if not math.isfinite(probability):
                failures.append(f"{name}: its logits are not finite: the run diverged, or the pixels are too large")
            elif as_json:
                print(json.dumps({"file": name, "class": best, "probability": probability}))
            else:
                print(f"{printable(name)}\t{printable(best)}\t{probability:.4f}")
    if failures:
        raise UserError("\n".join(failures))


def _files(paths: Sequence[Path], failures: list[str]) -> Iterator[Path]:
    """`paths`, with each folder's images and arrays, at any depth, in its place."""
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        others: list[Path] = []
        found = sorted([*images_under(path, others), *(file for file in others if file.suffix.lower() == ".npy")])
        if strays := sorted(set(others) - set(found)):
            say(f"{path}: left out {len(strays):,} that are no images, such as {strays[0].name}")
        if not found:
            failures.append(f"{path}: holds no images")
        yield from found


def _named_images(
    preprocessing: Preprocessing, files: Iterator[Path], layout: Layout, units: Range | None, failures: list[str]
) -> Iterator[tuple[str, np.ndarray]]:
    for file in files:
        try:
            images = preprocessing.read(file, layout=layout, range=units)
        except UnreadableError as error:
            failures.append(str(error))
            continue
        for index, image in enumerate(images):
            yield f"{file}[{index}]" if len(images) > 1 else str(file), image
