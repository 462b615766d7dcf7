"""The SimNet similarity operator."""

from typing import Literal

import jax
from jax.typing import ArrayLike

from memconv import _checks
from memconv._contraction.backend import Backend, Implementation
from memconv._contraction.convolve import Convolution, convolve
from memconv._contraction.metrics import l1, squared_l2
from memconv._window import Ints, Padding, Window

METRICS = {"l1": l1, "squared_l2": squared_l2}


def similarity_conv(
    x: ArrayLike,
    templates: ArrayLike,
    weights: ArrayLike,
    *,
    metric: Literal["l1", "squared_l2"] = "l1",
    padding: Padding = "SAME",
    strides: Ints = 1,
    kernel_dilation: Ints = 1,
    feature_group_count: int = 1,
    implementation: Implementation = "auto",
) -> jax.Array:
    """A convolution whose product is a weighted distance to a template (Cohen and Shashua, "SimNets", 2014).

    `y[p, f] = Σ_{k,c} weights[k, c, f] · φ(x[p + k, c] − templates[k, c, f])`. The SimNets papers put a minus in
    front. The backward pass keeps the three arguments and nothing else.

    >>> import jax.numpy as jnp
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
        layer = Convolution(METRICS[metric], window, Backend.of(implementation, dtype), dtype)
        return convolve(layer, x, templates, weights)
