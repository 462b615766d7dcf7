import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import memconv
from memconv import compress_residuals
from memconv.memory._packing import Packing

TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "int8": 3e-2}
formats = pytest.mark.parametrize("dtype", TOLERANCES)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def error(got, want):
    got, want = (np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]) for tree in (got, want))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def chain(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return x.sum()


WEIGHTS = [normal(64, 64, seed=seed) / 8 for seed in range(6)]


def chain_gradients_by_hand(weights, x):
    activations, gradients = [x.astype(np.float64)], []
    for w in weights:
        activations.append(np.tanh(activations[-1] @ w))
    cotangent = 1.0
    for index in reversed(range(len(weights))):
        cotangent = cotangent * (1 - activations[index + 1] ** 2)
        gradients.insert(0, activations[index].T @ cotangent)
        cotangent = cotangent @ weights[index].T
    return gradients, cotangent


@pytest.mark.parametrize(("dtype", "saving"), [("bfloat16", 1.9), ("float16", 1.9), (jnp.int8, 3)])
def test_six_tanh_layers(dtype, saving):
    x, compressed = normal(1024, 64), compress_residuals(chain, dtype)
    before, after = (memconv.saved_residuals(fn, WEIGHTS, x).total_bytes for fn in (chain, compressed))
    assert before / after >= saving
    value, gradients = jax.jit(jax.value_and_grad(compressed, (0, 1)))(WEIGHTS, x)
    np.testing.assert_allclose(value, jax.jit(chain)(WEIGHTS, x), rtol=1e-5)
    assert error(gradients, chain_gradients_by_hand(WEIGHTS, x)) < TOLERANCES[jnp.dtype(dtype).name]


@pytest.mark.parametrize("target", [None, "h100"] if sys.platform == "linux" else [None])
@pytest.mark.parametrize(("dtype", "saving"), [("bfloat16", 1.3), ("int8", 1.7)])
def test_the_plan_shrinks_too(target, dtype, saving):
    args = [jax.ShapeDtypeStruct((512, 512), jnp.float32)] * 12, jax.ShapeDtypeStruct((8192, 512), jnp.float32)
    plain, compressed = (
        memconv.memory_report(jax.grad(fn), *args, target=target) for fn in (chain, compress_residuals(chain, dtype))
    )
    assert plain.temp_bytes / compressed.temp_bytes >= saving


@formats
def test_the_value_is_unchanged_and_eager_gradients_work(dtype):
    x = normal(8, 64)
    compressed = compress_residuals(lambda x, *, power: {"y": jnp.sin(x) ** power, "note": "text"}, dtype)
    assert compressed(x, power=2)["note"] == "text"
    y, pullback = jax.vjp(lambda x: compressed(x, power=2)["y"], x)
    np.testing.assert_array_equal(y, jnp.sin(x) ** 2)
    assert error(pullback(np.ones_like(x)), np.sin(2 * x)) < TOLERANCES[dtype]


@formats
def test_arguments_integers_and_masks_are_left_alone(dtype):
    def fn(x, w, index):
        return jnp.where(x > 0, x, 0)[index + 1].sum() + (x.T @ w).sum()

    args = normal(300, 64), normal(300, 64, seed=1), np.arange(299)
    compressed = compress_residuals(fn, dtype)
    assert {str(row.dtype) for row in memconv.saved_residuals(compressed, *args)} == {"float32", "int32", "bool"}
    assert error(*(jax.jit(jax.grad(f, (0, 1)))(*args) for f in (compressed, fn))) < 1e-6


def residual_after(dtype, values):
    """The gradient of Σ w·a in w is the kept activation a itself."""
    product = compress_residuals(lambda w, x: (w * jnp.maximum(x, x)).sum(), dtype)
    return np.asarray(jax.jit(jax.grad(product))(np.ones_like(values), values))


@formats
def test_large_small_and_special_values(dtype):
    scales = np.float32([[1e-30], [1], [1e6], [1e30], [np.finfo(np.float32).max], [0], [1]])
    values = np.linspace(-1, 1, 64, dtype=np.float32) * scales
    values[-1, :3] = np.nan, np.inf, -np.inf
    got = residual_after(dtype, values)
    np.testing.assert_array_equal(got[-1, :3], values[-1, :3])
    finite = np.isfinite(values)
    assert (np.abs(got[finite] - values[finite]) <= np.broadcast_to(scales, values.shape)[finite] / 200).all()


@formats
def test_float64_beyond_the_range_of_float32(dtype):
    with jax.enable_x64():
        values = np.linspace(1, 2, 64) * 1e200
        np.testing.assert_allclose(residual_after(dtype, values), values, rtol=1e-2)


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from([1, 3, 31, 130, 257]), min_size=1, max_size=2),
    st.sampled_from(list(TOLERANCES)),
    st.integers(-20, 20),
)
def test_packing_any_shape(shape, dtype, exponent):
    x = normal(2, *shape) * np.float32(10.0**exponent)
    packing = Packing(jax.typeof(x), dtype)
    back, packed = jax.jit(lambda x: (packing.unpack(packing.pack(x)), packing.pack(x)))(x)
    assert np.abs(back - x).max() <= np.abs(x).max() / 250
    assert sum(part.nbytes for part in packed) <= x.size * (np.dtype(packed[0].dtype).itemsize + 0.3) + 8


