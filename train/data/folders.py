"""A folder with one sub-folder of images for each class."""

import os
import statistics
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from memconv.models._images import SUFFIXES, Shape, is_grey, open_image, white_of

from ..config import Config
from ..errors import UserError
from .folder_splits import ClassFolders, find_splits, listing
from .source import ImageFiles, Source, Split, in_threads

_DEFAULT_SIDES = {"small": 64, "imagenet": 224}
_SAMPLE = 200
_MAY_BE_DEEP = (".png", ".tif", ".tiff", ".pgm", ".ppm")
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)


def read_folder(path: Path, config: Config, known: Collection[str] = ()) -> Source:
    """`known` are the classes of a trained run."""
    found = find_splits(path, config.data.folders, known)
    left_out = _outside(path, {folder for classes in found for _, folder in classes})
    listed = [_list_classes(path, classes, left_out) for classes in found]
    shape = _shape(listed[0][0], config)
    deep = [file for files, _ in listed for file in files if file.suffix.lower() in _MAY_BE_DEEP]
    whites = set(in_threads(_white, deep, "Opening images")) or {255}
    splits = [
        Split(ImageFiles(files, shape, whites != {255}), np.array(labels), os.path.commonpath([f for _, f in classes]))
        for classes, (files, labels) in zip(found, listed, strict=True)
    ]
    examples = ", ".join(os.path.relpath(entry, path) for entry in left_out[:3])
    notes = [f"{path}: left out {len(left_out):,} that are no images of a class, such as {examples}"]
    return Source(splits[0], splits[1] if len(splits) > 1 else None, white=max(whites), notes=notes * bool(left_out))


def _outside(folder: Path, classes: set[Path]) -> list[Path]:
    """What `folder` holds beside the classes' folders."""
    above = {parent for entry in classes for parent in entry.parents}
    entries, outside = listing(folder), []
    for entry in entries:
        if entry in above:
            entries += listing(entry)
        elif entry not in classes:
            outside.append(entry)
    return outside


def images_under(folder: Path, left_out: list[Path], parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The image files at any depth. Other files are added to `left_out`."""
    if (real := folder.resolve()) in parents:  # A link that leads back up.
        return
    for entry in listing(folder):
        if entry.is_dir():
            yield from images_under(entry, left_out, parents | {real})
        elif entry.suffix.lower() in SUFFIXES:
            yield entry
        else:
            left_out.append(entry)


def _list_classes(path: Path, classes: ClassFolders, left_out: list[Path]) -> tuple[list[Path], list[str]]:
    """Each image, and the name of its class."""
    paths: list[Path] = []
    labels: list[str] = []
    for name, folder in classes:
        images = list(images_under(folder, left_out, frozenset({path.resolve(), folder.parent.resolve()})))
        if not images:
            left_out.append(folder)
        paths += images
        # macOS writes accents in another form than other systems do.
        labels += [unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))] * len(images)
    if not paths:
        raise UserError(
            f"{classes[0][1].parent if classes else path}: found no data. memconv reads IDX files, CIFAR's batches, an "
            f".npz file, or one sub-folder for each class with images ({' '.join(sorted(SUFFIXES))})"
        )
    return paths, labels


def _white(path: Path) -> int:
    with open_image(path) as image:
        return white_of(image)


def _upright_shape(path: Path) -> Shape:
    with open_image(path) as image:
        is_turned = image.format != "TIFF" and image.getexif().get(_ORIENTATION) in _QUARTER_TURNS
        height, width = image.size if is_turned else image.size[::-1]
        return height, width, 1 if is_grey(image) else 3


def _shape(paths: Sequence[Path], config: Config) -> Shape:
    """The configured shape. What is unset comes from an even sample of the images."""
    size, channels = config.data.size, config.data.channels
    if size is None or channels is None:
        largest = _DEFAULT_SIDES[config.model.stem]
        shapes = [_upright_shape(path) for path in paths[:: -(-len(paths) // _SAMPLE)]]
        sizes = [shape[:2] for shape in shapes]
        side = min(statistics.median_low(map(min, sizes)), largest)
        size = size or (sizes[0] if len(set(sizes)) == 1 and max(sizes[0]) <= largest else (side, side))
        channels = channels or max(shape[2] for shape in shapes)
    return size[0], size[1], channels
