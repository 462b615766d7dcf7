"""The speed targets. Each is a figure of forward with backward, taken within one case."""

import dataclasses
from collections.abc import Callable

from benchmarks.results import CaseResult, Machine

Figure = Callable[[CaseResult, Machine], float | None]


@dataclasses.dataclass(frozen=True)
class Target:
    """`figure` must be at least `bound`, or at most that with `at_most`.

    `rivals` names the contenders, or the roles of those, that a verdict needs. With `median`, the
    cases' median is judged in place of each.
    """

    work: str
    against: str
    figure: Figure
    bound: float
    rivals: tuple[str, ...] = ()
    platforms: tuple[str, ...] = ("cpu", "gpu")
    at_most: bool = False
    form: str = "{:.2f}×"
    median: bool = False

    def holds(self, figure: float) -> bool:
        return figure <= self.bound if self.at_most else figure >= self.bound


def _over_fastest(work: str, bound: float, platforms: tuple[str, ...] = ("cpu", "gpu"), kernel: bool = True) -> Target:
    roles = ("exact", "kernel") if kernel else ("exact",)
    against = "the fastest exact peer" if kernel else "the fastest exact peer with no hand-written kernel"
    return Target(work, f"speed over {against}", lambda r, _: r.lead_over(r.fastest(*roles)), bound, roles, platforms)


def _over(work: str, name: str, title: str, bound: float, platforms: tuple[str, ...] = ("cpu", "gpu")) -> Target:
    return Target(work, f"speed over {title}", lambda r, _: r.lead_over(name), bound, (name,), platforms)


def _share(work: str, limit: str, title: str, bound: float) -> Target:
    def figure(result: CaseResult, machine: Machine) -> float | None:
        return machine.shares(result, "memconv").get(limit)

    return Target(work, f"share of {title}", figure, bound, platforms=("gpu",), form="{:.0%}")


def _first_step(result: CaseResult, _: Machine) -> float | None:
    ours = result.contenders.get("memconv")
    return ours.compile + ours.first_run if ours and ours.compile and ours.first_run else None


def _time_over_plain(result: CaseResult, _: Machine) -> float | None:
    lead = result.lead_over("jax-plain")
    return lead and 1 / lead


def _over_expanded(result: CaseResult, _: Machine) -> float | None:
    return result.lead_over(result.fastest("inexact"))


def _temporaries(result: CaseResult, _: Machine) -> float | None:
    ours = result.contenders.get("memconv")
    return None if ours is None or ours.temp_bytes is None else 2 * ours.temp_bytes / result.least_bytes


_CPU = ("cpu",)
_WIDE, _UNREDUCED = "Similarity and adder 3×3 layers of 64 channels and up", "Distance, unreduced"

STEP = _over_fastest("Similarity and adder ResNet-18 step", 3, kernel=False)
SIMILARITY_STEP = _over_fastest("Similarity step", 4, _CPU)
WIDE_LAYER = (
    _over_fastest(_WIDE, 2, _CPU),
    dataclasses.replace(_over_fastest(f"{_WIDE}, at the median", 3, _CPU), median=True),
    _share(_WIDE, "instructions", "the instruction limit", 0.7),
    _over(_WIDE, "triton", "the Triton kernel", 1, ("gpu",)),
)
REDUCED = _over_fastest("Distance, with a fused reduction", 3)
UNREDUCED = (_over_fastest(_UNREDUCED, 2, ("cpu",)), _share(_UNREDUCED, "bandwidth", "memory bandwidth", 0.6))
CUSTOM = _over_fastest("Custom terms", 2)
NEVER_BEHIND = _over_fastest("Any other shape", 1)
EXPANDED = Target("L2 and squared terms", "speed over the expanded square", _over_expanded, 1, ("inexact",), _CPU)
TEMPORARIES = Target("Any convolution", "temporaries over input and output", _temporaries, 4, (), _CPU, at_most=True)
FIRST_STEP = Target("First step of ResNet-18", "time, compile included", _first_step, 45, at_most=True, form="{:.0f} s")
SIMILARITY_OVER_PLAIN = _over("Similarity layer", "jax-plain", "the jitted plain formula", 20, ("cpu",))
DISTANCE_OVER_PLAIN = _over("Per-channel distance", "jax-plain", "the jitted plain formula", 10, ("cpu",))
MIRROR_OVER_DENSE = _over("Mirror((0, 1))", "ordinary", "an ordinary dense layer", 2)
_STRUCTURED = Target("Structured symmetries", "time over plain U[B]", _time_over_plain, 1, ("jax-plain",), at_most=True)
_LOOKED_UP = dataclasses.replace(_STRUCTURED, work="Indexed and Hashed", bound=1.5)
STRUCTURED, LOOKED_UP = (_STRUCTURED, NEVER_BEHIND), (_LOOKED_UP, NEVER_BEHIND)

TARGETS = (
    STEP,
    SIMILARITY_STEP,
    *WIDE_LAYER,
    REDUCED,
    *UNREDUCED,
    CUSTOM,
    NEVER_BEHIND,
    EXPANDED,
    TEMPORARIES,
    FIRST_STEP,
    SIMILARITY_OVER_PLAIN,
    DISTANCE_OVER_PLAIN,
    MIRROR_OVER_DENSE,
    _STRUCTURED,
    _LOOKED_UP,
)
