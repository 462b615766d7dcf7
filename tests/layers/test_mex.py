import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax

from memconv import mex_pool


def reference(windows, beta):
    """The value and its derivatives in each entry and in beta, for windows along the last axis, in float64."""
    windows = windows.astype(np.float64)
    weights = softmax(beta * windows, axis=-1)
    d = windows - windows.mean(-1, keepdims=True)
    if abs(beta) * np.abs(d).max() < 1e-4:  # The cumulant series.
        second, third = (d**2).mean(-1), (d**3).mean(-1)
        return windows.mean(-1) + beta * second / 2, weights, second / 2 + beta * third / 3
    offset = (logsumexp(beta * d, axis=-1) - np.log(d.shape[-1])) / beta
    return windows.mean(-1) + offset, weights, ((weights * d).sum(-1) - offset) / beta


@jax.jit
def pool_rows(rows, beta):
    """The same three from `mex_pool`, for one window in each row."""

    def one(row, beta):
        return mex_pool(row[:, None], len(row), beta=beta)[0, 0]

    value, gradients = jax.vmap(jax.value_and_grad(one, (0, 1)), (0, None))(rows, beta)
    return value, *gradients


ROWS = np.random.default_rng(0).normal(size=(40, 6)).astype(np.float32)


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("size", [0, 1e-30, 1e-8, 1e-4, 1e-2, 0.1, 0.3, 1, 3, 30, 1e4, 1e12])
def test_value_and_gradients_for_any_beta(size, offset):
    for beta in (size, -size):
        got, expected = pool_rows(ROWS + offset, float(beta)), reference(ROWS + offset, beta)
        assert_allclose(got[0], expected[0], rtol=1e-6, atol=1e-6)
        assert_allclose(got[1], expected[1], rtol=1e-5, atol=1e-6)
        assert_allclose(got[2], expected[2], rtol=3e-5, atol=1e-20)


@pytest.mark.parametrize("beta", [1e19, 1e30, 3e38, np.inf])
def test_an_infinite_beta_takes_the_extreme_and_ties_share_its_gradient(beta):
    rows = np.resize(np.float32([0, -2, 0, -1, -2, -2]), ROWS.shape)
    for sign, extreme, weights in ((1, 0, [1 / 2, 0, 1 / 2, 0, 0, 0]), (-1, -2, [0, 1 / 3, 0, 0, 1 / 3, 1 / 3])):
        value, in_x, in_beta = pool_rows(rows, sign * beta)
        assert_allclose(value, extreme, atol=1e-18)
        assert_allclose(in_x[0], weights, rtol=1e-6)
        assert_allclose(in_beta, 0, atol=1e-30)


@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min, -1e9])
def test_a_masked_entry_adds_nothing(masked):
    value, in_x, in_beta = pool_rows(np.resize(np.float32([1, 1, 1, masked, masked, masked]), ROWS.shape), 2.0)
    assert_allclose(value, 1 + np.log(0.5) / 2, rtol=1e-6)
    assert_allclose(in_x[0], [1 / 3] * 3 + [0] * 3, rtol=1e-6)
    assert_allclose(in_beta, -np.log(0.5) / 4, rtol=1e-5)


@pytest.mark.parametrize(
    ("entry", "beta", "expected"),
    [(np.inf, 1.0, np.inf), (np.inf, 0.0, np.inf), (-np.inf, 0.0, -np.inf), (-np.inf, -np.inf, -np.inf)]
    + [(np.nan, beta, np.nan) for beta in (0.0, 1.0, np.inf, -np.inf)]
    + [(1.0, np.nan, np.nan)],
)
def test_values_that_are_not_finite(entry, beta, expected):
    rows = ROWS.copy()
    rows[:, 2] = entry
    assert_array_equal(pool_rows(rows, beta)[0], np.full(len(rows), expected))


def test_a_nan_between_windows_reaches_nothing():
    x = jnp.array([1.0, 1.0, jnp.nan, 2.0, 2.0])[:, None]
    total = jax.jit(jax.value_and_grad(lambda x, beta: mex_pool(x, 2, beta=beta, strides=3).sum(), (0, 1)))
    value, (in_x, in_beta) = total(x, 1.0)
    assert (value, in_x[:, 0].tolist(), in_beta) == (3, [0.5, 0.5, 0, 0.5, 0.5], 0)


