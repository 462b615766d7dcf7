import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import memconv.linen
import memconv.nnx
from memconv.initializers import from_data

KEY = jax.random.key(0)


def rows(kernel):
    """One row for each filter, in sorted order."""
    return sorted(np.asarray(kernel).reshape(-1, kernel.shape[-1]).T.tolist())


def test_without_iterations_filters_are_distinct_windows_of_their_group():
    images = np.random.default_rng(0).integers(0, 256, (2, 1, 7, 6, 4), np.uint8)
    init = from_data(images, iterations=0, strides=(2, 1), padding=1, kernel_dilation=(1, 2), feature_group_count=2)
    kernel = init(KEY, (3, 2, 2, 10), jnp.bfloat16)
    assert kernel.dtype == jnp.bfloat16
    padded = np.pad(images[:, 0], ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = np.moveaxis(sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ..., ::2], 3, -1)
    for group in range(2):
        found = set(map(tuple, rows(kernel.astype(jnp.float32)[..., 5 * group : 5 * group + 5])))
        assert len(found) == 5
        assert found <= set(map(tuple, windows[..., 2 * group : 2 * group + 2].reshape(-1, 12).tolist()))


def test_k_means_finds_the_centres_far_from_zero_too():
    rng = np.random.default_rng(0)
    centres = np.array([[0, 5, 0], [5, 0, 5], [9, 9, 0]])
    series = (centres.repeat(200, 0) + rng.normal(0, 0.2, (600, 3)))[..., None]
    for offset in (0, 10_000):
        assert_allclose(rows(from_data(series + offset)(KEY, (3, 1, 3))), centres + offset, atol=0.05)


def test_a_rare_window_is_found_in_a_flat_background():
    series = np.zeros((600, 3, 1))
    series[:3], series[3:6] = 1, 2
    assert rows(from_data(series)(KEY, (3, 1, 3))) == [[0] * 3, [1] * 3, [2] * 3]


def test_with_too_few_distinct_windows_filters_repeat():
    assert_array_equal(from_data(np.full((600, 3, 1), 7.0))(KEY, (3, 1, 3)), np.full((3, 1, 3), 7))


def test_each_window_inside_the_lengths_is_as_likely_as_any_other():
    series = np.full((2, 10, 1), np.nan)
    series[0], series[1, :2] = 0, 10
    assert_allclose(from_data(series, lengths=[10, 2])(KEY, (2, 1, 1)), 1, atol=0.15)


def test_normalised_channels_are_clustered_by_shape_and_apart():
    rng = np.random.default_rng(0)
    shapes = np.array([[[-1, -1, 1, 1], [1, -1, 1, -1]], [[0, 0, 0, 0], [1, 1, -1, -1]]])
    shapes = np.concatenate([shapes, -shapes])
    series = np.stack([pair[rng.integers(0, 2, 50)] for pair in shapes], -1)
    series = series * rng.integers(1, 9, (50, 1, 4)) + rng.integers(0, 10_000, (50, 1, 4))
    kernel = from_data(series, normalize=True, per_channel=True, feature_group_count=2)(KEY, (4, 2, 4))
    for channel, pair in enumerate(shapes):
        group, within = divmod(channel, 2)
        assert rows(kernel[:, within, 2 * group : 2 * group + 2].round(4)) == sorted(pair.tolist())


def test_as_a_flax_initialiser_on_known_and_traced_data():
    series = np.resize(np.float32([0, 1, 4]), (600, 3, 1))
    layer = memconv.nnx.SimilarityConv(1, 3, 3, templates_init=from_data(series), rngs=nnx.Rngs(0))
    assert rows(layer.templates[..., 0]) == [[0, 1, 4]] * 3

    @jax.jit
    def distances(x):
        layer = memconv.linen.DistanceConv(3, 3, padding="VALID", kernel_init=from_data(x, iterations=0))
        return layer.apply(layer.init(KEY, x), x)

    assert_array_equal(distances(series), np.zeros((600, 1, 3)))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.ones((2, 5, 3)), {}, r"data of shape \(2, 5, 3\).*3 channels"),
        (np.ones((2, 2, 1)), {}, "longer than the input"),
        (np.ones((0, 5, 1)), {}, r"data.shape=\(0, 5, 1\)"),
        (np.full((2, 5, 1), np.nan), {}, r"nan at index \(0, 0, 0\)"),
        (np.full((2, 5, 1), np.inf), {"lengths": [3, 3]}, r"inf at index \(0, 0, 0\)"),
        (np.ones((2, 5, 1)), {"lengths": [5]}, r"lengths.shape=\(1,\)"),
        (np.ones((2, 5, 1)), {"lengths": [2, 5]}, "shorter than the window"),
        (np.ones((2, 5, 1)), {"iterations": -1}, "iterations=-1"),
        (np.ones((2, 5, 1)), {"samples": 3}, "samples=3"),
    ],
)
def test_bad_arguments_are_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        from_data(data, **options)(KEY, (3, 1, 4))
