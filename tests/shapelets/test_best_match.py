"""`best_match`'s k best matches and gaps, against a greedy search of the float64 map of distances."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import memconv
from memconv._reductions import search


def greedy(x, kernel, k, exclusion=None, **options):
    """`(k, [C,] F)` for one example, without the windows that hold a gap."""
    rank = kernel.ndim - 2
    with np.errstate(invalid="ignore"):
        distances = np.nan_to_num(oracle.distance(x, kernel, **options)[0], nan=np.inf, posinf=np.inf)
    starts = np.indices(distances.shape[:rank]).reshape(rank, -1).T * options.get("strides", 1)
    if exclusion is None:
        exclusion = (np.array(kernel.shape[:rank]) - 1) * options.get("kernel_dilation", 1)
    found, positions = np.full((k, *distances.shape[rank:]), np.inf), np.full((k, *distances.shape[rank:]), -1)
    for index in np.ndindex(distances.shape[rank:]):
        column, chosen = distances[..., *index].ravel(), []
        for p in np.argsort(column, kind="stable"):
            apart = np.abs(starts[chosen] - starts[p])
            if options.get("padding") == "CIRCULAR":
                apart = np.minimum(apart, x.shape[:rank] - apart)
            if len(chosen) < k and column[p] < np.inf and (apart > exclusion).any(1).all():
                found[len(chosen), *index], positions[len(chosen), *index] = column[p], p
                chosen.append(p)
    return found, positions


def drawn(x_shape, kernel_shape):
    rng = np.random.default_rng(0)
    x = rng.normal(size=x_shape).astype(np.float32)
    x.flat[rng.choice(x.size, 4)] = [np.nan, np.nan, np.inf, -np.inf]
    return x, rng.normal(size=kernel_shape).astype(np.float32)


@pytest.mark.parametrize(
    ("x_shape", "kernel_shape", "options"),
    [
        ((3, 40, 1), (5, 1, 3), {"normalize": True, "exclusion": 2}),
        ((2, 30, 4), (3, 2, 6), {"feature_group_count": 2, "per_channel": True, "kernel_dilation": 2, "metric": "l1"}),
        ((2, 9, 11, 1), (2, 3, 1, 2), {"strides": 2, "padding": "SAME", "implementation": "reference"}),
        ((2, 9, 11, 1), (2, 3, 1, 2), {"exclusion": (0, 4), "padding": "CIRCULAR"}),
    ],
)
def test_matches_are_the_greedy_ones(x_shape, kernel_shape, options):
    x, kernel = drawn(x_shape, kernel_shape)
    found, positions = memconv.best_match(x, kernel, k=8, skip_gaps=True, **options)
    plain = {name: value for name, value in options.items() if name != "implementation"}
    expected, places = zip(*(greedy(one, kernel, 8, **plain) for one in x), strict=True)
    assert_array_equal(positions, places)
    assert_allclose(found, expected, 1e-4)


def test_a_ragged_batch_in_many_blocks_is_each_series_alone(monkeypatch):
    monkeypatch.setattr(search, "_BLOCK", 100)
    (x, kernel), lengths = drawn((3, 31, 2), (4, 1, 22)), np.array([31, 9, 17])
    options = {"padding": "CIRCULAR", "feature_group_count": 2}
    found, positions = memconv.best_match(x, kernel, k=3, skip_gaps=True, lengths=lengths, **options)
    expected, places = zip(*(greedy(a[:n], kernel, 3, **options) for a, n in zip(x, lengths, strict=True)), strict=True)
    assert_array_equal(positions, places)
    assert_allclose(found, expected, 1e-5)


@pytest.mark.parametrize("taps", [5, 130])
def test_the_best_normalised_match_holds_no_gap(taps):
    x, kernel = drawn((6, 200, 1), (taps, 1, 2))
    x[0, ::4] = np.nan
    found, positions = memconv.best_match(x, kernel, skip_gaps=True, normalize=True)
    expected, places = zip(*(greedy(one, kernel, 1, normalize=True) for one in x), strict=True)
    assert_array_equal(positions, np.array(places)[:, 0])
    assert_allclose(found, np.array(expected)[:, 0], 1e-4)
    assert positions[0].tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("k", "dx", "dk"), [(None, [0, 0, 0, 2, 0], [-2, 0]), (3, [0, 6, 8, 2, 0], [-8, -8])], ids=["one", "three"]
)
def test_gradients_reach_the_matches_and_no_gap(k, dx, dk):
    def total(x, kernel):
        found, _ = memconv.best_match(x[:, None], kernel[:, None, None], k=k, skip_gaps=True, metric="squared_l2")
        return found.sum()

    gradients = jax.grad(total, (0, 1))(jnp.array([jnp.nan, 3, 4, 1, 0]), jnp.zeros(2))
    assert [a.tolist() for a in gradients] == [dx, dk]


def test_a_gap_wins_unless_it_is_skipped():
    found, positions = memconv.best_match(np.float32([[1], [np.nan], [0]]), np.zeros((1, 1, 1)), k=2)
    assert_array_equal(found, [[np.nan], [0]])
    assert positions.tolist() == [[1], [2]]


def test_an_empty_batch_has_no_matches():
    assert memconv.best_match(np.zeros((0, 9, 1)), np.zeros((2, 1, 3)), k=2)[1].shape == (0, 2, 3)


def test_it_holds_the_distances_of_a_few_filters_at_a_time():
    x, kernel = jax.ShapeDtypeStruct((64, 20_000, 1), jnp.float32), jax.ShapeDtypeStruct((16, 1, 512), jnp.float32)
    plan = memconv.memory_report(lambda *arrays: memconv.best_match(*arrays, k=5), x, kernel)
    assert plan.temp_bytes < 50e6  # The whole map is 2.6 GB.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be a positive integer"),
        ({"exclusion": 1}, "needs several matches"),
        ({"k": 2, "exclusion": -1}, "exclusion must be"),
        ({"k": 2, "exclusion": 0.25}, "exclusion must be"),
        ({"k": 2, "exclusion": (1, 1)}, "exclusion must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        memconv.best_match(np.zeros((9, 1)), np.zeros((2, 1, 1)), **options)
