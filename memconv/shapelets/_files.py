"""The two file formats of the UCR and UEA archives."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from memconv.shapelets._series import checked_one


def _split(lines: list[str], delimiter: str) -> np.ndarray:
    if not lines:
        raise ValueError("it holds no series")
    return np.loadtxt(lines, object, delimiter=delimiter, comments=None, quotechar='"', ndmin=2)


def _rows(path: Path) -> list[tuple[str, list[Sequence[str]]]]:
    """The label and the channels of each series, as text."""
    if path.suffix.lower() not in (".ts", ".tsv"):
        raise ValueError("expected a .tsv or .ts file")
    lines = [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    if path.suffix.lower() == ".tsv":
        table = _split(lines, "\t")
        if table.shape[1] < 2:
            raise ValueError("each line must hold a label and values, separated by tabs")
        return [(row[0], [row[1:]]) for row in table]
    header = {tuple(line.lower().split()[:2]) for line in lines if line.lstrip().startswith("@")}
    if lines and (("@classlabel", "true") not in header or ("@timestamps", "true") in header):
        raise ValueError("its header must say '@classLabel true', and not '@timeStamps true'")
    table = _split([line for line in lines if not line.lstrip().startswith(("#", "%", "@"))], ":")
    return [(row[-1], [channel.split(",") for channel in row[:-1]]) for row in table]


def _parsed(channels: list[Sequence[str]]) -> np.ndarray:
    if len({len(channel) for channel in channels}) != 1:
        raise ValueError("it needs one or more channels, all of the same length")
    return checked_one(np.array([[v if v.strip() not in ("", "?") else "nan" for v in c] for c in channels], float))


def read_ucr(path: str | os.PathLike[str]) -> tuple[list[np.ndarray], np.ndarray]:
    """The series and the labels of a `.tsv` or `.ts` file in UTF-8, as the UCR and UEA archives have them.

    "?", "NaN" or nothing is a missing value: padding at a series' end, and a gap elsewhere. Time stamps are refused.

    Returns:
        A list of `(channels, steps)` arrays, and the labels as text.
    """
    where, series = str(path), []
    try:
        rows = _rows(Path(path))
        for number, (label, channels) in enumerate(rows, 1):
            where = f"{path}, series {number}"
            if not label.strip():
                raise ValueError("it has no label")
            series.append(_parsed(channels))
    except ValueError as error:
        cause = str(error).partition("; use `usecols`")[0]  # NumPy's advice is for programmers.
        raise ValueError(f"{where}: {cause}") from None
    labels = np.array([label.strip() for label, _ in rows])
    if series[0].shape[1] > 2 and (labels == labels[0]).sum() == 1 and (np.diff(series[0]) == 1).all():
        raise ValueError(f"{path}: the first line numbers the columns; remove it")
    return series, labels
