"""Similarity, distance and adder layers for `flax.nnx`."""

import dataclasses
from typing import Any

import jax
from jax.typing import ArrayLike

from memconv._layers.kinds import Adder, Distance, Similarity
from memconv.nnx._base import ConvBase


@dataclasses.dataclass(eq=False, repr=False)
class SimilarityConv(Similarity, ConvBase):
    """`y[p, f] = bias[f] + Σ_{k,c} kernel[k,c,f] · φ(x[p+k,c] − templates[k,c,f])`, in place of `flax.nnx.Conv`.

    Takes `Conv`'s arguments, and by keyword:

    Args:
        metric: `"l1"` for φ = |·|, or `"squared_l2"` for φ = (·)².
        templates_init: the initialiser of `templates`, which have the kernel's shape. The default is N(0, 1);
            `memconv.initializers` draws them from data. Templates of 0 do not learn between a ReLU and a batch norm.
        implementation: as in `memconv.similarity_conv`.

    >>> import jax.numpy as jnp
    >>> from flax import nnx
    >>> layer = SimilarityConv(3, 8, (3, 3), strides=2, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((4, 10, 10, 3))).shape
    (4, 5, 5, 8)
    """


@dataclasses.dataclass(eq=False, repr=False)
class DistanceConv(Distance, ConvBase):
    """The distance from each window to each filter of `kernel`, plus `bias`, in place of `flax.nnx.Conv`.

    Takes `Conv`'s arguments but `mask`, and by keyword the `metric`, `per_channel`, `reduce`, `temperature`,
    `normalize` and `implementation` of `memconv.distance_conv`. Like `Conv`, and unlike that function, it pads by
    default: to match whole windows only, pass `padding="VALID"`.

    >>> import jax.numpy as jnp
    >>> from flax import nnx
    >>> layer = DistanceConv(1, 8, 5, padding="VALID", reduce="min", rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((2, 30, 1)), lengths=jnp.array([30, 12])).shape
    (2, 8)
    """

    def __call__(  # type: ignore[override]
        self, inputs: ArrayLike, lengths: ArrayLike | None = None, *, out_sharding: Any = None
    ) -> jax.Array:
        """`(*batch, *spatial, C)` to `(*batch, [*out,] [C,] F)`. `lengths` has the valid length of each series."""
        return self._call(inputs, out_sharding, lengths=lengths)


@dataclasses.dataclass(eq=False, repr=False)
class AdderConv(Adder, ConvBase):
    """`y[p, f] = bias[f] − Σ_{k,c} |x[p+k,c] − kernel[k,c,f]|` with AdderNet's gradients, in place of `flax.nnx.Conv`.

    Takes `Conv`'s arguments but `mask`, and by keyword the `eta` and `implementation` of `memconv.adder_conv`.

    >>> import jax.numpy as jnp
    >>> from flax import nnx
    >>> layer = AdderConv(3, 8, (3, 3), kernel_init=nnx.initializers.normal(1.0), rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((4, 10, 10, 3))).shape
    (4, 10, 10, 8)
    """
