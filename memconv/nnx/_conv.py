"""Similarity, distance, adder and custom layers for `flax.nnx`."""

import dataclasses
from typing import Any

import jax
from jax.typing import ArrayLike

from memconv._layers.custom import Custom
from memconv._layers.kinds import Adder, Distance, Similarity
from memconv.nnx._base import ConvBase


@dataclasses.dataclass(eq=False, repr=False)
class SimilarityConv(Similarity, ConvBase):
    """A weighted distance to a template, in place of `flax.nnx.Conv`, whose arguments it takes.

    `y[p, f] = bias[f] + Σ_{k,c} kernel[k,c,f] · (φ(x[p+k,c] − templates[k,c,f]) − φ(templates[k,c,f]))`. So a window
    of zeros gives the bias, as in `Conv`. `templates` has the kernel's shape and a last axis of length 1.

    Args:
        metric: "l1" for φ = |·|, or "squared_l2" for φ = (·)² / 2.
        templates_init: the initialiser of `templates`, which sees the kernel's shape. The default is N(0, 1), and
            `memconv.initializers` draws them from data. If both initialisers and the metric are the defaults, the
            kernel has 3 times the variance of `Conv`'s.
        raw: True gives `bias + memconv.similarity_conv(x, templates, kernel)`, with templates of the kernel's shape.
        implementation: as in `memconv.similarity_conv`.

    >>> import jax.numpy as jnp
    >>> from flax import nnx
    >>> y = SimilarityConv(3, 8, (3, 3), strides=2, rngs=nnx.Rngs(0))(jnp.zeros((4, 10, 10, 3)))
    >>> y.shape, bool(abs(y).max() < 1e-5)
    ((4, 5, 5, 8), True)
    """


@dataclasses.dataclass(eq=False, repr=False)
class DistanceConv(Distance, ConvBase):
    """How near each window is to each filter, in place of `flax.nnx.Conv`, whose arguments it takes but for `mask`.

    For `n` entries in a filter, the filters are `√n · kernel[..., 0]`, and

    ```text
    s[p, f] = (d(0, filter f) − d(window p, filter f)) · gain       gain: 2 for "l2", 2/√n for "l1", 1/(2√n) otherwise
    y[p, f] = bias[f] + s[p, f] − (1 − 1/m) · (the mean of s[p] over the m filters of f's group)
    ```

    Args:
        metric, per_channel, reduce, temperature, normalize, implementation: as in `memconv.distance_conv`.
        raw: True gives the true distance, `bias + memconv.distance_conv(x, kernel)`, with a kernel of `Conv`'s shape.
            That is the default with `reduce`, `per_channel`, `normalize`, or a `kernel_init` from
            `memconv.initializers`. Like `Conv` it pads: to match whole windows only, pass `padding="VALID"`.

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
    """AdderNet's layer, in place of `flax.nnx.Conv`, whose arguments it takes but for `mask`.

    It has the value of a `DistanceConv` with `metric="l1"`, and AdderNet's surrogate gradients.

    Args:
        eta: "auto" is 0.2 in a raw layer, and otherwise leaves the kernel's gradient unscaled. A number or None is as
            in `memconv.adder_conv`.
        raw: True gives `bias + memconv.adder_conv(x, kernel)`, with a kernel of `Conv`'s shape. That is the default
            if `eta` is a number.
        implementation: as in `memconv.adder_conv`.

    >>> import jax.numpy as jnp
    >>> from flax import nnx
    >>> layer = AdderConv(3, 8, (3, 3), rngs=nnx.Rngs(0))
    >>> layer.kernel.shape, layer(jnp.ones((4, 10, 10, 3))).shape
    ((3, 3, 3, 8, 1), (4, 10, 10, 8))
    """


@dataclasses.dataclass(eq=False, repr=False)
class CustomConv(Custom, ConvBase):
    """A convolution of your own term, in place of `flax.nnx.Conv`, whose arguments it takes but for `mask`.

    `y[p, f] = bias[f] + combine over (k, c) of term(x[p+k,c], first[k,c,f], second[k,c,f], ...)`, where `first`,
    `second` and so on are the parameters that `params` declares.

    Args:
        term: an elementwise function of the input and then of each parameter, as in `memconv.custom_conv`.
        params: each parameter's name, in the order of the term's arguments, with its start: an initialiser, a number,
            or None for `kernel_init`. A pair `(start, shape)` sets the shape too: "kernel", the default, "filter" for
            `(F,)`, or "scalar". The first parameter has the kernel's shape. Unless given, there is one `kernel`.
        combine: "sum", "max", "min" or "logsumexp".
        raw: False centres the output, as the built-in layers do: it subtracts each filter's response to a window of
            zeros, which must be finite, and then `1 − 1/m` of the mean over the `m` filters of a group. A sum of terms
            that all have one sign, such as a distance, needs that to train like `Conv`.
        implementation: as in `memconv.custom_conv`.

    >>> import jax.numpy as jnp
    >>> from flax import nnx
    >>> def gaussian(x, weight, centre, width):
    ...     return weight * jnp.exp(-jnp.square((x - centre) / width))
    >>> params = {"kernel": None, "centres": nnx.initializers.normal(1.0), "width": (1.0, "filter")}
    >>> layer = CustomConv(3, 8, (3, 3), term=gaussian, params=params, rngs=nnx.Rngs(0))
    >>> layer.centres.shape, layer.width.shape, layer(jnp.ones((4, 10, 10, 3))).shape
    ((3, 3, 3, 8), (8,), (4, 10, 10, 8))
    """
