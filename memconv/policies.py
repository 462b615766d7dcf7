"""`jax.checkpoint` policies that know this library's layers.

Pass one as `policy=` to `jax.checkpoint`, `flax.nnx.remat` or `flax.linen.remat`. A policy chooses what the
backward pass keeps and what it computes again; the gradients are the same under all of them.

>>> import jax, jax.numpy as jnp, memconv
>>> block = jax.checkpoint(jnp.sin, policy=memconv.policies.named("save_layer_outputs"))
>>> float(jax.grad(block)(0.0))
1.0
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import Offloadable, Recompute
from jax.extend.core import Primitive, primitives

from memconv._names import EXPANDED_WEIGHT, LAYER_OUTPUT

__all__ = [
    "POLICIES",
    "named",
    "offload_layer_outputs",
    "save_all_but_expanded_weights",
    "save_layer_outputs",
    "save_nothing",
]

Policy = Callable[..., Any]

_has_output_tag = jax.checkpoint_policies.save_only_these_names(LAYER_OUTPUT)
_has_weight_tag = jax.checkpoint_policies.save_only_these_names(EXPANDED_WEIGHT)
# Their results are never smaller than their operands, and `W.T` must not be kept in the place of `W`.
_REARRANGEMENTS = {
    primitives.broadcast_in_dim_p,
    primitives.reshape_p,
    primitives.rev_p,
    primitives.squeeze_p,
    primitives.transpose_p,
}


def save_nothing(primitive: Primitive, *operands: Any, **params: Any) -> bool:
    """Keep the wrapped function's arguments alone, and run all of it again: least memory, most arithmetic."""
    return False


def save_layer_outputs(primitive: Primitive, *operands: Any, **params: Any) -> bool:
    """Keep the outputs of memconv's layers, and of ordinary convolutions and matrix products.

    Those are the costly steps. Normalisation, activations and sums are computed again from them.
    """
    is_product = jax.checkpoint_policies.dots_saveable(primitive, *operands, **params)
    return is_product or _has_output_tag(primitive, *operands, **params)


def offload_layer_outputs(primitive: Primitive, *operands: Any, **params: Any) -> Any:
    """As `save_layer_outputs`, but the kept arrays wait in pinned host memory. Use it under `jax.jit`."""
    if save_layer_outputs(primitive, *operands, **params):
        return Offloadable(src="device", dst="pinned_host")
    return Recompute


def save_all_but_expanded_weights(primitive: Primitive, *operands: Any, **params: Any) -> bool:
    """Keep all that autodiff would, except the results of a symmetry's `expand` or of `U[B]`, and their indices.

    XLA can still expand many layers' weights at once, unless they are the steps of a `scan`.
    """
    if primitive is primitives.custom_jvp_call_p:  # A built-in `expand` is one such call, which ends with its tag.
        return not any(_has_weight_tag(step.primitive, **step.params) for step in params["call_jaxpr"].eqns[-1:])
    makes_an_index = not any(jnp.issubdtype(operand.dtype, jnp.inexact) for operand in operands)
    return not (makes_an_index or primitive is primitives.gather_p or primitive in _REARRANGEMENTS)


POLICIES: Mapping[str, Policy] = MappingProxyType(
    {
        policy.__name__: policy
        for policy in (save_nothing, save_layer_outputs, offload_layer_outputs, save_all_but_expanded_weights)
    }
)
"""Every policy by its name, for a config to select from."""


def named(name: str) -> Policy:
    """The policy called `name` in `POLICIES`."""
    if name not in POLICIES:
        raise ValueError(f"name must be one of {tuple(POLICIES)}, got name={name!r}")
    return POLICIES[name]
