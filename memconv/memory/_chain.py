"""A model of a gradient's memory, and the least recomputation that keeps it under a cap.

The steps form a chain, which may be cut where little is alive. Each segment between two cuts keeps its residuals, or
keeps its inputs and runs again. While a segment's backward pass runs, memory holds what all segments up to it have
kept, and its own work. So the best schedule is a shortest path over the cuts, with the kept bytes as a resource.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from memconv._jaxprs import Graph, Step, Value, nbytes
from memconv._state import is_float
from memconv.memory._costs import VIEWS, Residuals, active_values, flops, inner_bytes, is_elementwise
from memconv.memory._passes import CONTRACTIONS, needed_steps
from memconv.memory._schedule import Looping, Schedule, Segment

_MOST_CUTS, _MOST_LABELS, _BODY_SCHEDULES = 200, 128, 5
_PRICE_OF_EXCESS, _NEAR = 1e5, 1.15
_OPAQUE = {"cond", "custom_vjp_call"}
_HEAVY = {*CONTRACTIONS, *_OPAQUE, "scan", "shard_map", "shortcut", "while"}


class _Edge(NamedTuple):
    """A way to run the steps from the cut `start` to a later one."""

    start: int
    kept: float
    work: float
    flops: float
    recomputed: bool = False
    looping: Looping | None = None


def _spread(items: Sequence[int] | np.ndarray, count: int) -> list[int]:
    """At most `count` of `items`, evenly spaced, with the first and the last."""
    return [items[i] for i in np.unique(np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int))]


def _thinned(ways: np.ndarray, width: int) -> np.ndarray:
    """At most `width` of `ways`: the two ends, and in each range of kept bytes the best for its price in work."""
    kept, again = ways[:2]
    if len(kept) <= width or width == 1:
        return ways[:, :width]
    ranges = ((kept - kept[0]) / (kept[-1] - kept[0]) * (width - 3)).astype(int)
    order = np.lexsort((again + kept * (again[0] - again[-1]) / (kept[-1] - kept[0]), ranges))
    return ways[:, np.unique([0, *order[np.unique(ranges[order], return_index=True)[1]], len(kept) - 1])]


class Chain:
    """The model of `graph`, for the gradients of its inputs that are `active`.

    Inputs cost nothing to keep, but for those in a loop's `carry`. Nor does what a loop makes from its `constants`.
    """

    def __init__(
        self,
        graph: Graph,
        active: set[Value],
        residuals: Residuals,
        constants: Sequence[Value] = (),
        carry: Sequence[Value] = (),
    ) -> None:
        self._graph, self._residuals = graph, residuals
        self._steps = steps = needed_steps(graph.steps, graph.outputs)
        self._active = active_values(steps, active)
        self._born = {value: index for index, step in enumerate(steps) for value in step.outputs}
        self._first_use: dict[Value, int] = {}
        invariant = set(constants)
        for index, step in enumerate(steps):
            self._first_use.update({value: index for value in step.inputs if value not in self._first_use})
            if constants and all(value in invariant or value.constant is not None for value in step.inputs):
                invariant.update(step.outputs)
        self._bytes = {value: nbytes(value.aval) for value in (*carry, *self._born) if value not in invariant}
        self._flops = [flops(step.equation) for step in steps]
        self._needs = [residuals.of(step, self._active) for step in steps]
        self._largest = list(map(self._largest_of, steps))
        self._holders = self._find_holders()
        self._live = self._live_bytes()
        self._cuts = self._find_cuts()
        self._lean: dict[Step, _Edge] = {}  # How each scan runs in a segment that is computed again.
        plain = [[], *self._plain_edges()]
        self._edges = [[*edges, *self._recomputed_edges(stop)] for stop, edges in enumerate(plain)]
        self._tables = [np.array([edge[:4] for edge in edges]).reshape(-1, 4).T for edges in self._edges]

    def _size(self, values: Sequence[Value] | set[Value] | frozenset[Value]) -> int:
        return sum(self._bytes.get(value, 0) for value in values)

    def _find_holders(self) -> dict[Value, frozenset[Value]]:
        """For each value, the arrays that XLA holds when it is needed: it fuses elementwise steps into their users."""
        written = set()
        for step in reversed(self._steps):
            if step.name in _HEAVY or (step.name in VIEWS and step.outputs[0] in written):
                written.update(step.inputs)
        holders = {value: frozenset([value]) for value in self._bytes}
        for step in self._steps:
            if step.name in VIEWS or (is_elementwise(step) and step.outputs[0] not in written):
                found = frozenset[Value]().union(*(holders.get(value, ()) for value in step.inputs))
                if step.name in VIEWS or self._size(found) <= 1.25 * self._size(step.outputs):
                    holders[step.outputs[0]] = found
        return holders

    def _live_bytes(self) -> np.ndarray:
        """The bytes that cross the place before each step, and the end."""
        last = {value: index for index, step in enumerate(self._steps) for value in step.inputs}
        last |= dict.fromkeys(self._graph.outputs, len(self._steps))
        changes = np.zeros(len(self._steps) + 2)
        for value in last.keys() & self._bytes.keys():
            changes[self._born.get(value, -1) + 1] += self._bytes[value]
            changes[last[value] + 1] -= self._bytes[value]
        return changes.cumsum()[:-1]

    def _find_cuts(self) -> list[int]:
        """The places with the fewest live bytes between each two heavy steps, and around loops and side effects."""
        count, live = len(self._steps), self._live
        heavy = [index for index, step in enumerate(self._steps) if step.name in _HEAVY]
        alone = [index for index, step in enumerate(self._steps) if step.name == "scan" or step.equation.effects]
        cuts = []
        for before, after in itertools.pairwise([-1, *heavy, count]):
            places = np.arange(before + 1, after + 1)
            # The function's ends, where nothing is alive, are no measure for the places between them.
            inner = places[(places > 0) & (places < count)]
            share = max(2, _MOST_CUTS * len(places) // (2 * count + 2))
            for window in np.array_split(inner, min(math.ceil(share / 2), len(inner))) if len(inner) else ():
                cuts += _spread(window[live[window] <= 1.02 * live[window].min()], 2)
        if len(cuts) > _MOST_CUTS:
            cuts = [int(window[live[window].argmin()]) for window in np.array_split(np.array(cuts), _MOST_CUTS)]
        return sorted({0, count, *map(int, cuts), *alone, *(index + 1 for index in alone)})

    def _largest_of(self, step: Step) -> int:
        """The bytes of the largest cotangent in the backward pass of `step`, and half of what it makes inside."""
        values = [value for value in (*step.inputs, *step.outputs) if value in self._active]
        largest = max((self._bytes.get(value, 0) for value in values), default=0)
        return largest + 3 * inner_bytes(step) // 2 if largest and step.name in _OPAQUE else largest

    def _cotangents(self, start: int, stop: int, largest: int) -> float:
        """The bytes that the backward pass of a segment works on, beside its residuals."""
        return max(min(self._live[start], self._live[stop]) - largest, 0) + 2 * largest

    def _plain_edges(self) -> Iterator[list[_Edge]]:
        """For each two neighbouring cuts, the ways to keep the residuals between them."""
        # An array counts where it is needed last, since a checkpoint there would count it too. One without a gradient,
        # such as a mask that all layers share, counts where it is needed first.
        counted: dict[Value, int] = {}
        for index, (values, _) in enumerate(self._needs):
            holders = {holder for value in values for holder in self._holders.get(value, ())}
            counted.update({holder: index for holder in holders if holder in self._active or holder not in counted})
        for number, (start, stop) in enumerate(itertools.pairwise(self._cuts)):
            needs, step = self._needs[start:stop], self._steps[start]
            new = [holder for holder, index in counted.items() if start <= index < stop]
            work = self._cotangents(start, stop, max(self._largest[start:stop]))
            edges = [_Edge(number, self._size(new) + sum(extra for _, extra in needs), work, 0)]
            if step.name == "scan" and self._active.intersection(step.outputs):
                edges = list(self._loop_edges(step, number, self._size(new), work))
                lean = min(edges, key=lambda edge: edge.kept + edge.work)
                self._lean[step] = lean._replace(kept=max(lean.kept - self._size(new), 0))
            yield edges

    def _recomputed_edges(self, end: int) -> Iterator[_Edge]:
        """The segments that end at the cut `end` and run again, but for the steps that no residual comes from."""
        wanted: set[Value] = set()
        held: set[Value] = set()
        stop, again, work, largest, in_loops = self._cuts[end], 0.0, 0.0, 0, 0.0
        for number in reversed(range(end)):
            start = self._cuts[number]
            for index in reversed(range(start, self._cuts[number + 1])):
                step, (values, traced) = self._steps[index], self._needs[index]
                if step.equation.effects:
                    return
                extra: float = traced
                if lean := self._lean.get(step):
                    values, extra = step.inputs, lean.kept
                    again, in_loops = again + lean.flops, max(in_loops, lean.work)
                wanted.update(value for value in values if value in self._bytes)
                held.update(holder for value in values for holder in self._holders.get(value, ()))
                if extra or wanted.intersection(step.outputs):
                    wanted.difference_update(step.outputs)
                    wanted.update(value for value in step.inputs if value in self._bytes)
                    again += self._flops[index]
                work += extra + self._size(held.intersection(step.outputs))
                largest = max(largest, self._largest[index])
            kept = self._size([value for value in wanted if value in self._active or self._first_use[value] >= start])
            if work:  # A checkpoint's barrier makes XLA write its inputs, which is worth a few operations.
                during = work + max(in_loops, self._cotangents(start, stop, largest))
                yield _Edge(number, kept, during, again + kept / 4 + 1, True)

    def _loop_edges(self, step: Step, start: int, inputs: float, work: float) -> Iterator[_Edge]:
        """The ways to run a scan: by a schedule for its body, and with some or all of its steps in chunks."""
        (graph,), length = step.bodies, step.equation.params["length"]
        constants, carry, _ = step.scan_groups(graph.inputs)
        active = {inner for inner, outer in zip(graph.inputs, step.inputs, strict=True) if outer in self._active}
        body = Chain(graph, active | {v for v in carry if is_float(v.aval)}, self._residuals, constants, carry)
        state, schedules = sum(nbytes(value.aval) for value in carry), body.trade_offs()
        # The loop carries the gradients of its constants, and adds each step's to them.
        work += sum(nbytes(value.aval) for value in active.intersection(constants))
        for schedule in schedules:
            during = work + schedule.peak
            yield _Edge(
                start, inputs + length * schedule.kept, during, length * schedule.flops, False, Looping(schedule)
            )
        if step.equation.effects or length < 2:
            return
        _, _, xs = step.scan_groups(step.inputs)
        inputs, stacks = max(inputs, self._size(xs)), sum(nbytes(v.aval) for v in (*xs, *step.outputs[len(carry) :]))
        for schedule in schedules[:1] + schedules[1:][-1:]:
            best = max(1, min(length // 2, round(math.sqrt(length * state / max(schedule.kept, 1)))))
            divisors = [size for size in range(math.ceil(best / 2), 2 * best + 1) if length % size == 0]
            size = min(divisors, key=lambda size: abs(size - best), default=best)
            for chunks in _spread(range(length // size + 1), 51)[1:]:
                rest = length - chunks * size
                kept = inputs + chunks * state + rest * schedule.kept
                during = work + schedule.peak + max(size - rest, 0) * schedule.kept + (stacks if rest else 0)
                again = length * schedule.flops + chunks * size * sum(body._flops)
                yield _Edge(start, kept, during, again, False, Looping(schedule, chunks, size))

    def _search(self, cap: float, width: int, aim: float = math.inf) -> list[np.ndarray]:
        """For each cut, the best ways to reach it under `cap`, by rising kept bytes and falling work.

        A way is a column: kept bytes, flops, the peak so far, its last edge, and its place at that edge's start.
        Each byte above `aim` counts as much work, for as many cuts as it lasts.
        """
        figures, ways = np.full((3, len(self._cuts), width), np.inf), [np.zeros((5, 1))]
        figures[:, 0, 0] = 0
        for cut, (starts, kept, work, again) in enumerate(self._tables[1:], 1):
            before = figures[:, starts.astype(int)]
            total = before[0] + kept[:, None]
            peak = np.maximum(before[2], during := total + work[:, None])
            excess = np.maximum(np.minimum(during, cap) - aim, 0) * (cut - starts[:, None]) if aim < cap else 0
            cost = before[1] + again[:, None] + _PRICE_OF_EXCESS * excess
            edge, place = np.nonzero(np.isfinite(peak) & (peak <= cap))
            found = np.stack([total[edge, place], cost[edge, place], peak[edge, place], edge, place])
            found = found[:, np.lexsort((found[1], found[0]))]
            is_better = found[1] < np.minimum.accumulate(np.append(np.inf, found[1][:-1]))
            ways.append(_thinned(found[:, is_better], width))
            figures[:, cut, : ways[-1].shape[1]] = ways[-1][:3]
        return ways

    def _schedule(self, ways: list[np.ndarray], place: int) -> Schedule:
        cut, segments = len(self._cuts) - 1, []
        kept, _, peak = ways[cut][:3, place]
        while cut:
            edge, place = self._edges[cut][int(ways[cut][3, place])], int(ways[cut][4, place])
            steps = self._steps[self._cuts[edge.start] : self._cuts[cut]]
            options = {step: self._lean[step] if edge.recomputed else edge for step in steps if step in self._lean}
            loopings = {step: option.looping for step, option in options.items() if option.looping}
            segments.append(Segment(steps, edge.recomputed, loopings, edge.flops))
            cut = edge.start
        return Schedule(self._graph, segments[::-1], kept, peak, sum(segment.flops for segment in segments))

    def cheapest(self, cap: float, aim: float = math.inf) -> Schedule | None:
        """The schedule with the least extra work whose peak is within `cap`, and within `aim` wherever it can be."""
        ways = self._search(cap, _MOST_LABELS, aim)
        return self._schedule(ways, -1) if ways[-1].size else None

    def leanest(self) -> Schedule:
        """The schedule that keeps the least, near the least peak. It is mostly a checkpoint on each block."""
        return self._schedule(self._search(_NEAR * self.least_peak(), _MOST_LABELS), 0)

    def least_peak(self) -> float:
        """The lowest cap that a schedule meets, to half a percent."""
        low, high = 0.0, self._search(np.inf, 1)[-1][2, 0]
        while high - low > high / 200:
            last = self._search((low + high) / 2, 1)[-1]
            low, high = (low, last[2, 0]) if last.size else ((low + high) / 2, high)
        return high

    def trade_offs(self) -> list[Schedule]:
        """A loop body's schedules, from keeping everything to keeping the least. One has the lowest peak."""
        free, tight = self._search(np.inf, _MOST_LABELS), self._search(self.least_peak(), _MOST_LABELS)
        found = [self._schedule(free, place) for place in _spread(range(free[-1].shape[1]), _BODY_SCHEDULES)[::-1]]
        return [found[0], self._schedule(tight, 0), *found[1:]]
