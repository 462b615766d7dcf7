"""Inputs that similar libraries get wrong, with their right values, on every implementation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal
from scipy.spatial.distance import cdist

import memconv


def series(*values, dtype=jnp.float32):
    return jnp.array(values, dtype)[:, None]


def taps(*values, dtype=jnp.float32):
    return jnp.array(values, dtype)[:, None, None]


def flat(a):
    return np.asarray(a, np.float64).ravel().tolist()


def value_and_grads(fn, *args):
    value, gradients = jax.jit(jax.value_and_grad(lambda *a: fn(*a).sum(), range(len(args))))(*args)
    return float(value), *map(flat, gradients)


@pytest.fixture
def distance(implementation):
    return partial(memconv.distance_conv, implementation=implementation)


@pytest.mark.parametrize("reduce", [None, "min", "mean", "softmin"])
def test_zero_distance_has_zero_gradients(distance, reduce):
    assert value_and_grads(partial(distance, reduce=reduce), series(1, 2), taps(1, 2)) == (0, [0, 0], [0, 0])


def test_no_cancellation_far_from_zero(distance):
    assert value_and_grads(distance, series(10000), taps(10001)) == (1, [-1], [1])


def test_no_cancellation_in_a_variance(distance):
    assert abs(distance(series(10001, 10002, 10003), taps(1, 2, 3), normalize=True).item()) < 1e-3


def test_a_constant_window_normalises_to_zeros(distance):
    fn = partial(distance, normalize=True, metric="squared_l2")
    value, dx, _ = value_and_grads(fn, series(0.1, 0.1, 0.1), taps(1, 2, 4))
    assert (value, dx) == (pytest.approx(3), [0, 0, 0])


def test_ragged_batch_ignores_a_nan_past_the_end(distance):
    fn = partial(distance, metric="squared_l2", reduce="min", lengths=np.array([3]))
    assert value_and_grads(fn, series(1, 2, 3, np.nan)[None], taps(2, 4)) == (1, [0, 0, -2, 0], [0, 2])


def test_half_precision_sums_in_float32(distance):
    y = distance(series(300, 400, dtype=jnp.float16), taps(0, 0, dtype=jnp.float16))
    assert (y.dtype, y.item()) == (jnp.float16, 500)


@pytest.mark.parametrize("reduce", [None, "min", "mean", "softmin"])
def test_second_derivative_of_l2(distance, reduce):
    hessian = jax.jit(jax.jacrev(jax.grad(lambda x: distance(x, taps(0, 0), reduce=reduce).sum())))(series(3, 4))
    assert flat(hessian) == pytest.approx([0.128, -0.096, -0.096, 0.072], abs=1e-6)


@pytest.mark.slow
def test_more_than_two_billion_elements():
    y = memconv.distance_conv(jnp.ones((32769, 1)), jnp.zeros((1, 1, 65536)), metric="l1")
    assert y.shape == (32769, 65536)
    assert (y.min().item(), y.max().item()) == (1, 1)


@pytest.mark.parametrize(("padding", "want"), [("SAME", [3, 6]), ("same", [3, 6]), (((1, 1),), [2, 6])])
def test_uneven_padding(distance, padding, want):
    assert flat(distance(series(1, 2, 3, 4), taps(1, 1, 1), metric="l1", strides=2, padding=padding)) == want


def test_filters_keep_their_channels(distance):
    assert flat(distance(jnp.array([[1.0, 2.0]]), jnp.array([[[1.0, 3.0], [2.0, 4.0]]]), metric="squared_l2")) == [0, 8]


def test_adder_gradients(implementation):
    fn = partial(memconv.adder_conv, padding="VALID", implementation=implementation)
    value, dx, dk = value_and_grads(fn, series(3, 0.5), taps(0, 0))
    assert (value, dx, dk) == (-3.5, [-1, -0.5], pytest.approx([0.27899, 0.04650], abs=1e-5))


@pytest.mark.parametrize("template", [0.0, -0.0])
def test_slope_at_zero_is_that_of_jnp_abs(implementation, template):
    fn = partial(memconv.similarity_conv, implementation=implementation)
    slope = jax.grad(jnp.abs)(0.0).item()
    assert value_and_grads(fn, series(0.0, -0.0), taps(template), taps(3)) == (0, [3 * slope] * 2, [-6 * slope], [0])


@pytest.mark.parametrize("reduce", [None, "min", "mean", "softmin"])
def test_a_nan_inside_the_series_reaches_the_result(distance, reduce):
    x = jnp.zeros((2, 70, 1)).at[0, 40].set(np.nan)
    y = distance(x, taps(1, 1), reduce=reduce)
    assert np.isnan(y).reshape(2, -1).sum(1).tolist() == [1 if reduce else 2, 0]


def test_the_first_best_match_wins(implementation):
    x = jnp.full((100, 1), 9.0).at[jnp.array([37, 38, 70, 99])].set(1.0)
    distance, position = memconv.best_match(x, taps(0), implementation=implementation)
    assert (flat(distance), position.tolist(), position.dtype) == ([1], [37], jnp.int32)
    fn = partial(memconv.distance_conv, reduce="min", implementation=implementation)
    assert np.flatnonzero(value_and_grads(fn, x, taps(0))[1]).tolist() == [37]


def test_softmin_gives_an_infinite_distance_no_weight(distance):
    assert flat(distance(series(1, 2, 1e20), taps(1, 3), reduce="softmin")) == [1]
    assert flat(distance(series(np.inf, np.inf), taps(1), reduce="softmin")) == [np.inf]


@pytest.mark.parametrize("temperature", [1e-40, 0.0, -1.0])
def test_softmin_at_no_temperature_is_the_minimum(temperature):
    def softmin(x, temperature):
        return memconv.distance_conv(x, taps(0), reduce="softmin", temperature=temperature)

    assert value_and_grads(softmin, series(1, 2, 4), temperature) == (1, [1, 0, 0], [0])


@pytest.mark.parametrize(("metric", "name"), [("l1", "cityblock"), ("l2", "euclidean"), ("squared_l2", "sqeuclidean")])
def test_agrees_with_scipy(distance, metric, name):
    x, kernel = (a + 1000 for a in normal(np.random.default_rng(0), (20, 3), (4, 3, 5)))
    windows = np.stack([x[start : start + 4].ravel() for start in range(17)])
    np.testing.assert_allclose(distance(x, kernel, metric=metric), cdist(windows, kernel.reshape(12, 5).T, name), 1e-5)


def test_best_match_counts_positions_in_row_major_order(implementation):
    (x,) = normal(np.random.default_rng(0), (9, 11, 2))
    options = {"strides": (2, 3), "reduce": "min", "temperature": 1.0, "implementation": implementation}
    distance, position = memconv.best_match(x, x[4:6, 3:6, :, None], **options)
    assert_close(distance, [0])
    assert position.tolist() == [2 * 3 + 1]


@pytest.mark.parametrize("metric", ["l1", "l2", "squared_l2"])
@pytest.mark.parametrize("reduce", ["softmin", "min"])
def test_an_infinite_sample_has_no_weight(distance, metric, reduce):
    def results(*samples):
        fn = jax.value_and_grad(lambda *args: distance(*args, metric=metric, reduce=reduce).sum(), (0, 1))
        y, (dx, dk) = jax.jit(fn)(series(*samples), taps(0))
        return np.array([y, *dx[:2, 0], dk.item(), dx[2:].sum()])

    np.testing.assert_allclose(results(1, 2, np.inf, -np.inf), results(1, 2, 1e3, 1e3), 1e-6, equal_nan=False)
