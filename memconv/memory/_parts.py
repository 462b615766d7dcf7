"""Work through a function's largest arrays in parts.

No checkpoint lowers the memory of a step that makes one huge array, such as attention's weights or a language model's
logits. But the steps from small arrays to such an array and back to small ones are often independent along an axis.
They become a loop over parts of that axis, which keeps only its operands.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from memconv._jaxprs import Graph, Step, Value, nbytes
from memconv._state import is_float
from memconv.memory._axes import Division
from memconv.memory._costs import ELEMENTWISE, LINEAR, VIEWS, active_values, flops
from memconv.memory._part_loops import in_parts
from memconv.memory._passes import needed_steps
from memconv.memory._schedule import ends

# The user's own checkpoints are opened, since all are placed anew.
OPENED = ("jit", "closed_call", "remat2")


class Region(NamedTuple):
    """Steps that run in `parts`: the one that makes their largest array, and the work that runs again."""

    step: Step
    parts: int
    flops: int


@dataclasses.dataclass
class Parting:
    """Arrays of more than `threshold` bytes are made in parts, such that one part of a region has about `room` bytes.

    `regions` collects them.
    """

    threshold: float
    room: float
    regions: list[Region] = dataclasses.field(default_factory=list)

    def _is_large(self, value: Value) -> bool:
        return value.step is not None and nbytes(value.aval) > self.threshold

    def _is_made_in_parts(self, value: Value) -> bool:
        return self._is_large(value) or (value.step is not None and value.step.name == "broadcast_in_dim")

    def run(self, graph: Graph, active: set[Value], *arrays: Any) -> list[Any]:
        """The outputs of `graph`, where `active` are the inputs that get a gradient."""
        known, active = dict(zip(graph.inputs, arrays, strict=True)), active_values(graph.steps, active)
        last_use = {value: index for index, step in enumerate(graph.steps) for value in step.inputs}
        last_use |= dict.fromkeys(graph.outputs, len(graph.steps))
        start = 0
        while start < len(graph.steps):
            stop, large = start, []
            for index in range(start, len(graph.steps)):
                if index > stop:
                    break
                made = [value for value in graph.steps[index].outputs if value in active and self._is_large(value)]
                large += made
                stop = max([stop, *(last_use.get(value, index) for value in made)])
            steps, start = graph.steps[start : stop + 1], stop + 1
            # Parts change the order of the steps, which side effects must keep.
            is_pure = not any(step.equation.effects for step in steps)
            division = self._division(steps, large) if large and is_pure else None
            parted = [step for step in steps if division and step in division.cuts]
            later = [step for step in steps if division and step in division.later and step not in division.cuts]
            waiting = {*parted, *later}
            self._run_whole([step for step in steps if step not in waiting], known, active)
            if division:
                used = {value for value in division.axes if last_use.get(value, 0) >= min(start, len(graph.steps))}
                _, outputs = ends(parted, used.union(*(step.inputs for step in later)))
                known.update(zip(outputs, _in_parts(division, parted, outputs, known), strict=True))
            self._run_whole(later, known, active)
        return [known.get(value, value.constant) for value in graph.outputs]

    def _run_whole(self, steps: Sequence[Step], known: dict[Value, Any], active: set[Value]) -> None:
        for step in steps:
            results = self._apply(step, [known.get(value, value.constant) for value in step.inputs], active)
            known.update(zip(step.outputs, results, strict=True))

    def _apply(self, step: Step, operands: list[Any], active: set[Value]) -> Sequence[Any]:
        if step.name != "scan" or active.isdisjoint(step.outputs):
            return step.run(operands)
        body = Graph(step.equation.params["jaxpr"], (*step.calls, step.equation), OPENED)
        inner = {value for value, outer in zip(body.inputs, step.inputs, strict=True) if outer in active}
        inner.update(value for value in step.scan_groups(body.inputs)[1] if is_float(value.aval))
        return step.scan(functools.partial(self.run, body, inner), operands)

    def _division(self, steps: Sequence[Step], large: Sequence[Value]) -> Division | None:
        """The division of `steps` into the fewest parts that are enough, or else into the most."""
        seed = max(large, key=lambda value: nbytes(value.aval))
        written = [value for value in large if value.step and value.step.name not in VIEWS | ELEMENTWISE]
        enough = max(2, math.ceil((2 * nbytes(seed.aval) + sum(nbytes(value.aval) for value in written)) / self.room))
        options = []
        for axis, size in enumerate(seed.aval.shape):
            if size > 1 and not any(seed.aval.sharding.spec):
                options.append((next((n for n in range(enough, size) if size % n == 0), size), axis))
        for count, axis in sorted(options, key=lambda option: (max(enough - option[0], 0), option[0] > 2 * enough)):
            division = Division(count)
            if division.grow(steps, [seed], axis, self._is_made_in_parts) and seed.step in division.cuts and seed.step:
                times = math.prod(call.params.get("length", 1) for call in seed.step.calls)
                again = times * _flops_again([step for step in steps if step in division.cuts])
                self.regions.append(Region(seed.step, count, again))
                return division
        return None


def _in_parts(
    division: Division, steps: Sequence[Step], outputs: Sequence[Value], known: dict[Value, Any]
) -> list[Any]:
    """The `outputs` of `steps`, by a loop over their parts."""
    uses = (pair for step in steps for pair in zip(step.inputs, division.cuts[step], strict=True))
    taken = dict.fromkeys(
        (value, cut) for value, cut in uses if value not in division.axes and (value in known or cut is not None)
    )

    def part(*arrays: jax.Array) -> list[jax.Array]:
        parts = dict(zip(taken, arrays, strict=True))
        for step in steps:
            keys = zip(step.inputs, division.cuts[step], strict=True)
            results = division.run(step, [parts.get(key, key[0].constant) for key in keys])
            parts.update(zip(((value, division.axes[value]) for value in step.outputs), results, strict=True))
        return [parts[value, division.axes[value]] for value in outputs]

    axes, avals = [division.axes[value] for value in outputs], [value.aval for value in outputs]
    with steps[0].origin(named=False):
        function = in_parts(part, division.count, [cut for _, cut in taken], axes, avals)
        return function(*(jnp.asarray(known.get(value, value.constant)) for value, _ in taken))


def _flops_again(steps: Sequence[Step]) -> int:
    """The work of those `steps` that a derivative of the others needs."""
    needed = [value for step in steps if step.name not in VIEWS | LINEAR for value in step.inputs]
    return sum(flops(step.equation) for step in needed_steps(steps, needed))
