"""Fold the derivative of a run of elementwise steps into one array, its slope.

Autodiff keeps a factor for each step: `log(sigmoid(x))` multiplies by 1/y and then by y·(1 − y). Such factors can be
huge, tiny or cancel where their product is none of these. The slope is computed in the forward pass from exact
values, so it is the one array to round, and the only one to keep.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from memconv._jaxprs import Step, Value, spliced
from memconv.memory._passes import Passes, needed_steps, sources

_SUMS = {"add", "add_any", "sub"}


def _is_zero(value: Value) -> bool:
    while value.step and value.step.name in ("broadcast_in_dim", "convert_element_type"):
        value = value.step.inputs[0]
    return value.constant is not None and not value.aval.shape and not value.constant


def _scales_each_entry(step: Step, linear: set[Value]) -> bool:
    """Whether each entry of the result is a linear function of the same entries of the cotangents among the inputs."""
    carried = [value in linear for value in step.inputs]
    if not step.outputs or not any(carried):
        return False
    result = step.outputs[0].aval
    # In float16 a slope can overflow where its product with a cotangent does not.
    if result.dtype not in (jnp.float32, jnp.float64, jnp.bfloat16):
        return False
    if any((v.aval.shape, v.aval.dtype) != (result.shape, result.dtype) for v in step.inputs if v in linear):
        return False
    if step.name == "select_n":
        return not carried[0] and all(value in linear or _is_zero(value) for value in step.inputs[1:])
    if step.name in ("mul", "div"):
        return carried == [True, False] or (step.name, carried) == ("mul", [False, True])
    return step.name in {"neg", *_SUMS} and all(carried)


def _run_to(last: Step, foldable: dict[Step, int], linear: set[Value], uses: dict[Value, int]) -> list[Step]:
    """The longest run of steps that ends with `last`, starts from one cotangent, and has no other result in use."""
    run, longest, entries = [last], 0, collections.Counter(value for value in last.inputs if value in linear)
    while True:
        # A mask stops an infinite cotangent, as a slope of 0 would not, so no run starts with one.
        # Nor does one hide the sign of a difference, whose two sides may cancel.
        if len(entries) == 1 and run[-1].name != "select_n" and (run[-1].name != "neg" or entries.total() > 1):
            longest = len(run)
        inner = [value.step for value, count in entries.items() if value.step in foldable and count == uses[value]]
        if not inner:
            return sorted(run[:longest], key=foldable.__getitem__)
        run.append(step := max(filter(None, inner), key=foldable.__getitem__))
        del entries[step.outputs[0]]
        entries.update(value for value in step.inputs if value in linear)


def _gains(run: Sequence[Step], linear: set[Value]) -> bool:
    """Whether `run` combines a whole computed array with another factor or term."""

    def factors(step: Step) -> list[Value]:
        found = sources(value for value in step.inputs if value not in linear) if step.name in ("mul", "div") else ()
        return [value for value in found if value.aval.size == step.outputs[0].aval.size]

    whole = [value for step in run for value in factors(step)]
    return any(value.step for value in whole) and len(whole) + sum(step.name in _SUMS for step in run) > 1


def _evaluated(value: Value, arrays: dict[Value, Any]) -> Any:
    if value not in arrays and value.step:
        (arrays[value],) = value.step.run([_evaluated(operand, arrays) for operand in value.step.inputs])
    return arrays.get(value, value.constant)


def _slope(last: Step, inputs: Sequence[Value], cotangent: jax.Array, *factors: Any) -> Any:
    """The result of `last` where the first of `inputs` is all ones. Only the type of `cotangent` is read."""
    return _evaluated(last.outputs[0], dict(zip(inputs, (jnp.ones_like(cotangent), *factors), strict=True)))


def fold_slopes(passes: Passes) -> None:
    """Rewrite `passes` so that each run multiplies by its slope."""
    linear, known, order = passes.linear(), passes.known(), {step: i for i, step in enumerate(passes.forward)}
    uses = collections.Counter([value for step in passes.backward for value in step.inputs] + passes.gradients)
    foldable = {
        step: index
        for index, step in enumerate(passes.backward)
        if _scales_each_entry(step, linear) and known.issuperset(sources(set(step.inputs) - linear))
    }
    after: dict[Step, list[Step]] = collections.defaultdict(list)
    folded: set[Step] = set()
    for last in reversed(foldable):
        if last in folded or not _gains(run := _run_to(last, foldable, linear, uses), linear):
            continue
        folded.update(run)
        inputs = [value for step in run for value in step.inputs]
        root = next(value for value in inputs if value in linear)
        factors = list(dict.fromkeys(sources(value for value in inputs if value not in linear)))
        latest = max((value.step for value in factors if value.step), key=order.__getitem__)
        steps, (result,) = spliced(functools.partial(_slope, last, [root, *factors]), [root, *factors], latest)
        after[latest] += steps
        (product,), _ = spliced(jax.lax.mul, [root, result], last)
        last.equation, last.inputs = product.equation.replace(source_info=last.equation.source_info), [root, result]
    passes.forward = [new for step in passes.forward for new in (step, *after.get(step, ()))]
    passes.backward = needed_steps(passes.backward, passes.gradients)
