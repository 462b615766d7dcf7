"""The files of a published data set, found in a folder, a tar archive or a zip archive."""

import gzip
import io
import os
import re
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from ..errors import UserError, reading

MAX_MEMBER_BYTES = 2_000_000_000
ARCHIVES = (".tar", ".tar.gz", ".tgz", ".zip")
_DEPTH = 2  # torchvision keeps MNIST in MNIST/raw.


class Member(NamedTuple):
    place: str
    content: bytes


def read_bundle(path: Path, names: re.Pattern[str]) -> dict[str, Member]:
    """The files at `path` whose names match, unzipped, by the joined groups of the match. Nothing is extracted."""
    members: dict[str, Member] = {}
    for place, name, file in _open_members(path, names):
        with reading(place, "gzip data"):
            content = _read_all(place, file)
            if content.startswith(b"\x1f\x8b\x08"):  # By content: browsers unzip a download and keep its name.
                content = _read_all(place, gzip.GzipFile(fileobj=io.BytesIO(content)))
        match = names.fullmatch(name)
        assert match
        first = members.setdefault("-".join(filter(None, match.groups())).lower(), Member(place, content))
        if first.content != content:
            raise UserError(f"{first.place} and {place} differ: set data.path to a folder that holds one of them")
    return members


def _read_all(place: str, file: IO[bytes] | gzip.GzipFile) -> bytes:
    content = io.BytesIO()
    while chunk := file.read(2**24):
        _check_size(place, content.tell() + len(chunk))
        content.write(chunk)
    return content.getvalue()


def _check_size(place: object, size: int) -> None:
    if size > MAX_MEMBER_BYTES:
        raise UserError(f"{place}: larger than the limit of {MAX_MEMBER_BYTES // 10**9} GB for an IDX or CIFAR file")


def _open_members(path: Path, names: re.Pattern[str]) -> Iterator[tuple[str, str, IO[bytes]]]:
    if path.is_dir():
        for found in _walk(path, names, _DEPTH):
            _check_size(found, found.stat().st_size)
            with found.open("rb") as file:
                yield str(found), found.name, file
    elif path.suffix.lower() == ".zip":
        with reading(path, "a zip archive"), zipfile.ZipFile(path) as archive:
            for info in archive.infolist():
                if not info.is_dir() and names.fullmatch(name := PurePosixPath(info.filename).name):
                    _check_size(f"{path}/{info.filename}", info.file_size)
                    yield f"{path}/{info.filename}", name, archive.open(info)
    else:
        with reading(path, "a tar archive"), tarfile.open(path) as tar:
            for entry in tar:
                _check_size(f"{path}/{entry.name}", entry.size)
                if entry.isfile() and names.fullmatch(name := PurePosixPath(entry.name).name):
                    yield f"{path}/{entry.name}", name, tar.extractfile(entry) or io.BytesIO()


def _walk(folder: Path, names: re.Pattern[str], depth: int) -> list[Path]:
    """The matching files of `folder`, or if it has none, those of its sub-folders."""
    with os.scandir(folder) as listing:
        entries = sorted((entry for entry in listing if not entry.name.startswith(".")), key=lambda entry: entry.name)
    found = [Path(entry) for entry in entries if names.fullmatch(entry.name) and entry.is_file()]
    if found or not depth:
        return found
    folders = [Path(entry) for entry in entries if entry.is_dir() and os.access(entry, os.R_OK)]
    return [path for inner in folders for path in _walk(inner, names, depth - 1)]