@formats
@pytest.mark.parametrize("looped", [False, True])
def test_a_small_divisor_is_not_rounded_to_zero(dtype, looped):
    def row(x):
        return jnp.log(jnp.maximum(x, 0)).sum()

    fn = (lambda x: jax.lax.map(row, x).sum()) if looped else row
    x = np.tile(np.logspace(-20, 0, 64, dtype=np.float32), (2, 1))
    np.testing.assert_allclose(jax.jit(jax.grad(compress_residuals(fn, dtype)))(x), 1 / x, rtol=1e-2)


def test_an_unused_result_adds_no_nan():
    compressed = compress_residuals(lambda x: (jnp.sin(x).sum(), jnp.sqrt(x)), "int8")
    np.testing.assert_allclose(jax.jit(jax.grad(compressed, has_aux=True))(np.zeros(64))[0], 1, rtol=1e-6)


def layer(x, w):
    return jax.nn.gelu(jnp.sin(x) @ w)


USES = {
    "vmap": lambda wrap, x, w: jax.vmap(wrap(layer), (0, None))(x, w),
    "scan body": lambda wrap, x, w: jax.lax.scan(lambda x, w: (wrap(layer)(x, w), None), x, jnp.stack([w, w.T]))[0],
    "around scan": lambda wrap, x, w: wrap(lambda x: jax.lax.fori_loop(0, 2, lambda _, x: layer(x, w), x))(x),
    "closure": lambda wrap, x, w: wrap(lambda: layer(x, w))(),
    "nested": lambda wrap, x, w: wrap(lambda x: layer(wrap(layer)(x, w), w))(x),
    "jit": lambda wrap, x, w: jax.jit(wrap(jax.jit(layer)))(x, w),
    "in checkpoint": lambda wrap, x, w: jax.checkpoint(wrap(layer))(x, w),
    "around checkpoint": lambda wrap, x, w: wrap(lambda x: jax.checkpoint(layer)(layer(x, w), w))(x),
    "identity": lambda wrap, x, w: wrap(lambda x, w: x)(x, w),
    "empty": lambda wrap, x, w: wrap(layer)(x[:0], w).sum() + x,
    "bfloat16": lambda wrap, x, w: wrap(layer)(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)).astype(x.dtype),
    "complex": lambda wrap, x, w: wrap(lambda x: jnp.abs(jnp.fft.fft(x @ w)))(x),
    "random": lambda wrap, x, w: wrap(lambda key: jax.random.normal(key, x.shape) * layer(x, w))(jax.random.key(0)),
}


