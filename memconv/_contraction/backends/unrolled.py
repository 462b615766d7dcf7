"""Depthwise layers on an accelerator without kernels: each term of a short window written out, which XLA fuses.

Such a layer is bound by memory, and its channels lie along the lanes as they arrive.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from memconv._contraction.simplify import SIMPLE
from memconv._contraction.sums import KERNELS, MERGE, OUTPUTS, Operands, Sum, summing_dtype

_MOST_TERMS, _THIN = 64, 4


def suits(job: Sum, operands: Operands) -> bool:
    *window, channels, features = operands.kernels[0].shape
    if job.exact and any(op.name not in SIMPLE for op in job.term.ops):
        return False  # Another back end takes the kernels' gradient, and must find the same winners.
    thin = max(channels, features // job.window.groups) < _THIN
    return job.onto != KERNELS and thin and math.prod(window) * channels <= _MOST_TERMS


def run(job: Sum, operands: Operands) -> Sequence[jax.Array]:
    window, dtype, term = job.window, summing_dtype(operands), job.term.unfused if job.exact else job.term
    (*_, channels, features), groups = operands.kernels[0].shape, window.groups
    full = (len(operands.inputs[0]), *window.output_shape, groups, channels, features // groups)
    inputs = [window.pad(a) for a in operands.inputs]
    outputs = [a.reshape(*full[:-2], 1, -1) for a in operands.outputs]

    def under(tap: tuple[int, ...], x: jax.Array) -> jax.Array:
        axes = zip(tap, window.dilation, window.output_shape, window.strides, strict=True)
        return x[:, *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, n, s in axes)].reshape(*full[:-1], 1)

    def terms(tap: tuple[int, ...]) -> Sequence[jax.Array]:
        kernels = [a[tap].reshape(channels, groups, -1).swapaxes(0, 1) for a in operands.kernels]
        arrays = [under(tap, a) for a in inputs], kernels, outputs
        return term(*jax.tree.map(lambda a: jnp.broadcast_to(a.astype(dtype), full), arrays))

    def total(values: Sequence[jax.Array]) -> jax.Array:
        if job.onto == OUTPUTS:
            return functools.reduce(MERGE[job.combine], [a for value in values for a in jnp.unstack(value, axis=-2)])
        like = jax.ShapeDtypeStruct(job.shape(operands), dtype)
        spread = jax.linear_transpose(
            lambda x: [under(tap, padded) for padded in [window.pad(x)] for tap in taps], like
        )
        return spread([functools.reduce(lax.add, jnp.unstack(value, axis=-1))[..., None] for value in values])[0]

    taps = list(np.ndindex(window.shape))
    return job.finished([total(values).reshape(job.shape(operands)) for values in zip(*map(terms, taps), strict=True)])
