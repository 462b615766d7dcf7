"""Sums of many terms, in memory that does not grow with their number."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from memconv._hints import threaded
from memconv._jaxprs import closure_converted
from memconv._linearity import is_linear
from memconv.symmetry._base import as_array, widened


@jax.named_scope("accumulate")
def accumulate(term: Callable[..., Any], xs: Any, *args: Any) -> Any:
    """`Σ_i term(xs[i], *args)`. The backward pass keeps the arguments alone, and computes each term again.

    A term that is linear in `xs[i]`, such as `w[i] * (M * x)`, is computed once, on the sum of `xs`.

    Args:
      term: returns an array, or a pytree of arrays that are summed leaf by leaf.
      xs: an array or a pytree of arrays, which share a leading axis. `term` gets one slice of each.
      *args: given to every term as they are. Gradients reach them, and whatever `term` closes over.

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

    count = shapes[0][0]
    example = jax.tree.map(lambda leaf: leaf[0] if count else jnp.zeros_like(leaf, shape=leaf.shape[1:]), xs)
    closed, captured, like = closure_converted(lambda x: jax.tree.map(_floating, term(x, *args)), example)

    # The loop sums a shared value's gradient in the type in which it receives the value.
    shared = [(widened(value), value.dtype) for value in captured]

    def wide_term(x: Any) -> list[jax.Array]:
        narrow = [value if value.dtype == dtype else value.astype(dtype) for value, dtype in shared]
        return [widened(value) for value in closed(*narrow, *jax.tree.leaves(x))]

    def add(totals: list[jax.Array], step: tuple[jax.Array, Any]) -> tuple[list[jax.Array], None]:
        always = threaded(step[0]) >= 0  # But on all of a CPU's cores.
        values = jax.checkpoint(wide_term, prevent_cse=False)(step[1])  # A loop needs no barrier, which slows it.
        return [a + jnp.where(always, b, 0) for a, b in zip(totals, values, strict=True)], None

    if count > 1 and is_linear(closed.jaxpr):
        totals = jax.checkpoint(wide_term)(jax.tree.map(lambda leaf: leaf.sum(0), xs))
    else:
        totals, _ = lax.scan(add, [widened(jnp.zeros_like(a)) for a in jax.tree.leaves(like)], (jnp.arange(count), xs))
    total = jax.tree.unflatten(jax.tree.structure(like), totals)
    return jax.tree.map(lambda value, leaf: value.astype(leaf.dtype), total, like)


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
