"""Twelve layers that each store a quarter of a symmetric 2048×2048 matrix as U, and multiply by W = U[B].

Usage: python examples/tied_weights.py [h100|a100]
"""

import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

import memconv
from memconv.symmetry import Indexed, Mirror

SIDE, LAYERS, BATCH = 2048, 12, 32
HALF = SIDE // 2


def plain(x: Array, free: Array, index: Array) -> Array:
    return x @ free[index]


def indexed(x: Array, free: Array, index: Array) -> Array:
    return memconv.symmetric_dense(x, free, Indexed(index, free.size), SIDE)


def mirrored(x: Array, free: Array, index: Array) -> Array:
    return memconv.symmetric_dense(x, free, Mirror((0, 1)), SIDE)


FORMS = [
    ("Before: x @ U[B]", plain, (HALF * HALF,)),
    ("After: Indexed, for any table B", indexed, (HALF * HALF,)),
    ("After: Mirror, which needs no table", mirrored, (HALF, HALF)),
]

target = sys.argv[1] if sys.argv[1:] else None
index = jax.ShapeDtypeStruct((SIDE, SIDE), jnp.int32)
x = jax.ShapeDtypeStruct((BATCH, SIDE), jnp.float32)

for title, layer, shape in FORMS:

    def loss(weights: list[Array], index: Array, x: Array, layer: Callable[..., Array] = layer) -> Array:
        for free in weights:
            x = jnp.tanh(layer(x, free, index))
        return x.sum()

    weights = [jax.ShapeDtypeStruct(shape, jnp.float32)] * LAYERS
    kept = memconv.saved_residuals(loss, weights, index, x, target=target)
    print(title, kept.summary(), sep="\n", end="\n\n")
