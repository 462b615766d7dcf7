"""The layers under JAX's transformations. Higher derivatives are compared with those of the plain formula."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import assert_close, normal

import memconv

SHAPES = (2, 5, 2), (2, 2, 3), (2, 2, 3)
LAYERS = {
    "l1": memconv.similarity_conv,
    "squared": partial(memconv.similarity_conv, metric="squared_l2", strides=2),
    "adder": lambda x, t, w, **options: memconv.adder_conv(x, t * w, eta=None, **options),
    "l2": lambda x, t, w, **options: memconv.distance_conv(x, t * w, **options),
    "softmin": lambda x, t, w, **options: memconv.distance_conv(x, t * w, reduce="softmin", **options),
}


def gradient(layer, **options):
    return jax.grad(lambda *args: jnp.sin(layer(*args, **options)).sum(), (0, 1, 2))


def assert_trees_close(got, want, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(a, b, tolerance)


def oracle_gradient(*args):
    y, pullback = oracle.similarity(*args)
    return pullback(np.cos(y))


@pytest.mark.parametrize("axes", [(1, None, None), (None, 0, None), (0, 2, 3)])
def test_vmap(fused, axes):
    rng = np.random.default_rng(0)
    members = [normal(rng, *SHAPES) for _ in range(2)]
    members[1] = [first if axis is None else own for first, own, axis in zip(*members, axes, strict=True)]
    args = [a if axis is None else np.stack([a, b], axis) for a, b, axis in zip(*members, axes, strict=True)]
    got = jax.jit(jax.vmap(gradient(memconv.similarity_conv, implementation=fused), axes))(*args)
    assert_trees_close(got, [np.stack(pair) for pair in zip(*(oracle_gradient(*m) for m in members), strict=True)])


def test_scan_and_checkpoint(fused):
    def network(implementation, x, templates, weights):
        @jax.checkpoint
        def block(x, parameters):
            return jnp.tanh(memconv.similarity_conv(x, *parameters, implementation=implementation)), None

        return jax.lax.scan(block, x, (templates, weights))[0]

    args = normal(np.random.default_rng(0), (2, 5, 2), (2, 2, 2, 2), (2, 2, 2, 2))
    assert_trees_close(*(jax.jit(gradient(partial(network, name)))(*args) for name in (fused, "reference")))


@pytest.mark.parametrize("name", LAYERS)
def test_gradient_of_a_gradient(fused, name):
    def penalty(implementation, *args):
        return sum((g * g).sum() for g in gradient(LAYERS[name], implementation=implementation)(*args))

    if fused == "pallas" and name != "l1" and jax.default_backend() != "gpu":
        pytest.skip("slow in interpret mode, and the kernels are the same")
    args = normal(np.random.default_rng(1), *SHAPES)
    got, want = (jax.jit(jax.grad(partial(penalty, i), (0, 1, 2)))(*args) for i in (fused, "reference"))
    assert_trees_close(got, want, 1e-4)


@pytest.mark.parametrize("name", ["squared", "l2", "softmin"])
def test_hessian(name):
    x, t, w = normal(np.random.default_rng(2), *SHAPES)
    got, want = (
        jax.jit(jax.hessian(lambda t, i=i: jnp.sin(LAYERS[name](x, t, w, implementation=i)).sum()))(t)
        for i in ("auto", "reference")
    )
    assert_close(got, want)


@pytest.mark.parametrize("name", LAYERS)
def test_forward_mode(name):
    args, tangents = (tuple(normal(np.random.default_rng(seed), *SHAPES)) for seed in (0, 1))
    _, got = jax.jit(partial(jax.jvp, lambda *a: jnp.sin(LAYERS[name](*a)).sum()))(args, tangents)
    assert_close(got, sum(map(np.vdot, jax.jit(gradient(LAYERS[name]))(*args), tangents)))


@pytest.mark.parametrize("argnum", [0, 2])
def test_one_gradient_alone(argnum):
    args = normal(np.random.default_rng(0), *SHAPES)
    fn = jax.jit(jax.grad(lambda *a: jnp.sin(memconv.similarity_conv(*a)).sum(), argnum))
    assert_close(fn(*args), oracle_gradient(*args)[argnum])
    assert str(jax.make_jaxpr(fn)(*args)).count("windowed_sum") == 2


def test_without_jit():
    args = normal(np.random.default_rng(0), *SHAPES)
    with jax.disable_jit():
        assert_trees_close(gradient(memconv.similarity_conv)(*args), oracle_gradient(*args))


def test_temperature_has_a_gradient(implementation):
    x, kernel = normal(np.random.default_rng(0), (2, 40, 2), (3, 2, 2))
    fn = partial(memconv.distance_conv, x, kernel, reduce="softmin", implementation=implementation)
    above, below = (oracle.distance(x, kernel, reduce="softmin", temperature=0.5 + h)[0].sum() for h in (1e-6, -1e-6))
    assert_close(jax.jit(jax.grad(lambda t: fn(temperature=t).sum()))(0.5), (above - below) / 2e-6)


def test_the_backward_pass_keeps_the_arguments_and_nothing_else(fused):
    args = [jnp.asarray(a) for a in normal(np.random.default_rng(0), *SHAPES)]
    kept = memconv.saved_residuals(partial(memconv.similarity_conv, implementation=fused), *args)
    assert (kept.total_bytes, kept.activation_bytes) == (sum(a.nbytes for a in args), 0)


def test_the_temperature_of_an_empty_batch_has_no_gradient():
    def loss(t):
        return memconv.distance_conv(jnp.ones((0, 5, 2)), jnp.ones((2, 2, 3)), reduce="softmin", temperature=t).sum()

    assert jax.jit(jax.grad(loss))(0.5) == 0
