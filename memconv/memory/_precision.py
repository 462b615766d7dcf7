"""How precisely the backward pass needs each residual, from what it does with it.

Every use needs the exact array, but for these:

- A factor of a cotangent, entry by entry or in a matrix product or a convolution, may be off by a share of the
  largest entry near it. If it is a divisor, or steep, or meets a factor or a cotangent that may be steep, each entry
  must keep its own leading digits.
- The input of a windowed sum whose terms are piecewise linear may have 16 bits.

A factor is needed exactly after all if it is in one of two terms that are added, since they may cancel, as in a
softmax. The exception is the centred input of a normalisation that is followed by a layer with weights. So are
all factors on the two sides of a difference such as f(x + ε) − f(x), and one that meets the result of an unknown step.
"""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from memconv._contraction.backend import with_formula
from memconv._contraction.sums import Operands
from memconv._jaxprs import Step, Value
from memconv.memory._passes import CONTRACTIONS, Passes, is_free, sources
from memconv.memory._steepness import LEVEL, MOVES, Axes, add_steepness, all_axes, moved, scale_axes

# The errors of factors in a row add up, so those behind this many others get 16 bits.
MOST_IN_A_ROW = 24
# A normalisation of fewer entries leaves too little of its cotangent for the rest to bear rounding.
_FEWEST_AVERAGED = 16
_SELECTIONS = {"concatenate", "dynamic_slice", "gather", "pad", "slice"}
_PIECEWISE_LINEAR = {
    *("abs", "add", "constant", "convert_element_type", "ge", "gt", "le", "lt", "max", "min", "mul", "neg", "operand"),
    *("select_n", "sign", "square", "sub"),
}


@dataclasses.dataclass
class Need:
    """What the uses of one residual ask of its stored form."""

    exact: bool = False
    relative: bool = False  # Each entry keeps its own leading digits.
    fine: bool = False  # 16 bits of the range near it.
    steep: Axes = LEVEL  # Entries along these axes must not share a scale.

    def include(self, other: "Need") -> None:
        self.exact, self.relative = self.exact or other.exact, self.relative or other.relative
        self.fine, self.steep = self.fine or other.fine, self.steep | other.steep


class _Factor(NamedTuple):
    """A residual that `step` multiplied a cotangent by."""

    step: Step
    value: Value
    may_cancel: bool


@dataclasses.dataclass(frozen=True)
class _Flow:
    """What is known of a cotangent."""

    steep: Axes = LEVEL
    factors: frozenset[_Factor] = frozenset()  # Those since it last passed a contraction.
    depth: int = 0  # The fewest factors in a row that lead to it.
    mixed: bool = False  # It has passed a contraction.
    summed: bool = False  # It is the result of one, or a sum of such.
    cancels: bool = False  # Its entries may add up to 0, so that what they multiply cancels too.
    ancestors: int = 0  # One bit for each array of cotangents that it comes from.
    distant: int = 0  # Those of them from before its last contraction.


def _unconverted(value: Value) -> Value:
    """The array that `value` is a named or widened copy of, or else `value`."""
    while value.step and value.step.name in ("convert_element_type", "name") and is_free(value.step):
        value = value.step.inputs[0]
    return value


def _centred_array(step: Step) -> Value | None:
    """x, if `step` is x − mean(x)."""
    if step.name != "sub" or step.inputs[0].aval.shape != step.outputs[0].aval.shape:
        return None
    value = step.inputs[1]
    for name in ("div", "reduce_sum"):
        maker = next((source.step for source in sources([value])), None)
        if not maker or maker.name != name:
            return None
        value = maker.inputs[0]
    same = list(sources([value])) == list(sources(step.inputs[:1]))
    is_wide = maker and value.aval.size >= _FEWEST_AVERAGED * maker.outputs[0].aval.size
    return _unconverted(step.inputs[0]) if same and is_wide else None


def _has_gentle_terms(step: Step, linear: set[Value]) -> bool:
    """Whether the windowed sum `step` only adds, multiplies and compares its inputs with its kernels."""
    job, counts = step.equation.params["job"], step.equation.params["counts"]
    is_gentle = _PIECEWISE_LINEAR.issuperset(op.name for op in with_formula(job, counts).term.ops)
    return is_gentle and linear.issuperset(Operands.of(step.inputs, counts).outputs)


