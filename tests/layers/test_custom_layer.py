import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from layers.helpers import X, compute, differences, fixed_normal, layer_class, run
from numpy.testing import assert_allclose

import memconv.linen
from memconv.nnx import CustomConv

WINDOWS = differences(X, np.zeros((3, 1, 1)))
# Not in alphabetical order, which a pytree would impose.
DECLARED = {"weights": None, "centres": fixed_normal(4), "width": (fixed_normal(5), "filter"), "power": (1.5, "scalar")}


def bump(x, weight, centre, width, power):
    return weight / (1 + width**2 + abs(x - centre) ** power)


def test_the_constructor_begins_as_conv_does(api):
    ours, theirs = (list(inspect.signature(layer_class(api, n).__init__).parameters) for n in ("CustomConv", "Conv"))
    assert ours[: len(theirs)] == theirs


def test_a_product_with_the_default_kernel_is_conv(api):
    (y, params), (expected, _) = run(api, "CustomConv", X, 3, 2, term=jnp.multiply), run(api, "Conv", X, 3, 2)
    assert sorted(params) == ["bias", "kernel"]
    assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("api", "combine", "raw"),
    [("nnx", "sum", True), ("linen", "max", True), ("linen", "sum", False), ("nnx", "min", False)],
)
def test_declared_parameters_reach_the_term_in_order(api, combine, raw):
    y, params = run(api, "CustomConv", X, 3, padding="VALID", term=bump, params=DECLARED, combine=combine, raw=raw)
    assert [params[name].shape for name in DECLARED] == [(3, 4, 6), (3, 4, 6), (6,), ()]
    expected, at_zero = (
        getattr(np, combine)(bump(x, *map(params.get, DECLARED)), (2, 3)) for x in (WINDOWS, 0 * WINDOWS)
    )
    if not raw:
        expected = expected - at_zero - 5 / 6 * (expected - at_zero).mean(-1, keepdims=True)
    assert_allclose(y, expected + params["bias"], atol=1e-5)


def test_a_scalar_parameter_has_its_gradient_and_no_metadata_of_the_kernel():
    declared = {"kernel": fixed_normal(1), "gain": (2, "scalar")}
    options = {"term": lambda x, k, gain: gain * x * k, "params": declared, "kernel_metadata": {"tag": "window"}}
    layer = CustomConv(4, 6, 3, padding="VALID", rngs=nnx.Rngs(0), **options)
    assert ("tag" in layer.kernel.get_metadata(), "tag" in layer.gain.get_metadata()) == (True, False)
    gradient = jax.jit(jax.grad(lambda layer: layer(X).sum()))(layer).gain[...]
    assert_allclose(gradient, (WINDOWS * np.asarray(layer.kernel[...])).sum(), rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": ["kernel"]}, "params must map"),
        ({"params": {"gain": (1.0, "scalar")}}, "first of params must have the kernel's shape"),
        ({"params": {"kernel": None, "gain": (1.0, "row")}}, "shape of gain must be one of"),
        ({"params": {"kernel": "zeros"}}, "kernel='zeros'"),
        ({"params": {"bias": None}}, "got 'bias'"),
        ({"params": {"strides": None}}, "got 'strides'"),
        ({"combine": "mean"}, "combine='mean'"),
        ({"combine": "max", "input_dilation": 2, "padding": 0}, "input_dilation needs combine='sum'"),
    ],
)
def test_bad_arguments_are_named(api, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: compute(api, "CustomConv", X, 3, term=jnp.multiply, **options))


def test_linen_keeps_the_order_in_a_nested_and_lifted_layer():
    params = {"weights": 2.0, "centres": 1.0}
    layer = linen.remat(memconv.linen.CustomConv)(1, 1, term=lambda x, w, c: w * (x - c), params=params)
    y, _ = jax.jit(linen.Sequential([layer]).init_with_output)(jax.random.key(0), np.full((1, 1), 5.0))
    assert y.item() == 8
