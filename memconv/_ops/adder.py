"""AdderNet's convolution."""

import functools
import math
import numbers

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from memconv import _checks
from memconv._contraction.backend import Backend, Implementation
from memconv._contraction.convolve import Convolution, convolve
from memconv._contraction.metrics import adder
from memconv._contraction.sums import summing_dtype
from memconv._window import Ints, Padding, Window


def adder_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    eta: float | None = 0.2,
    padding: Padding = "SAME",
    strides: Ints = 1,
    kernel_dilation: Ints = 1,
    feature_group_count: int = 1,
    implementation: Implementation = "auto",
) -> jax.Array:
    """`y = −Σ|x − kernel|` over each window, with surrogate gradients (Chen et al., "AdderNet", 2020).

    For a cotangent `g`, the input's gradient is `Σ clip(kernel − x, −1, 1)·g`, and the kernel's is `Σ (x − kernel)·g`
    scaled to the norm `eta·√kernel.size`. A kernel gradient of 0 stays 0.

    >>> adder_conv(jnp.array([[3.0], [0.5]]), jnp.zeros((2, 1, 1)), padding="VALID").tolist()
    [[-3.5]]

    Args:
        x: `(*batch, *spatial, C)`, with 1 to 3 spatial axes.
        kernel: `(*window, C // feature_group_count, F)`.
        eta: a positive number, or None to leave the kernel's gradient unscaled. The scaling is not linear, so
            forward mode in the kernel needs None.
        padding, strides, kernel_dilation, feature_group_count, implementation: as in `similarity_conv`.

    Returns:
        `(*batch, *positions, F)`.
    """
    if eta is not None and (
        isinstance(eta, bool) or not isinstance(eta, numbers.Real) or not 0 < float(eta) < math.inf
    ):
        raise ValueError(f"eta must be a positive Python number or None, got eta={eta!r}")
    dtype, (x, kernel) = _checks.floating(x=x, kernel=kernel)
    window = Window.of(
        x.shape,
        kernel.shape,
        strides=strides,
        padding=padding,
        kernel_dilation=kernel_dilation,
        feature_group_count=feature_group_count,
    )
    with jax.named_scope("adder_conv"):
        if eta is not None:
            # Outside the batch's devices and in float32: the norm is the whole gradient's, and float16 would overflow.
            kernel = _with_gradient_norm(float(eta) * math.sqrt(kernel.size), kernel.astype(summing_dtype(kernel)))
        return convolve(Convolution(adder, window, Backend.of(implementation, dtype), dtype), x, kernel)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient_norm(norm: float, kernel: jax.Array) -> jax.Array:
    return kernel


def _rescale(norm: float, _: None, gradient: jax.Array) -> tuple[jax.Array]:
    largest = jax.lax.stop_gradient(jnp.abs(gradient).max())
    unit = gradient / jnp.where(largest == 0, 1, largest)  # Its squares neither overflow nor vanish.
    return (unit * (norm * jax.lax.rsqrt(jnp.where(largest == 0, 1, (unit * unit).sum()))),)


_with_gradient_norm.defvjp(lambda norm, kernel: (kernel, None), _rescale)
