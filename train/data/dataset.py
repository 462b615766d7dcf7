"""A data set of any format, checked, split and ready to train on."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence

import numpy as np

from memconv.models._arrays import AmbiguousError, Range, check_units
from memconv.models._images import Shape, conform
from memconv.models._preprocessing import Preprocessing
from memconv.models._run_format import RunRecord

from ..config import Config
from ..errors import UserError
from .formats import read_source
from .labels import Classes, match_classes, number_classes
from .source import ImageFiles, Source, Split, check_size


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Two splits of one shape, with labels that count from 0.

    Attributes:
        first_label: the stored label of the first class, if labels are numbers.
        units: the values for black and for white.
        fingerprint: changes when the examples or their labels do.
        is_the_runs: whether they are the data that the run they were opened for began with.
        split: what `test` is called.
        resident: whether the splits are arrays small enough to stay on the device.
    """

    train: Split
    test: Split
    class_names: tuple[str, ...]
    first_label: int | None
    units: Range
    fingerprint: str
    is_the_runs: bool
    split: str
    resident: bool
    notes: Sequence[str]

    @property
    def shape(self) -> Shape:
        _, height, width, channels = self.train.images.shape
        return height, width, channels

    @property
    def device_bytes(self) -> int:
        """What the images take on each device."""
        return self.train.images.nbytes + self.test.images.nbytes if self.resident else 0

    def pin(self, config: Config) -> Config:
        """`config`, with the shape and the number of classes that these data have."""
        return config.replace(
            data={"size": self.shape[:2], "channels": self.shape[2], "classes": len(self.class_names)}
        )

    def decoded(self, *, only_test: bool = False) -> "Dataset":
        """The data set with its image files read into arrays, if it is small enough."""
        if not self.resident:
            return self
        return dataclasses.replace(
            self, train=self.train if only_test else self.train.decoded(), test=self.test.decoded()
        )

    def without(self, repeated: Sequence[int]) -> "Dataset":
        """The data set without these test examples, which are training examples too."""
        if not repeated:
            return self
        if len(repeated) == len(self.test):
            note = f"The run trains on all {len(self.test):,} images that it scores, so this is its training accuracy"
            return dataclasses.replace(self, split="training", notes=[*self.notes, note])
        note = f"Left out {len(repeated):,} of the {len(self.test):,} images to score, as the run trains on them"
        test = self.test.take(np.delete(np.arange(len(self.test)), repeated))
        return dataclasses.replace(self, test=test, notes=[*self.notes, note])


def open_dataset(config: Config, run: RunRecord | None = None) -> Dataset:
    """The data that `config.data` names, to start training or to resume `run`. Image files are not yet decoded."""
    source = read_source(config)
    if source.test and not config.data.range and isinstance(source.test.images, np.ndarray):
        _check_splits_agree(source)
    classes = number_classes(source, config.data, (run.first_label or 0) if run else None)
    return _assemble(config, source, classes, run, trains=True)


def open_for_scoring(config: Config, run: RunRecord) -> Dataset:
    """Data in the shape, the units and the labels of `run`.

    Nothing is held out of data that are not the run's: if they have no test split, all of them are the test split.
    """
    height, width, channels = run.preprocessing.shape
    config = config.replace(data={"size": (height, width), "channels": channels})
    source = read_source(config, run)
    classes = match_classes(source, config.data, run.class_names, run.first_label)
    return _assemble(config, source, classes, run, trains=False)


def _assemble(config: Config, source: Source, classes: Classes, run: RunRecord | None, *, trains: bool) -> Dataset:
    data, splits = config.data, [split.identified() for split in classes.splits]
    fingerprint = _fingerprint(splits)
    is_the_runs = run is not None and run.data_fingerprint == _fingerprint(splits, by_name=not run.trained_on)
    units = (run.preprocessing.black, run.preprocessing.white) if run else (source.black, source.white)
    if isinstance(splits[0].images, ImageFiles):
        splits = [_read_as(split, units, bool(run and run.preprocessing.eight_bits)) for split in splits]
    elif run and not trains and not is_the_runs:
        splits = [_in_units(splits[-1], run.preprocessing, config)]
    splits = _one_shape(splits, config)
    train, test, name = splits[0], splits[-1], "test"
    if trains or is_the_runs:
        if source.test is None:
            train, test = _hold_out(train, data.held_out)
        if (name := data.split) == "validation":
            train, test = _hold_out(train, data.held_out)
    resident = (train.images.nbytes * trains + test.images.nbytes) <= data.resident_mb * 1e6
    return Dataset(
        train, test, classes.names, classes.first_label, units, fingerprint, is_the_runs, name, resident, source.notes
    )


