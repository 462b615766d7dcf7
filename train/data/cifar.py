"""CIFAR-10 and CIFAR-100, in their Python, binary and MATLAB versions."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import UserError, reading
from ..text import decode
from .bundles import Member
from .class_names import parse_class_names
from .labels import check_range
from .pickles import load_table
from .source import Source, Split

CIFAR_NAMES = (
    r"((?:data_batch_[1-5]|test_batch|train|test)(?:\.bin|\.mat)?"
    r"|batches\.meta(?:\.txt|\.mat)?|meta(?:\.mat)?|fine_label_names\.txt)"
)
_PIXELS = 3 * 32 * 32


class _Edition(NamedTuple):
    classes: int
    train: tuple[str, ...]
    test: str
    label: str
    meta: str
    binary_meta: str
    label_bytes: int


_FIVE_BATCHES = tuple(f"data_batch_{n}" for n in range(1, 6))
_EDITIONS = (
    _Edition(10, _FIVE_BATCHES, "test_batch", "label", "batches.meta", "batches.meta.txt", 1),
    _Edition(100, ("train",), "test", "fine_label", "meta", "fine_label_names.txt", 2),
)


def read_cifar(path: Path, members: dict[str, Member]) -> Source | None:
    """None if there is no batch among `members`: other data sets have a file called meta.mat too."""
    present = [
        (edition, suffix)
        for edition in _EDITIONS
        for suffix in ("", ".bin", ".mat")
        if any(name + suffix in members for name in (*edition.train, edition.test))
    ]
    if not present:
        return None
    edition, suffix = present[0]
    if present[-1][0] != edition:
        raise UserError(f"{path}: holds both CIFAR-10 and CIFAR-100; set data.path to the folder of one")

    def split(names: tuple[str, ...]) -> Split:
        if missing := [name + suffix for name in names if name + suffix not in members]:
            raise UserError(f"{path}: CIFAR-{edition.classes}'s {missing[0]} is missing")
        batches = [_batch(members[name + suffix], edition, suffix) for name in names]
        images, labels = (
            np.concatenate(arrays) for arrays in zip(*((b.images, b.labels) for b in batches), strict=True)
        )
        return Split(images, labels, str(path))

    train, test = split(edition.train), split((edition.test,))
    meta = edition.binary_meta if suffix == ".bin" else edition.meta + suffix
    if meta not in members:
        return Source(train, test, edition.classes, notes=[f"{path}: {meta} is missing, so the classes are numbered"])
    return Source(train, test, edition.classes, _class_names(members[meta], edition, suffix))


def _table(member: Member, suffix: str) -> dict[str, Any]:
    if suffix == ".mat":
        from scipy.io import loadmat

        return loadmat(io.BytesIO(member.content), squeeze_me=True)
    return load_table(member.content)


def _batch(member: Member, edition: _Edition, suffix: str) -> Split:
    with reading(member.place, f"a CIFAR-{edition.classes} batch"):
        if suffix == ".bin":
            record = edition.label_bytes + _PIXELS
            if len(member.content) % record:
                raise ValueError(f"its {len(member.content):,} bytes are no whole number of records of {record:,}")
            records = np.frombuffer(member.content, np.uint8).reshape(-1, record)
            pixels, labels = records[:, -_PIXELS:], records[:, edition.label_bytes - 1]
        else:
            table = _table(member, suffix)
            pixels, labels = table["data"], np.asarray(table[f"{edition.label}s"])
        if (
            pixels.dtype != np.uint8
            or pixels.shape[1:] != (_PIXELS,)
            or labels.ndim != 1
            or labels.dtype.kind not in "iu"
        ):
            raise ValueError(f"it needs rows of {_PIXELS:,} bytes, and a whole number for each")
    batch = Split(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels.astype(np.int64), member.place)
    check_range(batch, edition.classes)
    return batch


def _class_names(member: Member, edition: _Edition, suffix: str) -> list[str]:
    if suffix == ".bin":
        names = list(parse_class_names(decode(member.content, member.place), member.place).names)
    else:
        with reading(member.place, "a list of CIFAR's classes"):
            names = [str(name) for name in _table(member, suffix)[f"{edition.label}_names"]]
    if len(names) != edition.classes:
        raise UserError(
            f"{member.place}: has {len(names)} class names, but CIFAR-{edition.classes} needs {edition.classes}"
        )
    return names
