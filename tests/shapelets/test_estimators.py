import pickle

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from memconv.shapelets import ShapeletClassifier, ShapeletTransform, _distilling, _linear, _progress

T = np.linspace(0, 1, 12)
SHAPES = {"bump": np.sin(np.pi * T), "ramp": T, "$\\wave$": np.sin(4 * np.pi * T)}


def generated(seed, count=45, noise=0.1):
    """Two channels and unequal lengths. The second channel holds the class's shape, from the step that is returned."""
    rng, labels = np.random.default_rng(seed), np.resize(list(SHAPES), count)
    series = [rng.normal(0, noise, (2, steps)) for steps in rng.integers(22, 33, count)]
    starts = np.array([rng.integers(one.shape[1] - len(T)) for one in series])
    for one, label, start in zip(series, labels, starts, strict=True):
        one[1, start : start + len(T)] += SHAPES[label]
    return series, labels, starts


(X, Y, _), (TEST, TRUTH, STARTS) = generated(0), generated(1, 90)


def drawn(count=200, **options):
    return ShapeletClassifier(count, n_candidates=count, random_state=0, **options)


@pytest.fixture(scope="module")
def model():
    return ShapeletClassifier(6, n_candidates=500, random_state=0).fit(X, Y)


@parametrize_with_checks([drawn(12), ShapeletTransform(6, n_candidates=6)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks([ShapeletClassifier(), ShapeletClassifier(20), ShapeletTransform(), ShapeletTransform(20)])
def test_scikit_learns_checks_at_full_size(estimator, check):
    check(estimator)


def test_a_few_learned_shapelets_beat_as_many_drawn_ones(model):
    assert len(model.shapelets_) == 6
    assert model.score(TEST, TRUTH) >= 0.95 > drawn(6).fit(X, Y).score(TEST, TRUTH) + 0.1


def test_gradients_lower_the_loss_on_new_series(monkeypatch):
    (x, y, _), (test, truth, _) = generated(2, noise=0.3), generated(3, 150, noise=0.3)

    def loss():
        model = ShapeletClassifier(3, n_candidates=300, random_state=0).fit(x, y)
        return -np.log(model.predict_proba(test)[truth[:, None] == model.classes_]).mean()

    refined = loss()
    monkeypatch.setattr(_distilling, "_RATE", 0)
    assert refined < 0.9 * loss()


def test_steps_that_raise_the_held_out_loss_are_not_taken(monkeypatch):
    monkeypatch.setattr(_distilling, "_RATE", 50)
    wild = ShapeletClassifier(6, n_candidates=500, random_state=0).fit(X, Y)
    assert wild.score(TEST, TRUTH) >= 0.9


def test_labels_that_mean_nothing_give_no_confidence():
    labels = np.random.default_rng(0).permutation(len(TEST)) % 2
    assert drawn(600).fit(TEST, labels).predict_proba(X).max(1).mean() < 0.6


@pytest.mark.parametrize("rows", [[0, 1, 2], [0, 1, 2, 3, 4, 6, 7]])
def test_a_class_may_have_one_series(rows):
    series = [X[row] for row in rows]
    assert_array_equal(drawn().fit(series, Y[rows]).predict(series), Y[rows])


def test_variants_that_a_warp_ruins_teach_nothing():
    rng, y = np.random.default_rng(0), np.arange(120) % 2
    x = 100.0 * (np.arange(32) % 4 == 0) + rng.normal(0, 0.3, (120, 32)) + y[:, None] * (np.arange(32) % 4 == 2)
    assert ShapeletClassifier(10, n_candidates=500, random_state=0).fit(x[:40], y[:40]).score(x[40:], y[40:]) >= 0.9


def test_every_layout_gives_the_same_model():
    series = [one[1:] for one in X]
    table = np.array([np.pad(one[0], (0, 40 - one.size), constant_values=np.nan) for one in series])
    held = np.empty(len(series), object)
    held[:] = [one[0] for one in series]
    masked = np.ma.array(np.nan_to_num(table, nan=9), mask=np.isnan(table))
    layouts = [
        table,
        table[:, None],
        table.tolist(),
        [one[0].tolist() for one in series],
        held,
        masked,
        masked[:, None],
    ]
    expected = drawn(40).fit(series, Y).predict_proba(series)
    for layout in layouts:
        assert_array_equal(drawn(40).fit(layout, Y).predict_proba(layout), expected)


@pytest.mark.parametrize(("scale", "shift"), [(1e-200, 0), (1e200, 0), (1, 1e9)])
def test_units_do_not_matter(scale, shift):
    train, test = ([one * [[1], [scale]] + shift for one in part] for part in (X, TEST))
    assert_allclose(drawn().fit(train, Y).predict_proba(test), drawn().fit(X, Y).predict_proba(TEST), atol=0.02)


def test_gaps_dead_channels_and_wild_values_leave_it_right():
    rng = np.random.default_rng(0)
    train, test = ([np.where(rng.random(one.shape) < 0.1, np.nan, one) for one in part] for part in (X, TEST))
    train[0][0], test[0][0], test[1][0, 3] = np.nan, np.nan, 1e300
    model = drawn(600).fit(train, Y)
    assert model.score(test, TRUTH) >= 0.9
    assert_allclose(model.predict_proba(test).sum(1), 1)


def test_constant_series_give_the_commonest_class():
    model = ShapeletClassifier(4, n_candidates=20, random_state=0).fit(np.ones((5, 2, 30)), [1, 1, 1, 1, 2])
    assert model.predict(np.ones((1, 2, 30))).tolist() == [1]


def test_a_large_training_set_is_sampled_from_every_class(monkeypatch):
    monkeypatch.setattr(_linear, "_CHOOSING", 20)
    monkeypatch.setattr(_distilling, "MOST_SERIES", 20)
    labels = np.array(["rare", *Y[1:]])
    model = ShapeletClassifier(20, n_candidates=500, class_weight="balanced", random_state=0).fit(X, labels)
    assert model.score(TEST, TRUTH) >= 0.85
    assert np.isfinite(model.importances_).all()


def test_it_works_in_a_pipeline_a_grid_search_and_a_pickle():
    pipeline = make_pipeline(ShapeletTransform(n_candidates=1, random_state=0), StandardScaler(), RidgeClassifier())
    search = GridSearchCV(pipeline, {"shapelettransform__max_shapelets": [1, 300]}, cv=2).fit(X, Y)
    loaded = pickle.loads(pickle.dumps(search.best_estimator_))
    assert loaded.score(TEST, TRUTH) == search.score(TEST, TRUTH) >= 0.9
    assert loaded[:-1].get_feature_names_out()[-2:].tolist() == ["shapelet299_place", "shapelet299_count"]


def test_the_transform_picks_the_classifiers_shapelets(model):
    transform = ShapeletTransform(6, n_candidates=500, random_state=0).fit(X, Y)
    assert_array_equal(transform.transform(TEST)[:, ::3], model.best_match(TEST)[0])


def test_importances_add_up_to_each_class_s_lead(model):
    logits = model.decision_function(X)
    leads = [logits[label == Y, i].mean() - logits[label != Y, i].mean() for i, label in enumerate(model.classes_)]
    assert_allclose(model.importances_.sum(1), leads, 1e-3)


def test_the_most_important_shapelet_matches_the_class_s_shape(model):
    distances, waves = model.best_match(TEST)[0], model.classes_[0] == TRUTH
    present = distances[waves].mean(0) < distances[~waves].mean(0)  # Another may tell the class by its absence.
    index = (model.importances_[0] * present).argmax()
    shapelet, starts = model.shapelets_[index], model.best_match(TEST, index)[1][waves, 0]
    assert 1 in shapelet.channels
    assert np.median(abs(starts + shapelet.steps(0).mean() - (STARTS[waves] + len(T) / 2))) < len(T) / 2


def test_the_plot_lays_each_shapelet_on_its_best_match(tmp_path):
    model = drawn(30).fit(X, Y)
    kinds = {(s.normalized, s.differenced): i for i, s in enumerate(model.shapelets_) if len(s.channels) == 1}
    figure = model.plot(X, Y, list(kinds.values()))
    assert len(figure.axes) == 4 * len(kinds) >= 12
    for axes in figure.axes[::4]:  # A drawn shapelet is a window of some training series.
        series, shapelet = axes.lines
        assert_allclose(series.get_ydata().take(shapelet.get_xdata(), mode="clip"), shapelet.get_ydata(), atol=1e-4)
    figure.savefig(tmp_path / "plot.png", dpi=30)
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("verbose", "terminal", "long", "shown"),
    [(None, 1, 0, True), (None, 1, 99, False), (None, 0, 0, False), (True, 0, 99, True), (False, 1, 0, False)],
)
def test_a_long_fit_shows_progress(monkeypatch, capsys, verbose, terminal, long, shown):
    monkeypatch.setenv("TTY_COMPATIBLE", str(terminal))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(_progress, "_LONG", long)
    drawn(20, verbose=verbose).fit(X, Y)
    out, err = capsys.readouterr()
    assert (out, "Matching 20 shapelets" in err, bool(err)) == ("", shown, shown)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        ([np.ones((1, 9)), np.ones((2, 9))], [0, 1], {}, "of 1 and of 2 channels"),
        ([[1, 2, 3], [1, np.inf]], [0, 1], {}, "series 1 of X: it holds an infinity"),
        ([[1, 2, 3], [np.nan]], [0, 1], {}, "series 1 of X: all its values are NaN"),
        ([[1, 2, 3], []], [0, 1], {}, "series 1 of X"),
        ([[1, 2, 3], ["a"]], [0, 1], {}, "series 1 of X"),
        (np.ones((2, 1, 3, 3)), [0, 1], {}, r"shape \(1, 3, 3\)"),
        (np.ones((2, 50, 1)), [0, 1], {}, "swap its last two axes"),
        (X, Y[1:], {}, "inconsistent numbers of samples"),
        (X, ["a"] * len(X), {}, "only one class"),
        (X[:3], ["a", None, "b"], {}, "series 1 has no label"),
        (X, Y, {"max_shapelets": 0}, "max_shapelets must be a positive integer"),
        (X, Y, {"shapelet_lengths": [5, 33]}, "longest series' 32"),
        (X, Y, {"shapelet_lengths": 0.2}, "shapelet_lengths must be a positive integer"),
    ],
)
def test_bad_input_is_named(x, y, options, message):
    with pytest.raises(ValueError, match=message):
        ShapeletClassifier(**options).fit(x, y)


def test_new_series_must_have_the_same_channels(model):
    with pytest.raises(ValueError, match="X has 1 channels, but ShapeletClassifier was fitted on 2"):
        model.predict(np.ones((3, 30)))


def test_a_table_of_another_width_must_be_meant():
    x = np.array([one[1, :22] for one in X])
    model = drawn(20).fit(x, Y)
    with pytest.raises(ValueError, match=r"21 features.*pass \(series, 1, steps\)"):
        model.predict(x[:, 1:])
    assert model.predict(x[:, None, 1:]).shape == Y.shape
