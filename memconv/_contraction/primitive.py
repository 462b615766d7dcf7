"""The windowed sum as a JAX primitive.

The derivative and the transpose of a windowed sum are windowed sums of other terms, so derivatives of any order run
on the same back end in the same memory. As a primitive it is expanded only when the platform is known: a program
for a CPU never imports or traces the GPU kernels.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from memconv._contraction import derivatives
from memconv._contraction.backend import Backend, with_formula
from memconv._contraction.sums import INPUTS, KERNELS, OUTPUTS, Counts, Operands, Sum, summing_dtype
from memconv._contraction.terms import Term
from memconv._sharding import varying_alike

_contract_p = Primitive("windowed_sum")
_contract_p.multiple_results = True


def contract(job: Sum, operands: Operands, backend: Backend) -> list[jax.Array]:
    """Compute `job`, whose term may be any function."""
    job, operands = traced(job, operands)
    return _contract_p.bind(*varying_alike(operands.flat), job=job, counts=operands.counts, backend=backend)


def traced(job: Sum, operands: Operands) -> tuple[Sum, Operands]:
    """`job` with a `Term`. The scalars that its function closes over become kernels, and so get their gradients."""
    dtype, shape = summing_dtype(operands), operands.kernels[0].shape
    term, captured = Term.of(job.term, operands.counts, dtype)
    more = (jnp.broadcast_to(a.astype(dtype).reshape(()), shape) for a in captured)
    return dataclasses.replace(job, term=term), operands._replace(kernels=(*operands.kernels, *more))


def register(primitive: Primitive, run: Callable[..., Sequence[jax.Array]]) -> None:
    """Have `primitive` expand into `run(platform, *arrays, **params)` once the platform is known."""

    def lower(platform: str, ctx: Any, *values: Any, **params: Any) -> Any:
        # An exported program may meet any machine, and must not need this library.
        portable = ctx.module_context.lowering_parameters.for_export and params["backend"].implementation == "auto"
        params |= {"backend": dataclasses.replace(params["backend"], implementation="xla")} if portable else {}
        # Inside shard_map the back ends see one device's arrays, and need not track which mesh axes they vary over.
        local = [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in ctx.avals_in]
        return mlir.lower_fun(functools.partial(run, platform, **params))(ctx.replace(avals_in=local), *values)

    @functools.lru_cache(256)
    def compiled(**params: Any) -> Callable[..., list[jax.Array]]:
        return jax.jit(functools.partial(primitive.bind, **params))

    @primitive.def_impl
    def run_eagerly(*flat: jax.Array, **params: Any) -> list[jax.Array]:
        if "job" in params:  # A formula is known again, however often its term is traced.
            params["job"] = with_formula(params["job"], params["counts"])
        with jax.disable_jit(False):
            return compiled(**params)(*flat)

    mlir.register_lowering(primitive, functools.partial(lower, "other"))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)


@_contract_p.def_abstract_eval
def _result_types(*avals: Any, job: Sum, counts: Counts, backend: Backend) -> list[Any]:
    shapes = [part.shape(Operands.of(avals, counts)) for part in job.apart() for _ in part.dtypes]
    return [
        avals[0].update(shape=shape, dtype=dtype, weak_type=False)
        for shape, dtype in zip(shapes, job.dtypes, strict=True)
    ]


def _part_by_part(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A rule that returns two lists with an entry for each result, for shared sums too."""

    def joined(*args: Any, job: Sum, **params: Any) -> tuple[list[Any], ...]:
        found = [rule(*args, job=part, **params) for part in job.apart()]
        return tuple(list(itertools.chain(*lists)) for lists in zip(*found, strict=True))

    return joined


def _run(platform: str, *flat: jax.Array, job: Sum, counts: Counts, backend: Backend) -> Sequence[jax.Array]:
    return backend.run(platform, job, Operands.of(flat, counts))


@_part_by_part
def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, job: Sum, counts: Counts, backend: Backend) -> Any:
    run = functools.partial(contract, backend=backend)
    return derivatives.jvp(run, job, Operands.of(primals, counts), Operands.of(tangents, counts))


def _transpose(cotangents: Sequence[Any], *flat: Any, job: Sum, counts: Counts, backend: Backend) -> list[Any]:
    run = functools.partial(contract, backend=backend)
    given, operands = iter(map(ad.instantiate_zeros, cotangents)), Operands.of(flat, counts)
    found = [derivatives.transpose(run, part, operands, [next(given) for _ in part.dtypes]) for part in job.apart()]
    return [None if each[0] is None else functools.reduce(jnp.add, each) for each in zip(*found, strict=True)]


@_part_by_part
def _batch(flat: Sequence[Any], axes: Sequence[int | None], *, job: Sum, counts: Counts, backend: Backend) -> Any:
    """The mapped axis joins the batch if all its members share kernels and gradients; otherwise, the groups."""
    size = next(a.shape[axis] for a, axis in zip(flat, axes, strict=True) if axis is not None)
    operands, mapped = Operands.of(flat, counts), Operands.of(axes, counts)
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


register(_contract_p, _run)
ad.primitive_jvps[_contract_p] = _jvp
ad.primitive_transposes[_contract_p] = _transpose
batching.primitive_batchers[_contract_p] = _batch
