"""Traced functions: closure conversion, and a jaxpr as one flat list of steps that can be run again."""

import contextlib
import dataclasses
import functools
import itertools
import math
import sysconfig
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

_MEMCONV = Path(__file__).parent
_PYTHON = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_LIBRARIES = (*_PYTHON, Path(jax.__file__).parents[1], _MEMCONV, _MEMCONV.parent / "pallas_kernels")
CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")


@dataclasses.dataclass(frozen=True)
class Closed:
    """A traced function that closes over nothing. It takes the arrays that it closed over, then its arguments' leaves,
    and returns its result's leaves."""

    jaxpr: Jaxpr
    captured: int

    def __call__(self, *arrays: Any) -> list[Any]:
        return jax.core.eval_jaxpr(self.jaxpr, arrays[: self.captured], *arrays[self.captured :])

    def program(self) -> ClosedJaxpr:
        """The function with all its arrays as inputs. Unlike `jaxpr`, it keeps none of them alive."""
        return jax.make_jaxpr(self)(*(variable.aval for variable in (*self.jaxpr.constvars, *self.jaxpr.invars)))


def closure_converted(fn: Callable[..., Any], *args: Any) -> tuple[Closed, list[Any], Any]:
    """`fn` traced on `args`, the arrays that it closes over, and the shapes of its result.

    `jax.closure_convert` finds those arrays too, but its cache keeps them alive.
    """
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return Closed(program.jaxpr, len(program.consts)), list(program.consts), shapes


@functools.cache
def is_users(file: str) -> bool:
    """Whether a source file lies outside installed libraries. memconv's models count as the user's."""
    path = Path(file)
    return path.is_relative_to(_MEMCONV / "models") or not any(map(path.is_relative_to, _LIBRARIES))


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations of `jaxpr`, and of all that it calls."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def nbytes(aval: Any) -> int:
    """The bytes of an array of this shape and type. Types narrower than a byte are packed."""
    is_key = jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
    bits = 8 * aval.dtype.itemsize if is_key else jax.dtypes.itemsize_bits(aval.dtype)
    return -(-math.prod(aval.shape) * bits // 8)


def _has_users_line(equation: JaxprEqn) -> bool:
    """JAX caches traces, so the frames above the start of an inner one may be those of some earlier call."""
    traceback: Any = equation.source_info.traceback
    codes = traceback.raw_frames()[0] if traceback else ()
    current = itertools.takewhile(lambda code: "trace_to_jaxpr" not in code.co_name, codes)
    return any(is_users(code.co_filename) for code in current)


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
        jaxprs = jaxprs_in_params(self.equation.params) if self.name in ("cond", "remat2", "shard_map") else ()
        if self.name == "scan":
            return [Graph(self.equation.params["jaxpr"], (*self.calls, self.equation))]
        return [Graph(ClosedJaxpr(j, [None] * len(j.constvars)), (*self.calls, self.equation)) for j in jaxprs]

    @property
    def line(self) -> str:
        """The innermost line outside JAX that led to this step."""
        lines = (source_info_util.summarize(equation.source_info) for equation in (self.equation, *self.calls[::-1]))
        return next(filter(None, lines), "an unknown line")

    def scan_groups(self, operands: Sequence[Any]) -> list[list[Any]]:
        """A scan's `operands` as its constants, its carry and the arrays that it slices. JAX has no public way."""
        return [list(group) for group in self.equation.params["ft_in"].update(list(operands)).unpack()]

    def scan(self, body: Callable[..., Sequence[Any]], operands: Sequence[Any], loop: Any = jax.lax.scan) -> list[Any]:
        """Run this scan on `operands` by `loop`, with another `body` of the same inputs and outputs."""
        constants, start, xs = self.scan_groups(operands)

        def once(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            results = list(body(*constants, *carry, *x))
            return results[: len(start)], results[len(start) :]

        options = {name: self.equation.params[name] for name in ("length", "reverse", "unroll")}
        with self.origin(named=False):  # The steps of its bodies have its names.
            carry, ys = loop(once, start, xs, **options)
        return [*carry, *ys]

    @functools.cached_property
    def traceback(self) -> Any:
        """The innermost stack that has a line of the user's, among this step's and its calls'; else the outermost."""
        equations = [self.equation, *self.calls[::-1]]
        return next(filter(_has_users_line, equations[:-1]), equations[-1]).source_info.traceback

    def origin(self, named: bool = True) -> contextlib.AbstractContextManager[None]:
        """A context that gives new operations the source lines of this one, and if `named` its names."""
        names = source_info_util.current_name_stack()
        return source_info_util.user_context(self.traceback, name_stack=names + self.name_stack if named else names)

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


def spliced(fn: Callable[..., Any], inputs: Sequence[Value], like: Step) -> tuple[list[Step], list[Value]]:
    """The steps and the results of `fn` on the arrays of `inputs`, under the name and the source line of `like`."""
    program = jax.make_jaxpr(fn)(*(value.aval for value in inputs))
    graph = Graph(program, (*like.calls, like.equation))
    given = dict(zip(graph.inputs, inputs, strict=True))
    for step in graph.steps:
        step.inputs = [given.get(value, value) for value in step.inputs]
    return graph.steps, [given.get(value, value) for value in graph.outputs]
