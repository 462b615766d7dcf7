"""Images and labels in a NumPy `.npz` file."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from memconv.models._arrays import AmbiguousError, Layout, as_batch, usual_range
from memconv.models._images import Shape

from ..config import DataConfig
from ..errors import UserError, reading
from .pickles import load_array
from .source import Source, Split, check_size

_IMAGES, _LABELS = ("x", "images", "data"), ("y", "labels", "target", "targets")
_TRAIN, _TEST = ("train", "training", ""), ("test", "testing", "val", "valid", "validation", "dev", "eval")


def read_npz(path: Path, data: DataConfig, expected: Shape | None) -> Source:
    """`expected` is the shape that a trained run takes."""
    with reading(path, "an .npz file of numbers and text"), zipfile.ZipFile(path) as archive:
        check_size(path, sum(info.file_size for info in archive.infolist()))
        arrays = _Arrays(path, archive)
        train = arrays.split(_TRAIN, data.layout, expected)
        test = arrays.split(_TEST, data.layout, expected or (train and train.images.shape[1:]))
        if expected and train is None:  # A file for evaluation alone.
            train, test = test, None
        if train is None:
            raise UserError(f"{path}: needs arrays x_train and y_train, or images and labels; it has {arrays.unread()}")
        key = arrays.find(("class_names", "classes", "label_names", "target_names"), "")
        names = None if key is None else arrays.read(key).astype(str).ravel().tolist()
    notes = [f"{path}: left out the arrays {arrays.unread()}"] if arrays.members else []
    black, white = data.range or usual_range(np.asarray(train.images))
    return Source(train, test, class_names=names, black=black, white=white, notes=notes)


class _Arrays:
    """The arrays of an archive, under any of the usual names."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path, self.archive = path, archive
        self.members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}

    def unread(self) -> str:
        return ", ".join(self.members) or "none"

    def find(self, words: tuple[str, ...], split: str) -> str | None:
        keys = (key.strip("_") for word in words for key in (f"{word}_{split}", f"{split}_{word}"))
        return next((key for key in keys if key in self.members), None)

    def read(self, key: str) -> np.ndarray:
        with self.archive.open(self.members.pop(key)) as file:
            version = np.lib.format.read_magic(file)
            header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
            if header(file)[2].hasobject:
                try:
                    return load_array(file.read())
                except TypeError as error:
                    raise UserError(f"{self.path}, array {key}: {error}") from None
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)

    def split(self, spellings: tuple[str, ...], layout: Layout, expected: Any) -> Split | None:
        for spelling in spellings:
            images, labels = self.find(_IMAGES, spelling), self.find(_LABELS, spelling)
            if images and labels:
                origin = f"{self.path}, array {labels}"
                pixels = _as_images(self.read(images), f"{self.path}, array {images}", layout, expected)
                return Split(pixels, _as_labels(self.read(labels), origin), origin)
            if images or labels:
                raise UserError(
                    f"{self.path}: has {images or labels}, but its {'labels' if images else 'images'} are missing"
                )
        return None


def _as_images(array: np.ndarray, origin: str, layout: Layout, expected: Shape | None) -> np.ndarray:
    try:
        array = as_batch(array, layout, expected)
    except AmbiguousError as error:
        raise UserError(f"{origin}: {error.advice('data.{}={}')}") from None
    except ValueError as error:
        raise UserError(f"{origin}: {error}") from None
    if array.dtype == np.uint8:
        return array
    with np.errstate(over="ignore"):
        array = array.astype(np.float32, copy=False)
    if not (finite := np.isfinite(array).all(axis=(1, 2, 3))).all():
        raise UserError(f"{origin}: image {np.argmin(finite)} holds NaN or infinity")
    return array


def _as_labels(array: np.ndarray, origin: str) -> np.ndarray:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and array.dtype.kind in "buif" and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
        array = array.argmax(axis=1)
    if array.ndim != 1 or array.dtype.kind not in "buifSU":
        raise UserError(
            f"{origin}: must hold one label for each image, or one-hot rows; got {array.dtype} {array.shape}"
        )
    if array.dtype.kind in "SU":
        return np.char.strip(np.char.decode(array) if array.dtype.kind == "S" else array)
    if not (whole := np.isfinite(array) & (array == np.floor(array))).all():
        raise UserError(f"{origin}: label {array[np.argmin(whole)]} of example {np.argmin(whole)} is no whole number")
    return array.astype(np.int64)
