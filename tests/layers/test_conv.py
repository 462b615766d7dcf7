import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from layers.helpers import NAMES, NORMAL, X, compute, differences, fixed_normal, layer_class, run
from numpy.testing import assert_allclose, assert_array_equal

import memconv.nnx


@pytest.mark.parametrize("name", NAMES)
def test_constructors_begin_as_conv_does(api, name):
    def arguments(name):
        found = inspect.signature(layer_class(api, name).__init__).parameters.values()
        return [(p.name, p.kind, getattr(p.default, "__qualname__", p.default)) for p in found]

    theirs = arguments("Conv")
    assert arguments(name)[: len(theirs)] == theirs


@pytest.mark.parametrize(
    ("name", "options", "formula"),
    [
        ("SimilarityConv", {}, lambda d, params: (params["kernel"] * abs(d)).sum((2, 3))),
        ("SimilarityConv", {"metric": "squared_l2"}, lambda d, params: (params["kernel"] * d**2).sum((2, 3))),
        ("DistanceConv", {}, lambda d, _: np.sqrt((d**2).sum((2, 3)))),
        ("DistanceConv", {"metric": "l1", "per_channel": True, "reduce": "min"}, lambda d, _: abs(d).sum(2).min(1)),
        ("AdderConv", {}, lambda d, _: -abs(d).sum((2, 3))),
    ],
)
def test_raw_values_with_the_default_padding_and_bias(api, name, options, formula):
    y, params = run(api, name, X, 3, raw=True, **options)
    d = differences(np.pad(X, ((0, 0), (1, 1), (0, 0))), params.get("templates", params["kernel"]))
    assert_allclose(y, formula(d, params) + params["bias"], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "args", "options"),
    [
        ((9, 4), (3, 2), {"padding": "CAUSAL", "use_bias": False}),
        ((1, 2, 5, 6, 4), ([3, 2], [2, 1]), {"padding": "CIRCULAR", "feature_group_count": 2}),
        ((2, 4, 3, 4), ((2, 2), None), {"padding": [(1, 2), 0], "input_dilation": (2, 3), "kernel_dilation": 2}),
        ((2, 9, 4), (3,), {"mask": np.tril(np.ones((3, 4, 6), bool)), "precision": "highest"}),
    ],
)
def test_with_templates_of_0_a_similarity_is_conv_on_positive_inputs(api, shape, args, options):
    x = np.random.default_rng(0).uniform(0, 1, shape).astype(np.float32)
    y, _ = run(api, "SimilarityConv", x, *args, templates_init=nnx.initializers.zeros, **options)
    assert_allclose(y, run(api, "Conv", x, *args, **options)[0], atol=1e-5)


def test_a_seed_gives_the_bias_that_it_gives_conv_and_a_wider_kernel(api):
    ours, theirs = (
        jax.jit(lambda name=name: compute(api, name, X, 3, bias_init=NORMAL)[1])()
        for name in ("SimilarityConv", "Conv")
    )
    assert_array_equal(ours["bias"], theirs["bias"])
    assert_allclose(ours["kernel"], np.sqrt(3) * theirs["kernel"], rtol=1e-5)


def test_default_templates_learn_between_a_relu_and_a_batch_norm():
    rng = np.random.default_rng(0)
    x, target = np.maximum(rng.normal(size=(4, 9, 4)), 0), rng.normal(size=(4, 9, 6))

    @nnx.jit
    def gradient(layer):
        return nnx.grad(lambda layer: (jax.nn.standardize(layer(x), (0, 1)) * target).sum())(layer).templates[...]

    zeros = memconv.nnx.SimilarityConv(4, 6, 3, templates_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    assert np.abs(gradient(zeros)).max() < 1e-4
    assert (np.abs(gradient(memconv.nnx.SimilarityConv(4, 6, 3, rngs=nnx.Rngs(0)))) > 1e-2).mean() > 1 / 3


def test_distance_takes_lengths_with_each_call(api):
    x, lengths = X.copy(), np.array([9, 5])
    x[1, 5:] = np.nan
    options = {"padding": "VALID", "reduce": "softmin", "temperature": 0.5, "normalize": True}
    y, params = run(api, "DistanceConv", x, 3, use_bias=False, call={"lengths": lengths}, **options)
    assert_allclose(y[1], memconv.distance_conv(x[1, :5], params["kernel"], **options), rtol=1e-5)


def test_a_temperature_can_be_a_parameter():
    options = {"reduce": "softmin", "padding": "VALID", "kernel_init": fixed_normal(1)}
    layer = memconv.nnx.DistanceConv(4, 6, 3, temperature=nnx.Param(jnp.array(1.0)), rngs=nnx.Rngs(0), **options)
    gradient = nnx.jit(nnx.grad(lambda layer: layer(X).sum()))(layer).temperature[...]
    d = np.sqrt((differences(X, np.asarray(layer.kernel[...])) ** 2).sum((2, 3)))
    weights = np.exp(-d) / np.exp(-d).sum(1, keepdims=True)
    assert_allclose(gradient, (weights * (d - (weights * d).sum(1, keepdims=True)) ** 2).sum(), rtol=1e-4)


def test_adder_scales_its_gradient_by_eta():
    layer = memconv.nnx.AdderConv(4, 6, 3, eta=0.5, rngs=nnx.Rngs(0))
    gradient = nnx.jit(nnx.grad(lambda layer: layer(X).sum()))(layer).kernel[...]
    assert_allclose(np.linalg.norm(gradient), 0.5 * np.sqrt(gradient.size), rtol=1e-5)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("x_dtype", "options"),
    [
        (np.uint8, {}),
        (jnp.bfloat16, {}),
        (jnp.float32, {"dtype": jnp.bfloat16}),
        (jnp.float16, {"param_dtype": jnp.float16}),
    ],
)
def test_types_are_those_of_conv(api, name, x_dtype, options):
    def types(name):
        y, params = jax.eval_shape(lambda x: compute(api, name, x, 3, **options), X.astype(x_dtype))
        return y.dtype, {param.dtype for param in params.values()}

    assert types(name) == types("Conv")


