"""The windowed sum as a JAX primitive.

The derivative and the transpose of a windowed sum are windowed sums of other terms, so derivatives of any order run
on the same back end in the same memory. As a primitive it is expanded only when the platform is known: a program
for a CPU never imports or traces the GPU kernels.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from memconv._contraction.backend import Backend
from memconv._contraction.sums import INPUTS, KERNELS, OUTPUTS, Operands, Sum, Term

_contract_p = Primitive("windowed_sum")
_contract_p.multiple_results = True

Counts = tuple[int, ...]


def contract(job: Sum, operands: Operands, backend: Backend) -> list[jax.Array]:
    """Compute `job`. Inside `shard_map`, all operands must vary over the same mesh axes."""
    return _contract_p.bind(*itertools.chain(*operands), job=job, counts=tuple(map(len, operands)), backend=backend)


def _grouped(flat: Sequence[Any], counts: Counts) -> Operands:
    rest = iter(flat)
    return Operands(*(tuple(itertools.islice(rest, count)) for count in counts))


@_contract_p.def_impl
def _run_eagerly(*flat: jax.Array, **params: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_contract_p.bind, **params))(*flat)


@_contract_p.def_abstract_eval
def _result_types(*avals: Any, job: Sum, counts: Counts, backend: Backend) -> list[Any]:
    shape = job.shape(_grouped(avals, counts))
    return [avals[0].update(shape=shape, dtype=dtype, weak_type=False) for dtype in job.dtypes]


def _lower(platform: str, ctx: Any, *values: Any, job: Sum, counts: Counts, backend: Backend) -> Any:
    def run(*flat: jax.Array) -> Sequence[jax.Array]:
        return backend.run(platform, job, _grouped(flat, counts))

    # Inside shard_map the back ends see one device's arrays, and need not track which mesh axes they vary over.
    local = [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in ctx.avals_in]
    return mlir.lower_fun(run)(ctx.replace(avals_in=local), *values)


mlir.register_lowering(_contract_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_contract_p, functools.partial(_lower, _platform), platform=_platform)


def _replaced(values: Sequence[Any], where: Sequence[bool], new: Sequence[Any]) -> list[Any]:
    rest = iter(new)
    return [next(rest) if chosen else value for value, chosen in zip(values, where, strict=True)]


@functools.lru_cache(256)
def _tangent_term(term: Term, counts: Counts, moving: tuple[bool, ...]) -> Term:
    """The derivative of `term`. Each group of operands is followed by the tangents of its `moving` members."""

    def tangent(*groups: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        primals = [value for group, count in zip(groups, counts, strict=True) for value in group[:count]]
        tangents = [value for group, count in zip(groups, counts, strict=True) for value in group[count:]]

        def of_moving(*values: jax.Array) -> tuple[jax.Array, ...]:
            return term(*_grouped(_replaced(primals, moving, values), counts))

        return jax.jvp(of_moving, list(itertools.compress(primals, moving)), tangents)[1]

    return tangent


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, job: Sum, counts: Counts, backend: Backend) -> Any:
    if job.after:
        steps = functools.partial(job.in_steps, functools.partial(contract, backend=backend))
        return jax.jvp(
            lambda *flat: steps(_grouped(flat, counts)), tuple(primals), tuple(map(ad.instantiate_zeros, tangents))
        )
    operands = _grouped(primals, counts)
    given = [[t for t in group if not isinstance(t, ad.Zero)] for group in _grouped(tangents, counts)]
    term = _tangent_term(job.term, counts, tuple(not isinstance(t, ad.Zero) for t in tangents))
    both = Operands(*((*group, *more) for group, more in zip(operands, given, strict=True)))
    return contract(job, operands, backend), contract(dataclasses.replace(job, term=term), both, backend)


@functools.lru_cache(256)
def _transposed_term(term: Term, counts: Counts, linear: tuple[bool, ...], old_onto: int, onto: int) -> Term:
    """The transpose of `term` in its `linear` operands of kind `onto`. Cotangents follow group `old_onto`."""
    fixed_counts = [group.count(False) for group in _grouped(linear, counts)]

    def transposed(*groups: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        fixed = [value for group, count in zip(groups, fixed_counts, strict=True) for value in group[:count]]
        values = _replaced([jnp.zeros_like(fixed[0])] * len(linear), [not flag for flag in linear], fixed)
        operands, chosen = _grouped(values, counts), _grouped(linear, counts)[onto]

        def of_linear(*new: jax.Array) -> tuple[jax.Array, ...]:
            return term(*(_replaced(g, chosen, new) if kind == onto else g for kind, g in enumerate(operands)))

        pullback = jax.vjp(of_linear, *itertools.compress(operands[onto], chosen))[1]
        return pullback(tuple(groups[old_onto][fixed_counts[old_onto] :]))

    return transposed


def _transpose(cotangents: Sequence[Any], *flat: Any, job: Sum, counts: Counts, backend: Backend) -> list[Any]:
    linear = tuple(map(ad.is_undefined_primal, flat))
    groups = [tuple(a for a in group if not ad.is_undefined_primal(a)) for group in _grouped(flat, counts)]
    groups[job.onto] += tuple(map(ad.instantiate_zeros, cotangents))
    results: list[jax.Array] = []
    for onto, group in enumerate(_grouped(flat, counts)):
        if dtypes := tuple(a.aval.dtype for a in group if ad.is_undefined_primal(a)):
            term = _transposed_term(job.term, counts, linear, job.onto, onto)
            results += contract(Sum(term, onto, job.window, dtypes), Operands(*groups), backend)
    return _replaced([None] * len(flat), linear, results)


def _batch(flat: Sequence[Any], axes: Sequence[int | None], *, job: Sum, counts: Counts, backend: Backend) -> Any:
    """The mapped axis joins the batch if all its members share kernels and gradients; otherwise, the groups."""
    size = next(a.shape[axis] for a, axis in zip(flat, axes, strict=True) if axis is not None)
    operands, mapped = _grouped(flat, counts), _grouped(axes, counts)
    as_batch = job.onto != KERNELS and all(axis is None for axis in mapped.kernels)
    place = 0 if as_batch else job.window.rank + 1

    def merged(a: jax.Array, axis: int | None) -> jax.Array:
        a = jnp.broadcast_to(a, (size, *a.shape)) if axis is None else a
        return jax.lax.collapse(jnp.moveaxis(a, axis or 0, place), place, place + 2)

    groups = [
        group if as_batch and kind == KERNELS else tuple(map(merged, group, mapped[kind]))
        for kind, group in enumerate(operands)
    ]
    member = {INPUTS: 0, KERNELS: counts[0], OUTPUTS: 0 if as_batch else counts[0]}[job.onto]
    length = [n for i, n in enumerate(flat[member].shape) if i != axes[member]][place]
    window = job.window if as_batch else dataclasses.replace(job.window, groups=job.window.groups * size)
    results = contract(dataclasses.replace(job, window=window), Operands(*groups), backend)
    return [a.reshape(*a.shape[:place], size, length, *a.shape[place + 1 :]) for a in results], [place] * len(results)


ad.primitive_jvps[_contract_p] = _jvp
ad.primitive_transposes[_contract_p] = _transpose
batching.primitive_batchers[_contract_p] = _batch
