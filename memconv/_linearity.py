"""Tells from a function's trace that it is linear. What it does not recognise counts as not linear."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

# By primitive name. Each is linear in all its operands together, in any one of them, or in its first.
_JOINTLY = {"add", "sub", "neg", "reduce_sum", "broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev"}
_IN_ANY_ONE = {"mul", "dot_general", "conv_general_dilated"}
_IN_FIRST = {"div", "convert_element_type"}


def is_linear(jaxpr: Jaxpr, inputs: range) -> bool:
    """Whether `f(a) + f(b) = f(a + b)` in these `inputs`, up to the rounding of float32 or a wider type."""
    precise = all(_is_precise(jaxpr.invars[index]) for index in inputs)
    return precise and not jaxpr.effects and _outputs_are_linear(jaxpr, [i in inputs for i in range(len(jaxpr.invars))])


def _is_precise(variable: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, jnp.inexact) and variable.aval.dtype.itemsize >= 4


def _outputs_are_linear(jaxpr: Jaxpr, varying_inputs: Sequence[bool]) -> bool:
    varying = {variable for variable, varies in zip(jaxpr.invars, varying_inputs, strict=True) if varies}

    def which_vary(variables: Sequence[Any]) -> list[bool]:
        return [isinstance(variable, Var) and variable in varying for variable in variables]

    for step in jaxpr.eqns:
        if any(operands := which_vary(step.invars)):
            if not _step_is_linear(step, operands):
                return False
            varying.update(step.outvars)
    return all(which_vary(jaxpr.outvars))


def _step_is_linear(step: JaxprEqn, varying: list[bool]) -> bool:
    name = step.primitive.name
    if name == "jit":
        return _outputs_are_linear(step.params["jaxpr"].jaxpr, varying)
    if name in _JOINTLY:
        linear = all(varying)
    elif name in _IN_ANY_ONE:
        linear = sum(varying) == 1
    else:
        linear = name in _IN_FIRST and not any(varying[1:])
    return linear and all(map(_is_precise, step.outvars))
