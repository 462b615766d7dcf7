"""What the backward pass starts from: the residuals that are kept, in which form, and those that it computes again."""

import dataclasses
import itertools
from collections.abc import Callable, Collection

import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from memconv._jaxprs import Step, Value, equations, nbytes
from memconv.memory._packing import Bits, Packing
from memconv.memory._passes import CONTRACTIONS, Passes, sources
from memconv.memory._precision import MOST_IN_A_ROW, Need, Precision
from memconv.memory._steepness import all_axes

# Statistics, such as a normalisation's variances, are small beside the activations and sensitive to rounding.
_STATISTIC_RATIO, _STATISTIC_SIZE = 64, 2**16
_MOST_REPEATED = 40
_NEVER_REPEATED = {
    "cond",
    "ffi_call",
    "optimization_barrier",
    "pallas_call",
    "pure_callback",
    "scan",
    "shortcut",
    "sort",
    "while",
}


@dataclasses.dataclass(frozen=True)
class Loop:
    """How many of the first inputs of a loop's body are constants, and how many after them its carry; and its steps."""

    constants: int = 0
    carry: int = 0
    length: int = 1


def _contractions(step: Step) -> float:
    """The matrix products and convolutions in `step`, or infinity if it must not run twice."""
    inner = itertools.chain(*map(equations, jaxprs_in_params(step.equation.params)))
    names = [equation.primitive.name for equation in (step.equation, *inner)]
    if step.equation.effects or _NEVER_REPEATED.intersection(names):
        return float("inf")
    return sum(name in CONTRACTIONS for name in names)


def _averaged_axes(centring: Step) -> tuple[int, ...]:
    """The axes along which x − mean(x) repeats the mean."""
    x, mean = centring.inputs
    return tuple(sorted(all_axes(x) - all_axes(mean)))


