"""Every implementation against the float64 oracle, values and gradients, on seeded random geometries."""

from functools import partial

import jax
import numpy as np
import oracle
import pytest
from checks import assert_matches, normal, random_geometry, seeds

import memconv
from memconv._contraction.backend import Backend
from memconv._contraction.backends import unrolled
from pallas_kernels.cards import Card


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


@pytest.mark.parametrize(
    ("name", "x_shape", "shape", "options"),
    [
        ("similarity", (17, 3, 64), (2, 64, 64), {"strides": 2, "padding": ((1, 0),)}),
        ("adder", (16, 1, 2, 128), (1, 2, 64, 128), {"feature_group_count": 2}),
        *[
            pytest.param(*case, marks=pytest.mark.skipif(jax.default_backend() != "gpu", reason="slow to interpret"))
            for case in [
                ("similarity", (19, 9, 7, 128), (3, 3, 128, 64), {"kernel_dilation": (2, 1)}),
                ("distance", (300, 6, 5, 64), (3, 2, 64, 192), {"strides": 2, "padding": "SAME"}),
            ]
        ],
    ],
)
def test_wide_layers_take_all_gradients_in_one_kernel(kernels, launched, name, x_shape, shape, options):
    args = normal(np.random.default_rng(0), x_shape, *[shape] * (1 + (name == "similarity")))
    fn = partial(getattr(memconv, f"{name}_conv"), implementation="pallas", **options)
    assert_matches(fn, getattr(oracle, name)(*args, **options), *args)
    assert launched == {"sum_onto_outputs", "sum_onto_both"}


@pytest.mark.parametrize(
    ("x_shape", "shape", "options", "names"),
    [
        ((2, 37, 2), (3, 2, 9), {"per_channel": True}, {"sum_onto_outputs", "scatter"}),
        ((2, 9, 8, 2), (2, 3, 2, 37), {"reduce": "min", "strides": 2}, {"fold_positions", "scatter_at"}),
        ((2, 9, 8, 2), (2, 3, 2, 37), {"reduce": "softmin", "strides": (1, 2)}, {"fold_positions", "pull_back"}),
        (
            (5, 21, 2),
            (6, 2, 3),
            {"reduce": "min", "normalize": True},
            {"over_windows", "fold_positions", "scatter_at"},
        ),
        (
            (2, 14, 5),
            (4, 5, 3),
            {"normalize": True, "strides": 2},
            {"over_windows", "sum_onto_outputs", "pull_back", "sum_onto_inputs"},
        ),
        ((1, 150, 1), (5, 1, 3), {"reduce": "mean", "metric": "l1"}, {"fold_positions", "pull_back"}),
        (
            (2, 7, 5),
            (3, 1, 10),
            {"feature_group_count": 5},
            {"sum_onto_outputs", "sum_onto_inputs", "sum_onto_kernels"},
        ),
    ],
)
def test_thin_layers_and_reductions(kernels, launched, x_shape, shape, options, names):
    args = normal(np.random.default_rng(0), x_shape, shape)
    fn = partial(memconv.distance_conv, implementation="pallas", **options)
    assert_matches(fn, oracle.distance(*args, **options), *args)
    assert launched == names


@pytest.mark.parametrize("seed", seeds(2))
def test_depthwise_layers_on_an_accelerator_without_kernels(monkeypatch, seed):
    run, sums = Backend.run, []
    monkeypatch.setattr(Backend, "run", lambda self, _, *args: run(self, "other", *args))
    monkeypatch.setattr(unrolled, "run", lambda job, operands, run=unrolled.run: sums.append(job) or run(job, operands))
    rng, x_shape, shape, options = random_geometry(seed + 700)
    args = normal(rng, (*x_shape[:-1], 5), *[(*shape[:-2], 1, 10)] * 2)
    options["feature_group_count"] = 5
    assert_matches(
        partial(memconv.similarity_conv, implementation="xla", **options), oracle.similarity(*args, **options), *args
    )
    assert len(sums) == 2


@pytest.mark.parametrize("combine", ["max", "min"])
def test_extremes_on_a_card_without_their_instructions(kernels, launched, monkeypatch, combine):
    monkeypatch.setattr(Card, "stand_ins", Card("Tesla T4", "7.5").stand_ins)
    x, t = normal(np.random.default_rng(1), (2, 9, 3), (2, 3, 5))
    x[0, 4, 1] = np.nan
    term = lambda x, t: jax.lax.clamp(-1.0, x, 1.0) * t  # noqa: E731
    found = memconv.custom_conv(term, x, t, combine=combine, padding="VALID", implementation="pallas")
    terms = np.clip(np.stack([x[:, :-1], x[:, 1:]], 2), -1, 1)[..., None] * t
    np.testing.assert_allclose(found, getattr(np, combine)(terms, (2, 3)), rtol=1e-6)
    assert launched == {"sum_onto_outputs"}
