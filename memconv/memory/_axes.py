"""Along which axes steps can run in parts, and running one part."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from memconv._jaxprs import Graph, Step, Value
from memconv._state import is_float, replaced
from memconv.memory._costs import ELEMENTWISE

# For each operand of a step, the axis along which it is cut, or None if every part takes it whole.
Cuts = tuple[int | None, ...]

_REDUCTIONS = {"argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum"}
_ALONG = {"concatenate": "dimension", "iota": "dimension", "cumsum": "axis", "split": "axis"}
_SHAPES = {
    "gather": "slice_sizes",
    "broadcast_in_dim": "shape",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
}


def _other_axes(rank: int, taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in taken]


def _product_cuts(step: Step, axis: int) -> Cuts:
    contracted, batch = step.equation.params["dimension_numbers"]
    left, right = (_other_axes(v.aval.ndim, (*c, *b)) for v, c, b in zip(step.inputs, contracted, batch, strict=True))
    return [*zip(*batch, strict=True), *((i, None) for i in left), *((None, i) for i in right)][axis]


def _gather_cuts(step: Step, axis: int) -> Cuts | None:
    numbers = step.equation.params["dimension_numbers"]
    if axis in numbers.offset_dims:
        operand = step.inputs[0].aval.shape
        kept = _other_axes(len(operand), (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
        own = kept[numbers.offset_dims.index(axis)]
        is_whole = own not in numbers.start_index_map and step.equation.params["slice_sizes"][own] == operand[own]
        return (own, None) if is_whole else None
    of_indices = _other_axes(step.outputs[0].aval.ndim, numbers.offset_dims).index(axis)
    return dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)).get(
        of_indices
    ), of_indices


def _primitive_cuts(step: Step, axis: int) -> Cuts | None:
    """How to cut the operands of `step` for its results to be cut along `axis`, or None if that is not known."""
    name, parameters, new = step.name, step.equation.params, step.outputs[0].aval.shape
    old = getattr(step.inputs[0].aval, "shape", ()) if step.inputs else ()
    if name in ELEMENTWISE or name in ("copy", "name", "stop_gradient"):
        return tuple(axis if value.aval.shape[axis : axis + 1] == (new[axis],) else None for value in step.inputs)
    if name in _REDUCTIONS or name == "squeeze":
        return (_other_axes(len(old), parameters.get("axes") or parameters.get("dimensions", ()))[axis],)
    if name in _ALONG:
        return None if parameters[_ALONG[name]] == axis else (axis,) * len(step.inputs)
    match name:
        case "broadcast_in_dim":
            return (
                next((i for i, j in enumerate(parameters["broadcast_dimensions"]) if j == axis and old[i] > 1), None),
            )
        case "transpose":
            return (parameters["permutation"][axis],)
        case "reshape" if parameters["dimensions"] is None:
            starts = (i for i, size in enumerate(old) if size > 1 and math.prod(old[:i]) == math.prod(new[:axis]))
            return next(((i,) for i in starts), None)
        case "dot_general":
            return _product_cuts(step, axis)
        case "gather":
            return _gather_cuts(step, axis)
        case "conv_general_dilated" if parameters["batch_group_count"] == 1:
            numbers = parameters["dimension_numbers"]
            return (numbers.lhs_spec[0], None) if axis == numbers.out_spec[0] else None
        case "slice" if old[axis] == new[axis]:
            return (axis,)
        case "pad" if not any(parameters["padding_config"][axis]):
            return axis, None
        case "reduce_window_max" | "reduce_window_sum" if parameters["window_dimensions"][axis] == 1:
            return (axis,) if old[axis] == new[axis] and not any(parameters["padding"][axis]) else None
    return None


def _tangent_graph(step: Step) -> Graph:
    """From the operands of `step` and the tangents of the floats among them, to its results and their tangents."""
    floats = [is_float(value.aval) for value in step.inputs]

    def jvp(operands: list[Any], tangents: list[Any]) -> Any:
        primals = [operand for operand, flag in zip(operands, floats, strict=True) if flag]
        return jax.jvp(lambda *chosen: step.run(replaced(operands, floats, chosen)), primals, tangents)

    avals = [value.aval for value in step.inputs]
    return Graph(jax.make_jaxpr(jvp)(avals, list(filter(is_float, avals))), inlined=("jit", "custom_jvp_call"))


class Division:
    """Steps that run in `count` parts: the `axes` that cut their results, and the `cuts` of their operands."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.axes: dict[Value, int] = {}
        self.cuts: dict[Step, Cuts] = {}
        self.later: set[Step] = set()  # Steps that need whole results of those.
        self._rules: dict[tuple[Step, int], tuple[Cuts, Graph, Graph, Division] | None] = {}

    def _cuts(self, step: Step, axis: int) -> Cuts | None:
        if step.name == "custom_jvp_call":
            if (step, axis) not in self._rules:
                self._rules[step, axis] = self._rule(step, axis)
            cuts = rule[0] if (rule := self._rules[step, axis]) else None
        else:
            cuts = _primitive_cuts(step, axis)
        if cuts is None:
            return None
        pairs = [(step.outputs[0], axis), *zip(step.inputs, cuts, strict=True)]
        is_even = all(cut is None or value.aval.shape[cut] % self.count == 0 for value, cut in pairs)
        return cuts if is_even else None

    def _rule(self, step: Step, axis: int) -> tuple[Cuts, Graph, Graph, "Division"] | None:
        """A function with a derivative of its own runs in parts if that derivative does too, with the same cuts."""
        if len(step.outputs) > 1 or not is_float(step.outputs[0].aval):
            return None
        body = Graph(step.equation.params["call_jaxpr"], inlined=("jit", "custom_jvp_call"))
        tangent, inner = _tangent_graph(step), Division(self.count)
        if not all(inner.grow(graph.steps, graph.outputs, axis, lambda _: True) for graph in (body, tangent)):
            return None
        floats = [index for index, value in enumerate(step.inputs) if is_float(value.aval)]
        owners = dict(zip((*body.inputs, *tangent.inputs), (*range(len(step.inputs)),) * 2 + (*floats,), strict=True))
        uses: list[set[int | None]] = [set() for _ in step.inputs]
        for part in (*body.steps, *tangent.steps):
            for value, cut in zip(part.inputs, inner.cuts.get(part) or itertools.repeat(None), strict=False):
                if value in owners:
                    uses[owners[value]].add(cut)
                elif cut is not None and value not in inner.axes:
                    return None
        for value in (*body.outputs, *tangent.outputs):
            if value in owners:
                uses[owners[value]].add(axis)
            elif value not in inner.axes:
                return None
        if any(len(cuts) > 1 for cuts in uses):
            return None
        return tuple(next(iter(cuts), None) for cuts in uses), body, tangent, inner

    def _take(self, step: Step, axis: int) -> bool:
        """Have `step` run in parts, if that agrees with how its operands are cut."""
        cuts = self._cuts(step, axis)
        if cuts is None or any(self.axes.get(value, cut) != cut for value, cut in zip(step.inputs, cuts, strict=True)):
            return False
        self.cuts[step] = cuts
        self.axes.update(dict.fromkeys(step.outputs, axis))
        return True

    def grow(self, steps: Sequence[Step], seeds: Sequence[Value], axis: int, wanted: Callable[[Value], bool]) -> bool:
        """Cut `seeds` along `axis`, all that follows from them among `steps`, and the `wanted` values before them.

        A step that cannot run in parts runs `later`. Returns whether none of those takes a wanted value.
        """
        inside, asked = set(steps), [(seed, axis) for seed in seeds]

        def ask_for_operands(step: Step) -> None:
            pairs = zip(step.inputs, self.cuts[step], strict=True)
            asked.extend((v, cut) for v, cut in pairs if cut is not None and wanted(v) and v not in self.axes)

        while asked:
            value, cut = asked.pop()
            if value.step and value.step in inside and value.step not in self.cuts and self._take(value.step, cut):
                ask_for_operands(value.step)
            for step in () if asked else (step for step in steps if step not in self.cuts):
                is_late = any(value.step in self.later for value in step.inputs)
                if is_late or not self.axes.keys().isdisjoint(step.inputs):
                    if not is_late and any(self._take(step, i) for v in step.outputs[:1] for i in range(v.aval.ndim)):
                        ask_for_operands(step)
                    elif any(value in self.axes and wanted(value) for value in step.inputs):
                        return False
                    else:
                        self.later.add(step)
        uses = (pair for step in inside & self.cuts.keys() for pair in zip(step.inputs, self.cuts[step], strict=True))
        return all(self.axes.get(value, cut) == cut and value.step not in self.later for value, cut in uses)

    def run(self, step: Step, operands: list[Any]) -> Sequence[Any]:
        """One part of `step`, from the parts of its operands."""
        axis = self.axes.get(step.outputs[0]) if step in self.cuts else None
        if axis is not None and (rule := self._rules.get((step, axis))):
            _, body, tangent, inner = rule
            function = jax.custom_jvp(lambda *arrays: body.run(arrays, inner.run)[0])

            @function.defjvp
            def _(primals: Any, tangents: Any) -> Any:
                floats = [t for t, value in zip(tangents, step.inputs, strict=True) if is_float(value.aval)]
                return tuple(tangent.run([*primals, *floats], inner.run))

            return [function(*operands)]
        if axis is not None and step.name == "gather":  # Only a slice's size can need a change.
            axis = self.cuts[step][0] if axis in step.equation.params["dimension_numbers"].offset_dims else None
        if axis is not None and step.name in _SHAPES:
            shape = list(step.equation.params[_SHAPES[step.name]])
            shape[axis] //= self.count
            parameters = step.equation.params | {_SHAPES[step.name]: tuple(shape)}
            step = dataclasses.replace(step, equation=step.equation.replace(params=parameters))
        return step.run(operands)
