"""Similarity, distance, adder and custom layers for `flax.linen`."""

from collections.abc import Mapping

import jax
from jax.typing import ArrayLike

from memconv._layers.custom import Custom
from memconv._layers.kinds import Adder, Distance, Similarity
from memconv.linen._base import ConvBase


class SimilarityConv(Similarity, ConvBase):
    """A weighted distance to a template, in place of `flax.linen.Conv`, whose arguments it takes.

    It has the formula of `memconv.nnx.SimilarityConv`, and its `metric`, `templates_init`, `raw` and `implementation`.

    >>> variables = SimilarityConv(8, (3, 3)).init(jax.random.key(0), jax.numpy.ones((4, 10, 10, 3)))
    >>> jax.tree.map(jax.numpy.shape, variables["params"])
    {'bias': (8,), 'kernel': (3, 3, 3, 8), 'templates': (3, 3, 3, 8, 1)}
    """


class DistanceConv(Distance, ConvBase):
    """How near each window is to each filter, in place of `flax.linen.Conv`, whose arguments it takes but for `mask`.

    It has the formula and the further keywords of `memconv.nnx.DistanceConv`.

    >>> layer, series = DistanceConv(8, 5, padding="VALID", reduce="min"), jax.numpy.ones((2, 30, 1))
    >>> jax.eval_shape(layer.init_with_output, jax.random.key(0), series)[0].shape
    (2, 8)
    """

    def __call__(self, inputs: ArrayLike, lengths: ArrayLike | None = None) -> jax.Array:
        """`(*batch, *spatial, C)` to `(*batch, [*out,] [C,] F)`. `lengths` has the valid length of each series."""
        return self._call(inputs, lengths=lengths)


class AdderConv(Adder, ConvBase):
    """AdderNet's layer, in place of `flax.linen.Conv`, whose arguments it takes but for `mask`.

    It has the formula of `memconv.nnx.AdderConv`, and its `eta`, `raw` and `implementation`.

    >>> jax.eval_shape(AdderConv(8, (3, 3)).init_with_output, jax.random.key(0), jax.numpy.ones((4, 9, 9, 3)))[0].shape
    (4, 9, 9, 8)
    """


class CustomConv(Custom, ConvBase):
    """A convolution of your own term, in place of `flax.linen.Conv`, whose arguments it takes but for `mask`.

    It has the formula of `memconv.nnx.CustomConv`, and its `term`, `params`, `combine`, `raw` and `implementation`.

    >>> dilation = CustomConv(8, 5, term=lambda x, height: x + height, params={"heights": 0.0}, combine="max")
    >>> jax.tree.map(jax.numpy.shape, dilation.init(jax.random.key(0), jax.numpy.ones((2, 30, 1)))["params"])
    {'bias': (8,), 'heights': (5, 1, 8)}
    """

    def __post_init__(self) -> None:
        if isinstance(self.params, Mapping):
            self.params = tuple(self.params.items())  # Linen sorts a dict's keys when it copies a module.
        super().__post_init__()
