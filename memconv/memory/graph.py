"""A jaxpr as one flat list of steps, with the jitted functions it calls written out in place."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params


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
    """The `inputs`, `steps` and `outputs` of a jaxpr. An array is one `Value` however often it is passed on."""

    def __init__(self, program: ClosedJaxpr, calls: tuple[JaxprEqn, ...] = ()) -> None:
        self.steps: list[Step] = []
        self.inputs = [Value(variable.aval) for variable in program.jaxpr.invars]
        self._constants: dict[int, Value] = {}
        self.outputs = self._add(program, self.inputs, calls)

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
            if equation.primitive.name == "jit":
                results = self._add(equation.params["jaxpr"], operands, (*calls, equation))
            else:
                step = Step(equation, calls, operands)
                step.outputs = results = [Value(variable.aval, step) for variable in equation.outvars]
                self.steps.append(step)
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]
