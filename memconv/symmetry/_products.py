"""Products with a tied weight: its full shape, the cheapest route, and how long the expanded weight lives."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from memconv._names import LAYER_OUTPUT
from memconv._window import Window, positive_integer, window_shape
from memconv.symmetry._base import Shape, Symmetry, checked_free, group_size, widened
from memconv.symmetry._half_turn import half_turn_pays, half_turn_product
from memconv.symmetry._indexed import Hashed, Indexed
from memconv.symmetry._sealed import sealed_call
from memconv.symmetry._shortcuts import Product, block_product, fft_pays, fft_product, folded_product, strip_product
from memconv.symmetry._structured import Circulant, Mirror, Toeplitz, Transpose


def dense_shape(x_shape: Shape, features: int) -> Shape:
    """The full matrix's shape."""
    if not x_shape or x_shape[-1] == 0:
        raise ValueError(f"x must have shape (*batch, channels) with at least one channel, got x.shape={x_shape}")
    return x_shape[-1], positive_integer("features", features)


def conv_shape(
    symmetry: Symmetry, kernel_size: int | Sequence[int], channels: int, features: int, feature_group_count: int
) -> Shape:
    """The full kernel's shape."""
    groups, copies = positive_integer("feature_group_count", feature_group_count), group_size(symmetry)
    if channels % groups:
        raise ValueError(f"feature_group_count={groups} must divide the input's {channels} channels")
    if positive_integer("features", features) % (groups * copies) and groups > 1:
        raise ValueError(
            f"features must be a multiple of {groups * copies} for feature_group_count={groups} and {symmetry!r}, "
            f"got features={features}"
        )
    return (*window_shape("kernel_size", kernel_size), channels // groups, int(features))


def dense(x: jax.Array, free: ArrayLike, symmetry: Symmetry, shape: Shape, precision: lax.PrecisionLike) -> jax.Array:
    return _recomputed(functools.partial(_tied_product, _Matmul(precision), shape, 1), x, free, symmetry, shape)


def convolution(
    x: jax.Array, free: ArrayLike, symmetry: Symmetry, shape: Shape, window: Window, precision: lax.PrecisionLike
) -> jax.Array:
    def product(x: jax.Array, kernel: jax.Array) -> jax.Array:
        if any((sharding := jax.typeof(kernel).sharding).spec):  # JAX has no rule for a kernel on Explicit mesh axes.
            kernel = jax.reshard(kernel, sharding.update(spec=jax.P()))
        plain, halved = (functools.partial(form, window, precision) for form in (_convolve, half_turn_product))
        if half_turn_pays(x, symmetry, shape, window):
            return lax.platform_dependent(x, kernel, cpu=halved, default=plain)
        return plain(x, kernel)

    return _recomputed(functools.partial(_tied_product, product, shape, window.groups), x, free, symmetry, shape)


@dataclasses.dataclass(frozen=True)
class _Matmul:
    """Compares by value, unlike a partial, so that `jit` knows it again."""

    precision: lax.PrecisionLike

    def __call__(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.matmul(x, weight, precision=self.precision)


def _convolve(window: Window, precision: lax.PrecisionLike, x: jax.Array, kernel: jax.Array) -> jax.Array:
    # On a CPU, jaxlib 0.11.2 miscomputes a convolution that crops, as the gradient of one with wider padding does.
    crops = any(not 0 <= width < span for pads, span in zip(window.pads, window.spans, strict=True) for width in pads)
    if crops or window.mode != "constant":
        x, window = window.pad(x), window.after_padding()
    batch, spatial = x.shape[: -window.rank - 1], "XYZ"[: window.rank]
    y = lax.conv_general_dilated(
        x.reshape(math.prod(batch), *x.shape[len(batch) :]),
        kernel,
        window.strides,
        window.pads,
        rhs_dilation=window.dilation,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=window.groups,
        precision=precision,
    )
    return y.reshape(*batch, *y.shape[1:])


def _tied_product(
    product: Product, shape: Shape, groups: int, x: jax.Array, free: jax.Array, symmetry: Symmetry
) -> jax.Array:
    """`product(x, W)` by the cheapest route. Types are matched exactly: a subclass may expand in another way."""
    if type(symmetry) is Mirror and groups == 1 and symmetry.axes_of(shape)[-1] >= len(shape) - 2:
        return folded_product(product, widened(x), widened(free), symmetry, shape).astype(x.dtype)
    if type(symmetry) is Transpose and len(shape) == 2:
        return block_product(product, widened(x), widened(free), symmetry).astype(x.dtype)
    if (type(symmetry) is Circulant or type(symmetry) is Toeplitz) and fft_pays(x, symmetry, shape):
        return fft_product(widened(x), widened(free), symmetry, shape).astype(x.dtype)
    if (type(symmetry) is Hashed or type(symmetry) is Indexed) and len(shape) == 2:
        return strip_product(product, x, widened(free), symmetry, shape)
    weight = jnp.asarray(symmetry.expand(widened(free), shape))
    if weight.shape != shape:
        raise ValueError(f"expand of symmetry={symmetry!r} must return shape {shape}, got {weight.shape}")
    return product(x, weight.astype(x.dtype))


def _recomputed(
    layer: Callable[..., jax.Array], x: jax.Array, free: ArrayLike, symmetry: Symmetry, shape: Shape
) -> jax.Array:
    """`layer(x, free, symmetry)`, whose expanded weight lives only while this layer runs, forward or backward.

    The sealed call drops the weight after the forward pass. The barrier makes the expansion wait for `x`, so that XLA
    cannot expand all layers' weights at the start. Transposed, it makes the gradient of `x` wait for that of `free`,
    so that full-size weight gradients do not pile up either.
    """
    free = checked_free(symmetry, free, shape)
    dtype = jnp.result_type(x, free)
    dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.dtype(jnp.float32)
    leaves, structure = jax.tree.flatten(symmetry)
    tables = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

    def run(*arrays: Any) -> jax.Array:
        x, free, tables = lax.optimization_barrier(arrays)
        symmetry = jax.tree.unflatten(structure, [tables.get(place, leaf) for place, leaf in enumerate(leaves)])
        return layer(x.astype(dtype), free.astype(dtype), symmetry)

    return checkpoint_name(sealed_call(run, x, free, tables), LAYER_OUTPUT)
