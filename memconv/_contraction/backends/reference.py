"""The plain formula, which autodiff differentiates as it would a user's own code."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from memconv._contraction.metrics import Metric, root
from memconv._contraction.sums import summing_dtype
from memconv._patches import patches
from memconv._window import Window


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_surrogate(metric: Metric, x: jax.Array, t: jax.Array) -> jax.Array:
    return metric.value(x - t)


@_with_surrogate.defjvp
def _surrogate_jvp(
    metric: Metric, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x, t), (dx, dt) = primals, tangents
    slope = metric.input_slope(x - t, dx) - metric.template_slope(x - t, dt)
    return _with_surrogate(metric, x, t), metric.factor * slope


def plain(metric: Metric, window: Window, x: jax.Array, kernels: Sequence[jax.Array], rooted: bool) -> jax.Array:
    """Σ w·φ(x − t) over each window, or its root, for `kernels` = (t, w) or (t,)."""
    dtype, batch = summing_dtype(x, kernels), x.shape[0]
    channels, features = kernels[0].shape[-2:]
    windows = patches(x.astype(dtype), window)[..., None]
    split = (window.taps, channels, window.groups, features // window.groups)
    shape = (*windows.shape[:-1], split[-1])
    t, *weights = (jnp.broadcast_to(jnp.moveaxis(a.astype(dtype).reshape(split), 2, 0), shape) for a in kernels)
    windows = jnp.broadcast_to(windows, shape)
    terms = _with_surrogate(metric, windows, t) if metric.surrogate else metric.value(windows - t)
    terms = terms * weights[0] if weights else terms
    sums = terms.sum((-3, -2)).reshape(batch, *window.output_shape, features)
    return root(sums) if rooted else sums
