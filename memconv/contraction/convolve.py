"""Σ w·φ(x − t) over each window, with a backward pass that keeps its arguments and nothing else."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from memconv.contraction.backend import Backend
from memconv.contraction.metrics import Metric
from memconv.contraction.primitive import contract
from memconv.contraction.reference import plain
from memconv.contraction.sums import INPUTS, KERNELS, OUTPUTS, Operands, Sum, Term, summing_dtype
from memconv.window import Window

Arrays = Sequence[jax.Array]


def convolve(
    metric: Metric, window: Window, backend: Backend, dtype: jnp.dtype, x: jax.Array, *kernels: jax.Array
) -> jax.Array:
    """The layer on `x` of shape `(N, *spatial, C)`. `kernels` are the templates t and, optionally, the weights w."""
    if backend.implementation == "reference":
        return plain(metric, window, x, kernels).astype(dtype)
    return _fused(metric, window, backend, jnp.dtype(dtype), x, kernels)


class _Terms(NamedTuple):
    output: Term
    input_gradient: Term
    kernel_gradients: Term


@functools.cache
def _terms(metric: Metric) -> _Terms:
    def output(inputs: Arrays, kernels: Arrays, _: Arrays) -> tuple[jax.Array, ...]:
        (x,), (t, *w) = inputs, kernels
        return (w[0] * metric.value(x - t) if w else metric.value(x - t),)

    def input_gradient(inputs: Arrays, kernels: Arrays, outputs: Arrays) -> tuple[jax.Array, ...]:
        (x,), (t, *w), (g,) = inputs, kernels, outputs
        return (metric.input_slope(x - t, w[0]) * g if w else metric.input_slope(x - t, g),)

    def kernel_gradients(inputs: Arrays, kernels: Arrays, outputs: Arrays) -> tuple[jax.Array, ...]:
        (x,), (t, *w), (g,) = inputs, kernels, outputs
        d = x - t
        return (metric.template_slope(d, g), *(g * metric.value(d) for _ in w))

    return _Terms(output, input_gradient, kernel_gradients)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2, 3))
def _fused(
    metric: Metric, window: Window, backend: Backend, dtype: jnp.dtype, x: jax.Array, kernels: Arrays
) -> jax.Array:
    return contract(Sum(_terms(metric).output, OUTPUTS, window, (dtype,)), Operands((x,), tuple(kernels)), backend)[0]


def _forward(
    metric: Metric, window: Window, backend: Backend, dtype: jnp.dtype, x: jax.Array, kernels: Arrays
) -> tuple[jax.Array, tuple[jax.Array, Arrays]]:
    # A second derivative differentiates this call. The primitive has the true derivative, in forward mode too.
    layer = _fused if metric.surrogate else _fused.fun
    return layer(metric, window, backend, dtype, x, kernels), (x, kernels)


def _backward(
    metric: Metric, window: Window, backend: Backend, _: jnp.dtype, kept: tuple[jax.Array, Arrays], g: jax.Array
) -> tuple[jax.Array, Arrays]:
    # Without the barrier, XLA keeps the forward pass's rearranged copy of x instead of making it again.
    (x, kernels), g = jax.lax.optimization_barrier((kept, g))
    operands, terms, wide = Operands((x,), tuple(kernels), (g,)), _terms(metric), summing_dtype(kept)
    (dx,) = contract(Sum(terms.input_gradient, INPUTS, window, (x.dtype,)), operands, backend)
    dt, *dw = contract(Sum(terms.kernel_gradients, KERNELS, window, (wide,) * len(kernels)), operands, backend)
    dt = -metric.factor * (dt * kernels[1].astype(wide) if dw else dt)
    return metric.factor * dx, tuple(d.astype(a.dtype) for d, a in zip((dt, *dw), kernels, strict=True))


_fused.defvjp(_forward, _backward)
