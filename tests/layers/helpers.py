"""Layers of either Flax API, built and run alike."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from numpy.lib.stride_tricks import sliding_window_view

import memconv.linen
import memconv.nnx

NAMES = ["SimilarityConv", "DistanceConv", "AdderConv"]
X = np.random.default_rng(0).uniform(0, 2, (2, 9, 4)).astype(np.float32)
NORMAL = nnx.initializers.normal(1.0)


def layer_class(api, name):
    flax, ours = {"nnx": (nnx, memconv.nnx), "linen": (linen, memconv.linen)}[api]
    return flax.Conv if name == "Conv" else getattr(ours, name)


def compute(api, name, x, *args, call=None, **options):
    """The output and the parameters of a layer with 6 features. `args` follow the number of features."""
    if api == "nnx":
        layer = layer_class(api, name)(4, 6, *args, rngs=nnx.Rngs(0), **options)
        return layer(x, **call or {}), nnx.to_pure_dict(nnx.state(layer, nnx.Param))
    y, variables = layer_class(api, name)(6, *args, **options).init_with_output(jax.random.key(0), x, **call or {})
    return y, variables["params"]


def run(api, name, x, *args, **options):
    # The default generator's compile time would be most of these tests'.
    options = {"kernel_init": fixed_normal(1), "bias_init": fixed_normal(2)} | options
    if name == "SimilarityConv":
        options.setdefault("templates_init", fixed_normal(3))
    return jax.device_get(jax.jit(lambda x: compute(api, name, x, *args, **options))(x))


def fixed_normal(seed):
    return lambda key, shape, dtype: jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def differences(x, kernel):
    """`x − kernel` as `(batch, position, tap, channel, filter)` in float64, for unpadded 1-D windows."""
    return sliding_window_view(x.astype(np.float64), len(kernel), 1).swapaxes(-1, -2)[..., None] - kernel
