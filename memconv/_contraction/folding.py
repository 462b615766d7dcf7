"""A windowed sum that is reduced over its positions as it is made, as a JAX primitive."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching

from memconv._contraction.backend import Backend
from memconv._contraction.primitive import register, traced
from memconv._contraction.sums import Counts, Fold, Operands, State, Sum
from memconv._sharding import varying_alike

_fold_p = Primitive("windowed_fold")
_fold_p.multiple_results = True


def fold_positions(fold: Fold, job: Sum, operands: Operands, valid: jax.Array, rate: Any, backend: Backend) -> State:
    """The final state of `fold` over the first `valid` positions of each example. No gradient passes through it."""
    job, operands = traced(job, operands)
    arrays = varying_alike(lax.stop_gradient([valid, jnp.asarray(rate, job.dtypes[0]), *operands.flat]))
    return tuple(_fold_p.bind(*arrays, fold=fold, job=job, counts=operands.counts, backend=backend))


@_fold_p.def_abstract_eval
def _result_types(valid: Any, rate: Any, *avals: Any, fold: Fold, job: Sum, counts: Counts, backend: Backend) -> Any:
    shape = (*valid.shape, Operands.of(avals, counts).kernels[0].shape[-1])
    return [avals[0].update(shape=shape, dtype=dtype, weak_type=False) for dtype in fold.dtypes(rate.dtype)]


def _run(
    platform: str, valid: jax.Array, rate: jax.Array, *flat: Any, fold: Fold, job: Sum, counts: Counts, backend: Backend
) -> Sequence[jax.Array]:
    return backend.fold(platform, fold, job, Operands.of(flat, counts), valid, rate)


def _batch(flat: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
    """The mapped axis joins the batch if all its members share the kernels and the rate; otherwise it is a loop."""
    size = next(a.shape[axis] for a, axis in zip(flat, axes, strict=True) if axis is not None)
    shared = [1, *Operands.of(range(2, len(flat)), params["counts"]).kernels]
    mapped = {i: jnp.moveaxis(flat[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
    if mapped.keys() & shared:
        results = lax.map(lambda one: _fold_p.bind(*(one.get(i, a) for i, a in enumerate(flat)), **params), mapped)
        return results, [0] * len(results)
    batched = {i: mapped.get(i, jnp.broadcast_to(a, (size, *a.shape))) for i, a in enumerate(flat) if i not in shared}
    results = _fold_p.bind(
        *(a if i in shared else lax.collapse(batched[i], 0, 2) for i, a in enumerate(flat)), **params
    )
    return [a.reshape(*batched[0].shape, a.shape[-1]) for a in results], [0] * len(results)


register(_fold_p, _run)
batching.primitive_batchers[_fold_p] = _batch
