"""The SimNet similarity operator."""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from memconv import _checks, _names
from memconv._contraction.backend import Backend
from memconv._contraction.convolve import Convolution
from memconv._contraction.metrics import L1, SQUARED_L2, Metric
from memconv._sharding import over_batch
from memconv._window import Ints, Padding, Window

METRICS = {metric.name: metric for metric in (L1, SQUARED_L2)}


def similarity_conv(
    x: ArrayLike,
    templates: ArrayLike,
    weights: ArrayLike,
    *,
    metric: str = "l1",
    padding: Padding = "SAME",
    strides: Ints = 1,
    kernel_dilation: Ints = 1,
    feature_group_count: int = 1,
    implementation: str = "auto",
) -> jax.Array:
    """A convolution whose product is a weighted distance to a template (Cohen and Shashua, "SimNets", 2014).

    `y[p, f] = Σ_{k,c} weights[k, c, f] · φ(x[p + k, c] − templates[k, c, f])`. The SimNets papers put a minus in
    front. The backward pass keeps the three arguments and nothing else.

    >>> x = jnp.array([[1.0], [2.0], [4.0]])
    >>> similarity_conv(x, jnp.ones((2, 1, 1)), jnp.full((2, 1, 1), 10.0), padding="VALID").tolist()
    [[10.0], [40.0]]

    Args:
        x: `(*batch, *spatial, C)`, with 1 to 3 spatial axes. Integers are computed in floating point.
        templates: `(*window, C // feature_group_count, F)`.
        weights: the same shape as `templates`.
        metric: φ is `|·|` for "l1" and `(·)²` for "squared_l2".
        padding, strides, kernel_dilation, feature_group_count: as in `flax.nnx.Conv`. A padded position holds 0
            (except under "CIRCULAR" and "REFLECT") and counts like any other.
        implementation: "auto", "pallas", "xla" or "reference".

    Returns:
        `(*batch, *positions, F)`, in the promoted type of the arguments. Sums are taken in float32 or wider.
    """
    _checks.one_of("metric", metric, METRICS)
    dtype, (x, templates, weights) = _checks.floating(x=x, templates=templates, weights=weights)
    if weights.shape != templates.shape:
        raise ValueError(f"weights.shape={weights.shape} must equal templates.shape={templates.shape}")
    window = Window.of(
        x.shape,
        templates.shape,
        strides=strides,
        padding=padding,
        kernel_dilation=kernel_dilation,
        feature_group_count=feature_group_count,
        name="templates",
    )
    with jax.named_scope("similarity_conv"):
        y = _similarity(METRICS[metric], window, Backend.of(implementation, dtype), dtype, x, templates, weights)
        return checkpoint_name(y, _names.LAYER_OUTPUT)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _similarity(
    metric: Metric, window: Window, backend: Backend, dtype: jnp.dtype, x: jax.Array, *kernels: jax.Array
) -> jax.Array:
    return over_batch(Convolution(metric, window, backend, dtype), window.batch_rank(x), [x], kernels)
