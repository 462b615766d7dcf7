"""A file that names a data set's classes."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import UserError

_WHOLE = re.compile(r"\d{1,9}(\.0+)?")
_FIGURE = re.compile(r"[-+(]?[$€£]?\d[\d.,'\s]*([eE][-+]?\d+)?%?\)?")
_NUMBERED = re.compile(r"(\d{1,9})[\s:.)=]+(?:[-–]\s+)?(.+)")
_ENDS_IN_FIGURE = re.compile(rf".*\s{_FIGURE.pattern}")
_ROW = re.compile(r'"?\d+(\.0)?"?[,;|]|.*\t')
_MAX_LINE = 1000
_MOST_HEADINGS = 4
_COMMA_IN_A_NAME = "\0"  # No text file holds one.


class ClassNames(NamedTuple):
    """The names in order, and the number that the file gives the first."""

    names: Sequence[str]
    first_label: int | None = None


def parse_class_names(text: str, file: object) -> ClassNames:
    """One name a line, or a table with a column of names and one that numbers them, perhaps under a heading.

    Blank lines, `#` lines, quotes, further columns of figures, and a spreadsheet's empty cells are dropped.
    """
    text = unicodedata.normalize("NFC", text).replace("\xa0", " ")  # As the names of folders are read.
    lines = [line.strip().strip(",;|\t ") for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith("# ")]
    if any(len(line) > _MAX_LINE for line in lines):
        raise UserError(f"{file}: has a line of over {_MAX_LINE:,} characters; give one class name a line")
    # The last way reads `0,bag, small`, whose second comma is part of the name.
    ways = [(lines, delimiter) for delimiter in "\t;|,"] + [([_hide_commas(line) for line in lines], ",")]
    tables = [[_cells(line, delimiter) for line in rows] for rows, delimiter in ways]
    tables.append([_number_and_name(line) for line in lines])
    for rows in tables:
        # A line that has its number is a row, and no heading.
        headings = len(list(itertools.takewhile(lambda row: not any(map(_WHOLE.fullmatch, row)), rows)))
        if headings <= _MOST_HEADINGS and (names := _from_table(rows[headings:], has_heading=headings > 0)):
            return names
    tables = [rows for rows in tables if len(rows) > 1 and all(len(row) > 1 for row in rows[1:])]
    is_table = any(any(map(_FIGURE.fullmatch, rows[-1])) for rows in tables)
    if is_table or (tables and not all(", " in line for line in lines[1:])):
        raise UserError(
            f"{file}: cannot read {lines[-1]!r} as a row: a table needs one column of names, numbered once each from 0 "
            "or 1. If each line is one name, put it in double quotes"
        )
    if row := next(filter(_ROW.match, lines), None):
        raise UserError(f"{file}: cannot read {row!r}: give every line a name alone, or every line a number and a name")
    return ClassNames([_unquoted(line) for line in lines])


def _hide_commas(line: str) -> str:
    return line.replace(", ", _COMMA_IN_A_NAME)


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip().replace(_COMMA_IN_A_NAME, ", ") for cell in cells if cell.strip()]


def _unquoted(name: str) -> str:
    return next(csv.reader([name]))[0].strip() if name[0] == name[-1] == '"' else name


def _number_and_name(line: str) -> list[str]:
    """A line such as `0: cat`, whose name keeps its quotes."""
    match = _NUMBERED.fullmatch(line)
    return list(match.groups()) if match else [line]


def _from_table(rows: list[list[str]], *, has_heading: bool) -> ClassNames | None:
    if len(rows) < 2 or len({len(row) for row in rows}) > 1:
        return None
    columns = list(zip(*rows, strict=True))
    numberings = {column: places for column in columns if (places := _places(column))}
    names = [column for column in columns if 2 * sum(bool(_FIGURE.fullmatch(cell)) for cell in column) < len(rows)]
    if len(names) > 1:  # A column that mostly repeats itself groups the classes, and cannot name them.
        names = [column for column in names if 2 * len(set(column)) > len(rows)]
    elif not names:  # Names may be figures too, but under a heading those are more likely counts.
        others = [column for column in columns if column not in numberings]
        names = [column for column in others if not (has_heading and all(map(_FIGURE.fullmatch, column)))]
    if len(names) != 1 or len(set(numberings.values())) != 1:
        return None
    if all(_ENDS_IN_FIGURE.fullmatch(name) for name in names[0]) and _are_counts(names[0]):
        return None
    numbers = [int(float(cell)) for cell in next(iter(numberings))]
    return ClassNames([_unquoted(name) for _, name in sorted(zip(numbers, names[0], strict=True))], min(numbers))


def _are_counts(names: Sequence[str]) -> bool:
    """In `cat 120` and `dog 95` the figures may be another column. In `type 1` and `type 2` they are not."""
    return len({name.rsplit(maxsplit=1)[0] for name in names}) == len(names)


def _places(column: Sequence[str]) -> tuple[int, ...] | None:
    """Each row's class, if the column counts them from 0 or 1 in any order."""
    if not all(map(_WHOLE.fullmatch, column)):
        return None
    numbers = [int(float(cell)) for cell in column]
    first = min(numbers)
    counts = first < 2 and sorted(numbers) == list(range(first, first + len(numbers)))
    return tuple(number - first for number in numbers) if counts else None
