"""What was measured, and the JSON file that holds it."""

import pathlib
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from benchmarks.contenders import CONTENDERS

_ROLES = {contender.name: contender.role for contender in CONTENDERS}


class Measurement(BaseModel):
    """One contender on one case. Times are in seconds; `error` is relative, and the worst of value and gradients."""

    status: Literal["ok", "wrong", "too large", "failed", "not installed"]
    detail: str = ""
    forward: float | None = None
    forward_backward: float | None = None
    runs: int | None = None
    compile: float | None = None
    first_run: float | None = None
    peak_bytes: int | None = None
    temp_bytes: int | None = None
    error: float | None = None
    command: str = ""


class CaseResult(BaseModel):
    """The contenders of one case by name, with the arithmetic and the traffic that bound its time."""

    work: str
    cut_from: int | None = None
    instructions: int = 0
    terms: dict[str, int] = {}
    least_bytes: int = 0
    contenders: dict[str, Measurement] = {}

    def seconds(self, name: str | None) -> float | None:
        return self.contenders[name].forward_backward if name in self.contenders else None

    def fastest(self, *roles: str) -> str | None:
        times = {name: time for name in self.contenders if _ROLES.get(name) in roles and (time := self.seconds(name))}
        return min(times, key=times.__getitem__, default=None)

    def lead_over(self, name: str | None) -> float | None:
        """How many times as fast as that contender memconv is, forward with backward."""
        ours, theirs = self.seconds("memconv"), self.seconds(name)
        return theirs / ours if ours and theirs else None


class Machine(BaseModel):
    """The hardware and software of a run, and the hardware's limits: a CPU's in terms of each kind, a GPU's in
    instructions."""

    platform: str
    hardware: str
    versions: dict[str, str]
    memory_bytes: float
    instructions_per_second: float
    terms_per_second: dict[str, float] = {}
    bytes_per_second: float
    limits_are_rated: bool

    def shares(self, result: CaseResult, name: str) -> dict[str, float]:
        """The share of each of the hardware's limits that a contender reaches."""
        seconds = result.seconds(name)
        if not seconds or not result.instructions:
            return {}
        least = {"bandwidth": result.least_bytes / self.bytes_per_second}
        if self.instructions_per_second:
            least["instructions"] = result.instructions / self.instructions_per_second
        elif self.terms_per_second:
            least["instructions"] = sum(count / self.terms_per_second[kind] for kind, count in result.terms.items())
        return {limit: time / seconds for limit, time in least.items()}


class Results(BaseModel):
    format: Literal[1] = 1
    machine: Machine
    cases: dict[str, CaseResult] = {}

    @classmethod
    def read(cls, path: pathlib.Path) -> Self:
        try:
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except (ValidationError, UnicodeDecodeError) as error:
            raise SystemExit(f"{path} does not hold benchmark results of format 1; move it away. {error}") from None

    @classmethod
    def continued(cls, path: pathlib.Path, machine: Machine) -> Self:
        """The saved results, to add to. Those of another machine or other versions are moved aside, never mixed in."""
        if not path.exists():
            return cls(machine=machine)
        saved = cls.read(path)
        if (saved.machine.hardware, saved.machine.versions) == (machine.hardware, machine.versions):
            # A busy machine measures low limits, so the highest stand.
            for limit in ("instructions_per_second", "bytes_per_second"):
                setattr(saved.machine, limit, max(getattr(saved.machine, limit), getattr(machine, limit)))
            for kind, rate in machine.terms_per_second.items():
                saved.machine.terms_per_second[kind] = max(saved.machine.terms_per_second.get(kind, 0), rate)
            return saved
        aside = path.replace(path.with_suffix(f".{path.stat().st_mtime_ns}.json"))
        print(f"{path} was measured on other hardware or versions. It is now {aside}.")
        return cls(machine=machine)

    def write(self, path: pathlib.Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(self.model_dump_json(exclude_none=True) + "\n", encoding="utf-8")
        partial.replace(path)

    def merge(self, name: str, result: CaseResult) -> None:
        """Adds `result` to that case. Contenders that were measured on other work are dropped."""
        saved = self.cases.get(name)
        kept = saved.contenders if saved and saved.work == result.work else {}
        self.cases[name] = result.model_copy(update={"contenders": kept | result.contenders})
