"""Ways to steer XLA's CPU compiler. None changes a value."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def written(tree: Any) -> Any:
    """`tree`, written to memory as it is. A loop that XLA fuses with a reshape or a gather is not vectorised."""
    return lax.optimization_barrier(tree)


def threaded(index: jax.Array) -> jax.Array:
    """A loop's `index`, through a sort: jaxlib 0.12 runs a loop on one core unless it holds such a library call."""
    return lax.platform_dependent(index, cpu=lambda i: lax.sort(jnp.stack([i, i + 1]))[0], default=lambda i: i)
