"""What a reader of a data format returns."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np

from memconv.models._arrays import Range, convert
from memconv.models._images import Shape, open_image, read_image
from memconv.models._run_format import sha256

from ..display import track
from ..errors import UserError

MAX_ARRAY_BYTES = 16_000_000_000


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    """Image files that are decoded one at a time, when they are asked for.

    Attributes:
        is_deep: whether a file has more than 8 bits.
        units: the values that black and white are given.
        eight_bits: whether deep files are rounded to 8 bits.
    """

    paths: Sequence[Path]
    image_shape: Shape
    is_deep: bool = False
    units: Range = (0, 255)
    eight_bits: bool = False

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.units == (0, 255) and (self.eight_bits or not self.is_deep) else np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.image_shape)

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        pixels = read_image(self.paths[index], self.image_shape, eight_bits=self.eight_bits)
        return pixels if self.dtype == np.uint8 else convert(pixels, (0, 255), self.units)

    def take(self, indices: np.ndarray, axis: int) -> Self:
        """The files at `indices`, as `numpy.ndarray.take` gives an array's rows."""
        return dataclasses.replace(self, paths=[self.paths[index] for index in indices])


@dataclasses.dataclass(frozen=True)
class Split:
    """Images of (count, height, width, channels), a label for each, and the file that the labels came from.

    Attributes:
        digests: of each example as it is stored, once `identified`.
    """

    images: np.ndarray | ImageFiles
    labels: np.ndarray
    origin: str
    digests: np.ndarray | None = None

    def __post_init__(self) -> None:
        if len(self.images) != len(self.labels):
            raise UserError(f"{self.origin}: has {len(self.labels):,} labels for {len(self.images):,} images")
        if 0 in self.images.shape:
            raise UserError(f"{self.origin}: holds no images (their shape is {self.images.shape})")

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: np.ndarray) -> "Split":
        digests = None if self.digests is None else self.digests[indices]
        return Split(self.images.take(indices, axis=0), self.labels[indices], self.origin, digests)

    def identified(self) -> "Split":
        """The split with the digest of each array, or of each file's bytes."""
        if isinstance(self.images, np.ndarray):
            digests = [digest(np.ascontiguousarray(image)) for image in self.images]
        else:
            digests = in_threads(_file_digest, self.images.paths, "Identifying images")
        return dataclasses.replace(self, digests=np.array(digests, np.uint64))

    def decoded(self) -> "Split":
        """The split with its image files read into one array."""
        if isinstance(self.images, np.ndarray):
            return self
        images = in_threads(self.images.__getitem__, range(len(self)), "Reading images")
        return dataclasses.replace(self, images=np.stack(images))


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set as it is stored.

    Attributes:
        train, test: their labels are whole numbers, or the names of classes.
        classes: the number of classes, if the format fixes it and labels count from 0.
        class_names: the names that go with the labels, in order, if the files give them.
        black, white: the values for no light and for full light.
        notes: what the user should know, such as files that were left out.
    """

    train: Split
    test: Split | None
    classes: int | None = None
    class_names: Sequence[str] | None = None
    black: float = 0
    white: float = 255
    notes: Sequence[str] = ()

    @property
    def splits(self) -> list[Split]:
        return [self.train] if self.test is None else [self.train, self.test]


def digest(content: Any) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _file_digest(path: Path) -> int:
    with open_image(path):  # Which refuses what is no image, or is past the limit.
        return int(sha256(path)[:16], 16)


def in_threads[T, R](function: Callable[[T], R], items: Sequence[T], description: str) -> list[R]:
    with ThreadPoolExecutor() as threads:
        parts = (threads.map(function, items[start : start + 1024]) for start in range(0, len(items), 1024))
        return list(track((result for part in parts for result in part), description, total=len(items)))


def check_size(file: object, count: int) -> None:
    """Refuse arrays past the limit before they are allocated."""
    if count > MAX_ARRAY_BYTES:
        raise UserError(
            f"{file}: {count / 1e9:,.1f} GB of arrays is past the limit of {MAX_ARRAY_BYTES // 10**9} GB. "
            "A folder of images may be of any size."
        )
