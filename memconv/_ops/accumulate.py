"""Sums of many terms, in memory that does not grow with their number."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.typing import DTypeLike

from memconv._fingerprints import Identity, fingerprint
from memconv._hints import threaded
from memconv._jaxprs import Closed, closure_converted, equations
from memconv._linearity import is_linear
from memconv._state import pure_call, replaced
from memconv.symmetry._base import as_array, widened


@jax.named_scope("accumulate")
def accumulate(term: Callable[..., Any], xs: Any, *args: Any) -> Any:
    """`Σ_i term(xs[i], *args)`. The backward pass keeps the arguments alone, and computes each term again.

    A term that is linear in `xs[i]`, such as `w[i] * (M * x)`, is computed once, on the sum of `xs`.

    Args:
      term: returns an array, or a pytree of arrays that are summed leaf by leaf.
      xs: an array or a pytree of arrays, which share a leading axis. `term` gets one slice of each.
      *args: given to every term as they are. Gradients reach them, and whatever `term` closes over. An NNX
        module, given here or closed over, carries its state from term to term: a dropout draws a new mask for each.

    Returns:
      The sum, in the terms' type, or float32 for integers; zeros if there are no terms. Half-precision terms and
      their gradients are summed in float32.

    >>> accumulate(lambda power, x: x**power, jnp.arange(4), 2.0).item()
    15.0
    """
    if not callable(term):
        raise TypeError(f"term must be a function, got term={term!r}")
    xs = jax.tree.map(lambda leaf: as_array("xs", leaf), xs)
    shapes = [leaf.shape for leaf in jax.tree.leaves(xs)]
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
        raise ValueError(
            f"xs must be an array, or a pytree of arrays with one leading axis in common, got shapes {shapes}. "
            "A list counts as a pytree: stack the terms' inputs into one array"
        )

    with pure_call(term, *args) as call:

        def traced(x: Any, state: list[jax.Array]) -> tuple[Any, list[jax.Array]]:
            value, new = call.run(replaced(call.arrays, call.in_modules, state), x)
            return jax.tree.map(_floating, value), new

        state = list(itertools.compress(call.arrays, call.in_modules))
        closed, captured, (like, _) = closure_converted(traced, _first(xs), state)
        is_unrolled = call.changed is None or _counts_draws(closed, term, traced, _first(xs), state)
        if call.changed is not None and not is_unrolled:
            changed = tuple(sum(call.in_modules[:position]) for position in call.changed)
            program = closed.program()
            loop = _Loop(program, fingerprint(program.jaxpr, Identity(term)), changed)
            totals, new = _jitted(loop)(captured, jax.tree.leaves(xs), state)
            call.update(new)
    if is_unrolled:
        totals = _one_by_one(term, xs, args, like)
    total = jax.tree.unflatten(jax.tree.structure(like), totals)
    return jax.tree.map(lambda value, leaf: value.astype(leaf.dtype), total, like)


@dataclasses.dataclass(frozen=True)
class _Loop:
    """The sum of a traced `term` of a slice of `xs` and the modules' state, in which it replaces the `changed`."""

    term: ClosedJaxpr = dataclasses.field(compare=False)
    key: Hashable
    changed: tuple[int, ...]

    def run(self, captured: list[Any], xs: list[Any], state: list[Any]) -> tuple[list[jax.Array], list[jax.Array]]:
        # The loop sums a shared value's gradient in the type in which it receives the value.
        shared = [(widened(value), value.dtype) for value in (*captured, *state)]
        start = [state[position] for position in self.changed]
        count, sums = len(xs[0]), len(self.term.jaxpr.outvars) - len(start)

        def wide_term(x: list[jax.Array], carried: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            narrow = [value if value.dtype == dtype else value.astype(dtype) for value, dtype in shared]
            for position, value in zip(self.changed, carried, strict=True):
                narrow[len(captured) + position] = value
            results = jaxpr_as_fun(self.term)(*narrow[: len(captured)], *x, *narrow[len(captured) :])
            return [widened(value) for value in results[:sums]], results[sums:]

        def add(carry: tuple[Any, Any], step: tuple[jax.Array, Any]) -> tuple[Any, None]:
            always = threaded(step[0]) >= 0  # But on all of a CPU's cores.
            # A loop needs no barrier, which slows it.
            values, carried = jax.checkpoint(wide_term, prevent_cse=False)(step[1], carry[1])
            return ([a + always.astype(b.dtype) * b for a, b in zip(carry[0], values, strict=True)], carried), None

        if count > 1 and not start and is_linear(self.term.jaxpr, range(len(captured), len(captured) + len(xs))):
            return jax.checkpoint(wide_term)([leaf.sum(0) for leaf in xs], [])
        like = jax.eval_shape(wide_term, _first(xs), start)[0]
        return lax.scan(add, (list(map(jnp.zeros_like, like)), start), (jnp.arange(count), xs))[0]


@functools.lru_cache(64)
def _jitted(loop: _Loop) -> Callable[..., Any]:
    """Calls outside `jit` compile a loop once for all terms that compute the same."""
    return jax.jit(loop.run, inline=True)


def _counts_draws(closed: Closed, term: Any, traced: Callable[..., Any], *args: Any) -> bool:
    """Whether each trace folds other numbers into its keys, as Linen's do. A loop would repeat one mask."""
    if not any(equation.primitive.name == "random_fold_in" for equation in equations(closed.jaxpr)):
        return False
    again = closure_converted(functools.partial(traced), *args)[0]  # JAX would reuse the trace of the same object.
    return fingerprint(again.jaxpr, Identity(term)) != fingerprint(closed.jaxpr, Identity(term))


def _one_by_one(term: Callable[..., Any], xs: Any, args: tuple[Any, ...], like: Any) -> list[jax.Array]:
    """The sum where no loop can carry a term's state: it adds to a module, as `sow` does, or counts in Python."""
    totals = [widened(jnp.zeros_like(leaf)) for leaf in jax.tree.leaves(like)]
    for index in range(len(jax.tree.leaves(xs)[0])):
        with pure_call(term, jax.tree.map(operator.itemgetter(index), xs), *args) as call:
            value = call.finish(jax.checkpoint(call.flat)(*call.arrays))
        totals = [a + widened(_floating(b)) for a, b in zip(totals, jax.tree.leaves(value), strict=True)]
    return totals


def _first(xs: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0] if len(leaf) else jnp.zeros_like(leaf, shape=leaf.shape[1:]), xs)


def _floating(value: Any) -> jax.Array:
    value = jnp.asarray(value)
    return value if jnp.issubdtype(value.dtype, jnp.inexact) else value.astype(jnp.float32)


def weight_init(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> jax.Array:
    """`WeightedSum`'s default initialiser. It is random because equal weights get equal gradients, and stay equal."""
    return jax.nn.initializers.normal(shape[0] ** -0.5)(key, shape, dtype)


def fixed_arguments(fixed: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[Any, ...]:
    """`WeightedSum`'s `fixed` as a tuple of arguments, with NumPy arrays as JAX ones."""
    arguments = tuple(fixed) if isinstance(fixed, tuple | list) else (fixed,)
    return jax.tree.map(lambda a: jnp.asarray(a) if isinstance(a, np.ndarray) else a, arguments, is_leaf=is_leaf)
