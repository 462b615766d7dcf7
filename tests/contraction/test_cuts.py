"""Work is cut into blocks. With tiny limits, small inputs meet every seam."""

from functools import partial

import jax
import numpy as np
import oracle
import pytest
from checks import assert_close, assert_matches, normal, random_geometry, seeds, training_step

import memconv
from memconv._contraction.backends import pallas, xla
from memconv._reductions import distances, reductions


@pytest.fixture
def tiny_limits(monkeypatch):
    for module, limits in {
        xla: {"_FUSED_BLOCK": 64, "_CPU_BLOCK": 64, "_STEP_TERMS": 3, "_FEW_TERMS": 0},
        pallas: {"_LARGEST_ARRAY": 48},
        reductions: {"_BLOCK": 16},
        distances: {"_BLOCK": 40},
    }.items():
        for name, value in limits.items():
            monkeypatch.setattr(module, name, value)
    jax.clear_caches()
    yield
    jax.clear_caches()


def check_similarity(seed, implementation="xla", **changes):
    rng, x_shape, shape, options = random_geometry(seed)
    args, options = normal(rng, (3, *x_shape[-len(shape) + 1 :]), shape, shape), options | changes
    fn = partial(memconv.similarity_conv, implementation=implementation, **options)
    assert_matches(fn, oracle.similarity(*args, **options), *args)


@pytest.mark.parametrize("seed", seeds(2))
def test_blocks_of_kernels(kernels, tiny_limits, seed):
    check_similarity(3 * seed + 402, "pallas")


def test_a_reduction_too_large_for_the_kernels_indices(kernels, launched, tiny_limits):
    args = normal(np.random.default_rng(0), (2, 13, 2), (3, 2, 3))
    fn = partial(memconv.distance_conv, reduce="mean", implementation="pallas")
    assert_matches(fn, oracle.distance(*args, reduce="mean"), *args)
    assert not launched & {"fold_positions", "pull_back"}


@pytest.mark.parametrize("seed", seeds(4))
def test_blocks_of_xla(tiny_limits, seed):
    check_similarity(seed + 500, **({"strides": 1} if seed % 2 == 0 else {}))


@pytest.mark.parametrize(("reduce", "normalize"), [("min", False), ("mean", True)])
def test_blocks_of_a_fold_in_xla(tiny_limits, reduce, normalize):
    x, kernel = normal(np.random.default_rng(0), (3, 23, 4), (5, 2, 6))
    options = {"reduce": reduce, "normalize": normalize, "feature_group_count": 2}
    y = memconv.distance_conv(x, kernel, implementation="xla", **options)
    assert_close(y, oracle.distance(x, kernel, **options)[0])


def test_steps_of_xla_find_the_winners_of_a_maximum_again(tiny_limits):
    args = normal(np.random.default_rng(0), (3, 11, 2), (4, 2, 3), (4, 2, 3))
    fn = partial(memconv.custom_conv, lambda x, t, w: w * x - t, combine="max")
    found, want = (jax.jit(training_step(partial(fn, implementation=name), 3))(*args) for name in ("xla", "reference"))
    jax.tree.map(assert_close, found, want)


@pytest.mark.parametrize("seed", seeds(8))
def test_blocks_of_distances(tiny_limits, seed):
    rng = np.random.default_rng(seed)
    x_shape, shape = [((3, 83, 2), (4, 2, 2)), ((5, 9, 7, 1), (2, 3, 1, 3)), ((7, 14, 1), (3, 1, 3))][seed % 3]
    options = {"reduce": (None, "min", "mean", "softmin")[seed % 4], "normalize": seed % 8 in (0, 5, 7)}
    options["strides"] = 1 + seed // 4 % 2
    args = normal(rng, x_shape, shape)
    assert_matches(partial(memconv.distance_conv, **options), oracle.distance(*args, **options), *args, tolerance=1e-4)


@pytest.mark.parametrize(
    ("x_shape", "shape", "options"),
    [
        ((2, 90, 1), (41, 1, 3), {"strides": 2}),
        ((3, 9, 7, 37), (3, 3, 37, 53), {}),
        ((2, 6, 6, 64), (3, 3, 64, 160), {}),
        ((2, 6, 5, 24), (3, 3, 1, 24), {"feature_group_count": 24, "kernel_dilation": 2}),
        ((2, 33, 2), (15, 2, 3), {"strides": 16, "padding": "VALID"}),
        ((2, 30, 9, 4), (13, 2, 2, 20), {"strides": 2, "kernel_dilation": (2, 1), "feature_group_count": 2}),
        ((3, 300, 1), (60, 1, 1), {"kernel_dilation": 2}),
        ((2, 9, 70, 1), (4, 12, 1, 2), {"strides": (2, 1)}),
    ],
)
def test_long_windows_and_wide_layers(x_shape, shape, options):
    args = normal(np.random.default_rng(0), x_shape, shape, shape)
    assert_matches(partial(memconv.similarity_conv, **options), oracle.similarity(*args, **options), *args)


@pytest.mark.parametrize("reduce", [None, "min", "mean", "softmin"])
def test_a_distance_of_zero_in_one_of_several_blocks(monkeypatch, reduce):
    monkeypatch.setattr(distances, "_BLOCK", 64 * 30)
    x, kernel = normal(np.random.default_rng(0), (2, 70, 2), (5, 2, 32))
    kernel[..., 0] = x[0, 3:8]  # A distance of 0.
    options = {"reduce": reduce, "per_channel": True}
    assert_matches(partial(memconv.distance_conv, **options), oracle.distance(x, kernel, **options), x, kernel)


@pytest.mark.parametrize("reduce", [None, "min", "mean", "softmin"])
def test_long_normalised_windows_are_never_written(tiny_limits, monkeypatch, reduce):
    monkeypatch.setattr(distances, "_SHORT_WINDOW", 1)
    x, kernel = normal(np.random.default_rng(0), (2, 23, 4), (5, 2, 6))
    options = {"reduce": reduce, "normalize": True, "feature_group_count": 2}
    fn, x = partial(memconv.distance_conv, **options), x + 10000
    assert_matches(fn, oracle.distance(x, kernel, **options), x, kernel)
