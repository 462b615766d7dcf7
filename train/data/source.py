"""What a reader of a data format returns."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np

from memconv.models._images import Shape, read_image

from ..display import track
from ..errors import UserError

MAX_ARRAY_BYTES = 16_000_000_000


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    """Image files that are decoded one at a time, when they are asked for."""

    paths: Sequence[Path]
    image_shape: Shape
    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.image_shape)

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        return read_image(self.paths[index], self.image_shape)

    def take(self, indices: np.ndarray, axis: int) -> Self:
        """The files at `indices`, as `numpy.ndarray.take` gives an array's rows."""
        return dataclasses.replace(self, paths=[self.paths[index] for index in indices])


@dataclasses.dataclass(frozen=True)
class Split:
    """Images of (count, height, width, channels), a label for each, and the file that the labels came from."""

    images: np.ndarray | ImageFiles
    labels: np.ndarray
    origin: str

    def __post_init__(self) -> None:
        if len(self.images) != len(self.labels):
            raise UserError(f"{self.origin}: has {len(self.labels):,} labels for {len(self.images):,} images")
        if 0 in self.images.shape:
            raise UserError(f"{self.origin}: holds no images (their shape is {self.images.shape})")

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: np.ndarray) -> "Split":
        return Split(self.images.take(indices, axis=0), self.labels[indices], self.origin)

    def decoded(self) -> "Split":
        """The split with its image files read into one array."""
        if isinstance(self.images, np.ndarray):
            return self
        with ThreadPoolExecutor() as threads:
            images = threads.map(self.images.__getitem__, range(len(self)))
            return Split(np.stack(list(track(images, "Reading images", total=len(self)))), self.labels, self.origin)


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set as it is stored.

    Attributes:
        train, test: their labels are whole numbers, or the names of classes.
        classes: the number of classes, if the format fixes it.
        class_names: the names that go with labels 0, 1, 2 and so on, if the files give them.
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


def check_size(file: object, count: int) -> None:
    """Refuse arrays past the limit before they are allocated."""
    if count > MAX_ARRAY_BYTES:
        raise UserError(
            f"{file}: {count / 1e9:,.1f} GB of arrays is past the limit of {MAX_ARRAY_BYTES // 10**9} GB. "
            "A folder of images may be of any size."
        )
