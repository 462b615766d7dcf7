"""A folder with one sub-folder of images for each class."""

import os
import statistics
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from memconv.models._images import SUFFIXES, Shape, open_image
from memconv.models._run_format import RECORD

from ..config import Config
from ..errors import UserError
from .source import ImageFiles, Source, Split

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")
_SYSTEM_FILES = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")
_DEFAULT_SIDES = {"small": 64, "imagenet": 224}
_SAMPLE = 200


def read_folder(path: Path, config: Config) -> Source:
    left_out: list[Path] = []
    entries = _listing(path)
    folders = {entry.name.lower(): entry for entry in entries if entry.is_dir()}
    train = next((folders[name] for name in _TRAIN if name in folders), None)
    # ImageNet's and Kaggle's test folders have no classes, and the labelled split lies beside them.
    tests = [folders[name] for name in _TEST if name in folders and any(map(Path.is_dir, _listing(folders[name])))]
    # "train" is also a vehicle: it is a split if another split is beside it, or if it holds only classes.
    if train is None or not (tests or _holds_classes(train)):
        roots = [path]
    else:
        roots = [train, *tests[:1]]
        left_out += [entry for entry in entries if entry not in roots]
    if roots == [path] and train and any(name in folders for name in _TEST):
        raise UserError(f"{train}: needs one sub-folder of images for each class")
    listed = [_list_classes(root, left_out) for root in roots]
    shape = _shape(listed[0][0], config)
    splits = [
        Split(ImageFiles(paths, shape), np.array(labels), str(root))
        for root, (paths, labels) in zip(roots, listed, strict=True)
    ]
    examples = ", ".join(str(entry.relative_to(path)) for entry in left_out[:3])
    notes = (
        [f"{path}: left out {len(left_out):,} that are no images of a class, such as {examples}"] if left_out else []
    )
    return Source(splits[0], splits[1] if len(splits) > 1 else None, notes=notes)


def _listing(folder: Path) -> list[Path]:
    """What a folder holds, but for hidden and system files and memconv's own runs."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))  # noqa: PTH208
    return [] if RECORD in names else [folder / name for name in names if name.lower() not in _SYSTEM_FILES]


def _holds_classes(folder: Path) -> bool:
    entries = _listing(folder)
    return sum(map(Path.is_dir, entries)) > sum(entry.suffix.lower() in SUFFIXES for entry in entries)


def _images_under(folder: Path, left_out: list[Path], parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) in parents:  # A link that leads back up.
        return
    for entry in _listing(folder):
        if entry.is_dir():
            yield from _images_under(entry, left_out, parents | {real})
        elif entry.suffix.lower() in SUFFIXES:
            yield entry
        else:
            left_out.append(entry)


def _list_classes(root: Path, left_out: list[Path]) -> tuple[list[Path], list[str]]:
    """Each image under `root`, and the name of its class."""
    paths: list[Path] = []
    labels: list[str] = []
    for entry in _listing(root):
        images = list(_images_under(entry, left_out, frozenset({root.resolve()}))) if entry.is_dir() else []
        if not images:
            left_out.append(entry)
        paths += images
        # macOS writes accents in another form than other systems do.
        labels += [unicodedata.normalize("NFC", os.fsencode(entry.name).decode(errors="replace"))] * len(images)
    if not paths:
        raise UserError(
            f"{root}: found no data. memconv reads IDX files, CIFAR's batches, an .npz file, "
            f"or one sub-folder for each class with images ({' '.join(sorted(SUFFIXES))})"
        )
    return paths, labels


def _shape(paths: Sequence[Path], config: Config) -> Shape:
    """The configured shape. What is unset comes from an even sample of the images."""
    size, channels = config.data.size, config.data.channels
    if size is None or channels is None:
        largest = _DEFAULT_SIDES[config.model.stem]
        sample = (open_image(path, at_least=2 * largest) for path in paths[:: -(-len(paths) // _SAMPLE)])
        sizes, modes = zip(*(((image.height, image.width), image.mode) for image in sample), strict=True)
        side = min(statistics.median_low(map(min, sizes)), largest)
        size = size or (sizes[0] if len(set(sizes)) == 1 and max(sizes[0]) <= largest else (side, side))
        channels = channels or (3 if "RGB" in modes else 1)
    return size[0], size[1], channels
