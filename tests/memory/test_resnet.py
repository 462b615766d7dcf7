import functools
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
import pytest
from flax import nnx

import memconv
from memconv.models import ModelSpec, ResNet18

IMAGES = np.random.default_rng(0).standard_normal((8, 9, 9, 3), np.float32)


def shapes(build, images):
    return nnx.eval_shape(build), nnx.eval_shape(lambda: build()(jnp.zeros(images)))


def parameter_count(model):
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))


@pytest.mark.parametrize(
    ("options", "side", "count"),
    [({"stem": "imagenet", "classes": 1000}, 224, 11_689_512), ({}, 32, 11_173_962)],
    ids=["imagenet", "cifar"],
)
def test_it_has_the_parameters_of_a_resnet18(options, side, count):
    model, logits = shapes(lambda: ResNet18(conv=nnx.Conv, **options), (2, side, side, 3))
    assert parameter_count(model) == count
    assert logits.shape == (2, options.get("classes", 10))


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_any_convolution_and_any_batch_axes(batch):
    build = functools.partial(ResNet18, conv=memconv.nnx.SimilarityConv, width=4, blocks=(1, 1))
    assert shapes(build, (*batch, 8, 8, 3))[1].shape == (*batch, 10)


@pytest.mark.parametrize(
    ("conv", "stem", "rest"),
    [
        ("ordinary", "Conv", "Conv"),
        ("similarity", "SimilarityConv", "SimilarityConv"),
        ("distance", "DistanceConv", "DistanceConv"),
        ("adder", "AdderConv", "AdderConv"),
        ("mirror", "SymmetricConv", "SymmetricConv"),
        ("p4", "SymmetricConv", "SymmetricConv"),
    ],
)
def test_each_variant(conv, stem, rest):
    spec = ModelSpec(conv=conv, width=4, blocks=(1, 1), dtype="bfloat16")
    model, logits = shapes(lambda: spec.build(1, 7, rngs=nnx.Rngs(0)), (2, 8, 8, 1))
    block = model.body.stages[1][0]
    layers = [model.body.stem.layer, block.first, block.second, block.shortcut]
    assert [type(layer.conv).__name__ for layer in layers] == [stem, rest, rest, rest]
    assert (logits.shape, logits.dtype) == ((2, 7), jnp.float32)


@functools.cache
def gradients_and_statistics(**options):
    model = ModelSpec(width=4, blocks=(1,), **options).build(3, 10, rngs=nnx.Rngs(0))
    gradients = nnx.jit(nnx.grad(lambda model: jnp.sin(model(IMAGES)).sum()))(model)
    return [np.concatenate(jax.tree.map(np.ravel, jax.tree.leaves(tree))) for tree in (gradients, nnx.state(model))]


@pytest.mark.parametrize(
    ("conv", "change", "tolerance"),
    [
        ("similarity", {"policy": "save_nothing"}, 1e-4),
        ("ordinary", {"policy": "offload_layer_outputs"}, 1e-4),
        ("similarity", {"compress": "int8"}, 0.05),
        ("ordinary", {"policy": "save_layer_outputs", "compress": "float16"}, 0.05),
        ("mirror", {"implementation": "reference"}, 1e-4),
        ("p4", {"implementation": "reference"}, 1e-4),
    ],
)
def test_ways_to_save_memory_keep_gradients_and_batch_statistics(conv, change, tolerance):
    (gradients, state), (want, want_state) = (
        gradients_and_statistics(conv=conv, **change),
        gradients_and_statistics(conv=conv),
    )
    assert np.linalg.norm(gradients - want) <= tolerance * np.linalg.norm(want)
    np.testing.assert_allclose(state, want_state, atol=1e-5)


def test_a_p4_network_ignores_quarter_turns():
    model = ModelSpec(conv="p4", width=4, blocks=(1, 1)).build(3, 10, rngs=nnx.Rngs(0))
    run = nnx.jit(lambda model, images: model(images))
    np.testing.assert_allclose(run(model, np.rot90(IMAGES, axes=(1, 2))), run(model, IMAGES), atol=1e-4)


def test_a_config_can_name_every_policy():
    assert set(typing.get_args(ModelSpec.model_fields["policy"].annotation)) == {"none", *memconv.policies.POLICIES}


@pytest.mark.parametrize(
    "options", [{"width": 0}, {"classes": 1.5}, {"blocks": ()}, {"blocks": 2}, {"stem": "cifar"}, {"policy": "all"}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises((ValueError, TypeError), match=f"got {next(iter(options))}="):
        ResNet18(**options)


def test_images_with_channels_first_are_refused():
    with pytest.raises(ValueError, match=r"images must have shape.*\(2, 3, 8, 8\)"):
        shapes(lambda: ResNet18(width=4), (2, 3, 8, 8))


@pytest.mark.parametrize(
    "options",
    [{"metric": "l2"}, {"conv": "p4", "width": 6}, {"policy": "offload_layer_outputs", "compress": "int8"}],
)
def test_a_spec_refuses_what_does_not_go_together(options):
    with pytest.raises(pydantic.ValidationError, match=f"{list(options)[-1]}="):
        ModelSpec(**options)
