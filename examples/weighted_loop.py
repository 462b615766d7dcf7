"""The sum of 30 terms sin(w[i]·M·x) or w[i]·(M·x), for a fixed 1024×1024 M and a batch of 10.

Usage: python examples/weighted_loop.py [h100|a100]
"""

import functools
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

import memconv

target = sys.argv[1] if sys.argv[1:] else None
weights = jax.ShapeDtypeStruct((30,), jnp.float32)
x = jax.ShapeDtypeStruct((10, 1024, 1024), jnp.float32)
fixed = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)


TERMS = {
    "sin(w·M·x)": lambda weight, x, fixed: jnp.sin(weight * fixed * x),
    "w·(M·x), whose copies of M·x XLA merges under jit": lambda weight, x, fixed: weight * (fixed * x),
}


def python_loop(term: Callable[..., Array], weights: Array, x: Array, fixed: Array) -> Array:
    return jnp.square(sum(term(weight, x, fixed) for weight in weights)).sum()


def accumulated(term: Callable[..., Array], weights: Array, x: Array, fixed: Array) -> Array:
    return jnp.square(memconv.accumulate(term, weights, x, fixed)).sum()


for formula, term in TERMS.items():
    for title, loss in {"Before: a Python loop": python_loop, "After: accumulate": accumulated}.items():
        kept = memconv.saved_residuals(functools.partial(loss, term), weights, x, fixed, argnums=(0, 1), target=target)
        print(f"{title} of {formula}", kept.summary(), sep="\n", end="\n\n")
