"""Types, empty batches, and the errors for bad arguments."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import assert_matches, normal

import memconv

X, KERNEL = jnp.ones((2, 6, 4)), jnp.ones((3, 4, 2))


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 2**-8), (jnp.float16, 2**-10)])
def test_half_types_round_only_their_results(implementation, dtype, tolerance):
    args = [a.astype(dtype) for a in normal(np.random.default_rng(0), (2, 9, 16), (3, 16, 4), (3, 16, 4))]
    fn = partial(memconv.similarity_conv, implementation=implementation)
    assert {a.dtype for a in assert_matches(fn, oracle.similarity(*args), *args, tolerance=tolerance)} == {
        np.dtype(dtype)
    }


def test_eight_bit_pixels_are_computed_in_floating_point(implementation):
    x, kernel = np.uint8([[0], [255]]), np.uint8([[[255]], [[0]]])
    y = memconv.distance_conv(x, kernel, metric="squared_l2", implementation=implementation)
    assert (y.dtype, y.item()) == (jnp.float32, 2 * 255**2)


def test_mixed_types_are_promoted():
    assert jax.eval_shape(memconv.adder_conv, X.astype(jnp.bfloat16), KERNEL).dtype == jnp.float32
    assert jax.eval_shape(memconv.adder_conv, X.astype(jnp.uint8), KERNEL.astype(jnp.bfloat16)).dtype == jnp.bfloat16


@pytest.mark.parametrize("implementation", ["reference", "auto"])
def test_float64(implementation):
    rng = np.random.default_rng(0)
    x, templates, weights = rng.normal(size=(2, 50, 9)), *rng.normal(size=(2, 5, 9, 3))
    with jax.enable_x64():
        fn = partial(memconv.similarity_conv, implementation=implementation)
        assert_matches(fn, oracle.similarity(x, templates, weights), x, templates, weights, tolerance=1e-13)
        for reduce in ("min", "softmin"):
            fn = partial(memconv.distance_conv, reduce=reduce, implementation=implementation)
            assert_matches(fn, oracle.distance(x, templates, reduce=reduce), x, templates, tolerance=1e-12)


def test_float32_stays_float32_under_x64(fused):
    args = normal(np.random.default_rng(0), (2, 5, 2), (2, 2, 3), (2, 2, 3))
    with jax.enable_x64():
        results = assert_matches(
            partial(memconv.similarity_conv, implementation=fused), oracle.similarity(*args), *args
        )
    assert {a.dtype for a in results} == {np.dtype(np.float32)}


@pytest.mark.parametrize("reduce", [None, "min", "softmin"])
def test_strict_promotion(reduce):
    fn = partial(memconv.distance_conv, reduce=reduce, normalize=True, per_channel=True)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert "func" in jax.jit(jax.grad(lambda *a: fn(*a).sum(), (0, 1))).lower(X, KERNEL).as_text()


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x, k, **options: memconv.similarity_conv(x, k, k, **options), (3, 0, 6, 2)),
        (memconv.adder_conv, (3, 0, 6, 2)),
        (memconv.distance_conv, (3, 0, 4, 2)),
        (partial(memconv.distance_conv, reduce="min", per_channel=True), (3, 0, 4, 2)),
        (partial(memconv.distance_conv, reduce="softmin", normalize=True), (3, 0, 2)),
    ],
)
def test_an_empty_batch_gives_an_empty_result(implementation, fn, shape):
    y, pullback = jax.vjp(partial(fn, implementation=implementation), jnp.ones((3, 0, 6, 4)), KERNEL)
    assert y.shape == shape
    np.testing.assert_array_equal(pullback(y)[1], np.zeros(KERNEL.shape))


def test_options_may_be_arrays():
    y = jax.eval_shape(partial(memconv.adder_conv, strides=np.array([2]), padding=np.array([[3, 0]])), X, KERNEL)
    assert y.shape == (2, 4, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": jnp.ones((6, 3))}, "x.shape=(6, 3) has 3 channels"),
        ({"x": jnp.ones(4)}, "got x.shape=(4,)"),
        ({"x": jnp.ones((2, 4))}, "longer than the input"),
        ({"x": X.astype(jnp.complex64)}, "x.dtype=complex64"),
        ({"x": "pixels"}, "x='pixels'"),
        ({"x": jnp.ones((2, 6, 6, 4)), "strides": (2, 2)}, "An integer kernel_size means a 1-D window"),
        ({"kernel": jnp.ones((4, 2))}, "kernel.shape=(4, 2)"),
        ({"kernel": jnp.ones((3, 2, 3)), "feature_group_count": 2}, "feature_group_count=2 must divide"),
        ({"metric": "cosine"}, "metric='cosine'"),
        ({"reduce": "max"}, "reduce='max'"),
        ({"implementation": "triton"}, "implementation='triton'"),
        ({"padding": "FULL"}, "padding='FULL'"),
        ({"padding": [(1, 2, 3)]}, "padding=[(1, 2, 3)]"),
        ({"strides": 0}, "strides=0"),
        ({"kernel_dilation": 1.5}, "kernel_dilation=1.5"),
        ({"normalize": "yes"}, "normalize='yes'"),
        ({"temperature": 0.0}, "temperature=0.0"),
        ({"lengths": [6, 6]}, "reduce=None"),
        ({"reduce": "min", "lengths": [6]}, "lengths.shape=(1,)"),
        ({"reduce": "min", "lengths": [6.0, 6.0]}, "lengths.dtype=float32"),
        ({"reduce": "min", "lengths": [6, 2]}, "lengths holds 2, which is shorter than the window"),
        ({"reduce": "min", "lengths": [6, 7]}, "lengths holds 7"),
    ],
)
def test_errors_name_the_argument_and_its_value(changes, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        memconv.distance_conv(**{"x": X, "kernel": KERNEL} | changes)


def test_errors_of_the_other_functions():
    with pytest.raises(ValueError, match=re.escape("weights.shape=(2, 4, 2)")):
        memconv.similarity_conv(X, KERNEL, KERNEL[1:])
    with pytest.raises(ValueError, match="metric='l2'"):
        memconv.similarity_conv(X, KERNEL, KERNEL, metric="l2")
    with pytest.raises(ValueError, match="eta=-1"):
        memconv.adder_conv(X, KERNEL, eta=-1)
    with pytest.raises(ValueError, match="reduce='mean'"):
        memconv.best_match(X, KERNEL, reduce="mean")
