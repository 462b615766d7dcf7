"""The layers' default form, and how it is kept apart from the raw one."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from layers.helpers import NAMES, X, differences, fixed_normal, layer_class, run
from numpy.testing import assert_allclose

import memconv
import memconv.linen
from memconv.initializers import from_data

KEY = jax.random.key(0)
PADDED = np.pad(X, ((0, 0), (1, 1), (0, 0)))
NORMS = {"l1": lambda d: abs(d).sum((2, 3)), "squared_l2": lambda d: (d**2).sum((2, 3))}
NORMS["l2"] = lambda d: np.sqrt(NORMS["squared_l2"](d))


def made(name, *sizes, **options):
    options = {"kernel_init": fixed_normal(1)} | options
    if name == "SimilarityConv":
        options["templates_init"] = fixed_normal(3)
    return layer_class("nnx", name)(*sizes or (4, 6, 3), rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize(("metric", "phi"), [("l1", abs), ("squared_l2", lambda d: d**2 / 2)])
def test_a_similarity_is_its_sum_less_that_of_zeros(api, metric, phi):
    y, params = run(api, "SimilarityConv", X, 3, metric=metric)
    templates = params["templates"][..., 0]
    terms = params["kernel"] * (phi(differences(PADDED, templates)) - phi(templates))
    assert_allclose(y, terms.sum((2, 3)) + params["bias"], atol=2e-5)


@pytest.mark.parametrize(
    ("api", "name", "metric", "groups"),
    [
        ("nnx", "DistanceConv", "l2", 1),
        ("linen", "DistanceConv", "l1", 2),
        ("nnx", "DistanceConv", "squared_l2", 2),
        ("linen", "AdderConv", "l1", 1),
    ],
)
def test_distances_follow_the_documented_formula(api, name, metric, groups):
    y, params = run(api, name, X, 3, feature_group_count=groups, **({"metric": metric} if "Dist" in name else {}))
    n, m, expected = 12 // groups, 6 // groups, []
    gain = {"l2": 2, "l1": 2 / np.sqrt(n), "squared_l2": 0.5 / np.sqrt(n)}[metric]
    filters = np.sqrt(n) * params["kernel"][..., 0]
    for x, own in zip(np.split(PADDED, groups, -1), np.split(filters, groups, -1), strict=True):
        s = gain * (NORMS[metric](differences(0 * x, own)) - NORMS[metric](differences(x, own)))
        expected.append(s - (1 - 1 / m) * s.mean(-1, keepdims=True))
    assert_allclose(y, np.concatenate(expected, -1) + params["bias"], atol=5e-5)


def test_a_depthwise_adder_has_the_kernel_gradient_of_a_convolution():
    """AdderNet's `Σ (x − filter)·g`, less the same for zeros, is `Σ x·g`."""
    g = np.random.default_rng(0).normal(size=X.shape)
    layer = made("AdderConv", 4, 4, 3, feature_group_count=4)
    gradient = jax.jit(jax.grad(lambda layer: (layer(X) * g).sum()))(layer).kernel[...]
    windows = differences(PADDED, np.zeros((3, 1, 1)))[..., 0]
    assert_allclose(gradient[:, 0, :, 0], 2 * np.einsum("bpkc,bpc->kc", windows, g), atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_512_channels_have_the_scale_of_conv_and_keep_their_digits_in_bfloat16(name):
    x = np.maximum(np.random.default_rng(0).normal(size=(16, 9, 512)), 0).astype(np.float32)

    def output(dtype):
        return layer_class("nnx", name)(512, 64, 9, padding="VALID", dtype=dtype, rngs=nnx.Rngs(0))(x)

    exact, rounded = (np.asarray(y, np.float64) for y in jax.jit(lambda: (output(None), output(jnp.bfloat16)))())
    spread = exact.std(0).mean()
    assert 0.5 < spread < 2  # Conv's is 0.58.
    assert abs(exact.mean()) < spread
    assert (rounded - exact).std() < 0.02 * spread


@pytest.mark.parametrize("name", ["SimilarityConv", "AdderConv"])
def test_the_backward_pass_keeps_the_arguments_alone(name):
    kept = memconv.saved_residuals(lambda layer, x: layer(x), made(name, use_bias=False), X)
    assert kept.activation_bytes == 0


def test_filters_from_data_keep_their_units():
    series = jnp.array([0.0, 3.0, 0.0, 3.0, 0.0])[:, None]
    distance, adder = (made(name, 1, 2, 2, padding="VALID", kernel_init=from_data(series)) for name in NAMES[1:])
    assert_allclose(distance(series).min(-1), 0)
    assert_allclose(np.sort(np.sqrt(2) * adder.kernel[...].ravel()), [0, 0, 3, 3], rtol=1e-6)


def by_update(layer, saved, _):
    nnx.update(layer, nnx.state(saved))


def by_pure_dict(layer, saved, _):
    state = nnx.state(layer)
    nnx.replace_by_pure_dict(state, nnx.to_pure_dict(nnx.state(saved)))
    nnx.update(layer, state)


def by_msgpack(layer, saved, _):
    target, source = (nnx.to_pure_dict(nnx.state(module)) for module in (layer, saved))
    nnx.update(layer, flax.serialization.from_bytes(target, flax.serialization.to_bytes(source)))


def by_orbax(layer, saved, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", nnx.to_pure_dict(nnx.state(saved)))
        checkpointer.wait_until_finished()
        nnx.update(layer, checkpointer.restore(folder / "saved"))


@pytest.mark.parametrize("load", [by_update, by_pure_dict, by_msgpack, by_orbax])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("raw", [True, False])
def test_parameters_of_one_form_never_run_in_the_other(name, load, raw, tmp_path):
    layer = made(name, use_bias=False, raw=not raw)
    load(layer, made(name, use_bias=False, raw=raw), tmp_path)
    with pytest.raises(ValueError, match=f"other outputs.*with raw={raw}"):
        layer(X)


@pytest.mark.parametrize("name", NAMES)
def test_linen_refuses_raw_parameters(name):
    layer = layer_class("linen", name)
    saved = jax.tree.map(lambda a: np.ones(a.shape), jax.eval_shape(layer(6, 3, raw=True).init, KEY, X))
    with pytest.raises(ValueError, match="with raw=True"):
        layer(6, 3).apply(saved, X)


@pytest.mark.parametrize(("groups", "size"), [(2, 3), (4, 1)])
def test_l2_derivatives_are_those_of_the_formula(groups, size):
    def formula(x, kernel):
        filters = np.sqrt(size * 4 // groups) * kernel[..., 0]
        s = 2 * jnp.linalg.norm(filters.reshape(-1, 4), axis=0)[None, None]
        s -= 2 * memconv.distance_conv(x, filters, feature_group_count=groups, implementation="reference")
        s = s.reshape(2, -1, groups, 4 // groups)
        return (s - (1 - groups / 4) * s.mean(-1, keepdims=True)).reshape(2, -1, 4)

    def layer(x, kernel):
        module = memconv.linen.DistanceConv(4, size, padding="VALID", feature_group_count=groups, use_bias=False)
        return module.apply({"params": {"kernel": kernel}}, x)

    def derivatives(fn, *args):
        return jax.jvp(jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1)), args, args)

    args = X, fixed_normal(1)(None, (size, 4 // groups, 4, 1), np.float32)
    got, want = (jax.tree.leaves(jax.jit(derivatives, static_argnums=0)(fn, *args)) for fn in (layer, formula))
    for a, b in zip(got, want, strict=True):
        assert_allclose(a, b, atol=2e-3 * np.abs(b).max())


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_l2_slope_stays_bounded_at_a_match(dtype):
    layer = made("DistanceConv", 1, 1, 1, kernel_init=nnx.initializers.constant(3.0), dtype=dtype)
    x = jnp.array([3, 3 + 2**-6, 3 - 2**-6, 4], dtype)[:, None]
    slopes = jax.jit(jax.grad(lambda x: layer(x).sum()))(x).ravel().astype(float)
    assert (slopes[0], slopes[3]) == (0, -2)
    assert -2.001 <= slopes[1] < 0 < slopes[2] <= 2.001


def test_a_network_plans_the_memory_of_its_raw_form():
    def planned(raw):
        def network():
            pairs = [(made(name, 32, 32, 3, raw=raw), nnx.BatchNorm(32, rngs=nnx.Rngs(0))) for name in NAMES]
            return nnx.Sequential(*(layer for pair in pairs for layer in (*pair, nnx.relu)))

        step = jax.jit(jax.grad(lambda model, x: (model(x) ** 2).sum()))
        x = jax.ShapeDtypeStruct((128, 1024, 32), np.float32)
        return step.lower(nnx.eval_shape(network), x).compile().memory_analysis().temp_size_in_bytes

    assert planned(raw=False) <= 1.05 * planned(raw=True)


def test_a_gpu_holds_one_layers_gradient_twice_at_most():
    def planned(raw):
        def network():
            return nnx.Sequential(*(made("AdderConv", 512, 512, (3, 3), raw=raw) for _ in range(4)))

        step = jax.grad(lambda model, x: (model(x) ** 2).sum())
        x = jax.ShapeDtypeStruct((32, 4, 4, 512), np.float32)
        return memconv.memory_report(step, nnx.eval_shape(network), x, target="h100").temp_bytes

    assert planned(raw=False) - planned(raw=True) < 1.2 * 4 * 9 * 512**2
