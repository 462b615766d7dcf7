"""MEX pooling: the mean, the maximum, the minimum and all that lies between them."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from memconv import _checks
from memconv import _window as geometry
from memconv._pooling.mex import mex
from memconv._window import Ints, Padding, Window


def mex_pool(
    x: ArrayLike,
    window_shape: int | Sequence[int],
    *,
    beta: ArrayLike,
    strides: Ints = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
) -> jax.Array:
    """`log(mean(exp(beta·x))) / beta` over each window: the pooling of SimNets (Cohen, Sharir and Shashua, 2016).

    It is the mean at `beta=0`, the maximum at `beta=inf` and the minimum at `beta=-inf`, where equal extremes share
    the gradient equally. Memory does not grow with the window, forward or backward.

    Args:
        x: `(*batch, *spatial, C)`.
        window_shape: 1 to 3 sizes. An integer means a 1-D window.
        beta: a scalar, or `(C,)` for one per channel. It may be traced, and has a gradient, at 0 too.
        strides: 1 by default, as in Flax's `avg_pool`.
        padding: any that a convolution takes.
        count_include_pad: whether a padded position counts as a 0, as in `avg_pool`, or is left out.

    Returns:
        `(*batch, *out, C)`, of x's type, or float32 for integers.

    >>> import jax.numpy as jnp
    >>> x = jnp.array([[1.0], [3.0], [2.0], [8.0]])
    >>> [mex_pool(x, 2, beta=beta, strides=2)[:, 0].tolist() for beta in (-jnp.inf, 0.0, jnp.inf)]
    [[1.0, 2.0], [2.0, 5.0], [3.0, 8.0]]
    """
    _, (x,) = _checks.floating(x=x)
    beta = _checks.real_array("beta", beta)
    window = _pooling_window(x.shape, window_shape, strides, padding)
    if beta.shape not in ((), (1,), x.shape[-1:]):
        raise ValueError(f"beta must be a scalar or have shape {x.shape[-1:]}, got beta.shape={beta.shape}")
    with jax.named_scope("mex_pool"):
        return mex(x, beta, window, _checks.flag("count_include_pad", count_include_pad))


def _pooling_window(shape: tuple[int, ...], sizes: int | Sequence[int], strides: Ints, padding: Padding) -> Window:
    sizes = geometry.window_shape("window_shape", sizes)
    if len(shape) <= len(sizes):
        raise ValueError(
            f"x must have shape (*batch, *spatial, channels) with {len(sizes)} spatial axes to match "
            f"window_shape={sizes}, got x.shape={shape}"
        )
    try:
        return Window.of((*shape[:-1], 1), (*sizes, 1, 1), strides=strides, padding=padding, name="pool")
    except ValueError as error:
        raise ValueError(f"cannot pool x.shape={shape} with window_shape={sizes}: {error}") from None
