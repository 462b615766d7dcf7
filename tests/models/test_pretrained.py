import functools
import json

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

from memconv.models import ResNet18, ResNet50, UnreadableError, pretrained
from memconv.nnx import AdderConv, DistanceConv, SimilarityConv

IMAGES = np.random.default_rng(0).normal(size=(2, 64, 64, 3)).astype(np.float32)
# Logits 0, 200, ... 800 of the first image, from timm 1.1.0.
TIMM_LOGITS = {
    "resnet18": [-6.2209, -6.51767, -6.55817, -4.66607, -6.26978],
    "resnet50": [-7.15693, -4.5555, -5.42464, -3.73992, -7.26651],
}
RUN = jax.jit(lambda model, images: model(images))


def tiny_weights(bottleneck):
    """Arrays with timm's names, for two stages of one block."""
    rng, weights = np.random.default_rng(1), {}

    def add(conv, norm, inputs, features, size):
        weights[f"{conv}.weight"] = rng.normal(size=(features, inputs, size, size)) / (size * inputs**0.5)
        weights.update({f"{norm}.{name}": rng.uniform(0.5, 1.5, features) for name in ("weight", "running_var")})
        weights.update({f"{norm}.{name}": rng.normal(0, 0.3, features) for name in ("bias", "running_mean")})
        weights[f"{norm}.num_batches_tracked"] = np.zeros(())

    add("conv1", "bn1", 3, 2, 7)
    inputs = 2
    for path, width in (("layer1.0", 2), ("layer2.0", 4)):
        layers = [(inputs, width, 1), (width, width, 3), (width, 4 * width, 1)]
        layers = layers if bottleneck else [(inputs, width, 3), (width, width, 3)]
        for number, layer in enumerate(layers, 1):
            add(f"{path}.conv{number}", f"{path}.bn{number}", *layer)
        if inputs != layers[-1][1]:
            add(f"{path}.downsample.0", f"{path}.downsample.1", inputs, layers[-1][1], 1)
        inputs = layers[-1][1]
    weights |= {"fc.weight": rng.normal(size=(5, inputs)), "fc.bias": rng.normal(size=5)}
    return {name: array.astype(np.float32) for name, array in weights.items()}


def logits_in_float64(weights, x):
    def windows(x, size, stride):
        x = np.pad(x, [(0, 0), *[(size // 2, size // 2)] * 2, (0, 0)])
        return sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]

    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        y = np.einsum("nhwcij,fcij->nhwf", windows(x, kernel.shape[-1], stride), kernel)
        y = (y - weights[f"{norm}.running_mean"]) / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        return y * weights[f"{norm}.weight"] + weights[f"{norm}.bias"]

    x = windows(layer(x.astype(np.float64), "conv1", "bn1", 2).clip(0), 3, 2).max((-2, -1))
    for path, stride in (("layer1.0", 1), ("layer2.0", 2)):
        y = x
        for number, step in enumerate((1, stride, 1) if f"{path}.conv3.weight" in weights else (stride, 1), 1):
            y = layer(y.clip(0), f"{path}.conv{number}", f"{path}.bn{number}", step)
        if f"{path}.downsample.0.weight" in weights:
            x = layer(x, f"{path}.downsample.0", f"{path}.downsample.1", stride)
        x = (x + y).clip(0)
    return x.mean((1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]


def saved(folder, weights):
    save_file(weights, folder / "model.safetensors")
    return folder / "model.safetensors"


@pytest.mark.parametrize(("bottleneck", "conv"), [(True, nnx.Conv), (False, SimilarityConv)])
def test_a_local_file_gives_the_logits_of_its_network(tmp_path, bottleneck, conv):
    weights, images = tiny_weights(bottleneck), 20 * IMAGES[:, :16, :16]
    model = pretrained(saved(tmp_path, weights), conv)
    assert type(model) is (ResNet50 if bottleneck else ResNet18)
    assert_allclose(RUN(model, images), logits_in_float64(weights, images), atol=1e-4)


def test_every_layer_of_templates_has_a_gradient_under_batch_statistics(tmp_path):
    conv = functools.partial(SimilarityConv, implementation="reference")
    model = pretrained(saved(tmp_path, tiny_weights(False)), conv, classes=3)
    assert model.classifier.kernel.shape == (4, 3)
    model.train()
    gradients = nnx.jit(nnx.grad(lambda model: jax.numpy.sin(model(IMAGES[:, :16, :16])).sum()))(model)
    of_templates = jax.tree.leaves(nnx.filter_state(gradients, nnx.PathContains("templates")))
    assert len(of_templates) == 6
    assert min(np.abs(gradient).max() for gradient in of_templates) > 1e-4


@pytest.mark.parametrize(
    ("name", "conv"),
    [
        ("resnet18", nnx.Conv),
        pytest.param("resnet18", SimilarityConv, marks=pytest.mark.slow),
        pytest.param("resnet50", nnx.Conv, marks=pytest.mark.slow),
        pytest.param("resnet50", SimilarityConv, marks=pytest.mark.slow),
    ],
)
def test_the_hub_models_give_timms_logits(name, conv):
    with jax.default_matmul_precision("highest"):
        logits = RUN(pretrained(f"timm/{name}.a1_in1k", conv), IMAGES[:1])
    assert_allclose(logits[0, ::200], TIMM_LOGITS[name], atol=1e-3)


@pytest.mark.parametrize("conv", [DistanceConv, AdderConv, functools.partial(SimilarityConv, metric="squared_l2")])
def test_a_layer_that_cannot_start_as_the_same_function_is_refused(conv):
    with pytest.raises(ValueError, match="start as an ordinary convolution"):
        pretrained("unread.safetensors", conv)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"conv1.weight": None}, "no conv1.weight"),
        ({"bn1.running_var": None}, "no bn1.running_var"),
        ({"layer1.0.se.fc1.weight": np.ones(2)}, "also has layer1.0.se.fc1.weight"),
        ({"layer1.0.conv1.weight": np.ones((2, 1, 3, 3))}, r"layer1.0.conv1.weight has the shape \(2, 1, 3, 3\)"),
    ],
)
def test_another_network_is_refused(tmp_path, change, message):
    weights = {name: array for name, array in (tiny_weights(False) | change).items() if array is not None}
    with pytest.raises(UnreadableError, match=message):
        pretrained(saved(tmp_path, weights))


def test_unreadable_files_are_named(tmp_path):
    path = saved(tmp_path, tiny_weights(False))
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnetblur18"}))
    for name in (tmp_path, path):
        with pytest.raises(UnreadableError, match="resnetblur18"):
            pretrained(name)
    (tmp_path / "config.json").unlink()
    path.write_bytes(path.read_bytes()[:-9])
    for name in (path, str(tmp_path / "missing.safetensors")):
        with pytest.raises(UnreadableError, match=r"\.safetensors: cannot read"):
            pretrained(name)


def test_resnet50_has_the_published_number_of_parameters():
    model = nnx.eval_shape(lambda: ResNet50(stem="imagenet", classes=1000))
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) == 25_557_032
