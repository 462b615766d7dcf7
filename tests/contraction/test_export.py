"""Exported programs hold plain XLA operations, and so run on any machine and without memconv."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal, training_step

import memconv

LAYERS = {
    "similarity": lambda x, t: memconv.similarity_conv(x, t, t),
    "adder": partial(memconv.adder_conv, strides=2),
    "softmin": partial(memconv.distance_conv, reduce="softmin", per_channel=True),
    "min": partial(memconv.distance_conv, reduce="min", normalize=True),
    "ragged": lambda x, t: memconv.distance_conv(x, t, reduce="mean", lengths=jnp.full(x.shape[:1], 7)),
    "custom": partial(memconv.custom_conv, jnp.add, combine="logsumexp"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_symbolic_batch(name):
    x, kernel = normal(np.random.default_rng(0), (5, 9, 2), (3, 2, 4))
    step = jax.jit(training_step(LAYERS[name], 2))
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 9, 2"), x.dtype)
    exported = jax.export.export(step, platforms=("cpu", "cuda"))(like, kernel)
    assert "custom_call" not in exported.mlir_module().replace("custom_call @shape_assertion", "")
    jax.tree.map(assert_close, jax.export.deserialize(exported.serialize()).call(x, kernel), step(x, kernel))