class Precision:
    """The `needs` of the residuals of `passes`. `repeated` gradients become cotangents again, as a loop's carry does,
    and the cotangents may have passed `depth` rounded factors already.

    `centrings` has, for each residual x that is also kept as x − mean(x), that subtraction.
    """

    def __init__(self, passes: Passes, repeated: Iterable[Value], depth: int) -> None:
        self.needs: dict[Value, Need] = collections.defaultdict(Need)
        self._linear, self._known, residuals = passes.linear(), passes.known(), set(passes.residuals())
        self._steep: dict[Value, Axes] = {}
        add_steepness([*passes.forward, *passes.backward], self._steep)
        centred = {step: x for step in passes.forward if (x := _centred_array(step)) and step.outputs[0] in residuals}
        self._centred = {step.outputs[0] for step in centred}
        self.centrings = {x: step for step, x in centred.items() if x in residuals and x.step}

        self._flows: dict[Value, _Flow] = {}
        self._bits: dict[Value, int] = {}
        self._negations: list[tuple[int, int]] = []  # The bits of a cotangent and of its negative.
        self._multiplied: list[tuple[int, int, Sequence[Value]]] = []  # A cotangent's ancestors, its product's bit.
        for value in passes.cotangents:
            self._set(value, _Flow(all_axes(value), depth=depth))  # What follows the function is unknown.
        for step in passes.backward:
            self._follow(step)
        self._ask(set(passes.gradients) - self._linear, Need(exact=True))
        for value in self._linear.intersection(repeated):
            self._ask_of_factors((f for f in self._flows[value].factors if f.may_cancel), Need(exact=True))

    def _origins(self, value: Value) -> Iterator[Value]:
        """The residuals of which `value` holds entries."""
        for source in sources([value]):
            if source in self._known:
                yield source
            elif (step := source.step) and step.name == "optimization_barrier":
                yield from self._origins(step.inputs[step.outputs.index(source)])
            elif step and step.name in _SELECTIONS:
                yield from itertools.chain(*map(self._origins, step.inputs))

    def _ask(self, values: Iterable[Value], need: Need) -> None:
        for value in values:
            for origin in self._origins(value):
                self.needs[origin].include(need)
                # Axes are followed only while they stay in their places.
                self.needs[origin].relative |= bool(need.steep) and origin.aval.shape != value.aval.shape

    def _ask_of_factors(self, factors: Iterable[_Factor], need: Need) -> None:
        self._ask((factor.value for factor in factors), need)

    def _set(self, value: Value, flow: _Flow, factors: Sequence[Value] = ()) -> None:
        self._bits[value] = bit = 1 << len(self._flows) if all_axes(value) else 0
        self._flows[value] = dataclasses.replace(flow, ancestors=flow.ancestors | bit)
        if factors:
            self._multiplied.append((flow.ancestors, bit, factors))

    def _follow(self, step: Step) -> None:
        carried = [value for value in step.inputs if value in self._linear]
        others = [value for value in step.inputs if value not in self._linear]
        if step.name == "optimization_barrier":
            pairs = zip(step.inputs, step.outputs, strict=True)
            self._flows.update({new: self._flows[old] for old, new in pairs if old in self._linear})
        elif not carried:
            if not is_free(step) and step.name not in _SELECTIONS:
                self._ask(others, Need(exact=True))
        elif len(carried) == 1 and (step.name == "mul" or (step.name == "div" and carried[0] is step.inputs[0])):
            self._set(step.outputs[0], self._product(step, carried[0], others[0]), others)
        elif step.name in CONTRACTIONS and (len(carried) == 1 or step.name == "windowed_sum"):
            for result in step.outputs:
                self._set(result, self._contraction(step, carried, others), others)
        else:
            self._ask(others, Need(exact=True))
            for result in step.outputs:
                flow = self._sum(step, carried, result) if step.name in MOVES else self._unknown(carried, result)
                self._set(result, flow)
            if step.name == "neg":
                self._negations.append((self._bits.get(carried[0], 0), self._bits[step.outputs[0]]))

    def _merged(self, carried: Sequence[Value]) -> _Flow:
        flows = [self._flows[value] for value in carried]
        return _Flow(
            factors=frozenset[_Factor]().union(*(flow.factors for flow in flows)),
            depth=min(flow.depth for flow in flows),
            mixed=any(flow.mixed for flow in flows),
            summed=all(flow.summed for flow in flows),
            cancels=any(flow.cancels for flow in flows),
            ancestors=functools.reduce(operator.or_, (flow.ancestors for flow in flows)),
            distant=functools.reduce(operator.or_, (flow.distant for flow in flows)),
        )

    def _product(self, step: Step, cotangent: Value, factor: Value) -> _Flow:
        flow, (result,) = self._flows[cotangent], step.outputs
        own = all_axes(factor) if step.name == "div" else scale_axes(factor, result, self._steep)
        steep, origins = flow.steep | own, set(self._origins(factor))
        for earlier in flow.factors if own else ():
            size, whole = earlier.value.aval.size, own == all_axes(result)
            if earlier.value.aval.shape == result.aval.shape:
                self._ask([earlier.value], Need(steep=own))
            elif whole and size < _FEWEST_AVERAGED * result.aval.size:  # Else it is a statistic of that factor.
                self._ask([earlier.value], Need(relative=True))
        if not origins:
            return dataclasses.replace(flow, steep=steep)
        # The factor 2x of a variance is taken from x − mean(x), whose need is that of its own uses.
        is_spread = bool(cotangent.step and cotangent.step.name in ("broadcast_in_dim", "reshape"))
        in_variance = is_spread and origins <= self.centrings.keys()
        if not in_variance:
            fine = flow.depth >= MOST_IN_A_ROW
            self._ask([factor], Need(relative=own == all_axes(factor), fine=fine, steep=steep & all_axes(factor)))
        is_whole = max(origin.aval.size for origin in origins) == result.aval.size
        normalises = flow.mixed and (in_variance or origins <= self._centred)
        factors = flow.factors if in_variance and normalises else flow.factors | {_Factor(step, factor, not normalises)}
        return dataclasses.replace(flow, steep=steep, factors=factors, depth=flow.depth + is_whole, summed=False)

    def _contraction(self, step: Step, carried: Sequence[Value], others: Sequence[Value]) -> _Flow:
        flow, cotangent = self._merged(carried), carried[0]
        steep = LEVEL.union(*(self._flows[value].steep for value in carried))
        all_steep = bool(steep) and steep == all_axes(cotangent)
        for value in others:
            need = Need(exact=flow.cancels, relative=self._steep.get(value, LEVEL) == all_axes(value))
            if not all_steep and value.aval.ndim == cotangent.aval.ndim:
                need.steep = steep & all_axes(value)  # A batch norm's cotangent adds up to 0 in each channel.
            if step.name == "windowed_sum":
                need.fine = True
                need.exact |= not _has_gentle_terms(step, self._linear)
            self._ask([value], need)
        # A centred layer takes a constant from its windowed sum. The 16 bits of its input bear that.
        factors = frozenset(_Factor(step, value, step.name != "windowed_sum") for value in others)
        return _Flow(
            LEVEL, factors, flow.depth, mixed=True, summed=True, ancestors=flow.ancestors, distant=flow.ancestors
        )

    def _sum(self, step: Step, carried: Sequence[Value], result: Value) -> _Flow:
        steep = LEVEL.union(*(moved(step, value, self._flows[value].steep, result) for value in carried))
        flow = dataclasses.replace(self._merged(carried), steep=steep)
        if step.name not in ("add", "add_any", "sub") or len(carried) < 2:
            return flow
        first, second = (self._flows[value] for value in carried)
        self._keep_differences_exact(first, second)
        if flow.summed:  # A sum of contractions is one longer contraction.
            return flow
        related = bool(first.ancestors & second.ancestors)
        apart = first.factors ^ second.factors
        exposed = {f for f in apart if f.may_cancel and (related or f.step.name not in CONTRACTIONS)}
        self._ask_of_factors(exposed, Need(exact=True))
        # A softmax takes a sum of its cotangent's entries from each of them.
        is_statistic = any(f.value.aval.size >= _FEWEST_AVERAGED * result.aval.size for f in flow.factors)
        is_softmax = related and not is_statistic and any(self._is_exponential(f.value, result) for f in exposed)
        return dataclasses.replace(flow, factors=flow.factors - exposed, cancels=flow.cancels or is_softmax)

    def _keep_differences_exact(self, *sides: _Flow) -> None:
        """Where a cotangent and its negative meet again behind layers, the sum may be far smaller than its terms."""
        for (plus, minus), (one, other) in itertools.product(self._negations, (sides, sides[::-1])):
            if minus & one.distant and plus & other.distant and not minus & other.ancestors:
                both = one.ancestors | other.ancestors
                on_the_way = (factors for before, bit, factors in self._multiplied if plus & before and bit & both)
                self._ask(itertools.chain(*on_the_way), Need(exact=True))

    def _is_exponential(self, factor: Value, result: Value) -> bool:
        is_whole = any(origin.step and origin.aval.size == result.aval.size for origin in self._origins(factor))
        return is_whole and self._steep.get(factor) == all_axes(result)

    def _unknown(self, carried: Sequence[Value], result: Value) -> _Flow:
        flow = self._merged(carried)
        self._ask_of_factors(flow.factors, Need(relative=True))
        return _Flow(all_axes(result), depth=flow.depth, cancels=True, ancestors=flow.ancestors, distant=flow.ancestors)
