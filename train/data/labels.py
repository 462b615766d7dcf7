"""Labels as they are stored, turned into class numbers and class names."""

import collections
import csv
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..config import DataConfig
from ..errors import UserError, nearest
from ..text import read_text
from .source import Source, Split

_NUMBER = r'(?P<quote>"?)(?P<number>\d{1,9})(?:\.0)?(?P=quote)'
_NUMBERED = (
    re.compile(rf"{_NUMBER}[\s,;:.)=]+(?P<name>.+)"),
    re.compile(rf"(?P<name>.*[^\s,;])\s*[\t,;][\s,;]*{_NUMBER}"),
)
_ROW = re.compile(rf"{_NUMBER}[\t,;]|.*\t")
_MAX_LINE = 1000


def parse_class_names(text: str, file: object) -> list[str]:
    """One name a line, or a number and a name in either order, perhaps under a heading.

    Blank lines, `#` lines, quotes, and the separators that a spreadsheet pads its rows with are dropped.
    """
    lines = [line.strip().strip(",;\t ") for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith("# ")]
    if any(len(line) > _MAX_LINE for line in lines):
        raise UserError(f"{file}: has a line of over {_MAX_LINE:,} characters; give one class name a line")
    for pattern in _NUMBERED:
        matches = [pattern.fullmatch(line) for line in lines]
        if all(matches[1:]) and sum(map(bool, matches)) > 1:
            rows = sorted((int(match["number"]), match["name"]) for match in matches if match)
            if rows[0][0] > 1 or any(number != place for place, (number, _) in enumerate(rows, rows[0][0])):
                raise UserError(
                    f"{file}: its lines are numbered, but not once each from 0 or 1. "
                    "If the numbers belong to the names, put each name in double quotes"
                )
            lines = [name for _, name in rows]
            break
    if row := next(filter(_ROW.match, lines), None):
        raise UserError(f"{file}: cannot read {row!r}: give every line a name alone, or every line a number and a name")
    return [next(csv.reader([line]))[0].strip() if line[0] == line[-1] == '"' else line for line in lines]


def check_range(split: Split, classes: int) -> None:
    if (outside := (split.labels < 0) | (split.labels >= classes)).any():
        index = outside.argmax()
        raise UserError(
            f"{split.origin}: example {index} has label {split.labels[index]}, "
            f"but {classes} classes have labels 0 to {classes - 1}"
        )


def number_classes(source: Source, data: DataConfig) -> tuple[list[Split], tuple[str, ...]]:
    """The source's splits with labels that count from 0, and the name of each class."""
    splits = [split for split in (source.train, source.test) if split is not None]
    kinds = {split.labels.dtype.kind == "U" for split in splits}
    if len(kinds) > 1:
        raise UserError(f"{data.path}: one split's labels are names, and the other's are numbers")
    names, names_origin = _given_names(source, data)
    if kinds.pop():
        values = np.unique(source.train.labels)
        if names is not None and sorted(names) != values.tolist():
            raise UserError(f"{names_origin}: differs from the names that {data.path} gives its classes")
        names = values.tolist()
    else:
        values = _label_values(splits, source.classes or data.classes, len(names or ()))
        names = [str(value) for value in values] if names is None else names
    _check_names(names, names_origin, len(values), data)
    return [_renumber(split, values) for split in splits], tuple(names)


def match_classes(source: Source, data: DataConfig, known: tuple[str, ...]) -> tuple[list[Split], tuple[str, ...]]:
    """`number_classes` for a run whose classes are `known`. Classes that have names may be fewer, in any order."""
    splits = [split for split in (source.train, source.test) if split is not None]
    if source.train.labels.dtype.kind != "U":
        if source.class_names is not None and data.class_names is None:
            splits, names = number_classes(source, data.model_copy(update={"classes": len(source.class_names)}))
            splits = [dataclasses.replace(split, labels=np.array(names)[split.labels]) for split in splits]
        elif data.class_names is None and all(map(str.isdecimal, known)):
            splits = [dataclasses.replace(split, labels=split.labels.astype(str)) for split in splits]
        else:
            return number_classes(source, data.model_copy(update={"class_names": known, "classes": len(known)}))
    return [_renumber(split, np.array(known)) for split in splits], known


def _given_names(source: Source, data: DataConfig) -> tuple[Sequence[str] | None, str]:
    if isinstance(data.class_names, str):
        path = Path(data.class_names).expanduser()
        return parse_class_names(read_text(path), path), str(path)
    return (source.class_names, data.path) if data.class_names is None else (data.class_names, "data.class_names")


def _label_values(splits: Sequence[Split], classes: int | None, name_count: int) -> np.ndarray:
    """The stored label of each class. They count from 0, or from 1 as in MATLAB and EMNIST."""
    low, high = min(int(split.labels.min()) for split in splits), max(int(split.labels.max()) for split in splits)
    seen = np.unique(splits[0].labels)
    if low == 1 and len(seen) == high and classes in (None, high) and name_count != high + 1:
        return seen
    if classes is not None:
        for split in splits:
            check_range(split, classes)
        return np.arange(classes)
    if seen[0] < 0 or len(seen) != int(seen[-1]) + 1:
        stray = seen[0] if seen[0] < 0 else seen[np.argmax(seen != np.arange(len(seen)))]
        raise UserError(
            f"{splits[0].origin}: example {np.argmax(splits[0].labels == stray)} has label {stray}, but labels must "
            "count from 0 or 1 with no gaps. If some classes have no examples, set data.classes"
        )
    return seen


def _check_names(names: Sequence[str], origin: str, classes: int, data: DataConfig) -> None:
    if classes < 2:
        raise UserError(f"{data.path}: has the one class {names[0] if names else ''!r}, and training needs two or more")
    if len(names) != classes:
        shown = ", ".join([*map(repr, names[:3]), "..."])
        raise UserError(
            f"{origin}: has {len(names)} class names ({shown}) for {classes} classes. "
            "Give one name for each, in a file one a line with no heading"
        )
    if data.classes not in (None, classes):
        raise UserError(
            f"{data.path}: has {classes} classes, but data.classes = {data.classes}; set data.classes={classes}"
        )
    name, count = collections.Counter(names).most_common(1)[0]
    if count > 1:
        raise UserError(f"{origin}: names {count} classes {name!r}")


def _renumber(split: Split, values: np.ndarray) -> Split:
    if not (known := np.isin(split.labels, values)).all():
        label = split.labels[known.argmin()].item()
        hint = f"; did you mean {nearest(label, values.tolist())!r}?" if isinstance(label, str) else ""
        raise UserError(
            f"{split.origin}: example {known.argmin()} has label {label!r}, which no training example has{hint}"
        )
    order = np.argsort(values)
    return dataclasses.replace(split, labels=order[np.searchsorted(values[order], split.labels)].astype(np.int32))
