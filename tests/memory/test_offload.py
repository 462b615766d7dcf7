import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import memconv
from memconv.memory.offload import offload_block


def block(x, w, shift):
    for _ in range(3):
        x = jnp.sin(x @ w + shift)
    return x


def network(wrap):
    def loss(weights, x):
        for index, w in enumerate(weights):
            x = wrap(block)(x, w, index)
        return x.sum()

    return jax.grad(loss)


def test_gradients_are_unchanged():
    *weights, x = np.random.default_rng(0).standard_normal((3, 8, 8), np.float32) / 3
    got, want = (jax.jit(network(wrap))(weights, x) for wrap in (offload_block, lambda fn: fn))
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="the target extra runs on Linux")
def test_the_residuals_leave_the_card():
    weights, x = [jax.ShapeDtypeStruct((256, 256), jnp.float32)] * 8, jax.ShapeDtypeStruct((8192, 256), jnp.float32)
    plan = memconv.memory_report(network(offload_block), weights, x, target="h100")
    assert plan.host_temp_bytes >= 24 * x.size * 4
    assert plan.temp_bytes <= 16 * x.size * 4
