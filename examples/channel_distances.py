"""The L2 distance, channel by channel, from 128 series of 1,000 steps and 5 channels to 200 filters of length 10.

Usage: python examples/channel_distances.py [h100|a100]
"""

import sys

import jax
import jax.numpy as jnp
from jax import Array

import memconv

target = sys.argv[1] if sys.argv[1:] else None
series = jax.ShapeDtypeStruct((128, 1000, 5), jnp.float32)
filters = jax.ShapeDtypeStruct((10, 5, 200), jnp.float32)


def plain(series: Array, filters: Array) -> Array:
    starts = jnp.arange(series.shape[1] - len(filters) + 1)
    windows = series[:, starts[:, None] + jnp.arange(len(filters))]
    return jnp.linalg.norm(windows[..., None] - filters, axis=2).min(axis=1).sum()


def fused(series: Array, filters: Array) -> Array:
    return memconv.distance_conv(series, filters, per_channel=True, reduce="min").sum()


print("Before: every window minus every filter, then the best match")
print(memconv.saved_residuals(plain, series, filters, target=target))
print("\nAfter: distance_conv, with the minimum fused")
print(memconv.saved_residuals(fused, series, filters, target=target))
