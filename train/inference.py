"""`memconv eval` and `memconv predict`."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from memconv.models import Classifier, UnreadableError, load
from memconv.models._run_format import checkpoints, read_record

from .config_files import apply_overrides
from .data.batches import Feeder
from .data.dataset import open_dataset
from .data.source import ImageFiles
from .devices import Devices
from .display import say
from .errors import UserError
from .evaluation import evaluate, make_scorer
from .run_folder import stored_config
from .text import printable

_CHUNK = 32


def evaluate_run(folder: Path, overrides: Sequence[str], *, as_json: bool) -> None:
    """Score a run's newest checkpoint on its test split, or on the data that the overrides name."""
    record = read_record(folder)
    trained, shape = stored_config(record, folder), record.preprocessing.shape
    if others := [text for text in overrides if text.partition("=")[0].strip() not in ("data.path", "data.split")]:
        raise UserError(f"{others[0]}: eval takes only data.path=PATH and data.split=test")
    config = apply_overrides(trained, overrides).replace(data={"size": shape[:2], "channels": shape[2]})
    if (trained.data.split, config.data.split) == ("test", "validation"):
        raise UserError(f"{folder}: has no validation split: it was trained on all of the training examples")
    dataset = open_dataset(config, record)
    is_new = dataset.fingerprint != record.data_fingerprint
    if is_new and config.data.path == trained.data.path:
        raise UserError(f"{trained.data.path}: has changed since {folder} was trained, so its split is not the run's")
    preprocessing, are_files = record.preprocessing, isinstance(dataset.test.images, ImageFiles)
    if not are_files and dataset.white != preprocessing.white and min(dataset.black, preprocessing.black) >= 0:
        raise UserError(
            f"{config.data.path}: its pixels run to {dataset.white:g}, but the run's to {preprocessing.white:g}"
        )
    for note in dataset.notes:
        say(note)
    test = dataset.test.decoded() if dataset.resident else dataset.test
    devices, classifier = Devices(1), load(folder)
    scorer = make_scorer(lambda model, x: model(preprocessing.from_pixels(x) if are_files else x), devices)
    with jax.set_mesh(devices.mesh):
        weights = jax.device_put(classifier, devices.replicated)
        score = evaluate(scorer, weights, Feeder(test, devices, resident=False), config.train.part_size)
    split, step = "test" if is_new else config.data.split, int(checkpoints(folder)[-1].name)
    if as_json:
        print(json.dumps({"split": split, "step": step, "accuracy": score.accuracy, **score._asdict()}))
    else:
        counts = f"{score.correct:,} of {score.examples:,}"
        print(f"{split} accuracy {score.accuracy:.2%} ({counts}), loss {score.loss:.4f}, at step {step:,}")


def predict_files(folder: Path, files: Sequence[Path], *, as_json: bool) -> None:
    """Print a line for each image. A file that cannot be read is named, and does not stop the others."""
    classifier = load(folder)
    failures: list[str] = []
    images = _named_images(classifier, files, failures)
    while chunk := list(itertools.islice(images, _CHUNK)):
        names, pixels = zip(*chunk, strict=True)
        for name, row in zip(names, classifier.probabilities(np.stack(pixels)), strict=True):
            best, probability = classifier.class_names[row.argmax()], float(row.max())
            if as_json:
                print(json.dumps({"file": name, "class": best, "probability": probability}))
            else:
                print(f"{printable(name)}\t{printable(best)}\t{probability:.4f}")
    if failures:
        raise UserError("\n".join(failures))


def _named_images(
    classifier: Classifier, files: Sequence[Path], failures: list[str]
) -> Iterator[tuple[str, np.ndarray]]:
    for file in files:
        try:
            images = classifier.preprocessing.read(file)
        except UnreadableError as error:
            failures.append(str(error))
            continue
        for index, image in enumerate(images):
            yield f"{file}[{index}]" if len(images) > 1 else str(file), image
