"""One pass over a data set's images: their statistics, and which of them a run has trained on.

An example has two digests. One is of its stored bytes, which no other size or decoder changes. The other is of the
image that the network sees, which no other file format, layout or units change.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memconv.models._arrays import Range, convert
from memconv.models._preprocessing import Preprocessing

from ..display import track
from .batches import host_batches
from .dataset import Dataset
from .source import Split, digest

_CHUNK_BYTES = 2**22
_LEVELS, _FEWEST_LEVELS = 65535, 16


class Survey(NamedTuple):
    """The training images' statistics and digests, and the places of test images that are among them."""

    preprocessing: Preprocessing
    trained_on: np.ndarray
    repeated: tuple[int, ...]


def survey(dataset: Dataset, trained_before: np.ndarray | None = None) -> Survey:
    """It reads both splits, so that a damaged file is found before training."""
    train, channels = dataset.train, dataset.shape[2]
    origin = np.asarray(train.images[0], np.float64).mean(axis=(0, 1))  # Keeps the variance exact far from 0.
    sums, digests = np.zeros((2, channels)), [train.digests, trained_before]
    for chunk in _chunks(train):
        planes = np.ascontiguousarray(chunk.reshape(-1, channels).T) - origin[:, None]
        sums += planes.sum(axis=1), np.square(planes).sum(axis=1)
        digests.append(_as_seen(chunk, dataset.units))
    mean, square = sums / math.prod(train.images.shape[:3])
    std = np.sqrt(np.maximum(square - mean**2, 0))
    means, stds = tuple((origin + mean).tolist()), tuple(np.where(std > 0, std, 1).tolist())
    black, white = dataset.units
    preprocessing = Preprocessing(shape=dataset.shape, black=black, white=white, mean=means, std=stds)
    trained_on = np.unique(np.concatenate([part for part in digests if part is not None]))
    return Survey(preprocessing, trained_on, find_repeated(dataset, trained_on))


def find_repeated(dataset: Dataset, trained_on: np.ndarray) -> tuple[int, ...]:
    """The places of the test examples that have one of these digests."""
    assert dataset.test.digests is not None
    seen = np.concatenate([_as_seen(chunk, dataset.units) for chunk in _chunks(dataset.test)])
    return tuple(np.flatnonzero(np.isin(seen, trained_on) | np.isin(dataset.test.digests, trained_on)).tolist())


def _as_seen(images: np.ndarray, units: Range) -> np.ndarray:
    """Digests of images rounded to 16 bits, so that `x / 255` and `x * (1 / 255)` agree. Faint ones stay whole."""
    levels = np.rint(convert(images, units, (0, _LEVELS))) + np.float32(0)  # Which turns −0 into 0.
    is_faint = np.ptp(levels, axis=(1, 2, 3)) < _FEWEST_LEVELS
    levels[is_faint] = images[is_faint]
    return np.array([digest(np.ascontiguousarray(image)) for image in levels], np.uint64)


def _chunks(split: Split) -> Iterator[np.ndarray]:
    count = max(_CHUNK_BYTES // math.prod(split.images.shape[1:]), 1)
    batches = host_batches(split, np.arange(len(split)), count)
    return (chunk for chunk, _ in track(batches, "Reading images", total=math.ceil(len(split) / count)))
