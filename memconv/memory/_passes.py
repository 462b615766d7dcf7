"""A function's forward and backward pass as two lists of steps."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from memconv._jaxprs import Graph, Step, Value, spliced
from memconv._state import is_float, replaced

REARRANGEMENTS = {"broadcast_in_dim", "copy", "name", "neg", "reshape", "rev", "squeeze", "transpose"}
CONTRACTIONS = {"conv_general_dilated", "dot_general", "windowed_fold", "windowed_sum"}


def is_free(step: Step) -> bool:
    """Whether `step` only rearranges, converts, rescales or spreads arrays, and so is better repeated than kept."""
    if step.name == "mul":
        is_outer = all(value.aval.size < step.outputs[0].aval.size for value in step.inputs)
        return is_outer or any(value.constant is not None and not value.aval.shape for value in step.inputs)
    if step.name == "convert_element_type":
        (source,), (result,) = step.inputs, step.outputs
        is_cut = is_float(source.aval) and not is_float(result.aval)
        return not is_cut and (source.step is None or source.aval.dtype.itemsize <= result.aval.dtype.itemsize)
    return step.name in REARRANGEMENTS


def sources(values: Iterable[Value]) -> Iterator[Value]:
    """The arrays from which free steps make `values`."""
    for value in values:
        if value.step and is_free(value.step):
            yield from sources(value.step.inputs)
        elif value.constant is None:
            yield value


class Passes:
    """The passes of `fn(*arrays)`, which returns a list of arrays, for gradients of those that are `perturbed`.

    Attributes:
        inputs, results, cotangents, gradients: the values at the ends of the passes. Floating-point results have a
            cotangent, and perturbed inputs a gradient.
        forward, backward: the steps.
    """

    def __init__(self, fn: Callable[..., list[Any]], arrays: Sequence[Any], perturbed: Sequence[bool]) -> None:
        def both(*arrays: Any) -> tuple[list[Any], ...]:
            def of_perturbed(*chosen: Any) -> tuple[list[Any], list[Any]]:
                results = fn(*replaced(arrays, perturbed, chosen))
                return list(filter(is_float, results)), results

            floats, pullback, results = jax.vjp(of_perturbed, *itertools.compress(arrays, perturbed), has_aux=True)
            # This step marks where the passes meet, and its results stand for the cotangents.
            marker, cotangents = jax.lax.optimization_barrier((jax.numpy.zeros(()), floats))
            return [marker], results, list(pullback(cotangents))

        program, shapes = jax.make_jaxpr(both, return_shape=True)(*arrays)
        graph = Graph(program)
        (marker,), self.results, self.gradients = jax.tree.unflatten(jax.tree.structure(shapes), graph.outputs)
        middle = graph.steps.index(marker.step)
        self.inputs, self.cotangents, self.perturbed = graph.inputs, marker.step.outputs[1:], perturbed
        self.forward = graph.steps[:middle]
        renamed: dict[Value, Value] = {}
        backward = list(_with_open_checkpoints(graph.steps[middle + 1 :], renamed))
        self.gradients = [_renamed(value, renamed) for value in self.gradients]
        self.backward = needed_steps(backward, self.gradients)

    def known(self) -> set[Value]:
        """The values of the forward pass."""
        return {*self.inputs, *(value for step in self.forward for value in step.outputs)}

    def linear(self) -> set[Value]:
        """The values that depend on a cotangent."""
        linear = set(self.cotangents)
        for step in self.backward:
            if step.name == "optimization_barrier":
                linear.update(new for old, new in zip(step.inputs, step.outputs, strict=True) if old in linear)
            elif linear.intersection(step.inputs):
                linear.update(step.outputs)
        return linear

    def residuals(self) -> list[Value]:
        """The values of the forward pass that the backward pass starts from."""
        known, used = self.known(), [value for step in self.backward for value in step.inputs] + self.gradients
        return list(dict.fromkeys(sources(value for value in used if value in known)))


def _renamed(value: Value, renamed: dict[Value, Value]) -> Value:
    return _renamed(renamed[value], renamed) if value in renamed else value


def _checkpoint_body(step: Step, *arrays: Any) -> list[Any]:
    """What a checkpoint is in a backward pass: a barrier, and its steps."""
    parameters = step.equation.params
    arrays = jax.lax.optimization_barrier(arrays) if parameters["prevent_cse"] else arrays
    return jax.core.eval_jaxpr(parameters["jaxpr"], (), *arrays)


def _with_open_checkpoints(steps: Iterable[Step], renamed: dict[Value, Value]) -> Iterator[Step]:
    """`steps`, with those of each checkpoint written out, so that the use of its inputs shows."""
    for step in steps:
        step.inputs = [_renamed(value, renamed) for value in step.inputs]
        if step.name == "remat2" and step.equation.params["differentiated"]:
            inner, results = spliced(functools.partial(_checkpoint_body, step), step.inputs, step)
            renamed.update(zip(step.outputs, results, strict=True))
            yield from _with_open_checkpoints(inner, renamed)
        else:
            yield step


def needed_steps(steps: Sequence[Step], results: Iterable[Value]) -> list[Step]:
    """Those of `steps` that have effects or lead to `results`."""
    wanted, needed = set(results), []
    for step in reversed(steps):
        if step.equation.effects or wanted.intersection(step.outputs):
            wanted.update(step.inputs)
            needed.append(step)
    return needed[::-1]
