"""Every implementation against the float64 oracle, values and gradients, on seeded random geometries."""

from functools import partial

import numpy as np
import oracle
import pytest
from checks import assert_matches, normal, random_geometry, seeds

import memconv


@pytest.mark.parametrize("seed", seeds(8))
def test_similarity(implementation, seed):
    rng, x_shape, shape, options = random_geometry(seed)
    args, options["metric"] = normal(rng, x_shape, shape, shape), ("l1", "l1", "squared_l2")[rng.integers(3)]
    fn = partial(memconv.similarity_conv, implementation=implementation, **options)
    assert_matches(fn, oracle.similarity(*args, **options), *args)


@pytest.mark.parametrize("seed", seeds(2))
def test_adder(implementation, seed):
    rng, x_shape, shape, options = random_geometry(seed + 100)
    args, options["eta"] = normal(rng, x_shape, shape), (0.1, None)[seed % 2]
    fn = partial(memconv.adder_conv, implementation=implementation, **options)
    assert_matches(fn, oracle.adder(*args, **options), *args)


@pytest.mark.parametrize("seed", seeds(8))
def test_distance(implementation, seed):
    rng, x_shape, shape, options = random_geometry(seed + seed // 8 + 200)
    normalize = seed % 8 >= 4 and np.prod(shape[:-2]) > 2  # Two taps normalise to ±1, so every window would tie.
    options |= {
        "metric": ("l2", "l1", "squared_l2")[rng.integers(3)],
        "reduce": (None, "min", "mean", "softmin")[seed % 4],
        "per_channel": bool(rng.integers(2)),
        "normalize": bool(normalize),
        "temperature": 0.7,
    }
    args = normal(rng, x_shape, shape)
    fn = partial(memconv.distance_conv, implementation=implementation, **options)
    assert_matches(fn, oracle.distance(*args, **options), *args, tolerance=1e-4 if normalize else 1e-5)
