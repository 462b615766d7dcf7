"""Seeded geometries, and the comparison of a function with its float64 oracle."""

import os
import sys

import jax
import numpy as np
import pytest

from pallas_kernels.cards import Card, why_unsupported

PADDINGS = ("SAME", "VALID", "CIRCULAR", "REFLECT", "pairs", "SAME_LOWER", "CAUSAL", "integer")

needs_mosaic = pytest.mark.skipif(
    sys.platform != "linux" or bool(why_unsupported(Card(), np.float32)),
    reason="compiling the kernels needs Linux and a newer jax",
)


def seeds(count):
    """MEMCONV_TEST_SCALE=10 draws ten times as many geometries."""
    return range(count * int(os.environ.get("MEMCONV_TEST_SCALE", "1")))


def random_geometry(seed, rank=None):
    """A generator, the shapes of x and of a kernel, and the window's options. Seeds take the paddings in turn."""
    rng = np.random.default_rng(seed)
    padding = PADDINGS[seed % len(PADDINGS)]
    rank = 1 if padding == "CAUSAL" else rank or 1 + seed % 3

    def draw(low, high, count=rank):
        return tuple(rng.integers(low, high + 1, count).tolist())

    window, strides, dilation = draw(1, (5, 3, 2)[rank - 1]), draw(1, 3), draw(1, 2)
    sizes = tuple(
        (k - 1) * d + extra for k, d, extra in zip(window, dilation, draw(2, (12, 5, 3)[rank - 1]), strict=True)
    )
    groups, channels, features = (*draw(1, 2, 1), *draw(1, 3, 1), *draw(1, 5, 1))
    padding = {"pairs": tuple(zip(draw(-1, 2), draw(0, 2), strict=True)), "integer": 1}.get(padding, padding)
    options = {"strides": strides, "padding": padding, "kernel_dilation": dilation, "feature_group_count": groups}
    return (
        rng,
        (*draw(1, 2, rng.integers(3)), *sizes, groups * channels),
        (*window, channels, groups * features),
        options,
    )


def normal(rng, *shapes):
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def assert_close(got, want, tolerance=1e-5):
    """Every entry within `tolerance` of the largest."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * max(np.abs(want).max(initial=0), 1), equal_nan=False)


def value_and_gradients(fn, g, *args):
    def both(g, *args):
        y, pullback = jax.vjp(fn, *args)
        return y, *pullback(g.astype(y.dtype))

    return jax.jit(both)(g, *args)


def assert_matches(fn, expected, *args, tolerance=1e-5):
    """`fn(*args)` and all its gradients agree with `expected`, an oracle's (value, pullback)."""
    y, pullback = expected
    g = np.random.default_rng(0).integers(-8, 9, y.shape).astype(np.float32) / 4  # Exact in every float type.
    results = value_and_gradients(fn, g, *args)
    for got, want in zip(results, (y, *pullback(g)), strict=True):
        assert_close(got, want, tolerance)
    return results


def shaped(*shapes, dtype=np.float32):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def training_step(fn, count):
    """A loss on `fn` whose cotangent is a whole array, and its gradients in all `count` arguments."""
    return jax.value_and_grad(lambda *args: (fn(*args).astype(np.float32) ** 2).sum(), range(count))
