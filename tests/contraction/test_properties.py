"""What holds for any values. The shapes are fixed, so each function compiles once."""

from functools import partial

import jax
import numpy as np
from checks import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import memconv

# Small whole numbers make ties, zeros and constant windows common, and keep sums exact.
whole = st.integers(-4, 4).map(float)
xs, filters = arrays(np.float32, (2, 41, 2), elements=whole), arrays(np.float32, (3, 2, 4), elements=whole)
distance = jax.jit(memconv.distance_conv, static_argnames=["metric", "reduce", "per_channel", "normalize"])
quick = settings(max_examples=30)


@quick
@given(xs, filters)
def test_reductions_reduce_the_map(x, kernel):
    d = np.asarray(distance(x, kernel))
    least, position = memconv.best_match(x, kernel)
    np.testing.assert_array_equal(position, d.argmin(1))
    assert_close(least, d.min(1))
    assert_close(distance(x, kernel, reduce="mean"), d.mean(1))
    soft = distance(x, kernel, reduce="softmin")
    assert (d.min(1) - 1e-5 <= soft).all()
    assert (soft <= d.mean(1) + 1e-5).all()


@quick
@given(xs, filters, st.integers(-(2**20), 2**20))
def test_a_common_shift_changes_nothing(x, kernel, shift):
    np.testing.assert_array_equal(distance(x + shift, kernel + shift), distance(x, kernel))


@quick
@given(xs, filters, st.integers(-(2**16), 2**16), st.integers(1, 64))
def test_normalised_matching_ignores_level_and_scale(x, kernel, shift, scale):
    squares = partial(distance, normalize=True, metric="squared_l2")
    assert_close(squares(x * scale + shift, kernel), squares(x, kernel))


@quick
@given(xs, filters)
def test_the_layers_agree_with_each_other(x, kernel):
    l1 = distance(x, kernel, metric="l1")
    np.testing.assert_array_equal(distance(x, kernel, metric="l1", per_channel=True).sum(-2), l1)
    np.testing.assert_array_equal(memconv.adder_conv(x, kernel, padding="VALID"), -l1)
    np.testing.assert_array_equal(memconv.similarity_conv(x, kernel, np.ones_like(kernel), padding="VALID"), l1)
