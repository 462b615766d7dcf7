"""`memconv eval` and `memconv predict`."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from memconv.models import Classifier, UnreadableError, load
from memconv.models.run_format import checkpoints, read_record
from train.config_files import apply_overrides
from train.data.batches import Feeder
from train.data.dataset import open_dataset
from train.devices import Devices
from train.display import say
from train.errors import UserError
from train.evaluation import Score, evaluate, make_scorer
from train.run_folder import stored_config

_CHUNK = 32


def evaluate_run(folder: Path, overrides: Sequence[str], *, as_json: bool) -> None:
    """Score a run's newest checkpoint on its test split, or on the data that the overrides name."""
    record = read_record(folder)
    trained, shape = stored_config(record, folder), record.preprocessing.shape
    if others := [
        text for text in overrides if not text.startswith(("data.path=", "data.split=", "data.class_names="))
    ]:
        raise UserError(f"{others[0]}: eval takes only data.path, data.split and data.class_names")
    config = apply_overrides(trained, overrides).replace(data={"size": shape[:2], "channels": shape[2]})
    dataset = open_dataset(config)
    is_new = dataset.fingerprint != record.data_fingerprint
    if is_new and config.data.path == trained.data.path:
        raise UserError(
            f"{config.data.path}: has changed since {folder} was trained, so its split is no longer the run's"
        )
    if dataset.class_names != record.class_names:
        ours, theirs = next(
            pair for pair in itertools.zip_longest(record.class_names, dataset.class_names) if len(set(pair)) > 1
        )
        raise UserError(f"{config.data.path}: has class {theirs!r} where {folder} has {ours!r}")
    if is_new and dataset.white != record.preprocessing.white and min(dataset.black, record.preprocessing.black) >= 0:
        raise UserError(
            f"{config.data.path}: its pixels run to {dataset.white:g}, but the run's to {record.preprocessing.white:g}"
        )
    for note in dataset.notes:
        say(note)
    # Nothing was trained on new data, so if they have no test split, all of them count.
    splits = [dataset.train, dataset.test] if is_new and not dataset.has_own_test else [dataset.test]
    devices, classifier = Devices(1), load(folder)
    scorer = make_scorer(Classifier.__call__, devices)
    with jax.set_mesh(devices.mesh):
        weights = jax.device_put(classifier, devices.replicated)
        scores = [
            evaluate(scorer, weights, Feeder(split, devices, resident=False), config.train.part_size)
            for split in splits
        ]
    examples = sum(score.examples for score in scores)
    total = Score(examples, sum(score.correct for score in scores), sum(s.loss * s.examples for s in scores) / examples)
    split, step = config.data.split, int(checkpoints(folder)[-1].name)
    if as_json:
        print(json.dumps({"split": split, "step": step, "accuracy": total.accuracy, **total._asdict()}))
    else:
        print(
            f"{split} accuracy {total.accuracy:.2%} ({total.correct:,} of {examples:,}), loss {total.loss:.4f}, at step {step:,}"
        )


def predict_files(folder: Path, files: Sequence[Path], *, as_json: bool) -> None:
    """Print a line for each image. A file that cannot be read is named, and does not stop the others."""
    classifier, failures = load(folder), []
    images = _named_images(classifier, files, failures)
    while chunk := list(itertools.islice(images, _CHUNK)):
        names, pixels = zip(*chunk, strict=True)
        for name, row in zip(names, classifier.probabilities(np.stack(pixels)), strict=True):
            best, probability = classifier.class_names[row.argmax()], float(row.max())
            if as_json:
                print(json.dumps({"file": name, "class": best, "probability": probability}))
            else:
                print(f"{_one_field(name)}\t{_one_field(best)}\t{probability:.4f}")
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


def _one_field(text: str) -> str:
    """`text` with tabs, line ends and other control characters spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
