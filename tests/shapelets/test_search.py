"""The features, against a float64 loop over each `Shapelet` as users see it; and the gradient that refines them."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import memconv
from memconv.shapelets import ShapeletTransform, _distilling, _search
from memconv.shapelets._series import Scaling, Series


def distances(shapelet, one, deviation):
    """To each window; +inf where over a third is missing, unless that is so of all."""
    one, gaps = one[list(shapelet.channels)], np.isnan(one[list(shapelet.channels)])
    steps = np.arange(one.shape[1])
    one = np.array([np.interp(steps, steps[~gap], row[~gap]) for row, gap in zip(one, gaps, strict=True)])
    if shapelet.differenced:
        one = np.diff(one, append=one[:, -1:])
    starts = np.arange(max(len(steps) - shapelet.steps(0)[-1] - shapelet.differenced, 1))
    index = np.minimum(starts[:, None] + shapelet.steps(0), steps[-1])
    windows, scale = one[:, index], deviation[list(shapelet.channels), None, None]
    if shapelet.normalized:
        windows = windows - windows[..., :1]
        spread = windows.std(2, keepdims=True)
        windows, scale = (windows - windows.mean(2, keepdims=True)) / np.where(spread > 1e-9, spread, np.inf), 1
    found = np.sqrt(np.square((windows - shapelet.values[:, None]) / scale).sum((0, 2)))
    whole = gaps[:, index].mean((0, 2)) <= 1 / 3
    return np.where(whole | ~whole.any(), found, np.inf)


def check(model, train, series):
    deviation, features = np.nanstd(np.hstack(train), 1), model.transform(series).reshape(len(series), -1, 3)
    for row, one in enumerate(series):
        for shapelet, (least, place, count) in zip(model.shapelets_, features[row], strict=True):
            if np.isnan(one).any() and shapelet.differenced and shapelet.normalized:
                continue  # Across a gap the changes are equal but for rounding.
            found = distances(shapelet, one, deviation)
            assert_allclose([least, found[int(place * len(found))]], found.min(), 1e-3, 1e-3)
            low, high = ((found < shapelet.threshold + slack).sum() for slack in (-1e-3, 1e-3))
            assert low <= round(count * np.isfinite(found).mean()) <= high


@settings(max_examples=6)
@given(st.lists(st.integers(1, 32), min_size=1, max_size=4), st.sampled_from([0, 1e9]), st.integers(0, 99))
def test_features_of_series_of_any_length_and_level(lengths, level, seed):
    rng = np.random.default_rng(seed)
    train, test = ([level + rng.normal(size=(2, n)) * [[1], [50]] for n in sizes] for sizes in ([30, 25, 12], lengths))
    check(ShapeletTransform(40, random_state=seed).fit(train), train, test + train)


def test_windows_that_are_mostly_gap_are_left_out():
    rng = np.random.default_rng(0)
    train, test = ([rng.normal(size=(2, 32)) for _ in range(3)] for _ in range(2))
    test[0][:, 5:17], test[1][0, rng.random(32) < 0.2], test[2][:, :30] = np.nan, np.nan, np.nan
    check(ShapeletTransform(60, random_state=0).fit(train), train, test)


def test_a_normalised_shapelet_sees_a_small_series_beside_a_distant_one():
    rng = np.random.default_rng(0)
    train = [rng.normal(size=(2, 30)) + level for level in (0, 1e8)]
    model = ShapeletTransform(40, random_state=0).fit(train)
    normalized = [shapelet.normalized for shapelet in model.shapelets_]
    assert model.best_match(train, normalized)[0].min(0).max() < 1e-3
    assert_allclose(*model.best_match([train[0], train[0] + 1e8], normalized)[0], atol=1e-3)


def test_a_match_is_the_one_that_best_match_finds():
    x = np.random.default_rng(0).normal(size=(4, 2, 30))
    model = ShapeletTransform(40, random_state=0).fit(x)
    index, one = next(
        (i, s) for i, s in enumerate(model.shapelets_) if s.normalized and s.dilation > 1 and not s.differenced
    )
    series = x[:, list(one.channels)].swapaxes(1, 2)
    expected = memconv.best_match(series, one.values.T[..., None], normalize=True, kernel_dilation=one.dilation)
    assert_allclose(model.best_match(x, [index]), expected, atol=1e-4)


def test_one_program_serves_every_length_and_dilation():
    rng, before = np.random.default_rng(0), _search._match._cache_size()
    series = [rng.normal(size=(1, n)) for n in range(70, 128, 2)]
    model = ShapeletTransform(200, random_state=0).fit(series)
    model.transform(series), model.transform(series[:3])
    assert len({(s.values.shape, s.dilation) for s in model.shapelets_}) > 15
    assert _search._match._cache_size() <= before + 1


def test_a_call_holds_a_block_of_windows_and_no_distances():
    x = np.random.default_rng(0).normal(size=(1000, 1, 1000))
    bank = ShapeletTransform(random_state=0).fit(x).shapelets_
    _, block = next(_search._blocks(Series.of(x, bank.scaling), bank.values[0].size))
    plan = memconv.memory_report(_search._match, block, bank.kinds.at(0), bank.values[:64], bank.thresholds[:64])
    assert plan.peak_bytes < 8e6  # This block's distances would take 12 MB, and all of them 20 GB.


@pytest.mark.parametrize(
    ("lengths", "steps"),
    [([150] * 50, {256}), ([150] * 5000, {160}), ([*range(1, 1400)], {1536, 1024, 512, 256, 32}), ([5, 20], {32})],
)
def test_blocks_hold_every_series_once_in_few_shapes(lengths, steps):
    series = [np.arange(float(n))[None] for n in lengths]
    blocks = list(_search._blocks(Series.of(series, Scaling.of(series)), 11))
    assert sorted(np.concatenate([rows for rows, _ in blocks])) == list(range(len(lengths)))
    assert all(block.lengths.max() <= block.values.shape[-1] for _, block in blocks)
    assert {block.values.shape[-1] for _, block in blocks} == steps


def test_each_pick_lowers_the_ridge_loss_most():
    rng = np.random.default_rng(0)
    features, scales, targets = rng.normal(size=(30, 25, 1)), rng.uniform(0.5, 2, (25, 1)), rng.normal(size=(30, 2))
    features += features[:, :1]
    z, targets = ((features - features.mean(0)) / features.std(0) * scales)[..., 0], targets - targets.mean(0)

    def loss(columns):
        kernel = z[:, columns] @ z[:, columns].T + _distilling._PENALTY * 30 * 8 * np.eye(30)
        return np.sum(targets * np.linalg.solve(kernel, targets))

    expected = []
    for _ in range(8):
        expected.append(min(set(range(25)) - set(expected), key=lambda i: loss([*expected, i])))
    assert _distilling._picked(features, scales, targets, 8).tolist() == expected


def test_the_refining_gradient_is_that_of_the_ridge_loss():
    rng = np.random.default_rng(0)
    values, windows = rng.normal(size=(4, 2, 3)), rng.normal(size=(20, 4, 2, 3))
    features, targets = rng.normal(size=(20, 4, 3)), rng.normal(size=(20, 2))
    targets, scales = targets - targets.mean(0), rng.uniform(0.5, 2, (4, 3))

    def loss(values):
        z = np.dstack([np.sqrt(np.square(values - windows).sum((2, 3))), features[..., 1:]]).reshape(20, -1)
        z, penalty = (z - z.mean(0)) / z.std(0) * scales.ravel(), _distilling._PENALTY * 20 * 4
        weights = np.linalg.solve(z.T @ z + penalty * np.eye(12), z.T @ targets)
        return np.square(z @ weights - targets).sum() + penalty * np.square(weights).sum()

    steps = 1e-6 * np.eye(values.size).reshape(-1, *values.shape)
    expected = [(loss(values + step) - loss(values - step)) / 2e-6 for step in steps]
    assert_allclose(_distilling.gradient(values, windows, features, scales, targets).ravel(), expected, atol=1e-5)


@pytest.mark.parametrize("setting", [jax.enable_x64(True), jax.numpy_rank_promotion("raise")], ids=["x64", "ranks"])
def test_jax_settings_change_nothing(setting):
    x = np.random.default_rng(0).normal(size=(3, 2, 30))
    model = ShapeletTransform(40, random_state=0).fit(x)
    with setting:
        features = model.transform(x)
    assert_allclose(features, model.transform(x), atol=1e-5)
