"""Traced functions: closure conversion, and a jaxpr as one flat list of steps that can be run again."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params


@dataclasses.dataclass(frozen=True)
class Closed:
    """A traced function that closes over nothing. It takes the arrays that it closed over, then its arguments' leaves,
    and returns its result's leaves."""

    jaxpr: Jaxpr
    captured: int

    def __call__(self, *arrays: Any) -> list[Any]:
        return jax.core.eval_jaxpr(self.jaxpr, arrays[: self.captured], *arrays[self.captured :])


def closure_converted(fn: Callable[..., Any], *args: Any) -> tuple[Closed, list[Any], Any]:
    """`fn` traced on `args`, the arrays that it closes over, and the shapes of its result.

    `jax.closure_convert` finds those arrays too, but its cache keeps them alive.
    """
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return Closed(program.jaxpr, len(program.consts)), list(program.consts), shapes


@dataclasses.dataclass(eq=False)
class Value:
    """An array of the program: the result of `step`, a `constant`, or with neither an input."""

    aval: Any
    step: "Step | None" = None
    constant: Any = None


@dataclasses.dataclass(eq=False)
class Step:
    """One operation. `calls` holds the jitted calls, loops and branches that led to it, outermost first."""

    equation: JaxprEqn
    calls: tuple[JaxprEqn, ...]
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def name_stack(self) -> source_info_util.NameStack:
        stacks = (equation.source_info.name_stack for equation in (*self.calls, self.equation))
        return sum(stacks, source_info_util.new_name_stack())

    @functools.cached_property
    def bodies(self) -> list["Graph"]:
        """The body of a loop or a checkpoint, or the branches of a condition. Their outputs are this step's."""
        jaxprs = jaxprs_in_params(self.equation.params) if self.name in ("scan", "cond", "remat2", "shard_map") else ()
        return [Graph(ClosedJaxpr(j, [None] * len(j.constvars)), (*self.calls, self.equation)) for j in jaxprs]

    @property
    def line(self) -> str:
        """The innermost line outside JAX that led to this step."""
        lines = (source_info_util.summarize(equation.source_info) for equation in (self.equation, *self.calls[::-1]))
        return next(filter(None, lines), "an unknown line")

    def origin(self) -> contextlib.AbstractContextManager[None]:
        """A context that gives new operations the names and source lines of this one."""
        names = source_info_util.current_name_stack() + self.name_stack
        outermost = (*self.calls, self.equation)[0]
        return source_info_util.user_context(outermost.source_info.traceback, name_stack=names)

    def run(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Apply the operation to `arrays`."""
        primitive = self.equation.primitive
        with self.origin(), self.equation.ctx.manager:
            result = primitive.bind(*arrays, **primitive.get_bind_params(self.equation.params))
        return result if primitive.multiple_results else [result]


class Graph:
    """The `inputs`, `steps` and `outputs` of a jaxpr. An array is one `Value` however often it is passed on.

    Calls of the primitives named in `inlined` are written out in place.
    """

    def __init__(
        self, program: ClosedJaxpr, calls: tuple[JaxprEqn, ...] = (), inlined: Collection[str] = ("jit",)
    ) -> None:
        self._inlined = inlined
        self.steps: list[Step] = []
        self.inputs = [Value(variable.aval) for variable in program.jaxpr.invars]
        self._constants: dict[int, Value] = {}
        self.outputs = self._add(program, self.inputs, calls)

    def run(self, arrays: Sequence[Any], apply: Callable[[Step, list[Any]], Sequence[Any]] = Step.run) -> list[Any]:
        """The outputs for the inputs `arrays`, with `apply(step, operands)` in the place of each step."""
        known = dict(zip(self.inputs, arrays, strict=True))
        for step in self.steps:
            results = apply(step, [known.get(value, value.constant) for value in step.inputs])
            known.update(zip(step.outputs, results, strict=True))
        return [known.get(value, value.constant) for value in self.outputs]

    def _constant(self, aval: Any, constant: Any) -> Value:
        return self._constants.setdefault(id(constant), Value(aval, constant=constant))

    def _add(self, program: ClosedJaxpr, inputs: Sequence[Value], calls: tuple[JaxprEqn, ...]) -> list[Value]:
        jaxpr = program.jaxpr
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, program.consts, strict=True):
            values[variable] = self._constant(variable.aval, constant)

        def read(atom: Any) -> Value:
            return Value(atom.aval, constant=atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            operands = [read(atom) for atom in equation.invars]
            if equation.primitive.name in self._inlined:
                called = equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]
                results = self._add(called, operands, (*calls, equation))
            else:
                step = Step(equation, calls, operands)
                step.outputs = results = [Value(variable.aval, step) for variable in equation.outvars]
                self.steps.append(step)
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]
