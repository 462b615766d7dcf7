"""The sum of 30 terms w[i]·(M·x), for a fixed 1024×1024 M and a batch of 10.

Usage: python examples/weighted_loop.py [h100|a100]
"""

import sys

import jax
import jax.numpy as jnp
from jax import Array

import memconv

target = sys.argv[1] if sys.argv[1:] else None
weights = jax.ShapeDtypeStruct((30,), jnp.float32)
x = jax.ShapeDtypeStruct((10, 1024, 1024), jnp.float32)
fixed = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)


def term(weight: Array, x: Array, fixed: Array) -> Array:
    return weight * (fixed * x)


def python_loop(weights: Array, x: Array, fixed: Array) -> Array:
    return jnp.square(sum(term(weight, x, fixed) for weight in weights)).sum()


def accumulated(weights: Array, x: Array, fixed: Array) -> Array:
    return jnp.square(memconv.accumulate(term, weights, x, fixed)).sum()


FORMS = {
    "Before: a Python loop. Without jit each term keeps a copy; under jit XLA merges them": python_loop,
    "After: accumulate, the same with or without jit and for any number of terms": accumulated,
}
for title, loss in FORMS.items():
    kept = memconv.saved_residuals(loss, weights, x, fixed, argnums=(0, 1), target=target)
    print(title, kept.summary(), sep="\n", end="\n\n")
