"""Offloading for blocks that follow each other in Python, and not in a `scan`."""

from collections.abc import Callable
from typing import Any

import jax

from memconv._state import is_float
from memconv.policies import offload_layer_outputs


def _together(tree: Any, chosen: Callable[[Any], bool], *others: Any) -> tuple[Any, ...]:
    """`tree` and `others`, such that nothing uses one before `others` and the `chosen` leaves are all there."""
    leaves, structure = jax.tree.flatten(tree)
    tied, others = jax.lax.optimization_barrier(({i: a for i, a in enumerate(leaves) if chosen(a)}, others))
    return jax.tree.unflatten(structure, [tied.get(i, a) for i, a in enumerate(leaves)]), *others


def offload_block(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` under the policy `offload_layer_outputs`, where the next block waits until the residuals are on the host.

    Under the policy alone, XLA sends each residual to the host just before it is fetched back, which saves nothing.
    The arguments and results of `fn` are pytrees of arrays, and it must not close over what gets a gradient.
    """

    def forward(*args: Any) -> tuple[Any, Any]:
        results, pullback = jax.vjp(jax.checkpoint(fn, policy=offload_layer_outputs), *args)
        pullback, results = _together(pullback, lambda a: jax.typeof(a).memory_space == jax.memory.Space.Host, results)
        return results, pullback

    def backward(pullback: Any, cotangents: Any) -> Any:
        # Else XLA puts off the weights' gradients, and holds on to all that they need.
        return _together(pullback(cotangents), is_float)[0]

    offloading = jax.custom_vjp(fn)
    offloading.defvjp(forward, backward)
    return offloading
