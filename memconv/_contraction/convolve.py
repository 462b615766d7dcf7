"""Σ w·φ(x − t) over each window, with a backward pass that keeps its arguments and nothing else.

If a square root follows the sum, the result is kept too.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from memconv._contraction.backend import Backend
from memconv._contraction.backends.reference import plain
from memconv._contraction.metrics import Metric, root, root_slope, without_positive_zeros
from memconv._contraction.primitive import contract
from memconv._contraction.sums import INPUTS, KERNELS, OUTPUTS, Operands, Sum, Term, summing_dtype
from memconv._window import Window

Arrays = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Convolution:
    metric: Metric
    window: Window
    backend: Backend
    dtype: jnp.dtype
    rooted: bool = False
    fusable: bool = False

    def __call__(self, x: jax.Array, *kernels: jax.Array) -> jax.Array:
        """The layer on `x` of shape `(N, *spatial, C)`. `kernels` are the templates t, and the weights w if any."""
        if self.backend.implementation == "reference":
            return plain(self.metric, self.window, x, kernels, self.rooted).astype(self.dtype)
        return _fused(self, x, kernels)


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
        slope = metric.template_slope(d, g)
        return (slope, *(slope * d for _ in w))

    return _Terms(output, input_gradient, kernel_gradients)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(layer: Convolution, x: jax.Array, kernels: Arrays) -> jax.Array:
    after = root if layer.rooted else None
    job = Sum(_terms(layer.metric).output, OUTPUTS, layer.window, (layer.dtype,), after, layer.fusable)
    return contract(job, Operands((x,), tuple(kernels)), layer.backend)[0]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Wanted:
    input_gradient: bool
    kernel_gradients: bool


def _forward(layer: Convolution, x: CustomVJPPrimal, kernels: Sequence[CustomVJPPrimal]) -> tuple[jax.Array, Any]:
    arguments = x.value, tuple(kernel.value for kernel in kernels)
    # A second derivative differentiates this call. The primitive has the true derivative, in forward mode too.
    y = (_fused if layer.metric.surrogate else _fused.fun)(layer, *arguments)
    return y, (*arguments, y if layer.rooted else None, _Wanted(x.perturbed, any(k.perturbed for k in kernels)))


def _backward(layer: Convolution, kept: Any, g: jax.Array) -> tuple[jax.Array | None, Arrays | None]:
    x, (t, *w), roots, wanted = kept
    if isinstance(g, SymbolicZero):
        return None, None
    terms, factor, wide = _terms(layer.metric), layer.metric.factor, summing_dtype(x, t, w)
    if layer.rooted:
        g = root_slope(g.astype(wide), roots.astype(wide))
    # The barriers let XLA hold one rearranged copy of an operand at a time, and keep none from the forward pass.
    x, t, w, g = lax.optimization_barrier((x, t, w, g))
    operands = Operands((x,), (without_positive_zeros(t), *w), (g,))

    def gradient(term: Term, onto: int, *dtypes: jnp.dtype) -> list[jax.Array]:
        return contract(Sum(term, onto, layer.window, dtypes), operands, layer.backend)

    dx, kernel_gradients = None, None
    if wanted.kernel_gradients:
        dt, *dw = gradient(terms.kernel_gradients, KERNELS, *[wide] * len(operands.kernels))
        (dt, *dw), operands = lax.optimization_barrier(((dt, *dw), operands))
        dt = -factor * (dt * w[0].astype(wide) if w else dt)
        kernel_gradients = tuple(d.astype(a.dtype) for d, a in zip((dt, *dw), (t, *w), strict=True))
    if wanted.input_gradient:
        dx = factor * gradient(terms.input_gradient, INPUTS, x.dtype)[0]
    return dx, kernel_gradients


_fused.defvjp(_forward, _backward, symbolic_zeros=True)
