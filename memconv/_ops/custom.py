"""A convolution of the user's own term."""

import dataclasses
import typing
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from memconv import _checks
from memconv._contraction.backend import Backend, Implementation
from memconv._contraction.convolve import Convolution
from memconv._contraction.sums import Combine, summing_dtype
from memconv._contraction.terms import SPECIAL, Term, check_elementwise
from memconv._window import Ints, Padding, Window


def custom_conv(
    term: Callable[..., ArrayLike],
    x: ArrayLike,
    *params: ArrayLike,
    combine: Combine = "sum",
    padding: Padding = "SAME",
    strides: Ints = 1,
    kernel_dilation: Ints = 1,
    feature_group_count: int = 1,
    implementation: Implementation = "auto",
) -> jax.Array:
    """A convolution whose product is any elementwise function.

    `y[p, f] = combine over (k, c) of term(x[p + k, c], params[0][k, c, f], params[1][k, c, f], ...)`. The backward pass
    keeps the arguments, and the result unless `combine` is "sum".

    >>> x, heights = jnp.array([[1.0], [5.0], [2.0]]), jnp.array([0.0, 1.0, 0.0]).reshape(3, 1, 1)
    >>> custom_conv(lambda x, h: x + h, x, heights, combine="max").tolist()  # a grey dilation
    [[5.0], [6.0], [5.0]]

    Args:
        term: an elementwise function, written with `jax.numpy`, that is given float32 or wider. It may close over
            scalars, traced ones too. Its derivatives come from JAX, with any `custom_jvp` or `custom_vjp` rules.
        x: `(*batch, *spatial, C)`, with 1 to 3 spatial axes.
        *params: the first is `(*window, C // feature_group_count, F)`, and sets the window. The others broadcast to
            it, as a scalar or an `(F,)` does.
        combine: "sum", "max", "min" or "logsumexp". Equal extremes share the gradient, as in `jnp.max`. A padded
            position holds 0 under "sum"; the others leave it out, unless the padding is "CIRCULAR" or "REFLECT".
        padding, strides, kernel_dilation, feature_group_count, implementation: as in `similarity_conv`.

    Returns:
        `(*batch, *positions, F)`, in the promoted type of the arguments.

    Raises:
        ValueError: if `term` is not elementwise, with the operation and its line.
    """
    if not callable(term):
        raise TypeError(f"term must be a function, and comes before x, got term={term!r:.200}")
    if not params:
        raise TypeError("custom_conv needs a parameter of shape (*window, channels, features) after x")
    _checks.one_of("combine", combine, typing.get_args(Combine))
    dtype, (x, *arrays) = _checks.floating(x=x, **{f"params[{i}]": param for i, param in enumerate(params)})
    shape = arrays[0].shape
    window = Window.of(
        x.shape,
        shape,
        strides=strides,
        padding=padding,
        kernel_dilation=kernel_dilation,
        feature_group_count=feature_group_count,
        name="params[0]",
    )
    for i, a in enumerate(arrays):
        if a.ndim > len(shape) or any(n not in (1, full) for n, full in zip(a.shape[::-1], shape[::-1], strict=False)):
            raise ValueError(f"params[{i}].shape={a.shape} must broadcast to params[0].shape={shape}")
    wide = summing_dtype(x, arrays)
    operations = check_elementwise(term, 1 + len(arrays), wide)
    if implementation == "auto" and combine in ("max", "min") and operations & SPECIAL:
        implementation = "xla"  # The gradient finds the winners by their bits, so all passes need one back end.
    layer = Convolution(term, window, Backend.of(implementation, dtype), dtype, combine)
    with jax.named_scope("custom_conv"):
        if implementation != "reference":
            # What the term closes over joins the parameters, so that each device is given it as they are.
            closed, captured = Term.of(lambda inputs, kernels, *_: [term(*inputs, *kernels)], (1, len(arrays), 0), wide)
            arrays += [a.reshape(()) for a in captured]
            layer = dataclasses.replace(layer, term=lambda x, *kernels: closed([x], kernels, [], True)[0])
        kernels = [a if a.shape == shape else jnp.broadcast_to(a.astype(wide), shape) for a in arrays]
        return layer.on_any_batch(x, *kernels)
