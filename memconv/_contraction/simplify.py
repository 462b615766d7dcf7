"""Makes a term cheap, as one would by hand: what does not change along the sum is computed outside it.

For `w·|x − t|`, autodiff's gradients take 11 operations a term. These rules leave 7, or 5 in one pass.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from memconv._contraction.formula import Formula
from memconv._contraction.sums import KERNELS, OUTPUTS, Operands, Sum, summing_dtype

Arrays = Sequence[jax.Array]
Run = Callable[[Sum, Operands], Arrays]

# Operations that give a finite result of moderate arguments, and round alike on every back end.
SIMPLE = frozenset(
    """operand constant abs add and bitcast_convert_type clamp convert_element_type eq ge gt le lt max min mul ne neg
    not or select_n sign square sub xor""".split()  # noqa: SIM905
)


class _Factor(NamedTuple):
    """The value of operation `index`, its reciprocal, or its sign."""

    index: int  # type: ignore[assignment]
    role: str = "value"


class _Product(NamedTuple):
    coefficient: float
    factors: tuple[_Factor, ...]


def _signed_difference(formula: Formula, index: int) -> int | None:
    """d, if operation `index` is `where(d >= 0, 1, -1)` and d is a difference with a kernel on one side."""
    ops = formula.ops
    if ops[index].name != "select_n" or [ops[i].value for i in ops[index].args[1:]] != [-1, 1]:
        return None
    test = ops[ops[index].args[0]]
    if test.name != "ge" or ops[test.args[1]].value != 0 or (d := ops[test.args[0]]).name != "sub":
        return None
    fits = d.dtype == ops[index].dtype and len(d.groups) > 1 and any(ops[i].groups == {KERNELS} for i in d.args)
    return test.args[0] if fits else None


def _products(formula: Formula) -> list[_Product]:
    """Each result as a product."""
    ops = formula.ops
    signed = {index: d for index in range(len(ops)) if (d := _signed_difference(formula, index)) is not None}

    @functools.cache
    def product(index: int) -> _Product:
        op = ops[index]
        if op.bits and math.isfinite(op.value):
            return _Product(float(op.value), ())
        if index in signed:
            return _Product(1, (_Factor(signed[index], "sign"),))
        if op.name == "abs" and op.args[0] in signed.values():
            return _Product(1, (_Factor(op.args[0]), _Factor(op.args[0], "sign")))
        if op.name == "neg":
            return _Product(-product(op.args[0]).coefficient, product(op.args[0]).factors)
        power = 2 if op.name == "square" else dict(op.params)["y"] if op.name == "integer_pow" else 0
        if power in (1, 2):
            return product(op.args[0]) if power == 1 else _Product(1, (_Factor(op.args[0]),) * 2)
        if op.name in ("mul", "div", "add", "sub") and len(op.groups) > 1:
            a, b = map(product, op.args)
            if op.name == "mul":
                return _Product(a.coefficient * b.coefficient, a.factors + b.factors)
            if op.name == "div" and ops[op.args[1]].groups <= {KERNELS}:
                return _Product(a.coefficient, (*a.factors, _Factor(op.args[1], "reciprocal")))
            total = a.coefficient + (b.coefficient if op.name == "add" else -b.coefficient)
            if op.name != "div" and total and sorted(a.factors) == sorted(b.factors):
                return _Product(total, a.factors)
        return _Product(1, (_Factor(index),))

    return list(map(product, formula.results))


def _times_sign(d: jax.Array, v: jax.Array) -> jax.Array:
    """`v` with its sign flipped where `d` has its sign bit set: one instruction, where a comparison takes two."""
    bits = jnp.dtype(f"uint{8 * d.dtype.itemsize}")
    sign = lax.bitcast_convert_type(d, bits) & bits.type(1 << (8 * bits.itemsize - 1))
    return lax.bitcast_convert_type(lax.bitcast_convert_type(v, bits) ^ sign, v.dtype)


def _of_products(formula: Formula, products: Sequence[_Product]) -> Formula:
    """Factors that depend on few operands are multiplied first, so that a tile shares that work."""
    ops = formula.ops
    signed = {factor.index for product in products for factor in product.factors if factor.role == "sign"}
    uses = collections.Counter(factor for product in products for factor in set(product.factors))

    def never_minus_zero(index: int, *args: jax.Array) -> jax.Array | None:
        """The sign bit of −0 would give |·| the slope −1 at 0. Only −0 − 0 gives it."""
        if index not in signed:
            return None
        a, b = args
        if ops[ops[index].args[1]].groups == {KERNELS}:
            return a - jnp.where(b == 0, -0.0, b)
        return jnp.where(a == 0, 0.0, a) - b

    def multiplied(product: _Product, values: Arrays, dtype: Any) -> jax.Array:
        by_groups: dict[frozenset[int], list[jax.Array]] = {}
        for index, role in sorted(product.factors, key=lambda f: (-uses[f], f.index)):
            if role != "sign":
                value = values[index] if role == "value" else 1 / values[index]
                by_groups.setdefault(ops[index].groups, []).append(value)
        single = {groups: functools.reduce(lax.mul, group) for groups, group in by_groups.items() if len(groups) < 2}
        # Several results have kernels of their own, and share the rest.
        last = [single.pop(frozenset([KERNELS]))] if len(products) > 1 and {KERNELS} in list(single) else []
        factors = [
            *single.values(),
            *(a for groups, group in by_groups.items() if len(groups) > 1 for a in group),
            *last,
        ]
        first, *rest = factors or [jnp.ones((), dtype)]
        first = first if product.coefficient == 1 else first * product.coefficient
        signs = (values[index] for index, role in product.factors if role == "sign")
        return functools.reduce(lax.mul, rest, functools.reduce(lambda v, d: _times_sign(d, v), signs, first))

    def results(*groups: Arrays) -> list[jax.Array]:
        values = formula.values(groups, never_minus_zero)
        return [multiplied(p, values, ops[i].dtype) for p, i in zip(products, formula.results, strict=False)]

    return Formula.of(results, formula.dtypes)


def factored(formula: Formula) -> tuple[Formula, list[float]]:
    """A cheaper formula, and the constant by which to multiply each of its results."""
    products = _products(formula)
    return _of_products(formula, [_Product(1, p.factors) for p in products]), [p.coefficient for p in products]


def hoisted(job: Sum, operands: Operands, group: int) -> tuple[Sum, Operands]:
    """The same sum, with all that depends on the operands of `group` alone computed first, as their new operands."""
    formula: Formula = job.term
    ops, dtype = formula.ops, summing_dtype(operands)
    wanted, chosen = set(formula.results), list[int]()
    for index in reversed(range(len(ops))):
        if index in wanted and ops[index].groups == {group} and ops[index].dtype == dtype:
            chosen.insert(0, index)
        elif index in wanted:
            wanted.update(ops[index].args)
    if not chosen:  # A back end takes the shapes from the operands, so one stays.
        new = operands[group][:1]
    else:
        outer = formula.computing(chosen)
        wide = [[a.astype(dtype) for a in operands[group]] if g == group else [] for g in range(3)]
        computed = (outer.unfused if job.exact else outer)(*wide)
        new = tuple(
            operands[group][ops[i].place[1]] if ops[i].name == "operand" else a
            for i, a in zip(chosen, computed, strict=True)
        )
    operands = Operands(*(new if g == group else members for g, members in enumerate(operands)))

    def inner(*groups: Arrays) -> list[jax.Array]:
        old = [[jnp.zeros((), dtype)] * len(formula.dtypes[g]) if g == group else groups[g] for g in range(3)]
        given = dict(zip(chosen, groups[group], strict=False))
        values = formula.values(old, lambda index, *_: given.get(index))
        return [values[i] for i in formula.results]

    return dataclasses.replace(job, term=Formula.of(inner, [[dtype] * n for n in operands.counts])), operands


def zero_without_outputs(formula: Formula) -> Formula:
    """`formula`, which is linear in some outputs, made exactly 0 where they all are, even if its slope is infinite."""
    used = [op.place[1] for op in formula.ops if op.name == "operand" and op.place[0] == OUTPUTS]
    ops = formula.ops
    risky = {i for i, op in enumerate(ops) if op.name not in SIMPLE and dict(op.params).get("y", 0) <= 0}
    if not risky or not used:
        return formula
    # Guarding what depends on the outputs alone costs nothing for each term.
    places = risky if all(ops[i].groups == {OUTPUTS} for i in risky) else set(formula.results)

    def guarded(*groups: Arrays) -> list[jax.Array]:
        real = functools.reduce(lax.bitwise_or, (groups[OUTPUTS][i] != 0 for i in used))

        def guard(index: int, *args: jax.Array) -> jax.Array | None:
            return jnp.where(real, ops[index].apply(*args), 0) if index in places and args else None

        values = formula.values(groups, guard)
        return [values[i] for i in formula.results]

    return Formula.of(guarded, formula.dtypes)


def simplified(
    job: Sum, operands: Operands, hoist: bool = True, scales: bool = False
) -> tuple[Sum, Operands, Callable[[Arrays], Arrays]]:
    """A cheaper sum than `job`, whose term is a `Formula`; its operands; and the way from its results to `job`'s."""
    formula, wide = job.term, summing_dtype(operands)

    def prepared(job: Sum) -> tuple[Sum, Operands]:
        return hoisted(job, operands, KERNELS) if hoist else (job, operands)

    if job.combine != "sum":
        return *prepared(job), list
    products, outside = _products(formula), []
    onto_kernels = len(products) - job.shared if job.onto == KERNELS else 0
    for place, (coefficient, factors) in enumerate(products):
        if place < onto_kernels:
            steady = [f for f in factors if formula.ops[f.index].groups <= {KERNELS}]
            products[place] = _Product(1, tuple(f for f in factors if f not in steady))
            outside.append(_Product(coefficient, tuple(steady)))
        else:  # A power of two scales a rounded result exactly, but could take it out of half precision's range.
            exact = not job.rooted and abs(math.frexp(coefficient)[0]) == 0.5 and abs(coefficient) >= 1
            products[place] = _Product(1 if exact else coefficient, factors)
            outside.append(_Product(coefficient if exact else 1, ()))

    if scales and len(constants := {p.coefficient for p in outside[onto_kernels:]}) == 1:
        job = dataclasses.replace(job, scale=constants.pop())
        outside[onto_kernels:] = [_Product(1, ())] * len(outside[onto_kernels:])

    def finish(sums: Arrays) -> Arrays:
        kernels = [a.astype(wide) for a in operands.kernels]
        factors: list[Any] = [
            *_of_products(formula, outside[:onto_kernels])([], kernels, []),
            *(p.coefficient for p in outside[onto_kernels:]),
        ]
        return [(a * scale).astype(dtype) for a, scale, dtype in zip(sums, factors, job.dtypes, strict=True)]

    dtypes = (wide,) * onto_kernels + job.dtypes[onto_kernels:]
    return *prepared(dataclasses.replace(job, term=_of_products(formula, products), dtypes=dtypes)), finish


def run_simplified(run: Run, job: Sum, operands: Operands, hoist: bool = True, scales: bool = False) -> Arrays:
    """`run` of the cheaper sum.

    Args:
        hoist: whether what depends on the kernels alone is computed ahead of `run`.
        scales: whether `run` applies `Sum.scale`, which saves a pass over its results.
    """
    inner, operands, finish = simplified(job, operands, hoist, scales)
    return finish(run(inner, operands))
