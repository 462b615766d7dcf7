"""exp, log, sin and cos of float32 in vector instructions, each within a few roundings."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from memconv._contraction.formula import Formula, Rewrites
from memconv._contraction.rewrites import REWRITES, fitted

# Adding this to a small number rounds it to an integer, which the sum's lowest bits then hold.
_ROUNDER = 1.5 * 2**23
_TINY = float(np.finfo(np.float32).tiny)


def _instruction(name: str) -> Any:
    """An operation that exists only inside formulas."""
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x, *_: x)
    return lambda *args: primitive.bind(*(jnp.asarray(a, jnp.float32) for a in args))


# a·b + c with one rounding; and an equal angle of at most `LARGEST_ANGLE`.
_fused, _moderate_angle = _instruction("fused"), _instruction("moderate_angle")
LARGEST_ANGLE = 1e5


def _polynomial(x: jax.Array, coefficients: list[float]) -> jax.Array:
    total: Any = coefficients[-1]
    for c in coefficients[-2::-1]:
        total = _fused(x, total, c)
    return total


def _minus_multiple(x: jax.Array, n: jax.Array, unit: float, parts: int) -> jax.Array:
    """x − n·unit, with `unit` as a sum of float32 numbers."""
    for _ in range(parts):
        part = float(np.float32(unit))
        x, unit = _fused(n, -part, x), unit - part
    return x


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _exp_quotient(r: float) -> float:
    return 2 * math.expm1(r) / r if r else 2


def _exp(x: jax.Array) -> jax.Array:
    """2ⁿ⁻¹ · 2eʳ: the first factor is still finite at n = 128, and is 0 at n = −126."""
    x = jnp.minimum(jnp.maximum(x, -87.5), 89.0)
    shifted = _fused(x, 1 / math.log(2), _ROUNDER + 126)
    r = _minus_multiple(x, shifted - (_ROUNDER + 126), math.log(2), 2)
    return _polynomial(r, [2, *fitted(_exp_quotient, -0.35, 0.35, 5)]) * _float(_bits(shifted) << 23)


def _log_quotient(f: float) -> float:
    return (math.log1p(f) - f) / (f * f)


def _log(x: jax.Array) -> jax.Array:
    """x = 2ⁿ · (1 + f), with 1 + f between √½ and √2."""
    n = (_bits(x) - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    f = _float(_bits(x) - (n << 23)) - 1
    series = _fused(f * f, _polynomial(f, fitted(_log_quotient, -0.293, 0.415, 7)), f)
    value = jnp.where(x < jnp.inf, _fused(n.astype(x.dtype), math.log(2), series), x)
    return jnp.where(x < _TINY, jnp.where(x < 0, jnp.nan, -jnp.inf), value)


def _sin_quotient(square: float) -> float:
    return (math.sin(math.sqrt(square)) / math.sqrt(square) - 1) / square


def _wave(x: jax.Array, half_turns: float) -> jax.Array:
    """sin(x + half_turns·π), as ±sin(r) with |r| ≤ π/2."""
    x = _moderate_angle(x)
    shifted = _fused(x, 1 / math.pi, half_turns) + _ROUNDER if half_turns else _fused(x, 1 / math.pi, _ROUNDER)
    n = shifted - _ROUNDER
    r = _minus_multiple(x, n - half_turns if half_turns else n, math.pi, 3)
    value = _fused(r * (square := r * r), _polynomial(square, fitted(_sin_quotient, 0, 2.55, 4)), r)
    return _float(_bits(value) ^ (_bits(shifted) << 31))


def with_positive_powers(formula: Formula) -> Formula:
    """A power of an absolute value, as in a p-norm, needs none of the cases of a negative base."""
    ops = formula.ops
    powers = {i for i, op in enumerate(ops) if op.name == "pow" and ops[op.args[0]].name == "abs"}

    def apply(index: int, *args: jax.Array) -> jax.Array | None:
        if index not in powers:
            return None
        x, y = args[0], args[1].astype(args[0].dtype)
        return jnp.where((y == 0) | (x == 1), 1, jnp.exp(y * jnp.log(x)))

    return formula.changed(apply) if powers else formula


FLOAT32: Rewrites = {
    **REWRITES,
    "cos": lambda x, **_: _wave(x, 0.5),
    "exp": lambda x, **_: _exp(x),
    "log": lambda x, **_: _log(x),
    "sin": lambda x, **_: _wave(x, 0),
}

# The rewrites that hold at any precision.
_EXACT = "ceil clamp floor fma fmuladd integer_pow is_finite logistic one_minus_square rsqrt sign square"
FLOAT64: Rewrites = {name: REWRITES[name] for name in _EXACT.split()}
