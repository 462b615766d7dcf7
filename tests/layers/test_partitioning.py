"""Initialisers that name mesh axes, and Linen's automatic names."""

import jax
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType
from layers.helpers import NAMES, X, fixed_normal, layer_class
from numpy.testing import assert_allclose

import memconv.linen
import memconv.nnx
from memconv.symmetry import Circulant, Hashed, Mirror, Transpose

KEY = jax.random.key(0)
LAYERS = [
    ("SymmetricDense", {"symmetry": Mirror((0, 1))}, (None, "model")),
    ("SymmetricDense", {"symmetry": Transpose()}, (None, None)),
    ("SymmetricDense", {"symmetry": Circulant()}, (None,)),
    ("SymmetricConv", {"symmetry": Hashed(5)}, (None,)),
    ("SymmetricConv", {}, (None, None, "model")),
    *((name, {}, (None, None, "model")) for name in NAMES[::2]),
]


def arguments(name):
    return ((4,), (None, "model")) if name == "SymmetricDense" else ((4, 3), (None, None, "model"))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("name", "options", "expected"), LAYERS)
def test_partitioned_nnx_layers_have_the_plain_gradients(name, options, expected, axis_type):
    sizes, names = arguments(name)

    def layer_and_gradients(init):
        layer = layer_class("nnx", name)(4, *sizes, kernel_init=init, rngs=nnx.Rngs(0), **options)
        return layer, jax.tree.leaves(jax.jit(jax.grad(lambda layer: (layer(X) ** 2).mean()))(layer))

    with jax.set_mesh(jax.make_mesh((2,), ("model",), (axis_type,))):
        layer, gradients = layer_and_gradients(nnx.with_partitioning(fixed_normal(1), names))
    weight = layer.kernel if name in NAMES else layer.free
    assert weight.out_sharding == expected
    assert weight[...].is_fully_replicated == ("model" not in expected)
    for got, want in zip(gradients, layer_and_gradients(fixed_normal(1))[1], strict=True):
        assert_allclose(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "options", "expected"), LAYERS)
def test_linen_layers_name_the_axes_that_they_store(name, options, expected):
    sizes, names = arguments(name)
    layer = layer_class("linen", name)(*sizes, kernel_init=linen.with_partitioning(fixed_normal(1), names), **options)
    variables = jax.eval_shape(layer.init, KEY, X)
    assert variables["params"]["kernel" if name in NAMES else "free"].names == expected
    assert jax.eval_shape(layer.apply, variables, X).shape == X.shape


def test_kernel_metadata_follows_the_same_rule():
    options = {"symmetry": Hashed(5), "kernel_metadata": {"out_sharding": (None, "model")}, "rngs": nnx.Rngs(0)}
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (AxisType.Auto,))):
        assert memconv.nnx.SymmetricDense(4, 4, kernel_init=fixed_normal(1), **options).free.out_sharding == (None,)


class Network(linen.Module):
    classes: tuple

    @linen.compact
    def __call__(self, x):
        for seed, conv in enumerate(self.classes):
            x = linen.relu(conv(4, 3, kernel_init=fixed_normal(seed))(x))
        return x


def similarity(*args, kernel_init):
    return memconv.linen.SimilarityConv(*args, templates_init=linen.initializers.zeros)


def test_a_linen_model_loads_after_its_classes_change():
    before, after = Network((linen.Conv,) * 2), Network((similarity,) * 2)
    saved = before.init(KEY, X)
    fresh = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), jax.eval_shape(after.init, KEY, X))
    assert_allclose(jax.jit(after.apply)(memconv.linen.from_conv(fresh, saved), X), before.apply(saved, X), atol=1e-4)
    for classes, message in [((similarity, linen.Conv), "could belong to"), ((similarity,), "no place.*Conv_1")]:
        with pytest.raises(ValueError, match=message):
            memconv.linen.from_conv(jax.eval_shape(Network(classes).init, KEY, X), saved)
