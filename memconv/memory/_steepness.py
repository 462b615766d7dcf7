"""The axes along which an array's entries may differ by many orders of magnitude.

A result of `exp`, of a division or of an unknown operation is steep along all its axes. A normalisation's 1/σ is steep
only along those that it does not average over, and so is whatever it multiplies.
"""

import itertools
import operator
from collections.abc import Sequence

from memconv._jaxprs import CUSTOM_RULES, Graph, Step, Value
from memconv._state import is_float
from memconv.memory._passes import CONTRACTIONS

Axes = frozenset[int]
LEVEL: Axes = frozenset()

_BOUNDED = {"cos", "erf", "iota", "logistic", "one_minus_square", "sign", "sin", "tanh"}
# Each result's entries are entries of the operands, or sums of them.
MOVES = {
    *("add", "add_any", "broadcast_in_dim", "concatenate", "convert_element_type", "copy", "dynamic_slice"),
    *("dynamic_update_slice", "gather", "name", "neg", "pad", "psum", "psum_invariant", "pvary", "reduce_precision"),
    *("reduce_sum", "reduce_window_sum", "reshape", "reshard", "rev", "scatter-add", "select_and_scatter_add"),
    *("select_n", "sharding_constraint", "slice", "split", "squeeze", "stack", "sub", "transpose", "unstack"),
}
_MILD = {
    "abs",
    "clamp",
    "max",
    "min",
    "mul",
    "reduce_max",
    "reduce_min",
    "reduce_window_max",
    "square",
    "stop_gradient",
}


def all_axes(value: Value) -> Axes:
    return frozenset(axis for axis, size in enumerate(value.aval.shape) if size > 1)


def _reshaped(axes: Axes, old: Sequence[int], new: Sequence[int]) -> Axes:
    """The axes of the shape `new` that take a part of one of the `axes` of `old`."""
    before, after = (list(itertools.accumulate(shape, operator.mul, initial=1)) for shape in (old, new))
    return frozenset(j for i in axes for j in range(len(new)) if after[j] < before[i + 1] and before[i] < after[j + 1])


def moved(step: Step, operand: Value, axes: Axes, result: Value) -> Axes:
    """What becomes of the `axes` of `operand` in `result`."""
    parameters, old, new = step.equation.params, operand.aval.shape, result.aval.shape
    if step.name == "broadcast_in_dim":
        axes = frozenset(parameters["broadcast_dimensions"][axis] for axis in axes)
    elif step.name == "transpose":
        axes = frozenset(map(parameters["permutation"].index, axes))
    elif step.name in ("reduce_sum", "reduce_max", "reduce_min"):
        left = [axis for axis in range(len(old)) if axis not in parameters["axes"]]
        axes = frozenset(left.index(axis) for axis in axes if axis in left)
    elif step.name in ("reshape", "squeeze"):
        axes = _reshaped(axes, old, new)
    elif axes and len(old) != len(new):
        axes = all_axes(result)
    return axes & all_axes(result)


def scale_axes(factor: Value, product: Value, steep: dict[Value, Axes]) -> Axes:
    """The steep axes of a factor. One that has an entry for each channel or each row can give them any scales."""
    return all_axes(factor) if factor.aval.size < product.aval.size else steep.get(factor, LEVEL)


def add_steepness(steps: Sequence[Step], steep: dict[Value, Axes]) -> None:
    """Add the results of `steps` to `steep`. A value that it lacks is level."""
    for step in steps:
        operands = [steep.get(value, LEVEL) for value in step.inputs]
        if step.name == "optimization_barrier":
            steep.update(zip(step.outputs, operands, strict=True))
        elif step.name in CUSTOM_RULES:
            body = Graph(step.equation.params["call_jaxpr"])
            inner = dict(zip(body.inputs, operands, strict=True))
            add_steepness(body.steps, inner)
            steep.update(zip(step.outputs, (inner.get(value, LEVEL) for value in body.outputs), strict=True))
        elif step.name not in _BOUNDED and step.name not in CONTRACTIONS:
            is_power = step.name == "integer_pow" and step.equation.params["y"] >= 0
            if step.name == "div":
                operands[1] = all_axes(step.inputs[1])
            if step.name == "mul":
                operands = [scale_axes(value, step.outputs[0], steep) for value in step.inputs]
            for result in filter(lambda value: is_float(value.aval), step.outputs):
                steep[result] = all_axes(result)
                if is_power or step.name in MOVES or step.name in _MILD or step.name == "div":
                    pairs = zip(step.inputs, operands, strict=True)
                    steep[result] = LEVEL.union(*(moved(step, value, axes, result) for value, axes in pairs))