def _check_splits_agree(source: Source) -> None:
    train, test = (np.asarray(split.images) for split in source.splits)
    sample = train[:: -(-len(train) // 256)].astype(np.float64)
    try:
        check_units(test, (source.black, source.white), [sample.mean()], [sample.std() or 1])
    except AmbiguousError as error:
        raise UserError(
            f"{source.splits[1].origin}: in the test split, {error}. Save both splits in one scale, or if they are, "
            f"say so with data.range={source.black:g},{source.white:g}"
        ) from None


def _read_as(split: Split, units: Range, eight_bits: bool) -> Split:
    assert isinstance(split.images, ImageFiles)
    return dataclasses.replace(split, images=dataclasses.replace(split.images, units=units, eight_bits=eight_bits))


def _in_units(split: Split, preprocessing: Preprocessing, config: Config) -> Split:
    try:
        return dataclasses.replace(split, images=preprocessing.from_array(np.asarray(split.images), config.data.range))
    except AmbiguousError as error:
        raise UserError(f"{config.data.path}: {error.advice('data.{}={}')}") from None


def _one_shape(splits: list[Split], config: Config) -> list[Split]:
    data, shapes = config.data, [split.images.shape[1:] for split in splits]
    if isinstance(splits[0].images, ImageFiles):
        return splits
    if shapes[0] != shapes[-1] and not (data.size and (data.channels or shapes[0][2] == shapes[-1][2])):
        raise UserError(f"{data.path}: its training images have shape {shapes[0]}, but its test images {shapes[-1]}")
    if len({split.images.dtype for split in splits}) > 1:
        splits = [dataclasses.replace(split, images=np.asarray(split.images, np.float32)) for split in splits]
    height, width = data.size or shapes[0][:2]
    shape = (height, width, data.channels or shapes[0][2])
    check_size(f"{data.path} at {shape}", sum(map(len, splits)) * math.prod(shape) * splits[0].images.dtype.itemsize)
    try:
        return [dataclasses.replace(split, images=conform(np.asarray(split.images), shape)) for split in splits]
    except ValueError as error:
        raise UserError(f"{data.path}: {error}, as data.channels asks") from None


def _hold_out(split: Split, share: float) -> tuple[Split, Split]:
    """The same share of each class. The choice is the same for every seed, machine and release."""
    ranks = [hashlib.sha256(str(index).encode()).digest() for index in range(len(split))]
    order = np.lexsort((np.array(ranks), split.labels))
    held = np.zeros(len(split), bool)
    for members in np.split(order, np.flatnonzero(np.diff(split.labels[order])) + 1):
        held[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
    if not held.any():
        raise UserError(f"{split.origin}: has one example of each class, so none can be held out for testing")
    return split.take(np.flatnonzero(~held)), split.take(np.flatnonzero(held))


def _fingerprint(splits: Sequence[Split], *, by_name: bool = False) -> str:
    """With `by_name` it is that of format 1, which knew an image file by its name and its size."""
    digest = hashlib.sha256()
    for split in splits:
        assert split.digests is not None
        digest.update(split.labels.astype("<i4").tobytes())
        if not by_name:
            digest.update(split.digests.astype("<u8").tobytes())
        elif isinstance(split.images, ImageFiles):
            digest.update(ascii([(path.name, path.stat().st_size) for path in split.images.paths]).encode())
        else:
            digest.update(np.ascontiguousarray(split.images).data)
    return digest.hexdigest()
