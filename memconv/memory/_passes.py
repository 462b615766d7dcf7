"""A function's forward and backward pass as two lists of steps, and what must be kept between them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from memconv._jaxprs import Graph, Step, Value
from memconv.memory._arguments import is_float
from memconv.memory._packing import Packing

_REARRANGEMENTS = {"broadcast_in_dim", "copy", "name", "neg", "reshape", "rev", "squeeze", "transpose"}
# Elementwise steps that do not magnify the rounding of their operand, unlike exp, sin or a division.
_TAME = {"add", "erf", "integer_pow", "logistic", "mul", "one_minus_square", "square", "sub", "tanh"}
# Statistics, such as a normalisation's variances, are small beside the activations and sensitive to rounding.
_STATISTIC_RATIO, _STATISTIC_SIZE = 64, 2**16


def _is_free(step: Step) -> bool:
    """Whether `step` only rearranges, converts or rescales one array, and so is better repeated than kept."""
    if step.name == "mul":
        return any(value.constant is not None and not value.aval.shape for value in step.inputs)
    if step.name == "convert_element_type":
        (source,), (result,) = step.inputs, step.outputs
        return source.step is None or source.aval.dtype.itemsize <= result.aval.dtype.itemsize
    return step.name in _REARRANGEMENTS


def _sources(values: Iterable[Value]) -> Iterator[Value]:
    """The arrays from which free steps make `values`."""
    for value in values:
        if value.step and _is_free(value.step):
            yield from _sources(value.step.inputs)
        elif value.constant is None:
            yield value


def _divisors(steps: Iterable[Step]) -> set[Value]:
    """The arrays that `steps` divide by, in the bodies of their loops and branches too."""
    found: set[Value] = set()
    for step in steps:
        if step.name == "div":
            found.update(_sources(step.inputs[1:]))
        for body in step.bodies:
            inner = _divisors(body.steps)
            operands = zip(reversed(step.inputs), reversed(body.inputs), strict=False)
            found.update(_sources(outer for outer, value in operands if value in inner))
    return found


def _derived(steps: Iterable[Step], kept: set[Value]) -> set[Value]:
    """The values that tame steps make from one `kept` activation alone, such as 1 − y² from y = tanh(x).

    XLA computes those again by itself, so storing them, however compactly, would add to its plan.
    """
    bases: dict[Value, Value] = {}
    for step in steps:
        if step.name in _TAME and step.equation.params.get("y", 1) > 0:  # y is a power's exponent.
            sources = {bases.get(value, value) for value in _sources(step.inputs)}
            if len(sources) == 1 and (base := sources.pop()) in kept and base.step:
                bases[step.outputs[0]] = base
    return set(bases)


def _made_by(value: Value, *names: str) -> Value | None:
    """The operand from which the steps `names`, the last first, and free steps between them made `value`."""
    for name in names:
        step = next((source.step for source in _sources([value])), None)
        if not step or step.name != name:
            return None
        value = step.inputs[0]
    return value


def _centrings(steps: Iterable[Step], kept: set[Value]) -> dict[Value, Step]:
    """For each activation x that is `kept` beside x − mean(x), as in a normalisation, that subtraction.

    The difference is enough for both, and it rounds better where the mean is large.
    """
    found = {}
    for step in steps:
        if step.name == "sub" and step.outputs[0] in kept and (summed := _made_by(step.inputs[1], "div", "reduce_sum")):
            x, summed = _unconverted(step.inputs[0]), _unconverted(summed)
            if x is summed and x in kept and x.step and x.aval.shape == step.outputs[0].aval.shape:
                found[x] = step
    return found


def _averaged_axes(centring: Step) -> tuple[int, ...]:
    """The axes along which x − mean(x) repeats the mean."""
    x, mean = (value.aval.shape for value in centring.inputs)
    return tuple(axis for axis, size in enumerate(x) if size > (mean[axis] if mean else 1))


def _unconverted(value: Value) -> Value:
    """The array that `value` is a named or widened copy of, or else `value`."""
    while value.step and value.step.name in ("convert_element_type", "name") and _is_free(value.step):
        value = value.step.inputs[0]
    return value


class Passes:
    """The passes of `fn(*arrays)`, which returns a list of arrays, for gradients of those that are `perturbed`.

    Attributes:
        inputs, results, cotangents, gradients: the values at the ends of the passes. Floating-point results have a
            cotangent, and perturbed inputs a gradient.
        forward, backward: the steps.
        kept: the values of the forward pass that the backward pass starts from.
        centrings: for each x that is not kept because x − mean(x) is, that subtraction.
    """

    def __init__(self, fn: Callable[..., list[Any]], arrays: Sequence[Any], perturbed: Sequence[bool]) -> None:
        def both(*arrays: Any) -> tuple[list[Any], ...]:
            def of_perturbed(*chosen: Any) -> tuple[list[Any], list[Any]]:
                given = iter(chosen)
                results = fn(*(next(given) if flag else x for x, flag in zip(arrays, perturbed, strict=True)))
                return list(filter(is_float, results)), results

            chosen = [x for x, flag in zip(arrays, perturbed, strict=True) if flag]
            floats, pullback, results = jax.vjp(of_perturbed, *chosen, has_aux=True)
            # This step marks where the passes meet, and its results stand for the cotangents.
            marker, cotangents = jax.lax.optimization_barrier((jnp.zeros(()), floats))
            return [marker], results, list(pullback(cotangents))

        program, shapes = jax.make_jaxpr(both, return_shape=True)(*arrays)
        graph = Graph(program)
        (marker,), self.results, self.gradients = jax.tree.unflatten(jax.tree.structure(shapes), graph.outputs)
        middle = graph.steps.index(marker.step)
        self.inputs, self.cotangents = graph.inputs, marker.step.outputs[1:]
        self.forward = graph.steps[:middle]
        self.backward = self._needed(graph.steps[middle + 1 :])
        known = {*self.inputs, *(value for step in self.forward for value in step.outputs)}
        used = [value for step in self.backward for value in step.inputs] + self.gradients
        needed = dict.fromkeys(_sources(value for value in used if value in known))
        self._divisors = _divisors(self.backward)
        derived = _derived(self.forward, set(needed)) - self._divisors
        self.centrings = _centrings(self.forward, set(needed) - derived - self._divisors)
        needed.update(dict.fromkeys(_sources(step.inputs[1] for step in self.centrings.values())))
        self.kept = [value for value in needed if value not in derived and value not in self.centrings]

    def _needed(self, steps: Sequence[Step]) -> list[Step]:
        wanted, needed = set(self.gradients), []
        for step in reversed(steps):
            if step.equation.effects or wanted.intersection(step.outputs):
                wanted.update(step.inputs)
                needed.append(step)
        return needed[::-1]

    def packings(self, format: str) -> dict[Value, Packing]:
        """How to store each kept value that gains from `format`."""
        floats = [value for value in self.kept if value.step and jnp.issubdtype(value.aval.dtype, jnp.floating)]
        largest = max((value.aval.size for value in floats), default=0)
        smallest = max(min(largest // _STATISTIC_RATIO, _STATISTIC_SIZE), 4)
        packings, mean_axes = {}, {step.outputs[0]: _averaged_axes(step) for step in self.centrings.values()}
        for value in floats:
            # A scaled format can round a small value to 0. A divisor needs bfloat16's relative precision.
            chosen = "bfloat16" if value in self._divisors else format
            if value.aval.size > smallest and jnp.dtype(chosen).itemsize < value.aval.dtype.itemsize:
                packings[value] = Packing(value.aval, chosen, mean_axes.get(value, ()))
        return packings
