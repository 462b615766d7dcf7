"""Labels as they are stored, turned into class numbers and class names."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..config import DataConfig
from ..errors import UserError, nearest
from ..text import read_text
from .class_names import ClassNames, parse_class_names
from .source import Source, Split


class Classes(NamedTuple):
    """Splits whose labels count from 0, each class's name, and the first one's stored label if that is a number."""

    splits: list[Split]
    names: tuple[str, ...]
    first_label: int | None


def check_range(split: Split, classes: int, first: int = 0) -> None:
    if (outside := (split.labels < first) | (split.labels >= first + classes)).any():
        index = outside.argmax()
        raise UserError(
            f"{split.origin}: example {index} has label {split.labels[index]}, "
            f"but {classes} classes have labels {first} to {first + classes - 1}"
        )


def number_classes(source: Source, data: DataConfig, likely_first: int | None = None) -> Classes:
    """The classes that the data themselves have. `likely_first` is the first label, if nothing else tells."""
    (names, numbered_from), origin = _given_names(source, data)
    if _are_text(source):
        first, values = None, np.unique(source.train.labels)
        if names is not None and sorted(names) != values.tolist():
            raise UserError(f"{origin}: differs from the names that {data.path} gives its classes")
        names = values.tolist()
    else:
        first = data.first_label
        if first is None and names is not None:
            first = _first_label(source, len(names), numbered_from if likely_first is None else likely_first)
        values = _label_values(source.splits, source.classes or data.classes, first)
        first, names = int(values[0]), [str(value) for value in values] if names is None else names
    _check_names(names, origin, len(values), data)
    return Classes([_renumber(split, values) for split in source.splits], tuple(names), first)


def match_classes(source: Source, data: DataConfig, known: tuple[str, ...], run_first: int | None) -> Classes:
    """The labels of a run whose classes are `known`. The data may lack some, and may name them in any order."""
    splits, names = source.splits, source.class_names if data.class_names is None else None
    are_numerals = all(map(str.isdecimal, known))
    if _are_text(source):
        labels = set(np.concatenate([split.labels for split in splits]).tolist())
        if labels <= set(known) or not all(map(str.isdecimal, labels)) or (run_first is None and not are_numerals):
            return Classes([_renumber(split, np.array(known)) for split in splits], known, run_first)
        splits = [dataclasses.replace(split, labels=split.labels.astype(np.int64)) for split in splits]
        names = None
    first = data.first_label
    if first is None and names is None:
        first = run_first
        if first is None and are_numerals:
            return Classes([_renumber(split, np.array(known).astype(np.int64)) for split in splits], known, None)
    names = known if names is None else tuple(names)
    if first is None:
        first = _first_label(source, len(names), run_first if names == known else None)
    for split in splits:
        check_range(split, len(names), first)
    splits = [dataclasses.replace(split, labels=np.array(names)[split.labels - first]) for split in splits]
    return Classes([_renumber(split, np.array(known)) for split in splits], known, run_first)


def _are_text(source: Source) -> bool:
    kinds = {split.labels.dtype.kind == "U" for split in source.splits}
    if len(kinds) > 1:
        raise UserError(f"{source.train.origin}: one split's labels are names, and the other's are numbers")
    return kinds.pop()


def _given_names(source: Source, data: DataConfig) -> tuple[ClassNames | tuple[Sequence[str] | None, None], str]:
    if isinstance(data.class_names, str):
        path = Path(data.class_names).expanduser()
        return parse_class_names(read_text(path), path), str(path)
    if data.class_names is None:
        return (source.class_names, None), data.path
    return (data.class_names, None), "data.class_names"


def _first_label(source: Source, classes: int, likely: int | None) -> int:
    """Whether the labels of so many named classes count from 0, or from 1 as in MATLAB and EMNIST."""
    labels = np.concatenate([split.labels for split in source.splits])
    if source.classes or labels.min() <= 0:
        return 0
    if labels.max() >= classes:
        return 1
    if likely is None:
        raise UserError(
            f"{source.train.origin}: labels {labels.min()} to {labels.max()} of {classes} named classes may count from "
            "0 or from 1. Say which with data.first_label=0 or data.first_label=1"
        )
    return likely


def _label_values(splits: Sequence[Split], classes: int | None, first: int | None) -> np.ndarray:
    """The stored label of each class."""
    seen = np.unique(splits[0].labels)
    if first is None:
        low, high = min(split.labels.min() for split in splits), max(split.labels.max() for split in splits)
        first = int(low >= 1 and (high == classes if classes else low == 1))
    if classes is not None:
        for split in splits:
            check_range(split, classes, first)
        return np.arange(first, first + classes)
    if (strays := seen != np.arange(first, first + len(seen))).any():
        stray = seen[strays.argmax()]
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
