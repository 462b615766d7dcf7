"""Summing a term over one axis on a CPU, where XLA's reductions are slow and its elementwise loops fast.

Each pass gathers a tile of every operand and adds a few terms to every sum. `plan` names the axes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from memconv._contraction.backends.cpu.plan import Plan
from memconv._contraction.backends.cpu.views import View
from memconv._contraction.formula import Formula
from memconv._hints import paired, threaded, unpaired, written

# The most additions that wait for one another.
_CHAIN = 4

Groups = Sequence[Sequence[View]]
Index = int | jax.Array
# From a chunk and a pass to what each of the pass's terms takes from one operand.
Reader = Callable[[Index, Index], list[jax.Array]]


def one_pass(plan: Plan, term: Formula, groups: Groups) -> Callable[[Index, Index], list[jax.Array]]:
    """From a chunk and a pass to the sums of its terms, `paired`, with the axes `plan.order`."""
    readers = [[_reader(view, plan) for view in group] for group in groups]

    def sums(c: Index, s: Index) -> list[jax.Array]:
        operands = [[read(c, s) for read in group] for group in readers]
        terms = [term(*([a[u] for a in group] for group in operands)) for u in range(plan.sizes["u"])]
        return paired([_total(values) for values in zip(*terms, strict=True)])

    return sums


def sum_in_passes(plan: Plan, term: Formula, count: int, groups: Groups, kept: str) -> list[jax.Array]:
    """The `count` values of `term`, each summed over the axis that `plan` sums. The results have the axes `kept`."""
    sums_of = one_pass(plan, term, groups)

    def one_chunk(c: Index) -> list[jax.Array]:
        def add(s: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            return list(map(jnp.add, sums, sums_of(c, threaded(s))))

        shared = "q" in plan.order
        if plan.sizes["s"] == 1:
            sums = written(sums_of(c, 0))
            return unpaired(written([_total(jnp.unstack(shares)) for shares in sums]) if shared else sums)
        zeros = paired([jnp.zeros(plan.shape(plan.order), groups[0][0].array.dtype)] * count)
        return [a.sum(0) if shared else a for a in unpaired(lax.fori_loop(0, plan.sizes["s"], add, zeros))]

    def joined(a: jax.Array) -> jax.Array:
        axes = "".join(plan.parts[axis] for axis in kept)
        a = written(plan.spread(a, "c" * ("c" in axes) + plan.order.replace("q", ""), axes))
        return lax.slice(a.reshape([plan.length(axis) for axis in kept]), [0] * len(kept), plan.shape(kept))

    chunks = plan.sizes["c"]
    sums = one_chunk(0) if chunks == 1 else lax.map(lambda c: one_chunk(threaded(c)), jnp.arange(chunks))
    return list(map(joined, sums))


def _total(values: Sequence[jax.Array]) -> jax.Array:
    chains = [functools.reduce(lax.add, values[start : start + _CHAIN]) for start in range(0, len(values), _CHAIN)]
    return functools.reduce(lax.add, chains)


def _for_terms(plan: Plan, tile: jax.Array, axes: str) -> list[jax.Array]:
    """What each term of a pass takes from a tile."""
    if "u" not in axes:
        return [plan.spread(tile, axes, plan.order)] * plan.sizes["u"]
    return [plan.spread(a, axes.replace("u", ""), plan.order) for a in jnp.unstack(tile, axis=axes.index("u"))]


def _reader(view: View, plan: Plan) -> Reader:
    """How a pass gets its part of `view`: from where it lies if it can, and else by a gather."""
    parts = {axis: plan.parts[axis] for axis in view.axes}
    axes, short = "".join(parts.values()), [axis for axis in parts if plan.length(axis) > plan.sizes[axis]]
    if window := view.window:
        u, rest = plan.sizes["u"], axes.replace("u", "").replace("s", "")
        aligned = "i" not in parts["p"] or plan.sizes["i"] == view.run("p")
        if (
            "u" in parts["k"]
            and view.repeats(u)
            and aligned
            and not (short or set("cq") & set(axes) or "m" in parts["g"])
        ):
            return lambda c, s: [
                plan.spread(a.reshape(plan.shape(rest)), rest, plan.order) for a in view.columns(window, u, s)
            ]
    else:
        first, *_ = parts
        # Lanes must lie side by side, and a tile of a kernel must stay in cache while it is reused.
        tiled = "i" in axes and plan.sizes["m"] > 1
        needs_packing = "i" in axes[:-1] or (tiled and ("u" in axes or (first == "k" and "m" in axes)))
        if not ({"c", "s"} & set(axes) or needs_packing) and short in ([], [first]):
            rows = view.array.reshape(plan.sizes[first], -1)
            whole = written(jnp.pad(rows, [(0, plan.length(first) - len(rows)), (0, 0)])).reshape(plan.shape(axes))
            return lambda c, s: _for_terms(plan, whole, axes)
    # What lies past the end of a kept axis is dropped, and so may hold anything.
    return _gatherer(view, plan, fill=any("u" in parts[axis] for axis in short))


def _gatherer(view: View, plan: Plan, *, fill: bool) -> Reader:
    """Gathers tiles with the lanes last, in runs as long as `view` allows."""
    parts = {axis: plan.parts[axis] for axis in view.axes}
    axes = "".join(parts.values()).replace("c", "").replace("s", "")
    if "i" in axes:
        axes = "".join(axis for axis in plan.order.replace("i", "ui") if axis in axes)
    last = next((axis for axis, part in parts.items() if part and part[-1:] == axes[-1:]), None)
    run = math.gcd(view.run(last), plan.sizes[axes[-1]]) if last else 1
    runs = dataclasses.replace(plan, sizes=plan.sizes | {axis: plan.sizes[axis] // run for axis in axes[-1:]})

    def starts(axis: str, now: dict[str, Index]) -> jax.Array:
        part, offsets = parts[axis], view.offsets(axis, plan.length(axis))
        table = jnp.asarray(offsets[:: run if axis == last else 1].reshape(runs.shape(part)))
        if part[:1] in now:
            table = lax.dynamic_index_in_dim(table, now[part[0]], keepdims=False, allow_negative_indices=False)
        return runs.spread(table, part.lstrip("cs"), axes)

    def read(c: Index, s: Index) -> list[jax.Array]:
        tile = view.gather(
            functools.reduce(lax.add, (starts(axis, {"c": c, "s": s}) for axis in parts)), run, fill=fill
        )
        return _for_terms(plan, written(tile).reshape(plan.shape(axes)), axes)

    return read
