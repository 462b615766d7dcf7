"""A data set of any format, checked, split and ready to train on."""

import dataclasses
import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from memconv.models._images import Shape, conform
from memconv.models._preprocessing import Preprocessing
from memconv.models._run_format import RunRecord

from ..config import DIGITS, Config
from ..display import track
from ..errors import UserError
from .batches import host_batches
from .bundles import ARCHIVES, read_bundle
from .cifar import CIFAR_NAMES, read_cifar
from .folders import read_folder
from .idx import IDX_NAMES, read_idx
from .labels import match_classes, number_classes
from .npz import read_npz
from .source import ImageFiles, Source, Split, check_size

_PUBLISHED = re.compile(f"{IDX_NAMES}|{CIFAR_NAMES}", re.IGNORECASE)
_CHUNK_BYTES = 2**22


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Two splits of one shape, with labels that count from 0.

    Attributes:
        fingerprint: changes when the examples or their labels do. Of image files, it covers names and sizes.
        resident: whether the splits are arrays small enough to stay on the device.
    """

    train: Split
    test: Split
    class_names: tuple[str, ...]
    black: float
    white: float
    fingerprint: str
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

    def decoded(self) -> "Dataset":
        """The data set with its image files read into arrays, if it is small enough."""
        if not self.resident:
            return self
        return dataclasses.replace(self, train=self.train.decoded(), test=self.test.decoded())

    def measure(self) -> Preprocessing:
        """The training images' statistics. It reads both splits, so that a damaged file is found before training."""
        origin = np.asarray(self.train.images[0], np.float64).mean(axis=(0, 1))  # Keeps the variance exact far from 0.
        sums = np.zeros((2, self.shape[2]))
        for chunk in _chunks(self.train):
            planes = np.ascontiguousarray(chunk.reshape(-1, self.shape[2]).T) - origin[:, None]
            sums += planes.sum(axis=1), np.square(planes).sum(axis=1)
        for _ in _chunks(self.test):
            pass
        mean, square = sums / math.prod(self.train.images.shape[:3])
        std = np.sqrt(np.maximum(square - mean**2, 0))
        means, stds = tuple((origin + mean).tolist()), tuple(np.where(std > 0, std, 1).tolist())
        return Preprocessing(shape=self.shape, black=self.black, white=self.white, mean=means, std=stds)


def open_dataset(config: Config, run: RunRecord | None = None) -> Dataset:
    """The data that `config.data` names. Image files are listed, and not yet decoded.

    With a `run` to evaluate, the labels are that run's. Nothing is held out of data that it was not trained on: if
    they have no test split, all of them are the test split.
    """
    data = config.data
    source = _digits() if data.path == DIGITS else _read(Path(data.path).expanduser(), config)
    splits, class_names = match_classes(source, data, run.class_names) if run else number_classes(source, data)
    shaped, fingerprint = _one_shape(splits, config), _fingerprint(*splits)
    train, test = shaped[0], shaped[-1]
    if run is None or run.data_fingerprint == fingerprint:
        if source.test is None:
            train, test = _hold_out(train, data.held_out)
        if data.split == "validation":
            train, test = _hold_out(train, data.held_out)
    resident = train.images.nbytes + test.images.nbytes <= data.resident_mb * 1e6
    return Dataset(train, test, class_names, source.black, source.white, fingerprint, resident, source.notes)


def _digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return Source(Split(digits.images[..., None].astype(np.uint8), digits.target, DIGITS), None, white=16)


def _read(path: Path, config: Config) -> Source:
    """The first of these that `path` is or holds: IDX or CIFAR files, sub-folders of images, an archive or an .npz."""
    if not path.exists():
        raise UserError(f"data.path = {str(path)!r}: no such file or folder; name your data with data.path=PATH")
    if path.is_file() and path.suffix.lower() == ".npz":
        return read_npz(path)
    if path.is_file() and _PUBLISHED.fullmatch(path.name):
        return _read(path.parent, config)
    if not path.is_dir() and not path.name.lower().endswith(ARCHIVES):
        raise UserError(f"{path}: data.path must be a folder, an .npz file, or an archive of IDX or CIFAR files")
    members = read_bundle(path, _PUBLISHED)
    published = [source for read in (read_idx, read_cifar) if (source := read(path, members))]
    if len(published) > 1:
        raise UserError(f"{path}: holds both IDX and CIFAR files; set data.path to the folder of one")
    if published:
        return published[0]
    if not path.is_dir():
        raise UserError(f"{path}: holds no IDX or CIFAR files. Unpack an archive of images, and name its folder")
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    packed = [entry for entry in entries if entry.name.lower().endswith((*ARCHIVES, ".npz"))]
    if not packed or any(map(Path.is_dir, entries)):
        return read_folder(path, config)
    if len(packed) > 1:
        raise UserError(f"{path}: holds both {packed[0].name} and {packed[1].name}; set data.path to one of them")
    return _read(packed[0], config)


def _one_shape(splits: Sequence[Split], config: Config) -> Sequence[Split]:
    data, shapes = config.data, [split.images.shape[1:] for split in splits]
    if isinstance(splits[0].images, ImageFiles):
        return splits
    if shapes[0] != shapes[-1] and not (data.size and (data.channels or shapes[0][2] == shapes[-1][2])):
        raise UserError(f"{data.path}: its training images have shape {shapes[0]}, but its test images {shapes[-1]}")
    if len({split.images.dtype for split in splits}) > 1:
        raise UserError(f"{data.path}: one split's images are uint8 and the other's are not, so their units may differ")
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


def _fingerprint(*splits: Split) -> str:
    digest = hashlib.sha256()
    for split in splits:
        digest.update(split.labels.astype("<i4").tobytes())
        if isinstance(split.images, ImageFiles):
            digest.update(ascii([(path.name, path.stat().st_size) for path in split.images.paths]).encode())
        else:
            digest.update(np.ascontiguousarray(split.images).data)
    return digest.hexdigest()


def _chunks(split: Split) -> Iterator[np.ndarray]:
    count = max(_CHUNK_BYTES // math.prod(split.images.shape[1:]), 1)
    batches = host_batches(split, np.arange(len(split)), count)
    return (chunk for chunk, _ in track(batches, "Reading images", total=math.ceil(len(split) / count)))
