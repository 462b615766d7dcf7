"""A choice of what to compute again, and running a function by it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from memconv._jaxprs import Graph, Step, Value


@dataclasses.dataclass(frozen=True)
class Looping:
    """How a scan runs: its `body`, and its first `chunks` × `size` steps under one checkpoint for each chunk."""

    body: "Schedule"
    chunks: int = 0
    size: int = 1


@dataclasses.dataclass(frozen=True)
class Segment:
    """Steps in a row that keep their residuals, or only their inputs if `recomputed`, and how their scans run."""

    steps: Sequence[Step]
    recomputed: bool
    loopings: Mapping[Step, Looping]
    flops: float


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The `segments` of a graph, and the model's figures: bytes `kept` and at the `peak`, and extra `flops`."""

    graph: Graph
    segments: Sequence[Segment]
    kept: float
    peak: float
    flops: float

    def run(self, *arrays: Any, in_loop: bool = False) -> list[Any]:
        known = dict(zip(self.graph.inputs, arrays, strict=True))
        for segment, (inputs, outputs) in zip(self.segments, self._ends(), strict=True):
            run: Any = functools.partial(run_steps, segment.steps, inputs, outputs, functools.partial(_apply, segment))
            if segment.recomputed and in_loop and len(self.segments) == 1:
                run = jax.checkpoint(run, prevent_cse=False)  # Passes in two loops stay apart without a slow barrier.
            elif segment.recomputed:
                run = _checkpoint(run, segment.steps)
            results = run(*(known[value] for value in inputs))
            known.update(zip(outputs, results, strict=True))
        return [known.get(value, value.constant) for value in self.graph.outputs]

    def _ends(self) -> list[tuple[list[Value], list[Value]]]:
        later, found = set(self.graph.outputs), []
        for segment in reversed(self.segments):
            found.append(ends(segment.steps, later))
            later.update(found[-1][0])
        return found[::-1]

    def recomputed(self, times: int = 1) -> Iterator[tuple[Segment, int]]:
        """The segments that run again, in loops too, and the steps of the loops around each."""
        for segment in self.segments:
            if segment.recomputed or any(looping.chunks for looping in segment.loopings.values()):
                yield segment, times
            else:
                for step, looping in segment.loopings.items():
                    yield from looping.body.recomputed(times * step.equation.params["length"])


def _checkpoint(fn: Callable[..., list[Any]], steps: Sequence[Step]) -> Callable[..., list[Any]]:
    """A CPU's compiler makes every random mask at the start, unless a call holds it back. It cannot shard that call."""
    mesh, values = jax.sharding.get_abstract_mesh(), [value for step in steps for value in step.outputs]
    is_cpu = (mesh.abstract_device.platform if mesh.abstract_device else jax.default_backend()) == "cpu"
    is_sharded = mesh.size > 1 or any(value.aval.sharding.mesh.size > 1 for value in values)
    if is_cpu and not is_sharded and any(step.name == "random_bits" for step in steps):
        return jax.jit(jax.checkpoint(fn), inline=jax.Inline.XLA_LATE)
    return jax.checkpoint(fn)


def ends(steps: Sequence[Step], later: set[Value]) -> tuple[list[Value], list[Value]]:
    """The arrays that `steps` take, and those that they make among the values that are used `later`."""
    made = dict.fromkeys(value for step in steps for value in step.outputs)
    taken = dict.fromkeys(v for step in steps for v in step.inputs if v not in made and v.constant is None)
    return list(taken), [value for value in made if value in later]


def run_steps(
    steps: Sequence[Step],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    apply: Callable[[Step, list[Any]], Sequence[Any]],
    *arrays: Any,
) -> list[Any]:
    known = dict(zip(inputs, arrays, strict=True))
    for step in steps:
        known.update(zip(step.outputs, apply(step, [known.get(v, v.constant) for v in step.inputs]), strict=True))
    return [known[value] for value in outputs]


def _apply(segment: Segment, step: Step, operands: list[Any]) -> Sequence[Any]:
    if not (looping := segment.loopings.get(step)):
        return step.run(operands)
    loop = functools.partial(_scan_in_chunks, looping.chunks, looping.size) if looping.chunks else jax.lax.scan
    return step.scan(functools.partial(looping.body.run, in_loop=True), operands, loop)


def _scan_in_chunks(
    chunks: int, size: int, once: Callable[..., Any], carry: Any, xs: Any, *, length: int, reverse: bool, unroll: Any
) -> tuple[Any, Any]:
    """`jax.lax.scan`, whose first steps keep only the carry at the start of each chunk."""
    scan, rest = functools.partial(jax.lax.scan, reverse=reverse), length - chunks * size
    first, second = (slice(rest, None), slice(rest)) if reverse else (slice(length - rest), slice(length - rest, None))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(carry: Any, xs: Any) -> tuple[Any, Any]:
        return scan(once, carry, xs, length=size, unroll=unroll)

    carry, ys = scan(chunk, carry, [x[first].reshape(chunks, size, *x.shape[1:]) for x in xs], length=chunks)
    ys = [jax.lax.collapse(y, 0, 2) for y in ys]
    if rest:
        carry, more = scan(once, carry, [x[second] for x in xs], length=rest, unroll=unroll)
        ys = [jnp.concatenate(pair[::-1] if reverse else pair) for pair in zip(ys, more, strict=True)]
    return carry, ys
