"""A ragged batch gives what each series gives alone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import assert_close, assert_matches, normal, random_geometry, seeds

import memconv


@pytest.mark.parametrize("seed", seeds(8))
def test_each_series_as_if_alone(implementation, seed):
    rng, x_shape, shape, options = random_geometry(seed + 304, rank=1)
    options |= {"reduce": ("min", "mean", "softmin")[seed % 3], "per_channel": seed % 2 == 0}
    lengths = x_shape[-2] + np.array([0, 4, 1])
    x, kernel = normal(rng, (3, lengths.max(), x_shape[-1]), shape)
    alone = [oracle.distance(x[i, :n], kernel, **options) for i, n in enumerate(lengths)]
    x[np.arange(x.shape[1]) >= lengths[:, None]] = np.nan

    def pullback(g):
        dx, dk = zip(*(back(g[i]) for i, (_, back) in enumerate(alone)), strict=True)
        return np.stack([np.pad(d, [(0, x.shape[1] - len(d)), (0, 0)]) for d in dx]), sum(dk)

    fn = partial(memconv.distance_conv, lengths=lengths, implementation=implementation, **options)
    assert_matches(fn, (np.stack([y for y, _ in alone]), pullback), x, kernel)


@pytest.mark.parametrize("reduce", ["min", "mean", "softmin"])
def test_traced_lengths_out_of_range(reduce):
    x, kernel = normal(np.random.default_rng(0), (3, 6, 1), (3, 1, 2))

    @jax.jit
    def run(lengths):
        y, pullback = jax.vjp(partial(memconv.distance_conv, reduce=reduce, lengths=lengths), x, kernel)
        return y, *pullback(jnp.ones_like(y)), memconv.best_match(x, kernel, lengths=lengths)[1]

    y, dx, dk, position = run(jnp.array([2, -1, 99]))
    whole, pullback = oracle.distance(x[2], kernel, reduce=reduce)
    assert np.isposinf(y[:2]).all()
    assert (position[:2] == -1).all()
    assert not dx[:2].any()
    assert_close(y[2], whole)
    assert_close(dk, pullback(np.ones(2))[1])
