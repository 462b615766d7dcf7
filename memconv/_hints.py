"""The one way in which loops outside the CPU's back end steer XLA's CPU compiler. It changes no value."""

import jax
import jax.numpy as jnp
from jax import lax


def threaded(index: jax.Array) -> jax.Array:
    """A loop's `index`, through a sort: jaxlib 0.12 runs a loop on one core unless it holds such a library call."""
    return lax.platform_dependent(index, cpu=lambda i: lax.sort(jnp.stack([i, i + 1]))[0], default=lambda i: i)
