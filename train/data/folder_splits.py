"""Which sub-folders of a folder of images are splits, and which are classes."""

import collections
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from memconv.models._images import SUFFIXES
from memconv.models._run_format import RECORD

from ..errors import UserError

# Each class's folder, with the name of the class.
ClassFolders = list[tuple[str, Path]]

_SYSTEM_FILES = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")
_WORDS = {"train": "train(?:ing|val)?", "test": "test(?:ing)?", "validation": "val(?:id|idate|idation)?|dev|eval"}
_ROLES = {role: re.compile(f"(?:{words})(?:set|data|images|imgs)?") for role, words in _WORDS.items()}


def listing(folder: Path) -> list[Path]:
    """What a folder holds, but for hidden and system files and memconv's own runs."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))  # noqa: PTH208
    return [] if RECORD in names else [folder / name for name in names if name.lower() not in _SYSTEM_FILES]


def find_splits(path: Path, named: Sequence[str] | None, known: Collection[str]) -> list[ClassFolders]:
    """The training classes, then the test classes if there are any. `known` are the classes of a trained run."""
    if named:
        for name in named:
            if not (path / name).is_dir():
                raise UserError(f"{path / name}: no such folder, which data.folders names")
        return [_classes(path / name) for name in named]
    inside = {folder: _inner_folders(_unwrapped(folder)) for folder in _folders(path) if listing(folder)}
    if len(inside) == 1 and len(next(iter(inside.values()))) > 1 and (only := next(iter(inside))).name not in known:
        return find_splits(only, None, known)  # As an archive unpacks.
    train, tests = _pick(path, [folder for folder in inside if inside[folder]], inside)
    if train and (tests or all(_role(folder.name) for folder in inside)):
        return [_classes(_unwrapped(folder)) for folder in (train, *tests)]
    if len(inside) > 1 and all(_role(folder.name) for folder in inside) and not any(inside.values()):
        raise UserError(f"{next(iter(inside))}: needs one sub-folder of images for each class")
    roles = [{_role(name): name for name in names} for names in inside.values()]
    if roles and all("train" in found and None not in found for found in roles):  # As cat/train and cat/test.
        role = next((role for role in ("test", "validation") if any(role in found for found in roles)), "train")
        return [
            [(folder.name, folder / found[part]) for folder, found in zip(inside, roles, strict=True) if part in found]
            for part in dict.fromkeys(("train", role))
        ]
    counts = collections.Counter(name for names in inside.values() for name in names)
    shared = [folder for folder, names in inside.items() if any(counts[name] > 1 for name in names)]
    if (train and (_is_plain(train.name) or len(inside[train]) > 1)) or 2 * len(shared) > len(inside):
        if known and {folder.name for folder in inside} <= set(known):
            return [_classes(path)]
        raise _ambiguous(path, shared or list(inside))
    return [_classes(path)]


def _folders(folder: Path) -> list[Path]:
    return list(filter(Path.is_dir, listing(folder)))


def _classes(folder: Path) -> ClassFolders:
    return [(entry.name, entry) for entry in _folders(folder)]


def _unwrapped(folder: Path) -> Path:
    """Unpacking train.zip into train/ gives train/train/."""
    inner = folder / folder.name
    return inner if inner.is_dir() and _folders(folder) == [inner] else folder


def _inner_folders(folder: Path) -> set[str]:
    """The names of its sub-folders, unless it has more images than those."""
    with os.scandir(folder) as entries:
        kinds = {entry.name: entry.is_dir() for entry in entries if not entry.name.startswith(".")}
    names = {name for name in kinds if kinds[name] and name.lower() not in _SYSTEM_FILES}
    return names if len(names) > sum(Path(name).suffix.lower() in SUFFIXES for name in kinds) else set()


def _role(name: str) -> str | None:
    """The split that a word of the name stands for, as in `training_set`, `seg_test` or `ValData`."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return next((role for role, pattern in _ROLES.items() if any(map(pattern.fullmatch, words))), None)


def _is_plain(name: str) -> bool:
    return any(pattern.fullmatch(name.lower()) for pattern in _ROLES.values())


def _pick(path: Path, folders: list[Path], inside: dict[Path, set[str]]) -> tuple[Path | None, list[Path]]:
    """The training folder, and the test folder if there is one."""

    def one(role: str, among: list[Path]) -> list[Path]:
        found = [folder for folder in among if _role(folder.name) == role]
        found = [folder for folder in found if _is_plain(folder.name)] or found
        if len(found) > 1 and inside[found[0]] & inside[found[1]]:
            raise _ambiguous(path, found)
        return found[:1]

    if not (train := next(iter(one("train", folders)), None)):
        return None, []
    # ImageNet's and Kaggle's test folders have no classes, and the labelled split lies beside them.
    alike = [folder for folder in folders if inside[folder] & inside[train]]
    only_splits = all(_role(folder.name) for folder in folders)
    plain = [folder for folder in folders if (only_splits or _is_plain(folder.name)) and len(inside[folder]) > 1]
    return train, one("test", alike) or one("validation", alike) or one("test", plain) or one("validation", plain)


def _ambiguous(path: Path, folders: Sequence[Path]) -> UserError:
    names = " and ".join(folder.name for folder in folders[:3])
    return UserError(
        f"{path}: {names} may be splits or classes. Name the training and the test folder with "
        "data.folders=TRAIN,TEST, or say that they are classes with data.folders=."
    )