class Keeping:
    """The choice for `passes`, where `format` is the narrowest allowed.

    Attributes:
        kept: the values that the forward pass stores.
        packings: the form of those that are not stored as they are.
        fenced: those from which others are computed again. XLA must not see that it has done so before.
        centrings: for each x that is not kept because x − mean(x) is, that subtraction.
    """

    def __init__(self, passes: Passes, format: str, loop: Loop) -> None:
        carry = passes.inputs[loop.constants : loop.constants + loop.carry]
        gradients = zip(itertools.compress(passes.inputs, passes.perturbed), passes.gradients, strict=True)
        precision = Precision(
            passes,
            [gradient for value, gradient in gradients if value in carry],
            loop.length if carry and loop.length > MOST_IN_A_ROW else 0,
        )
        self._needs, self._format = precision.needs, format
        made = [value for step in passes.forward for value in step.outputs]
        self._order = {value: index for index, value in enumerate([*passes.inputs, *made])}
        self._given = set(passes.inputs) - set(carry)  # These are alive anyway.
        self._recomputed: set[Value] = set()
        self.fenced: set[Value] = set()
        self.kept = dict.fromkeys(passes.residuals())
        if loop != Loop():
            self._leave_out_invariants(passes, passes.inputs[: loop.constants])

        largest = max((value.aval.size for value in self.kept if self._is_activation(value)), default=0)
        self._smallest = max(min(largest // _STATISTIC_RATIO, _STATISTIC_SIZE), 4)
        self._recompute_where_smaller(precision.centrings)
        self.centrings = {x: step for x, step in precision.centrings.items() if self._derives(x, step.outputs[0])}
        self.kept.update(dict.fromkeys(sources(step.inputs[1] for step in self.centrings.values())))
        for value in list(self.kept):
            y = value.step.inputs[0] if value.step and value.step.name == "one_minus_square" else None
            # A packing keeps the magnitudes' distance from their least, which bounds the error of 1 − y² too.
            if y and y.step and y.step.name == "tanh" and not self._needs[y].relative:
                self._derives(value, y)

        mean_axes = {step.outputs[0]: _averaged_axes(step) for step in self.centrings.values()}
        forms = {value: self._packing(value, mean_axes.get(value, ())) for value in self.kept}
        self.packings = {value: form for value, form in forms.items() if form}

    def _is_activation(self, value: Value) -> bool:
        return value not in self._given and jnp.issubdtype(value.aval.dtype, jnp.floating)

    def _is_exact(self, value: Value) -> bool:
        return value in self.kept and (self._needs[value].exact or not self._is_activation(value))

    def _leave_out_invariants(self, passes: Passes, constants: Collection[Value]) -> None:
        """A loop would stack what is the same in every step, so that is computed again from the loop's constants."""
        origins = {value: [value] for value in constants}
        for step in passes.forward:
            if not step.equation.effects and all(v in origins or v.constant is not None for v in step.inputs):
                found = dict.fromkeys(origin for value in step.inputs for origin in origins.get(value, ()))
                origins.update({value: list(found) for value in step.outputs})
        self.kept = dict.fromkeys(origin for value in self.kept for origin in origins.get(value, [value]))
        self._recomputed.update(origins.keys() - self._given)

    def _packing(self, value: Value, mean_axes: tuple[int, ...] = ()) -> Packing | Bits | None:
        if value not in self._given and Bits.suits(value.aval):
            return Bits(value.aval)
        need = self._needs[value]
        if need.exact or not self._is_activation(value) or value.aval.size <= self._smallest:
            return None
        fine = "int16" if self._format == "int8" else "float16"  # Integers have no second derivative.
        packing = Packing(value.aval, fine if need.fine else self._format, need.steep, mean_axes)
        if need.fine and not need.relative and not packing.has_blocks:
            # Its blocks span nine orders of magnitude at full precision.
            packing = Packing(value.aval, "float16", frozenset(), mean_axes)
        if need.relative or not packing.has_blocks:
            if need.fine or value.aval.dtype.itemsize > 4:  # bfloat16 lacks the digits, or the range.
                return None
            packing = Packing(value.aval, "bfloat16", frozenset(range(value.aval.ndim)), mean_axes)
        return packing if jnp.dtype(packing.format).itemsize < value.aval.dtype.itemsize else None

    def _derives(self, value: Value, base: Value) -> bool:
        """Drop `value`, if it may be rounded and can be had from the kept `base`, which takes on its need."""
        need = self._needs[value]
        if (
            value not in self.kept
            or base not in self.kept
            or need.exact
            or need.relative
            or need.steep >= all_axes(value)
        ):
            return False
        self._needs[base].include(need)
        del self.kept[value]
        return True

    def _recompute_where_smaller(self, centrings: dict[Value, Step]) -> None:
        """Drop each array that cannot be rounded but comes from far fewer bytes, and any that comes from exact ones."""

        def is_there(value: Value) -> bool:
            return self._is_exact(value) or value in self._recomputed or value in self._given

        def is_base(value: Value) -> bool:
            return is_there(value) and self._is_activation(value) and value.aval.size > self._smallest

        large = [v for v in self.kept if v.step and self._is_activation(v) and v.aval.size > self._smallest]
        large.sort(key=self._order.__getitem__)
        exact = [value for value in large if not self._packing(value) and value not in centrings]
        for value in exact:
            if value in self.kept and value not in self.fenced:
                self._recompute(value, 1, nbytes(value.aval) // 3, self._given.__contains__, lambda _: True)
        for value in large:
            if value in self.kept and value not in self.fenced:
                self._recompute(value, 0, nbytes(value.aval) // 16, is_there, is_base)

    def _recompute(
        self,
        value: Value,
        products: int,
        limit: int,
        is_free: Callable[[Value], bool],
        is_base: Callable[[Value], bool],
    ) -> None:
        """Drop `value` for the fewest bytes, at most `limit`, from which a few steps with `products` make it again.

        Values that are `is_free` count as nothing, and one of those that it is made from must be `is_base`.
        """
        frontier, dropped, best = {value}, list[Value](), None
        for _ in range(_MOST_REPEATED):
            open_ = [v for v in frontier if v is value or not (is_free(v) or v.aval.size <= self._smallest)]
            steps = {self._order[v]: v.step for v in open_ if v.step and _contractions(v.step) <= products}
            if not steps:
                break
            step = steps[max(steps)]
            products -= int(_contractions(step))
            dropped += frontier.intersection(step.outputs)
            frontier = frontier.difference(step.outputs) | {v for v in step.inputs if v.constant is None}
            # What is kept anyway costs no more, but must still be smaller, or every other layer would run twice.
            cost = sum(nbytes(v.aval) // (1 + self._is_exact(v)) for v in frontier if not is_free(v))
            if cost <= limit and any(map(is_base, frontier)):
                best, limit = (frontier, list(dropped)), cost - 1
        if best:
            for old in set(best[1]) - self.fenced:
                self.kept.pop(old, None)
                self._recomputed.add(old)
            for new in sorted(best[0] - self._recomputed, key=self._order.__getitem__):
                self.kept[new] = None
                self._needs[new].include(Need(exact=True))
                self.fenced.add(new)
