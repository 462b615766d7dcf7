"""What a back end is asked to compute."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from memconv._window import Window

INPUTS, KERNELS, OUTPUTS = range(3)


class Operands(NamedTuple):
    """Arrays grouped by the shape that they have."""

    inputs: tuple[Any, ...]  # (N, *spatial, C)
    kernels: tuple[Any, ...]  # (*window, C // groups, F)
    outputs: tuple[Any, ...] = ()  # (N, *positions, F)


Term = Callable[[Sequence[jax.Array], Sequence[jax.Array], Sequence[jax.Array]], tuple[jax.Array, ...]]


@dataclasses.dataclass(frozen=True)
class Sum:
    """An elementwise `term` of every (position, tap, channel, filter), summed onto the shape of one kind of operand.

    Onto OUTPUTS this is a layer; onto INPUTS and KERNELS, its gradients. The term takes the three groups of
    `Operands` and returns one value for each of `dtypes`. Unless it is summed onto OUTPUTS, it must be 0 where all
    outputs are 0, as any gradient is: back ends fill their tiles that way.

    `after` is applied to each sum, a block at a time, so that the sums themselves are never held whole.
    `fusable` lets a CPU compute them inside the loop that reads them: see `Distance.grouped_sums`.
    """

    term: Term
    onto: int
    window: Window
    dtypes: tuple[jnp.dtype, ...]
    after: Callable[[jax.Array], jax.Array] | None = None
    fusable: bool = False

    def shape(self, operands: Operands) -> tuple[int, ...]:
        """The shape of each result."""
        if self.onto != OUTPUTS:
            return tuple(operands[self.onto][0].shape)
        return (operands.inputs[0].shape[0], *self.window.output_shape, operands.kernels[0].shape[-1])

    def in_steps(self, run: Callable[["Sum", Operands], Sequence[jax.Array]], operands: Operands) -> list[jax.Array]:
        """This sum, from a `run` that knows nothing of `after`."""
        if not self.after:
            return list(run(self, operands))
        sums = run(Sum(self.term, self.onto, self.window, (summing_dtype(operands),) * len(self.dtypes)), operands)
        return [self.after(a).astype(dtype) for a, dtype in zip(sums, self.dtypes, strict=True)]


def summing_dtype(*arrays: Any) -> jnp.dtype:
    """float32, or the widest type among the arrays if that is wider."""
    return max((jnp.dtype(jnp.float32), *(a.dtype for a in jax.tree.leaves(arrays))), key=_precision)


@functools.cache
def _precision(dtype: jnp.dtype) -> int:
    return jnp.finfo(dtype).nmant if jnp.issubdtype(dtype, jnp.floating) else 0