@pytest.mark.parametrize("use", USES)
def test_with_other_transforms(use):
    def gradients(wrap):
        return jax.jit(jax.grad(lambda *args: USES[use](wrap, *args).sum(), (0, 1)))(normal(16, 64), WEIGHTS[0])

    assert error(gradients(lambda fn: compress_residuals(fn, "int8")), gradients(lambda fn: fn)) < 3e-2


def test_second_derivatives_are_right_or_refused():
    x = normal(64)

    def second(dtype):
        first = jax.grad(lambda x: compress_residuals(lambda x: jnp.sin(x).sum(), dtype)(x))
        return jax.jit(jax.grad(lambda x: first(x).sum()))(x)

    assert error(second("bfloat16"), -np.sin(x)) < 1e-2
    assert error(second("float16"), -np.sin(x)) < 1e-2
    with pytest.raises(TypeError, match="no second derivative"):
        second("int8")


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_a_sharded_batch_stays_sharded(kind):
    axis_type = AxisType.Auto if kind == "auto" else AxisType.Explicit
    mesh, batch = jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu")), PartitionSpec("batch")
    x, w = normal(16, 300), normal(300, 300) / 17
    want = jax.jit(jax.grad(lambda x, w: layer(x, w).sum(), (0, 1)))(x, w)
    fn = compress_residuals(layer, "int8")
    if kind == "shard_map":
        fn = jax.shard_map(fn, in_specs=(batch, PartitionSpec()), out_specs=batch)
    with jax.set_mesh(mesh):
        x = jax.device_put(x, NamedSharding(mesh, batch))
        compiled = jax.jit(jax.grad(lambda x, w: fn(x, w).sum(), (0, 1))).lower(x, w).compile()
        assert error(compiled(x, w), want) < 3e-2
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_normalisation_keeps_its_input_once_and_bears_a_large_mean(dtype):
    def fn(x, scale):
        x = (x + 20).astype(dtype)
        return jnp.vdot(linen.LayerNorm(use_bias=False).apply({"params": {"scale": scale}}, x) @ WEIGHTS[0], weights)

    x, weights, scale = normal(512, 64), normal(512, 64, seed=1), np.ones(64, np.float32)
    compressed = compress_residuals(fn, "int8")
    assert sum(row.dtype == jnp.int8 for row in memconv.saved_residuals(compressed, x, scale, argnums=0)) == 1
    assert error(*(jax.jit(jax.grad(f, (0, 1)))(x, scale) for f in (compressed, fn))) < 3e-2


def test_an_nnx_module_keeps_its_new_batch_statistics():
    def run(wrap):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.BatchNorm(64, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        gradients = nnx.jit(nnx.grad(lambda model, x: jnp.sin(wrap(model)(x)).sum()))(model, normal(128, 64))
        return gradients, nnx.state(model, (nnx.BatchStat, nnx.RngCount))

    (gradients, state), (want_gradients, want_state) = run(lambda f: compress_residuals(f, "int8")), run(lambda f: f)
    assert error(gradients, want_gradients) < 3e-2
    assert error(state, want_state) < 1e-6


@pytest.mark.parametrize("dtype", [jnp.float32, "int4", "eight", None, 8])
def test_other_types_are_refused(dtype):
    with pytest.raises(ValueError, match="dtype must be bfloat16, float16 or int8, got dtype="):
        compress_residuals(jnp.sin, dtype)


def test_a_norm_behind_a_similarity_with_a_large_mean_keeps_its_gradient():
    """Templates far from the data give outputs whose mean is hundreds of times their spread, as training does."""
    rng = np.random.default_rng(0)
    x, target = rng.normal(size=(2, 8, 6, 6, 8)).astype(np.float32)
    templates, weights = rng.normal(size=(2, 3, 3, 8, 8)).astype(np.float32)

    def loss(weights):
        y = memconv.similarity_conv(x, 100 * templates, weights)
        return jnp.square(nnx.BatchNorm(8, rngs=nnx.Rngs(0))(y) - target).sum()

    exact, packed = (jax.jit(jax.grad(f))(weights) for f in (loss, compress_residuals(loss, "int8")))
    assert np.linalg.norm(packed - exact) < 0.05 * np.linalg.norm(exact)
