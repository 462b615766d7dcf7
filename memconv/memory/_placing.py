"""Choose what to compute again: by a model for any cap on its peak, and the cap by XLA's plans."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr

from memconv._fingerprints import Identity, fingerprint
from memconv._jaxprs import Graph, closure_converted
from memconv._state import Split, pure_call
from memconv.memory._chain import Chain
from memconv.memory._costs import Residuals
from memconv.memory._parts import OPENED, Parting, Region
from memconv.memory._report import MemoryReport
from memconv.memory._schedule import Schedule

# The shares of the room from which an array is made in parts, in the forms of the function that are weighed.
_THRESHOLDS = (1 / 4, 1 / 16, 1 / 64)
# A loop over parts costs time that no count of operations shows.
_PRICE_OF_PARTS = 1.15
# The search aims this far below the room, and is content with a plan that fills this much of it.
_AIM, _FULL = 0.98, 0.93
_MOST_CAPS = 16
# In place of a cap, it asks for the choice that keeps the least.
_LEANEST = -1


@dataclasses.dataclass(frozen=True)
class Choice:
    schedule: Schedule
    regions: Sequence[Region]

    @functools.cached_property
    def run(self) -> Callable[..., list[Any]]:
        return jax.jit(self.schedule.run, inline=True)

    @property
    def price(self) -> float:
        flops = self.schedule.flops + sum(region.flops for region in self.regions)
        return (flops + 1) * _PRICE_OF_PARTS if self.regions else flops


class Forms:
    """The models of a traced function, whole and with its large arrays in parts, for temporaries of `room` bytes."""

    def __init__(self, program: ClosedJaxpr, flags: Sequence[bool], room: float) -> None:
        self._chains: list[tuple[Chain, Sequence[Region]]] = []
        self.cheapest = functools.cache(self._cheapest)
        graph, residuals = Graph(program, inlined=OPENED), Residuals()

        def add(threshold: float) -> None:
            parting = Parting(threshold, max(room, threshold) / 4)
            run = functools.partial(parting.run, graph, set(itertools.compress(graph.inputs, flags)))
            parted = Graph(jax.make_jaxpr(run)(*(value.aval for value in graph.inputs)))
            if all(_outline(parting.regions) != _outline(regions) for _, regions in self._chains):
                chain = Chain(parted, set(itertools.compress(parted.inputs, flags)), residuals)
                self._chains.append((chain, parting.regions))

        add(math.inf)
        if (largest := self._chains[0][0].least_peak() / 8) > room / 2:  # The room is far below what cuts alone reach.
            add(largest)
        for share in _THRESHOLDS:
            add(share * room)

    @functools.cached_property
    def least_peak(self) -> float:
        return min(chain.least_peak() for chain, _ in self._chains)

    def _cheapest(self, cap: float, aim: float = math.inf) -> Choice:
        """The choice with the least extra work within `cap`, or else one with the least peak.

        XLA's peak may then lie elsewhere than the model's, as in a kernel's scratch space. So all other places still
        aim at the cap.
        """
        if cap == _LEANEST:
            leanest = [Choice(chain.leanest(), regions) for chain, regions in self._chains]
            return min(leanest, key=lambda choice: choice.schedule.peak * (_PRICE_OF_PARTS if choice.regions else 1))
        schedules = [(chain.cheapest(cap, aim), regions) for chain, regions in self._chains]
        found = [Choice(schedule, regions) for schedule, regions in schedules if schedule]
        return min(found, key=lambda choice: choice.price) if found else self._cheapest(self.least_peak, cap)


def _outline(regions: Sequence[Region]) -> list[tuple[int, int]]:
    return [(id(step.equation), count) for step, count, _ in regions]


@dataclasses.dataclass(frozen=True)
class _Trace:
    """A traced function, and which of its inputs get a gradient. It equals any other that computes the same."""

    program: ClosedJaxpr = dataclasses.field(compare=False)
    key: Hashable
    flags: tuple[bool, ...]


class Placer:
    """Runs a function by the cheapest schedule under a cap. Each new trace, as of another batch size, gets its own.

    Attributes:
        forms: those of the last call.
    """

    def __init__(self, owner: Any, argnums: Sequence[int], room: float) -> None:
        self._owner, self._argnums = Identity(owner), argnums
        self._forms = functools.lru_cache(8)(lambda trace: Forms(trace.program, trace.flags, room))

    def call(self, cap: float, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        learned = self._argnums
        if Split(fn).arrays:  # A module's own weights get gradients too.
            fn, args, learned = _call, (fn, *args), [0, *(number + 1 for number in learned)]
        with pure_call(fn, *args, **kwargs) as call:
            closed, captured, _ = closure_converted(call.flat, *call.arrays)
            program, flags = closed.program(), [False] * len(captured) + call.learned(learned)
            self.forms = self._forms(_Trace(program, fingerprint(program.jaxpr, self._owner), tuple(flags)))
            return call.finish(self.forms.cheapest(cap).run(*captured, *call.arrays))


def _call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


class Trial(NamedTuple):
    """The model's `choice` under a `cap`, and XLA's plan for it."""

    cap: float
    choice: Choice
    report: MemoryReport


def trials(forms: Forms, plan: Callable[[float], MemoryReport], room: float, guess: float) -> Iterator[Trial]:
    """Choices that close in on temporaries of `room` bytes, from a `guess` at their cap. Each costs one `plan`."""
    cap = _AIM * guess
    tried: dict[tuple[float, float], Trial] = {}
    # The model's peak and XLA's temporaries, for the highest cap that fits and the lowest that does not.
    low: tuple[float, float] | None = None
    high: tuple[float, float] | None = None
    for _ in range(_MOST_CAPS):
        choice = forms.cheapest(cap)
        peak, key = min(choice.schedule.peak, cap), (choice.schedule.peak, choice.price)
        if is_new := key not in tried:
            tried[key] = Trial(cap, choice, plan(cap))
            yield tried[key]
        used = max(tried[key].report.temp_bytes, 1)
        if used <= room:
            if used >= _FULL * room or not choice.price:
                return
            low = (peak if is_new else cap), used
        else:
            high = peak, used
        if not low and cap < forms.least_peak:  # The model is at its end, and its fine points may be what fails.
            leanest = forms.cheapest(_LEANEST)
            if (key := (leanest.schedule.peak, leanest.price)) not in tried:
                tried[key] = Trial(_LEANEST, leanest, plan(_LEANEST))
                yield tried[key]
                if tried[key].report.temp_bytes <= room:
                    return
        if low and high:
            share = (_AIM * room - low[1]) / (high[1] - low[1]) if is_new else 0.5
            cap = low[0] + min(max(share, 0.1), 0.9) * (high[0] - low[0])
        elif low:
            cap = low[0] * max(_AIM * room / used, 1.05)
        else:  # Until something fits, each failure aims lower than the last.
            cap = peak * room / used * _AIM ** (len(tried) ** 2)
