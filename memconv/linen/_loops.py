"""A learned sum of terms for `flax.linen`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import linen
from jax.typing import DTypeLike

from memconv._layers.conv import Initializer
from memconv._ops.accumulate import accumulate, fixed_arguments, weight_init
from memconv._window import positive_integer
from memconv.linen._fixed import held


class WeightedSum(linen.Module):
    """Learns `w`, and returns `Σ_i term(w[i], *fixed, *args)` through `memconv.accumulate`.

    Takes the arguments of `memconv.nnx.WeightedSum`. The arrays of `fixed` are held in the `"constants"` collection.

    >>> import jax
    >>> layer = WeightedSum(30, lambda w, m, x: w * (m * x), fixed=jnp.ones((4, 4)))
    >>> jax.tree.map(jnp.shape, layer.init(jax.random.key(0), jnp.ones((10, 4, 4))))
    {'constants': {'fixed_0': (4, 4)}, 'params': {'w': (30,)}}
    """

    n: int
    term: Callable[..., Any]
    fixed: Any = ()
    w_init: Initializer = weight_init
    param_dtype: DTypeLike = jnp.float32

    @linen.compact
    def __call__(self, *args: Any) -> Any:
        w = self.param("w", self.w_init, (positive_integer("n", self.n),), self.param_dtype)
        return accumulate(self.term, w, *held(self, "fixed", fixed_arguments(self.fixed)), *args)
