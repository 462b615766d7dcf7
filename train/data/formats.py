"""Which reader `data.path` goes to."""

import re
from pathlib import Path

import numpy as np

from memconv.models._run_format import RunRecord

from ..config import DIGITS, Config
from ..errors import UserError
from .bundles import ARCHIVES, read_bundle
from .cifar import CIFAR_NAMES, read_cifar
from .folders import read_folder
from .idx import IDX_NAMES, read_idx
from .npz import read_npz
from .source import Source, Split

_PUBLISHED = re.compile(f"{IDX_NAMES}|{CIFAR_NAMES}", re.IGNORECASE)


def read_source(config: Config, run: RunRecord | None = None) -> Source:
    """The data as they are stored. The shape and the classes of a trained `run` settle what they can."""
    if config.data.path != DIGITS:
        return _read(Path(config.data.path).expanduser(), config, run)
    from sklearn.datasets import load_digits

    digits = load_digits()
    return Source(Split(digits.images[..., None].astype(np.uint8), digits.target, DIGITS), None, white=16)


def _read(path: Path, config: Config, run: RunRecord | None) -> Source:
    """The first of these that `path` is or holds: IDX or CIFAR files, sub-folders of images, an archive or an .npz."""
    if not path.exists():
        raise UserError(f"data.path = {str(path)!r}: no such file or folder; name your data with data.path=PATH")
    if path.is_file() and path.suffix.lower() == ".npz":
        return read_npz(path, config.data, run.preprocessing.shape if run else None)
    if path.is_file() and _PUBLISHED.fullmatch(path.name):
        return _read(path.parent, config, run)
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
        return read_folder(path, config, run.class_names if run else ())
    if len(packed) > 1:
        raise UserError(f"{path}: holds both {packed[0].name} and {packed[1].name}; set data.path to one of them")
    return _read(packed[0], config, run)
