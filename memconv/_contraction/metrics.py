"""The terms of the built-in layers. They are functions such as a user would give `custom_conv`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp


def l1(x: jax.Array, t: jax.Array, w: jax.Array | None = None) -> jax.Array:
    return jnp.abs(x - t) if w is None else w * jnp.abs(x - t)


def squared_l2(x: jax.Array, t: jax.Array, w: jax.Array | None = None) -> jax.Array:
    return jnp.square(x - t) if w is None else w * jnp.square(x - t)


@jax.custom_jvp
def adder(x: jax.Array, t: jax.Array) -> jax.Array:
    return -jnp.abs(x - t)


@adder.defjvp
def _surrogate(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (x, t), (dx, dt) = primals, tangents
    return adder(x, t), (x - t) * dt - jnp.clip(x - t, -1, 1) * dx


@jax.custom_jvp
def root(sums: jax.Array) -> jax.Array:
    """A square root whose derivative at 0 is 0."""
    return jnp.sqrt(sums)


def root_slope(roots: jax.Array) -> jax.Array:
    """That derivative, from the result."""
    return 0.5 / jnp.where(roots == 0, jnp.inf, roots)


root.defjvps(lambda change, roots, _: change * root_slope(roots))
