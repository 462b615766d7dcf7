"""What a back end is asked to compute."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from memconv._window import Window

INPUTS, KERNELS, OUTPUTS = range(3)

Combine = Literal["sum", "max", "min", "logsumexp"]
Counts = tuple[int, ...]
State = tuple[jax.Array, ...]

# What each combination makes of no terms.
IDENTITY = {"sum": 0.0, "max": -jnp.inf, "min": jnp.inf, "logsumexp": -jnp.inf}
# Each combination along axes, and of two arrays.
REDUCE: dict[str, Callable[..., jax.Array]] = {
    "sum": jnp.sum,
    "max": jnp.max,
    "min": jnp.min,
    "logsumexp": jax.nn.logsumexp,
}
MERGE: dict[str, Callable[..., jax.Array]] = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}


class Operands(NamedTuple):
    """Arrays grouped by the shape that they have."""

    inputs: tuple[Any, ...]  # (N, *spatial, C)
    kernels: tuple[Any, ...]  # (*window, C // groups, F)
    outputs: tuple[Any, ...] = ()  # (N, *positions, F)

    @classmethod
    def of(cls, flat: Sequence[Any], counts: Counts) -> "Operands":
        rest = iter(flat)
        return cls(*(tuple(itertools.islice(rest, count)) for count in counts))

    @property
    def flat(self) -> list[Any]:
        return list(itertools.chain(*self))

    @property
    def counts(self) -> Counts:
        return tuple(map(len, self))


@dataclasses.dataclass(frozen=True)
class Sum:
    """A `term` of every (position, tap, channel, filter), summed onto the shape of one kind of operand.

    Onto OUTPUTS this is a layer; onto INPUTS and KERNELS, its gradients.

    Attributes:
        term: takes a scalar for each operand, in three groups, then whether the tap lies inside the input; returns one
            value for each of `dtypes`. A back end gets it as a `Formula` of the three groups alone. Unless it is summed
            onto OUTPUTS, it is 0 where all outputs are 0, as any gradient is: back ends may fill their tiles that way.
        combine: onto OUTPUTS, what takes the place of the sum. A back end never meets "logsumexp". A NaN wins.
        rooted: onto OUTPUTS, whether a square root follows, before the result is rounded to its type.
        exact: whether each operation of the term must round on its own, with no fused multiply-add: the gradient of a
            maximum finds the winning terms by computing them again.
        shared: onto KERNELS, how many last values go onto INPUTS instead, so that one pass can give both gradients.
            Only a back end with `shares_a_pass` meets this.
        scale: multiplies the sums that do not go onto KERNELS. Only a back end with `scales` meets another than 1.
    """

    term: Any
    onto: int
    window: Window
    dtypes: tuple[jnp.dtype, ...]
    combine: Combine = "sum"
    rooted: bool = False
    exact: bool = False
    shared: int = 0
    scale: float = 1

    def apart(self) -> tuple["Sum", ...]:
        """A shared sum as one onto the kernels and one onto the inputs. Any other stays whole."""
        if not self.shared:
            return (self,)

        def part(onto: int, values: slice) -> Sum:
            return Sum(self.term.only(values), onto, self.window, self.dtypes[values], exact=self.exact)

        return part(KERNELS, slice(-self.shared)), part(INPUTS, slice(-self.shared, None))

    def shape(self, operands: Operands) -> tuple[int, ...]:
        """The shape of each result."""
        if self.onto != OUTPUTS:
            return tuple(operands[self.onto][0].shape)
        return (operands.inputs[0].shape[0], *self.window.output_shape, operands.kernels[0].shape[-1])

    def finished(self, sums: Sequence[jax.Array]) -> list[jax.Array]:
        """The results, from the sums."""
        return [(jnp.sqrt(a) if self.rooted else a).astype(dtype) for a, dtype in zip(sums, self.dtypes, strict=True)]


@dataclasses.dataclass(frozen=True)
class Fold:
    """A reduction over each example's positions, of a `Sum` onto OUTPUTS with one result that is never written.

    It has no derivative. The sum's window has no padding, and its third group of operands holds a value for each
    window and input channel: `(N, *positions, C)`. Beside the operands come `valid`, the int32 number of leading
    positions, in row-major order, that take part in each example, and a scalar `rate`. The final state is `(N, F)`.

    The functions are elementwise, and a state's parts are of the sum's type or int32.

    Attributes:
        start: the state of no positions. A Python int makes its part int32.
        lift: from a result and its position to the state of that one position.
        merge: from `rate` and two states to one, in any order and grouping.
        append: the same, perhaps cheaper, if the second state's positions all follow the first's.
    """

    start: tuple[float | int, ...]
    lift: Callable[[jax.Array, jax.Array], State]
    merge: Callable[[jax.Array, State, State], State]
    append: Callable[[jax.Array, State, State], State]

    def dtypes(self, wide: jnp.dtype) -> list[jnp.dtype]:
        return [jnp.dtype(jnp.int32) if isinstance(value, int) else wide for value in self.start]

    def empty(self, shape: Sequence[int], wide: jnp.dtype) -> State:
        return tuple(jnp.full(shape, *part) for part in zip(self.start, self.dtypes(wide), strict=True))

    def reduce(self, rate: jax.Array, states: State, axis: int) -> State:
        """`states`, merged along `axis`."""
        # A reduction's function cannot close over a traced value, so the rate travels with each state.
        rates = jnp.broadcast_to(rate, states[0].shape)

        def merge(a: State, b: State) -> State:
            return (*self.merge(either := jnp.maximum(a[-1], b[-1]), a[:-1], b[:-1]), either)

        start = (*self.empty((), rate.dtype), jnp.zeros((), rate.dtype))
        return jax.lax.reduce((*states, rates), start, merge, (axis,))[:-1]


@dataclasses.dataclass(frozen=True)
class Pullback:
    """The gradients of Σ h(sum) over each example's positions, for the `Sum` of a `Fold`.

    Attributes:
        cotangent: h′, from a sum before its root and from values that are given for each example and filter,
            or for each position too.
        term: a `Formula` of the sum's operands, with that cotangent after the third group. Its results are summed.
        counts: how many of them go onto the inputs, onto the third group and onto the kernels, in that order.
    """

    cotangent: Callable[..., jax.Array]
    term: Any
    counts: tuple[int, int, int]


def summing_dtype(*arrays: Any) -> jnp.dtype:
    """float32, or the widest type among the arrays if that is wider."""
    return max((jnp.dtype(jnp.float32), *(a.dtype for a in jax.tree.leaves(arrays))), key=_precision)


@functools.cache
def _precision(dtype: jnp.dtype) -> int:
    return jnp.finfo(dtype).nmant if jnp.issubdtype(dtype, jnp.floating) else 0
