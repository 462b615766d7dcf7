"""A sharded batch stays sharded, and shared arguments get the sum of the devices' gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import assert_close, normal
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import memconv

pytestmark = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
WAYS = ["auto", "explicit", "abstract", "arguments", "shard_map"]


def sharded_gradients(way, fn, x, *kernels):
    """The sum of `fn` and its gradients, with x's batch on two devices. Checks that nothing is gathered."""
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit if way == "explicit" else AxisType.Auto,))
    x, kernels = jax.device_put(x, NamedSharding(mesh, P("data"))), jax.device_put(kernels, NamedSharding(mesh, P()))
    if way == "shard_map":
        fn = jax.shard_map(fn, in_specs=(P("data"), *[P()] * len(kernels)), out_specs=P("data"))
    step = jax.jit(jax.value_and_grad(lambda *args: fn(*args).sum(), range(1 + len(kernels))))
    context = {"abstract": mesh.abstract_mesh, "arguments": jax.sharding.get_abstract_mesh()}.get(way)
    with jax.set_mesh(mesh) if context is None else jax.sharding.use_abstract_mesh(context):
        compiled = step.lower(x, *kernels).compile()
    value, gradients = compiled(x, *kernels)
    assert "all-gather" not in compiled.as_text()
    assert gradients[0].sharding.is_equivalent_to(x.sharding, x.ndim)
    return value, *gradients


@pytest.mark.parametrize("way", WAYS)
def test_two_series_on_two_devices(implementation, way):
    fn = partial(memconv.distance_conv, metric="squared_l2", implementation=implementation)
    value, dx, dk = sharded_gradients(way, fn, np.float32([[[1]], [[3]]]), np.zeros((1, 1, 1), np.float32))
    assert (value.item(), np.ravel(dx).tolist(), dk.item()) == (10, [2, 6], -8)


@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("similarity", {"strides": 2}),
        ("adder", {}),
        ("distance", {"reduce": "min"}),
        ("distance", {"reduce": "softmin", "normalize": True}),
    ],
)
def test_every_layer(way, name, options):
    args = normal(np.random.default_rng(0), (4, 3, 12, 8), *[(3, 8, 3)] * (1 + (name == "similarity")))
    y, pullback = getattr(oracle, name)(*args, **options)
    results = sharded_gradients(way, partial(getattr(memconv, f"{name}_conv"), **options), *args)
    for got, want in zip(results, (y.sum(), *pullback(np.ones_like(y))), strict=True):
        assert_close(got, want)


def test_a_batch_that_the_mesh_does_not_divide():
    x, kernel = normal(np.random.default_rng(0), (3, 6, 2), (2, 2, 2))
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Auto,))):
        y = memconv.distance_conv(jnp.asarray(x), kernel, reduce="mean", lengths=np.array([6, 6, 6]))
    assert_close(y, oracle.distance(x, kernel, reduce="mean")[0])


@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map"])
def test_a_custom_term_that_closes_over_a_learned_scalar(way):
    def layer(x, t, gain):
        return memconv.custom_conv(lambda x, t: jnp.tanh(jnp.exp(gain) * x - t), x, t, combine="logsumexp")

    args = normal(np.random.default_rng(0), (4, 6, 2), (3, 2, 3), ())
    value, gradients = jax.jit(jax.value_and_grad(lambda *args: layer(*args).sum(), range(3)))(*args)
    jax.tree.map(assert_close, sharded_gradients(way, layer, *args), (value, *gradients))
