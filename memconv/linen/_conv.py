"""Similarity, distance and adder layers for `flax.linen`."""

import jax
from jax.typing import ArrayLike

from memconv._layers.kinds import Adder, Distance, Similarity
from memconv.linen._base import ConvBase


class SimilarityConv(Similarity, ConvBase):
    """`y[p, f] = bias[f] + Σ_{k,c} kernel[k,c,f] · φ(x[p+k,c] − templates[k,c,f])`, in place of `flax.linen.Conv`.

    Takes `Conv`'s arguments, and by keyword the `metric`, `templates_init` and `implementation` that
    `memconv.nnx.SimilarityConv` describes.

    >>> import jax
    >>> variables = SimilarityConv(8, (3, 3)).init(jax.random.key(0), jax.numpy.ones((4, 10, 10, 3)))
    >>> jax.tree.map(jax.numpy.shape, variables["params"])
    {'bias': (8,), 'kernel': (3, 3, 3, 8), 'templates': (3, 3, 3, 8)}
    """


class DistanceConv(Distance, ConvBase):
    """The distance from each window to each filter of `kernel`, plus `bias`, in place of `flax.linen.Conv`.

    Takes the options of `memconv.nnx.DistanceConv`, and pads by default as it does.
    """

    def __call__(self, inputs: ArrayLike, lengths: ArrayLike | None = None) -> jax.Array:
        """`(*batch, *spatial, C)` to `(*batch, [*out,] [C,] F)`. `lengths` has the valid length of each series."""
        return self._call(inputs, lengths=lengths)


class AdderConv(Adder, ConvBase):
    """`y[p, f] = bias[f] − Σ_{k,c} |x[p+k,c] − kernel[k,c,f]|` with AdderNet's gradients, for `flax.linen`.

    Takes the options of `memconv.nnx.AdderConv`.
    """
