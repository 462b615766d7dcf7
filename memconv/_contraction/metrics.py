"""Each term φ(d) of the difference d = x − t, with its derivatives. Every back end runs what is written here."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

Slope = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Metric:
    """φ and its derivatives. A slope gives `v · φ′(d) / factor`: taking `v` lets it use a cheaper operation than
    a product, and the factor is applied once to each sum instead of once to each term. With weights, φ must be
    `|d| ** factor`: their gradient takes `v · φ(d)` as the slope times d."""

    name: str
    value: Callable[[jax.Array], jax.Array]
    input_slope: Slope
    template_slope: Slope
    factor: float = 1.0
    surrogate: bool = False  # the slopes are not the derivative of `value`


@jax.custom_jvp
def _times_sign(d: jax.Array, v: jax.Array) -> jax.Array:
    """`v` with its sign flipped where `d` has its sign bit set: one instruction, where a comparison takes two."""
    bits = jnp.dtype(f"uint{8 * d.dtype.itemsize}")
    sign = lax.bitcast_convert_type(d, bits) & bits.type(1 << (8 * bits.itemsize - 1))
    return lax.bitcast_convert_type(lax.bitcast_convert_type(v, bits) ^ sign, v.dtype)


_times_sign.defjvps(None, lambda dv, _, d, v: dv * _times_sign(d, jnp.ones_like(v)))


@jax.custom_jvp
def without_positive_zeros(t: jax.Array) -> jax.Array:
    """The same values, such that `x − t` is never −0, whose sign bit would give |·| the slope −1 at 0."""
    return jnp.where(t == 0, -0.0, t)


without_positive_zeros.defjvps(lambda change, _, t: change)


def _clipped(d: jax.Array, v: jax.Array) -> jax.Array:
    return lax.min(lax.max(d, jnp.full_like(d, -1)), jnp.ones_like(d)) * v


L1 = Metric("l1", lax.abs, _times_sign, _times_sign)
SQUARED_L2 = Metric("squared_l2", lambda d: d * d, lax.mul, lax.mul, factor=2.0)
ADDER = Metric("adder", lax.abs, _clipped, lax.mul, surrogate=True)


@jax.custom_jvp
def root(sums: jax.Array) -> jax.Array:
    """A square root whose derivative at 0 is 0."""
    return jnp.sqrt(sums)


def root_slope(g: jax.Array, roots: jax.Array) -> jax.Array:
    """That derivative times `g`, from the result."""
    return 0.5 * g / jnp.where(roots == 0, jnp.inf, roots)


root.defjvps(lambda change, roots, _: root_slope(change, roots))
