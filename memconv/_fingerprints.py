"""Keys by which a cache knows a traced function when it is traced again."""

import inspect
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from memconv._jaxprs import CUSTOM_RULES


class Identity:
    """A key for a function or a method that does not keep it alive."""

    def __init__(self, fn: Any) -> None:
        parts = (fn.__func__, fn.__self__) if inspect.ismethod(fn) else (fn,)
        self._ids = tuple(map(id, parts))
        self._alive = [weakref.ref(part) for part in parts if type(part).__weakrefoffset__]
        self._held = [part for part in parts if not type(part).__weakrefoffset__]

    def __hash__(self) -> int:
        return hash(self._ids)

    def __eq__(self, other: object) -> bool:
        is_same = isinstance(other, Identity) and self._ids == other._ids
        return is_same and all(part() is not None for part in self._alive + other._alive)  # type: ignore[attr-defined]


def fingerprint(jaxpr: Jaxpr, owner: Identity) -> Hashable:
    """A key that is equal for two traces that compute the same, as long as the first is alive.

    A custom derivative is a new object in each trace, so `owner`, the function that was traced, stands for it.
    """
    numbers: dict[Any, int] = {}

    def of_atom(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def of_parameter(value: Any, has_rule: bool) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return fingerprint(value.jaxpr, owner), *map(id, value.consts)
        if type(value) is tuple:
            return tuple(of_parameter(part, has_rule) for part in value)
        return owner if has_rule and not isinstance(value, int) else value

    def of_equation(equation: JaxprEqn) -> Hashable:
        has_rule = equation.primitive.name in CUSTOM_RULES
        parameters = tuple((name, of_parameter(value, has_rule)) for name, value in equation.params.items())
        return equation.primitive, parameters, *map(of_atom, (*equation.invars, *equation.outvars))

    inputs = tuple(map(of_atom, (*jaxpr.constvars, *jaxpr.invars)))
    return inputs, tuple(map(of_equation, jaxpr.eqns)), tuple(map(of_atom, jaxpr.outvars))
