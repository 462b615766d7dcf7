"""XLA's planned temporaries, forward and backward, for this machine and for an H100."""

from functools import partial

import jax
import pytest
from checks import needs_mosaic, shaped, training_step

import memconv

MB = 10**6
H100 = pytest.param("h100", marks=needs_mosaic)


def temporaries(fn, *shapes, target):
    return memconv.memory_report(training_step(fn, len(shapes)), *shaped(*shapes), target=target).temp_bytes


@pytest.mark.parametrize("target", [None, H100])
@pytest.mark.parametrize(
    ("x_shape", "features"), [((128, 32, 32, 64), 64), ((96, 28, 28, 64), 96), ((127, 31, 31, 81), 81)]
)
def test_a_similarity_layer_holds_at_most_four_inputs(target, x_shape, features):
    shape, (x,) = (3, 3, x_shape[-1], features), shaped(x_shape)
    assert temporaries(memconv.similarity_conv, x_shape, shape, shape, target=target) <= 4 * x.size * 4


@pytest.mark.parametrize("target", [None, H100])
@pytest.mark.parametrize("reduce", ["min", "mean", "softmin"])
@pytest.mark.parametrize("length", [10, 100])
def test_a_fused_reduction_never_holds_the_map(target, reduce, length):
    fn = partial(memconv.distance_conv, per_channel=True, reduce=reduce)
    assert temporaries(fn, (128, 1000, 5), (length, 5, 200), target=target) <= 32 * MB


@pytest.mark.parametrize("target", [None, H100])
def test_the_unreduced_map_needs_at_most_one_more_of_its_size(target):
    def both(g, *args):
        y, pullback = jax.vjp(partial(memconv.distance_conv, per_channel=True), *args)
        return y, pullback(g)

    args = shaped((128, 991, 5, 200), (128, 1000, 5), (10, 5, 200))
    assert memconv.memory_report(both, *args, target=target).temp_bytes <= 507 * MB + 32 * MB


def test_normalising_long_windows_holds_none_of_them_whole():
    fn = partial(memconv.distance_conv, normalize=True, reduce="softmin")
    assert temporaries(fn, (64, 5000, 1), (500, 1, 50), target=None) <= 48 * MB  # The windows alone are 576 MB.
