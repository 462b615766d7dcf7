"""The plain formula of a sum onto the outputs, which autodiff differentiates as it would a user's own code."""

import jax
import jax.numpy as jnp

from memconv._contraction.metrics import root
from memconv._contraction.sums import REDUCE, Operands, Sum, summing_dtype
from memconv._patches import patches


def run(job: Sum, operands: Operands) -> list[jax.Array]:
    window, dtype, x = job.window, summing_dtype(operands), operands.inputs[0]
    channels, features = operands.kernels[0].shape[-2:]
    split = (window.taps, channels, window.groups, features // window.groups)
    # All become (N, *positions, groups, taps, channels, filters).
    inputs = [patches(a.astype(dtype), window)[..., None] for a in operands.inputs]
    kernels = [jnp.moveaxis(a.astype(dtype).reshape(split), 2, 0) for a in operands.kernels]
    outputs = [a.astype(dtype).reshape(*a.shape[:-1], window.groups, 1, 1, split[-1]) for a in operands.outputs]
    inside = patches(jnp.ones((1, *x.shape[1:]), bool), window)[..., None]

    def term(*scalars: jax.Array) -> jax.Array:
        return jnp.asarray(job.term(*Operands.of(scalars, operands.counts), scalars[-1])[0], dtype)

    arrays = [jax.lax.broadcast_to_rank(a, inside.ndim) for a in (*inputs, *kernels, *outputs, inside)]
    terms = jnp.vectorize(term)(*arrays)
    # Else XLA computes them again for the gradient of a maximum, perhaps rounded in another way.
    terms = jax.lax.optimization_barrier(terms) if job.exact else terms
    sums = REDUCE[job.combine](terms, (-3, -2)).reshape(job.shape(operands))
    return [root(sums) if job.rooted else sums]
