"""XLA's planned temporaries, forward and backward, for this machine and for an H100."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from checks import needs_mosaic, shaped, training_step

import memconv

MB = 10**6
H100 = pytest.param("h100", marks=needs_mosaic)


def temporaries(fn, *shapes, target):
    return memconv.memory_report(training_step(fn, len(shapes)), *shaped(*shapes), target=target).temp_bytes


def beside_the_output(fn, *shapes, target):
    """The temporaries if the output is a result, and its cotangent, the first of `shapes`, an argument."""

    def both(g, *args):
        y, pullback = jax.vjp(fn, *args)
        return y, pullback(g)

    return memconv.memory_report(both, *shaped(*shapes), target=target).temp_bytes


@pytest.mark.parametrize("target", [None, H100])
@pytest.mark.parametrize(
    ("x_shape", "features"),
    [
        ((128, 32, 32, 64), 64),
        ((96, 28, 28, 64), 96),
        ((127, 31, 31, 81), 81),
        ((97, 29, 29, 65), 95),
        ((64, 24, 24, 48), 72),
    ],
)
def test_a_similarity_layer_holds_at_most_twice_its_input_and_output(target, x_shape, features):
    shape, both = (3, 3, x_shape[-1], features), 4 * math.prod(x_shape[:-1]) * (x_shape[-1] + features)
    assert temporaries(memconv.similarity_conv, x_shape, shape, shape, target=target) <= 2 * both + 16 * MB


@pytest.mark.parametrize("target", [None, H100])
@pytest.mark.parametrize("combine", ["sum", "max", "logsumexp"])
def test_a_custom_layer_holds_at_most_four_inputs(target, combine):
    fn = partial(memconv.custom_conv, lambda x, t, w: w * jnp.exp(-((x - t) ** 2)), combine=combine)
    image = (128, 32, 32, 64)
    assert beside_the_output(fn, image, image, (3, 3, 64, 64), (64,), target=target) <= 4 * 4 * math.prod(image)


@pytest.mark.parametrize("target", [None, H100])
@pytest.mark.parametrize("reduce", ["min", "mean", "softmin"])
@pytest.mark.parametrize("length", [10, 100])
def test_a_fused_reduction_never_holds_the_map(target, reduce, length):
    fn = partial(memconv.distance_conv, per_channel=True, reduce=reduce)
    assert temporaries(fn, (128, 1000, 5), (length, 5, 200), target=target) <= 32 * MB


@pytest.mark.parametrize("target", [None, H100])
def test_the_unreduced_map_needs_at_most_one_more_of_its_size(target):
    fn, shapes = partial(memconv.distance_conv, per_channel=True), [(128, 1000, 5), (10, 5, 200)]
    assert beside_the_output(fn, (128, 991, 5, 200), *shapes, target=target) <= 507 * MB + 32 * MB


def test_normalising_long_windows_holds_none_of_them_whole():
    fn = partial(memconv.distance_conv, normalize=True, reduce="softmin")
    assert temporaries(fn, (64, 5000, 1), (500, 1, 50), target=None) <= 48 * MB  # The windows alone are 576 MB.


@pytest.mark.parametrize("target", [None, H100])
@pytest.mark.parametrize(
    ("x_shape", "shape"),
    [((1, 10**6, 1), (4096, 1, 4)), ((10**6, 1), (50_000, 1, 1)), ((1, 1080, 1920, 3), (64, 64, 3, 2))],
)
def test_a_long_normalised_window_holds_at_most_eight_inputs(target, x_shape, shape):
    fn = partial(memconv.distance_conv, normalize=True, reduce="min")
    assert temporaries(fn, x_shape, shape, target=target) <= 8 * 4 * math.prod(x_shape)


@pytest.mark.parametrize("target", [None, H100])
@pytest.mark.parametrize(("reduce", "normalize"), [(None, True), ("mean", True), ("softmin", True), ("softmin", False)])
def test_no_temporary_grows_with_the_window(target, reduce, normalize):
    fn = partial(memconv.distance_conv, normalize=normalize, reduce=reduce)
    assert temporaries(fn, (1, 10**6, 1), (20_000, 1, 2), target=target) <= 100 * MB  # The windows are 78 GB.


@needs_mosaic
def test_an_output_of_four_gigabytes_compiles():
    held = temporaries(memconv.similarity_conv, (1, 2048, 2048, 3), *[(3, 3, 3, 256)] * 2, target="h100")
    assert held <= 1.1 * 2048 * 2048 * 256 * 4


@needs_mosaic
@pytest.mark.parametrize(("channels", "features"), [(64, 64), (4, 16)])
def test_layers_hold_no_gradient_ahead_of_its_time(channels, features):
    def network(x, t):
        for _ in range(8):
            x = jax.checkpoint(lambda x, t: memconv.adder_conv(x, t, eta=None)[..., :channels])(x, t)
        return x

    shape = (64, 32, 32, channels)
    one = 4 * math.prod(shape)
    assert (
        temporaries(network, shape, (3, 3, channels, features), target="h100") <= (10 + 2 * features // channels) * one
    )


@needs_mosaic
@pytest.mark.parametrize(
    ("fn", "x_shape", "shapes"),
    [
        (partial(memconv.similarity_conv, strides=2), (32, 224, 224, 3), [(7, 7, 3, 64)] * 2),
        (partial(memconv.adder_conv, strides=2), (31, 224, 224, 3), [(7, 7, 3, 64)]),
        (partial(memconv.similarity_conv, strides=2, feature_group_count=144), (29, 56, 56, 144), [(5, 5, 1, 144)] * 2),
        (partial(memconv.distance_conv, normalize=True), (128, 1000, 1), [(100, 1, 200)]),
    ],
)
def test_a_thin_layer_holds_little_but_its_output(fn, x_shape, shapes):
    output = jax.eval_shape(fn, *shaped(x_shape, *shapes))
    assert temporaries(fn, x_shape, *shapes, target="h100") <= 4 * output.size + 6 * MB
