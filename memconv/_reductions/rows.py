"""Reductions over axis 1 of `(examples, positions, groups, F // groups)`.

On a CPU, XLA writes out whatever it reduces. These read their argument once, and leave it a few times less.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from memconv._hints import paired, unpaired, written

# Positions that one step of an elementwise loop takes in.
_MINIMUM_RUN, _SUM_RUN = 32, 8


def _by_runs(combine: Callable[..., Any], fn: Callable[..., Any], rows: Sequence[jax.Array], run: int) -> Any:
    """`fn(*rows)` combined over each `run` positions in turn. Positions left over follow one by one."""
    length = rows[0].shape[1]
    whole = length - length % run
    members = (fn(*(lax.slice_in_dim(a, i, whole, run, 1) for a in rows)) for i in range(run if whole else 0))
    parts = [functools.reduce(combine, members)] if whole else []
    return jnp.concatenate(written([*parts, fn(*(a[:, whole:] for a in rows))]), 1)


def _or_infinity(a: jax.Array, valid: jax.Array) -> jax.Array:
    return jnp.where(valid, a, jnp.inf)


def minimum(a: jax.Array, valid: jax.Array) -> jax.Array:
    """The least valid entry. It has no gradient."""
    return _by_runs(jnp.minimum, _or_infinity, (lax.stop_gradient(a), valid), _MINIMUM_RUN).min(1)


def first_minimum(a: jax.Array, valid: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The least valid entry, or a NaN, and its first position."""
    return lax.platform_dependent(a, valid, cpu=_first_minimum_by_runs, default=_first_minimum_at_once)


def _first_minimum_at_once(a: jax.Array, valid: jax.Array) -> tuple[jax.Array, jax.Array]:
    a = _or_infinity(a, valid)
    return a.min(1), a.argmin(1).astype(jnp.int32)


def _first_minimum_by_runs(a: jax.Array, valid: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Only the run that holds the minimum is searched for its position."""
    run = min(_MINIMUM_RUN, a.shape[1])
    best = _by_runs(jnp.minimum, _or_infinity, (a, valid), run).argmin(1).astype(jnp.int32)
    start = jnp.minimum(best * run, a.shape[1] - run)
    index = start[:, None] + lax.broadcasted_iota(jnp.int32, (1, run, 1, 1), 1)
    least, first = _first_minimum_at_once(
        *(jnp.take_along_axis(b, index, 1, mode="promise_in_bounds") for b in (a, valid))
    )
    return least, start + first


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def totals(
    fn: Callable[..., Sequence[jax.Array]], a: jax.Array, valid: jax.Array, *shared: jax.Array
) -> list[jax.Array]:
    """The sum over positions of each of the one or two values of the elementwise `fn(a, valid, *shared)`."""
    runs = _by_runs(jnp.add, lambda *rows: paired(list(fn(*rows, *shared)))[0], (a, valid), _SUM_RUN)
    return [values.sum(1) for values in unpaired([runs])]


@totals.defjvp
def _totals_jvp(fn: Callable[..., Sequence[jax.Array]], primals: Any, tangents: Any) -> tuple[Any, Any]:
    return totals(fn, *primals), [change.sum(1) for change in jax.jvp(fn, primals, tangents)[1]]
