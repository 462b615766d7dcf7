"""The buffers of a compiled program and when each is alive, from the files that XLA dumps."""

import collections
import dataclasses
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np

from memconv.memory._hlo import Program

_VALUE = re.compile(r" value: <\d+ ([^\s{]+)(?:\{([\d,]*)\})?.*? \(size=(\d+),offset=(\d+)\): (\w+)\[([\d,]*)\]")
_RANGE = re.compile(r"^    ([^\s{]+)\{([\d,]*)\}:(\d+)-(\d+)$", re.MULTILINE)
_TYPES = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex", "pred": "bool"}

Kind = Literal["argument", "output", "temporary"]


@dataclasses.dataclass(frozen=True)
class Buffer:
    """One array that is alive at the plan's peak.

    Attributes:
        nbytes: its size on one device.
        shape: as XLA holds it, which may merge or reorder axes. A loop's stack of arrays has its steps first.
        dtype: the name of its type.
        kind: arguments and outputs hold their memory for the whole call.
        phase: the pass that makes it; "" for an argument.
        recomputed: whether the backward pass makes it as a part of the forward pass that runs again.
        name: the argument's name, or the operation that makes it.
        layer: the `jax.named_scope`s around that operation.
        source: the user's line that led to it, as "file:line (function)".
    """

    nbytes: int
    shape: tuple[int, ...]
    dtype: str
    kind: Kind
    phase: Literal["forward", "backward", ""]
    recomputed: bool = False
    name: str = ""
    layer: str = ""
    source: str = ""


class _Stay(NamedTuple):
    """An array's time in a buffer, in positions of XLA's schedule."""

    instruction: str
    place: tuple[int, ...]
    nbytes: int
    offset: int
    dtype: str
    shape: tuple[int, ...]
    first: int
    last: int


def _integers(text: str | None) -> tuple[int, ...]:
    return tuple(map(int, text.split(","))) if text else ()


def _kind(header: str) -> Kind | None:
    """That of an allocation. Constants, registers and the host's memory have none."""
    if "color 5" in header:
        return None
    words: dict[str, Kind] = {"parameter": "argument", "maybe-live-out": "output", "preallocated-temp": "temporary"}
    return next((kind for word, kind in words.items() if word in header), None)


@dataclasses.dataclass(frozen=True)
class Buffers:
    """XLA's texts, which are read on first use. `names` replaces those that the program gives its arguments."""

    program: str
    assignment: str
    live_ranges: str
    names: Mapping[str, str]

    @classmethod
    def read(cls, folder: Path, names: Mapping[str, str]) -> Self | None:
        """From the dump in `folder`, if it holds one. Tuning on a GPU adds programs that were made later."""
        ranges = min(folder.glob("*after_optimizations-live-range.txt"), default=None)
        if ranges is None:
            return None
        stem = ranges.name.removesuffix("-live-range.txt")
        texts = [(folder / f"{stem}{end}.txt").read_text("utf-8") for end in ("", "-buffer-assignment", "-live-range")]
        return cls(texts[0], texts[1], texts[2], names)

    @functools.cached_property
    def _parsed(self) -> Program:
        return Program(self.program)

    @functools.cached_property
    def _stays(self) -> dict[Kind, list[_Stay]]:
        """Each argument and output once, and each time that an array lies in the scratch space."""
        times = {(m[1], _integers(m[2])): (int(m[3]), int(m[4])) for m in _RANGE.finditer(self.live_ranges)}
        stays: dict[Kind, list[_Stay]] = collections.defaultdict(list)
        for allocation in self.assignment.split("\nallocation ")[1:]:
            found = [
                _Stay(*key, int(m[3]), int(m[4]), m[5], _integers(m[6]), *times[key])
                for m in _VALUE.finditer(allocation)
                if (key := (m[1], _integers(m[2]))) in times
            ]
            kind = _kind(allocation.partition("\n")[0])
            if kind == "temporary":
                stays[kind] += _joined(found)
            elif kind and found:  # Temporaries borrow such a buffer between the argument and the result.
                stays[kind].append(max(found, key=lambda s: (s.nbytes, -s.first if kind == "argument" else s.last)))
        return stays

    @functools.cached_property
    def _heirs(self) -> dict[tuple[int, int, int], _Stay]:
        return {(stay.offset, stay.nbytes, stay.first): stay for stay in self._stays["temporary"]}

    def _row(self, stay: _Stay, kind: Kind) -> Buffer:
        dtype = re.sub(r"^[a-z]+", lambda letters: _TYPES.get(letters[0], letters[0]), stay.dtype)
        row = functools.partial(Buffer, stay.nbytes, stay.shape, dtype, kind)
        if kind == "argument":
            name = self._parsed.argument_name(stay.instruction)
            return row("", name=self.names.get(name, name))
        made = self._parsed.origin(stay.instruction, stay.place)
        if not made.source and (heir := self._heirs.get((stay.offset, stay.nbytes, stay.last + 1))):
            made = self._parsed.origin(heir.instruction, heir.place)  # XLA has made room for what a loop will write.
        return row(
            "backward" if made.is_backward else "forward", made.is_recomputed, made.name, made.layer, made.source
        )

    def _usage(self, stays: list[_Stay]) -> np.ndarray:
        """The bytes of `stays` that are alive at each position of the schedule."""
        changes = np.zeros(max((s.last for group in self._stays.values() for s in group), default=0) + 2, np.int64)
        for stay in stays:
            changes[stay.first] += stay.nbytes
            changes[stay.last + 1] -= stay.nbytes
        return changes.cumsum()[:-1]

    def at_peak(self) -> list[Buffer]:
        peak = self._usage(self._stays["temporary"]).argmax()
        alive = [(stay, kind) for kind, stays in self._stays.items() for stay in stays]
        rows = [self._row(stay, kind) for stay, kind in alive if kind != "temporary" or stay.first <= peak <= stay.last]
        return sorted(rows, key=lambda row: -row.nbytes)

    def over_time(self) -> dict[str, np.ndarray]:
        """The bytes alive at each position of the schedule, by what they hold."""
        groups: dict[str, list[_Stay]] = {"forward": [], "recomputed": [], "backward": []}
        for stay in self._stays["temporary"]:
            row = self._row(stay, "temporary")
            groups["recomputed" if row.recomputed else row.phase].append(stay)
        usage = {name: self._usage(stays) for name, stays in groups.items()}
        fixed: tuple[Kind, ...] = "argument", "output"
        return {f"{k}s": np.full_like(usage["forward"], sum(s.nbytes for s in self._stays[k])) for k in fixed} | usage


def _joined(stays: list[_Stay]) -> list[_Stay]:
    """`stays`, such that no two count the same bytes at once, as those would that update a buffer in place."""
    joined: list[_Stay] = []
    for stay in sorted(stays, key=lambda stay: (stay.offset, stay.first, -stay.last)):
        if joined and joined[-1].offset == stay.offset:
            stay = stay._replace(first=max(stay.first, joined[-1].last + 1))
        if stay.first <= stay.last:
            joined.append(stay)
    return joined