def test_one_large_entry_in_a_long_window():
    x = np.zeros((100_000, 1), np.float32)
    x[7] = 30
    assert_allclose(mex_pool(x, len(x), beta=1.0), 30 - np.log(len(x)), rtol=1e-6)
    assert_allclose(mex_pool(x, len(x), beta=0.0), 30 / len(x), rtol=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_random_geometries(seed):
    rng = np.random.default_rng(seed)
    rank, batch, counted = seed % 3 + 1, (2, 1)[: seed // 2], seed % 2 == 0
    window, strides = rng.integers(1, 5, rank), rng.integers(1, 4, rank)
    pads = [tuple(rng.integers(0, k, 2).tolist()) for k in window]
    x = rng.normal(size=(*batch, *(window + rng.integers(0, 5, rank)), 2)).astype(np.float32)
    beta = np.float32([0.7, -2])

    index = np.pad(np.arange(x.size).reshape(x.shape), [(0, 0)] * len(batch) + pads + [(0, 0)], constant_values=x.size)
    index = sliding_window_view(index, window, axis=tuple(range(-rank - 1, -1)))
    index = index[(slice(None),) * len(batch) + tuple(slice(None, None, s) for s in strides)]
    index = index.reshape(*index.shape[:-rank], -1)
    weight = counted | (index < x.size)
    powers = weight * np.exp(beta[:, None] * np.append(x.astype(np.float64), 0.0)[index])
    expected = np.log(powers.sum(-1) / weight.sum(-1)) / beta
    cotangent = rng.normal(size=expected.shape).astype(np.float32)
    shares = cotangent[..., None] * powers / powers.sum(-1, keepdims=True)
    in_beta = ((shares * np.pad(x.ravel(), (0, 1))[index]).sum(-1) - cotangent * expected).reshape(-1, 2).sum(0) / beta
    gradient = np.bincount(index.ravel(), shares.ravel(), x.size + 1)[:-1].reshape(x.shape)

    @jax.jit
    def run(x):
        options = {"strides": tuple(strides), "padding": pads, "count_include_pad": counted}
        y, pullback = jax.vjp(lambda x, beta: mex_pool(x, tuple(window), beta=beta, **options), x, beta)
        return y, *pullback(cotangent)

    for got, wanted in zip(run(x), (expected, gradient, in_beta), strict=True):
        assert_allclose(got, wanted, rtol=1e-5, atol=3e-6)


@pytest.mark.parametrize("options", [{}, {"strides": (2, 2), "padding": "SAME"}])
def test_beta_0_is_avg_pool(options):
    x = np.random.default_rng(0).integers(0, 256, (2, 5, 6, 3), np.uint8)
    y = mex_pool(x, (3, 2), beta=0, **options)
    assert y.dtype == jnp.float32
    assert_allclose(y, linen.avg_pool(x.astype(np.float32), (3, 2), **options), rtol=1e-6)


def test_half_precision_is_summed_in_float32():
    y = mex_pool(np.float16([[60000], [60000], [-60000]]), 3, beta=0.0)
    assert (y.dtype, y.item()) == (jnp.float16, 20000)


def test_second_derivatives_at_0_in_float64():
    with jax.enable_x64():
        x = np.array([0.0, 1.0, 5.0])
        pool = jax.hessian(lambda x, beta: mex_pool(x[:, None], 3, beta=beta)[0, 0], (0, 1))
        (_, mixed), (_, in_beta) = jax.jit(pool)(x, 0.0)
    assert_allclose(mixed, (x - 2) / 3, rtol=1e-13)
    assert_allclose(in_beta, ((x - 2) ** 3).mean() / 3, rtol=1e-13)


def test_forward_mode():
    x, dx = ROWS[0], ROWS[1]
    _, change = jax.jvp(lambda x, beta: mex_pool(x[:, None], 6, beta=beta)[0, 0], (x, 0.7), (dx, 2.0))
    _, weights, slope = reference(x, 0.7)
    assert_allclose(change, weights @ dx + 2 * slope, rtol=1e-5)


def test_an_empty_batch():
    assert mex_pool(jnp.ones((0, 4, 3)), 2, beta=1.0).shape == (0, 3, 3)


def test_memory_does_not_grow_with_the_window():
    x = jax.ShapeDtypeStruct((8, 64, 64, 8), jnp.float32)

    def planned(size):
        gradients = jax.grad(lambda x, b: jnp.sin(mex_pool(x, (size, size), beta=b, padding="SAME")).sum(), (0, 1))
        return jax.jit(gradients).lower(x, 1.0).compile().memory_analysis().temp_size_in_bytes

    assert planned(15) < 1.25 * planned(3) < 16 * 4 * x.size


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_a_sharded_batch_stays_sharded(mode):
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto if mode == "auto" else AxisType.Explicit,))
    pool = functools.partial(mex_pool, window_shape=3, strides=2, padding="SAME", count_include_pad=False)

    def pooled(x, beta):
        return pool(x, beta=beta)

    if mode == "shard_map":
        pooled = jax.shard_map(pooled, mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch"))
    with jax.set_mesh(mesh):
        x = jax.device_put(np.ones((4, 6, 1), np.float32), NamedSharding(mesh, P("batch")))
        step = jax.jit(jax.value_and_grad(lambda x, beta: pooled(x, beta).sum(), (0, 1))).lower(x, 1.0).compile()
        total, (in_x, _) = step(x, 1.0)
    assert "all-gather" not in step.as_text()
    assert_allclose(total, 12, rtol=1e-6)
    assert in_x.addressable_shards[0].data.shape == (2, 6, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"window_shape": 9}, r"window_shape=\(9,\).*longer than the input"),
        ({"window_shape": 0}, "window_shape=0"),
        ({"window_shape": (2, 2, 2)}, r"3 spatial axes.*x.shape=\(2, 4, 3\)"),
        ({"strides": (1, 1)}, r"strides=\(1, 1\)"),
        ({"padding": "FULL"}, "padding='FULL'"),
        ({"beta": np.ones(2)}, r"beta.shape=\(2,\)"),
        ({"beta": 1j}, "beta.dtype=complex"),
        ({"beta": None}, "beta=None"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mex_pool(np.ones((2, 4, 3)), **{"window_shape": 2, "beta": 1.0} | arguments)