def test_preferred_element_type_keeps_the_digits_of_the_sum():
    types = {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32}
    y, params = run("nnx", "AdderConv", X, 3, padding=0, raw=True, **types)
    x, kernel, bias = (a.astype(jnp.bfloat16).astype(np.float64) for a in (X, params["kernel"], params["bias"]))
    assert y.dtype == np.float32
    assert_allclose(y, bias - abs(differences(x, kernel)).sum((2, 3)), rtol=1e-6)


def test_out_sharding():
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), (AxisType.Explicit,))):
        y, _ = jax.eval_shape(lambda: compute("nnx", "AdderConv", X, 3, call={"out_sharding": P("batch")}))
    assert y.sharding.spec == P("batch", None, None)


def test_metadata_reaches_the_parameters():
    metadata = {"kernel_metadata": {"tag": "weight"}, "bias_metadata": {"tag": "bias"}}
    layer = memconv.nnx.SimilarityConv(4, 6, 3, rngs=nnx.Rngs(0), **metadata)
    assert (layer.kernel.tag, layer.templates.tag, layer.bias.tag) == ("weight", "weight", "bias")


def test_layers_made_alike_have_one_structure():
    first, second = (
        nnx.graphdef(memconv.nnx.DistanceConv(4, 6, [3], strides, kernel_init=fixed_normal(seed), rngs=nnx.Rngs(0)))
        for seed, strides in enumerate([[2], np.array([2])])
    )
    assert len({first, second}) == 1


@pytest.mark.parametrize(
    ("name", "x", "options", "message"),
    [
        ("DistanceConv", X, {"mask": np.ones((3, 4, 6))}, "DistanceConv takes no mask"),
        ("AdderConv", X, {"mask": np.ones((3, 4, 6))}, "AdderConv takes no mask"),
        ("SimilarityConv", X, {"mask": np.ones((3, 1, 1))}, r"mask.shape=\(3, 1, 1\)"),
        ("SimilarityConv", X, {"metric": "l3"}, "metric='l3'"),
        ("SimilarityConv", X[None], {"strides": (2, 2)}, r"strides=\(2, 2\).*kernel_size=\(3, 3\)"),
        ("AdderConv", X, {"input_dilation": 2}, "input_dilation=2 needs padding as numbers"),
        ("AdderConv", X, {"input_dilation": 0}, "input_dilation=0"),
        ("AdderConv", X, {"feature_group_count": 4}, "feature_group_count=4"),
        ("AdderConv", X, {"raw": False, "eta": 0.1}, "no centred form with eta=0.1"),
        ("DistanceConv", X, {"raw": False, "reduce": "min"}, "no centred form with reduce='min'"),
        ("DistanceConv", X, {"metric": "l3"}, "metric='l3'"),
        ("DistanceConv", X, {"call": {"lengths": [9, 9]}}, "lengths needs a reduction"),
        ("AdderConv", X, {"padding": "FULL"}, "padding='FULL'"),
        ("AdderConv", X, {"precision": "exact"}, "(?s)Precision.*exact"),
        ("AdderConv", X, {"conv_general_dilated": print}, "conv_general_dilated=<built-in"),
        ("AdderConv", X[0, 0], {}, r"inputs.shape=\(4,\)"),
        (
            "DistanceConv",
            X,
            {"input_dilation": 2, "padding": 0, "raw": True, "call": {"lengths": [9, 9]}},
            "input_dilation=2",
        ),
        *((name, X, {"implementation": "fast"}, "implementation='fast'") for name in NAMES),
    ],
)
def test_bad_arguments_are_named(api, name, x, options, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: compute(api, name, x, 3, **options))


def test_arguments_of_one_api_alone_are_checked():
    with pytest.raises(ValueError, match=r"in_features=4.*\(2, 9, 3\)"):
        run("nnx", "AdderConv", X[..., :3], 3)
    with pytest.raises(ValueError, match="conv_general_dilated_cls="):
        run("linen", "AdderConv", X, 3, conv_general_dilated_cls=object)
