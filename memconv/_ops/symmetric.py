"""Dense layers and convolutions with tied weights, which keep only the free values for the backward pass."""

from collections.abc import Sequence

import jax
from jax import lax
from jax.typing import ArrayLike

from memconv._window import Ints, Padding, Window
from memconv.symmetry._base import Symmetry, as_array
from memconv.symmetry._products import conv_shape, convolution, dense, dense_shape


@jax.named_scope("symmetric_dense")
def symmetric_dense(
    x: ArrayLike, free: ArrayLike, symmetry: Symmetry, features: int, *, precision: lax.PrecisionLike = None
) -> jax.Array:
    """`x @ W`, where `W = symmetry.expand(free, (channels, features))`.

    The backward pass keeps `x` and `free` alone. `Mirror` multiplies by the free corner without expanding it, a
    large `Circulant` or `Toeplitz` matrix is applied by FFT, and a large `Hashed` or `Indexed` one in strips.

    Args:
        x: `(*batch, channels)`.
        free: the stored values, of shape `symmetry.free_shape((channels, features))`.
        symmetry: one from `memconv.symmetry`, or your own.
        features: the number of output channels.
        precision: as in `jax.numpy.matmul`.

    Returns:
        `(*batch, features)`, in the promoted type of `x` and `free`, or float32 for integers.

    >>> import jax.numpy as jnp
    >>> from memconv.symmetry import Mirror
    >>> symmetric_dense(jnp.array([1, 2]), jnp.array([[10, 20]]), Mirror((0, 1)), 3).tolist()
    [30.0, 60.0, 30.0]
    """
    x = as_array("x", x)
    shape = dense_shape(x.shape, features)
    return dense(x, free, symmetry, shape, precision)


@jax.named_scope("symmetric_conv")
def symmetric_conv(
    x: ArrayLike,
    free: ArrayLike,
    symmetry: Symmetry,
    kernel_size: int | Sequence[int],
    features: int,
    *,
    strides: Ints = 1,
    padding: Padding = "SAME",
    kernel_dilation: Ints = 1,
    feature_group_count: int = 1,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """`y[p, f] = Σ_{k,c} x[p+k, c] · W[k, c, f]`, where `W = symmetry.expand(free, shape)`.

    `shape` is the full kernel's, `(*kernel_size, channels // feature_group_count, features)`. The backward pass keeps
    `x` and `free` alone.

    Args:
        x: `(*batch, *spatial, channels)`, with 1 to 3 spatial axes.
        free: the stored values, of shape `symmetry.free_shape(shape)`.
        symmetry: one from `memconv.symmetry`, or your own.
        kernel_size: the window. An integer means a 1-D one.
        features: all output channels. Under `P4` and `P4M` they are ordered (feature, group element).
        strides, padding, kernel_dilation, feature_group_count, precision: as in `flax.nnx.Conv`.

    Returns:
        `(*batch, *out, features)`, in the promoted type of `x` and `free`, or float32 for integers.

    >>> import jax.numpy as jnp
    >>> from memconv.symmetry import Mirror
    >>> x, free = jnp.array([[1.0], [2.0], [4.0]]), jnp.array([[[1.0]], [[10.0]]])
    >>> symmetric_conv(x, free, Mirror(0), 3, 1, padding="VALID").tolist()
    [[25.0]]
    """
    x = as_array("x", x)
    shape = conv_shape(symmetry, kernel_size, x.shape[-1] if x.ndim else 1, features, feature_group_count)
    window = Window.of(
        x.shape,
        shape,
        strides=strides,
        padding=padding,
        kernel_dilation=kernel_dilation,
        feature_group_count=feature_group_count,
    )
    return convolution(x, free, symmetry, shape, window, precision)
