"""What one step costs: its arithmetic, and what its derivative keeps."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from memconv._contraction.backend import with_formula
from memconv._jaxprs import Graph, Step, Value, equations, nbytes
from memconv._state import is_float, replaced

VIEWS = {"broadcast_in_dim", "copy", "name", "reshape", "squeeze", "stop_gradient", "transpose"}
LINEAR = {"add", "add_any", "convert_element_type", "neg", "sub"}
ELEMENTWISE = {
    *LINEAR,
    *("abs", "and", "atan", "atan2", "cbrt", "ceil", "clamp", "cos", "cosh", "div", "eq", "erf", "erf_inv", "erfc"),
    *("exp", "exp2", "expm1", "floor", "ge", "gt", "integer_pow", "is_finite", "le", "log", "log1p", "logistic", "lt"),
    *("max", "min", "mul", "ne", "not", "one_minus_square", "or", "pow", "reduce_precision", "rem", "round", "rsqrt"),
    *("select_n", "sign", "sin", "sinh", "sqrt", "square", "tan", "tanh", "xor"),
}
_DERIVED_FROM_RESULT = {"exp", "logistic", "sqrt", "tanh"}
_MOVES = {*VIEWS, "concatenate", "dynamic_slice", "iota", "optimization_barrier", "pad", "rev", "slice", "split"}


def _shape(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def _size(variable: Any) -> int:
    return math.prod(_shape(variable))


def flops(equation: JaxprEqn) -> int:
    """The arithmetic of an equation. A product of matrices takes two operations a term, and a branch its costliest."""
    name, parameters = equation.primitive.name, equation.params
    if name == "dot_general":
        contracted = parameters["dimension_numbers"][0][0]
        return 2 * _size(equation.outvars[0]) * math.prod(_shape(equation.invars[0])[i] for i in contracted)
    if name == "conv_general_dilated":
        kernel, features = equation.invars[1], parameters["dimension_numbers"].rhs_spec[0]
        terms = _size(equation.outvars[0]) * _size(kernel) // max(_shape(kernel)[features], 1)
        return 2 * terms // math.prod(parameters["lhs_dilation"])
    if name in ("windowed_sum", "windowed_fold"):
        job, counts = parameters["job"], parameters["counts"]
        operands = equation.invars[2 if name == "windowed_fold" else 0 :]
        positions = _shape(operands[0])[0] * math.prod(job.window.output_shape)
        operations = sum(bool(op.args) for op in with_formula(job, counts).term.ops) + 1
        return positions * _size(operands[counts[0]]) * operations
    if name == "shortcut":
        return total_flops(jax.make_jaxpr(parameters["fn"])(*(variable.aval for variable in equation.invars)).jaxpr)
    if inner := [total_flops(jaxpr) for jaxpr in jaxprs_in_params(parameters) if "scatter" not in name]:
        return (max(inner) if name == "cond" else sum(inner)) * parameters.get("length", 1)
    return 0 if name in _MOVES else max(map(_size, (*equation.invars, *equation.outvars)), default=0)


def total_flops(jaxpr: Jaxpr) -> int:
    """That of the equations which lead to the results."""
    wanted, total = set(map(id, jaxpr.outvars)), 0
    for equation in reversed(jaxpr.eqns):
        if wanted.intersection(map(id, equation.outvars)):
            wanted.update(map(id, equation.invars))
            total += flops(equation)
    return total


def is_elementwise(step: Step) -> bool:
    """Whether `step` works entry by entry. It may be a function with a derivative of its own, such as relu."""
    if step.name != "custom_jvp_call":
        return step.name in ELEMENTWISE
    names = {equation.primitive.name for equation in equations(step.equation.params["call_jaxpr"].jaxpr)}
    return len(step.outputs) == 1 and names <= {*ELEMENTWISE, "broadcast_in_dim", "custom_jvp_call", "jit"}


def inner_bytes(step: Step) -> int:
    """The largest array made inside `step`, as in a custom rule or a branch, but for its operands and results."""
    inner = (equation for jaxpr in jaxprs_in_params(step.equation.params) for equation in equations(jaxpr))
    own = {(), *map(_shape, (*step.inputs, *step.outputs))}
    made = (result for equation in inner if equation.primitive.name not in VIEWS for result in equation.outvars)
    return max((nbytes(result.aval) for result in made if _shape(result) not in own), default=0)


def active_values(steps: Sequence[Step], inputs: set[Value]) -> set[Value]:
    """The values through which a gradient flows to `inputs`."""
    active = set(inputs)
    for step in steps:
        if step.name != "stop_gradient" and active.intersection(step.inputs):
            active.update(value for value in step.outputs if is_float(value.aval))
    return active


class Residuals:
    """Finds what the derivative of a step keeps, tracing each kind of step once."""

    def __init__(self) -> None:
        self._known: dict[Any, tuple[list[int], int]] = {}

    def of(self, step: Step, active: set[Value]) -> tuple[list[Value], int]:
        """Those of its inputs and outputs that `step` keeps, and the bytes of what else it keeps."""
        flags = tuple(value in active for value in step.inputs)
        if step.name in VIEWS or step.name in LINEAR or not active.intersection(step.outputs):
            return [], 0
        if step.name == "select_n":
            return step.inputs[:1], 0
        if step.name in ("mul", "div") and not flags[1]:
            return step.inputs[1:], 0
        if step.name == "mul" and not flags[0]:
            return step.inputs[:1], 0
        if is_elementwise(step):  # XLA computes the derivative's factor again from them.
            return step.outputs if step.name in _DERIVED_FROM_RESULT else step.inputs, 0
        # A call with a custom rule is a new object each time, around the same traced function.
        parameters = step.equation.params.get("call_jaxpr") or tuple(step.equation.params.items())
        key = step.name, parameters, flags, tuple(value.aval for value in step.inputs)
        if key not in self._known:
            self._known[key] = _traced_residuals(step, flags)
        positions, extra = self._known[key]
        return [[*step.inputs, *step.outputs][position] for position in positions], extra


def _traced_residuals(step: Step, flags: Sequence[bool]) -> tuple[list[int], int]:
    def forward(*arrays: Any) -> Any:
        def of_active(*chosen: Any) -> tuple[list[Any], Sequence[Any]]:
            results = step.run(replaced(arrays, flags, chosen))
            return list(filter(is_float, results)), results

        _, pullback, results = jax.vjp(of_active, *itertools.compress(arrays, flags), has_aux=True)
        return results, pullback

    graph = Graph(jax.make_jaxpr(forward)(*(value.aval for value in step.inputs)))
    own, kept = [*graph.inputs, *graph.outputs[: len(step.outputs)]], set(graph.outputs[len(step.outputs) :])
    extra = [value for value in kept.difference(own) if value.step and value.step.name != "broadcast_in_dim"]
    return [position for position, value in enumerate(own) if value in kept], sum(nbytes(v.aval) for v in extra)
