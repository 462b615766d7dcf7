"""Elementwise functions of float32 in simpler operations, for back ends that lack them.

Each is within a few roundings, and keeps JAX's results at infinities and NaN. They rest on arithmetic, comparisons,
`round`, `sqrt`, `exp`, `log`, `sin` and `cos`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from memconv._contraction.formula import Rewrites


def polynomial(x: jax.Array, coefficients: Sequence[Any]) -> jax.Array:
    """The lowest power comes first."""
    return functools.reduce(lambda total, c: total * x + c, coefficients[-2::-1], jnp.full_like(x, coefficients[-1]))


@functools.cache
def fitted(fn: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients of the polynomial that meets `fn` at Chebyshev's points."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(fn), degree, (low, high))
    return series.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _with_sign_of(x: jax.Array, magnitude: jax.Array) -> jax.Array:
    return jnp.where(lax.bitcast_convert_type(x, jnp.int32) < 0, -magnitude, magnitude)


def _log1p(x: jax.Array) -> jax.Array:
    series = x * polynomial(x, [(-1) ** n / (n + 1) for n in range(8)])
    return jnp.where(jnp.abs(x) < 0.125, series, jnp.log(1 + x))


def _expm1(x: jax.Array) -> jax.Array:
    series = x * polynomial(x, [1 / math.factorial(n + 1) for n in range(6)])
    return jnp.where(jnp.abs(x) < 0.25, series, jnp.exp(x) - 1)


def _tanh(x: jax.Array) -> jax.Array:
    e = _expm1(-2 * jnp.abs(x))
    return _with_sign_of(x, -e / (e + 2))


def _erfc_exponent(t: float) -> float:
    x = 2 / t - 2
    return math.log(math.erfc(x) / t) + x * x


def _erfc(x: jax.Array) -> jax.Array:
    t = 2 / (2 + jnp.abs(x))
    tail = t * jnp.exp(polynomial(t, fitted(_erfc_exponent, 0.16, 1, 9)) - x * x)
    return jnp.where(x < 0, 2 - tail, tail)


def _erf(x: jax.Array) -> jax.Array:
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    return jnp.where(jnp.abs(x) < 0.5, x * polynomial(x * x, terms), _with_sign_of(x, 1 - _erfc(jnp.abs(x))))


def _floor(x: jax.Array) -> jax.Array:
    nearest = jnp.round(x)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _pow(x: jax.Array, y: jax.Array) -> jax.Array:
    y = y.astype(x.dtype)
    size = jnp.where((y == 0) | (jnp.abs(x) == 1) & ((x == 1) | (y == y)), 1, jnp.exp(y * jnp.log(jnp.abs(x))))
    whole, even = jnp.round(y) == y, jnp.round(y / 2) == y / 2
    return jnp.where(
        whole, jnp.where(even, size, _with_sign_of(x, size)), jnp.where((x < 0) & (x > -jnp.inf), jnp.nan, size)
    )


def _integer_pow(x: jax.Array, y: int) -> jax.Array:
    if y < 2:
        return x if y == 1 else jnp.ones_like(x) if y == 0 else 1 / _integer_pow(x, -y)
    half = _integer_pow(x, y // 2)
    return half * half * x if y % 2 else half * half


def _atan_quotient(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def _atan2(y: jax.Array, x: jax.Array) -> jax.Array:
    small, large = jnp.minimum(jnp.abs(x), jnp.abs(y)), jnp.maximum(jnp.abs(x), jnp.abs(y))
    ratio = jnp.where(large == 0, 0, jnp.where(small == large, 1, small / large))
    angle = ratio * polynomial(ratio * ratio, fitted(_atan_quotient, 0, 1, 8))
    angle = jnp.where(jnp.abs(y) > jnp.abs(x), math.pi / 2 - angle, angle)
    return _with_sign_of(y, jnp.where(lax.bitcast_convert_type(x, jnp.int32) < 0, math.pi - angle, angle))


def _cosh(x: jax.Array) -> jax.Array:
    root = jnp.exp(jnp.abs(x) / 2)  # Its square would overflow before the result does.
    return root / 2 * root + 0.5 / (root * root)


def _sinh(x: jax.Array) -> jax.Array:
    return jnp.tanh(x) * _cosh(x)


def _asinh(x: jax.Array) -> jax.Array:
    a = jnp.abs(x)
    return _with_sign_of(
        x, jnp.where(a > 4096, jnp.log(a) + math.log(2), _log1p(a + a * a / (1 + jnp.sqrt(1 + a * a))))
    )


def _acosh(x: jax.Array) -> jax.Array:
    return jnp.where(x > 4096, jnp.log(x) + math.log(2), _log1p(x - 1 + jnp.sqrt(x - 1) * jnp.sqrt(x + 1)))


def _logistic(x: jax.Array) -> jax.Array:
    return 1 / (1 + jnp.exp(-x))


def _rem(x: jax.Array, y: jax.Array) -> jax.Array:
    """Exact while x / y is below 4,096, as the products of its halves then are."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x - lax.div(x, y) * y
    a, b = jnp.abs(x), jnp.abs(y)
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(b, jnp.int32) & -4096, x.dtype)
    times = jnp.round(a / b)
    rest = a - times * high - times * (b - high)
    return _with_sign_of(x, jnp.where(a < b, a, jnp.where(rest < 0, rest + b, rest)))


def _any_accuracy(fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda *args, accuracy=None, **params: fn(*args, **params)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "acos": lambda x: _atan2(jnp.sqrt((1 - x) * (1 + x)), x),
    "acosh": _acosh,
    "asin": lambda x: _atan2(x, jnp.sqrt((1 - x) * (1 + x))),
    "asinh": _asinh,
    "atan": lambda x: _atan2(x, jnp.ones_like(x)),
    "atan2": _atan2,
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) / 2,
    "cbrt": lambda x: _with_sign_of(x, jnp.exp(jnp.log(jnp.abs(x)) / 3)),
    "ceil": lambda x: -_floor(-x),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "cosh": _cosh,
    "erf": _erf,
    "erfc": _erfc,
    "exp2": lambda x: jnp.exp(x * math.log(2)),
    "expm1": _expm1,
    "floor": _floor,
    "fma": lambda a, b, c: a * b + c,
    "fmuladd": lambda a, b, c: a * b + c,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "log1p": _log1p,
    "log2": lambda x: jnp.log(x) / math.log(2),
    "logistic": _logistic,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "polynomial": lambda x, *coefficients, unroll=None: polynomial(x, coefficients),
    "pow": _pow,
    "rem": _rem,
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)),
    "sinh": _sinh,
    "square": lambda x: x * x,
    "tan": lambda x: jnp.sin(x) / jnp.cos(x),
    "tanh": _tanh,
}
REWRITES: Rewrites = {name: _any_accuracy(fn) for name, fn in _FUNCTIONS.items()}
