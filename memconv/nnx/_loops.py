"""A learned sum of terms for `flax.nnx`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from memconv._layers.conv import Initializer
from memconv._ops.accumulate import accumulate, fixed_arguments, weight_init
from memconv._window import positive_integer
from memconv.nnx._fixed import held, hold, is_variable


class WeightedSum(nnx.Module):
    """Learns `w`, and returns `Σ_i term(w[i], *fixed, *args)` through `memconv.accumulate`.

    Args:
        n: the number of terms.
        term: a function that returns an array or a pytree of arrays.
        fixed: an array, or a tuple of arrays or pytrees, that every term reads. They are held in `Fixed` variables;
            pass one such variable to several layers to share it. Give a tensor here or with the call: one that
            `term` closes over is compiled into the program.
        w_init: the initialiser of `w`, of shape `(n,)`. The default is normal with variance `1/n`.
        param_dtype: the type of `w`.
        rngs: seeds `w`.

    >>> layer = WeightedSum(30, lambda w, m, x: w * (m * x), fixed=jnp.ones((4, 4)), rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((10, 4, 4))).shape, list(nnx.state(layer, nnx.Param))
    ((10, 4, 4), ['w'])
    """

    def __init__(
        self,
        n: int,
        term: Callable[..., Any],
        *,
        fixed: Any = (),
        w_init: Initializer = weight_init,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.n = positive_integer("n", n)
        self.term = term
        self.fixed = hold(fixed_arguments(fixed, is_variable), shared=False)
        self.w = nnx.Param(w_init(rngs.params(), (self.n,), param_dtype))

    def __call__(self, *args: Any) -> Any:
        return accumulate(self.term, self.w[...], *held(self.fixed), *args)
