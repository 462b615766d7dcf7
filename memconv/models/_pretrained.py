"""ResNets with the weights that timm publishes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from memconv.models._errors import UnreadableError
from memconv.models._resnet import ConvNorm, LayerFactory, ResNet, ResNet18, ResNet50

_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
_NORM = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
# Just above a ReLU's zeros, so that inputs lie on both sides of a template: at 0 or below it has no gradient. This is
# the least such value in float16.
_TEMPLATE = 2.0**-24

Weights = dict[str, Any]


def pretrained(
    name: str | Path,
    conv: LayerFactory = nnx.Conv,
    *,
    classes: int | None = None,
    rngs: nnx.Rngs | None = None,
    **options: Any,
) -> ResNet:
    """One of timm's plain ResNets in evaluation mode, from normalised `(batch, height, width, 3)` images to logits.

    It needs the extra `memconv[pretrained]`. The ImageNet weights expect pixels from 0 to 1, less the mean
    `(0.485, 0.456, 0.406)` and divided by `(0.229, 0.224, 0.225)`.

    Args:
        name: a name on the Hugging Face hub, such as "timm/resnet18.a1_in1k" or "timm/resnet50.a1_in1k"; or a
            safetensors file with timm's names; or a folder with its `model.safetensors` and `config.json`.
        conv: `flax.nnx.Conv`, `memconv.nnx.SimilarityConv`, or another class that computes the same as `Conv` on inputs
            that are not negative, given its `kernel` and any `templates` near 0. If it differs on negative inputs, the
            network has `split_signs=True`. So each form starts as the same function.
        classes: if given, the classifier is a new one with this many logits.
        rngs: seeds a new classifier.
        **options: `dtype`, `policy` and `compress`, as in `ResNet`.

    Returns:
        A `ResNet18`, or a `ResNet50` if the weights have bottleneck blocks, with as many blocks as they have.

    Raises:
        UnreadableError: if the file is damaged, or holds another kind of network.
        ValueError: if `conv` cannot start as the same function.
    """
    split_signs = _needs_split_signs(conv)
    weights = _read(name)
    try:
        network, layout = _layout(weights)
        if classes is not None:
            layout["classes"] = classes
            del weights["fc.weight"], weights["fc.bias"]

        @nnx.jit  # So the random numbers that the weights replace are never drawn.
        def built(weights: Weights, rngs: nnx.Rngs | None) -> ResNet:
            model = network(conv, **layout, split_signs=split_signs, rngs=rngs, **options)
            _fill(model, weights)
            return model

        model = built(weights, rngs)
    except _Mismatch as error:
        raise UnreadableError(f"{name}: not one of timm's plain ResNets: {error}") from None
    model.eval()
    return model


class _Mismatch(Exception):
    pass


def _read(name: str | Path) -> Weights:
    try:
        import huggingface_hub
        import safetensors.flax
    except ImportError as error:
        raise ImportError('pretrained weights need an extra: pip install "memconv[pretrained]"') from error

    path = Path(name).expanduser()
    is_hub_name = isinstance(name, str) and not path.exists() and path.suffix != ".safetensors"

    if path.name == _WEIGHTS and path.with_name(_CONFIG).exists():
        path = path.parent

    def located(file: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(str(name), file)) if is_hub_name else path / file

    try:
        # Some variants, such as those that blur before a stride, have the same arrays and another function.
        if is_hub_name or path.is_dir():
            architecture = json.loads(located(_CONFIG).read_bytes()).get("architecture")
            if not re.fullmatch(r"resnet\d+", str(architecture)):
                raise ValueError(f"its architecture is {architecture!r}, not one of timm's plain ResNets")
            path = located(_WEIGHTS)
        weights = safetensors.flax.load_file(path)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise UnreadableError(f"{name}: cannot read timm's weights in the safetensors format: {error}") from error
    return {key: array for key, array in weights.items() if not key.endswith("num_batches_tracked")}


def _layout(weights: Weights) -> tuple[type[ResNet], dict[str, Any]]:
    for key, rank in (("conv1.weight", 4), ("layer1.0.conv1.weight", 4), ("fc.weight", 2), ("fc.bias", 1)):
        if np.ndim(weights.get(key, 0)) != rank:
            raise _Mismatch(f"it has no {key} with {rank} axes")
    stages = [int(match[1]) for key in weights if (match := re.fullmatch(r"layer(\d)\.\d+\.conv1\.weight", key))]
    width, channels = weights["conv1.weight"].shape[:2]
    layout = {"width": width, "channels": channels, "blocks": tuple(map(stages.count, sorted(set(stages))))}
    layout |= {"classes": len(weights["fc.bias"]), "stem": "imagenet", "padding": "even"}
    return ResNet50 if "layer1.0.conv3.weight" in weights else ResNet18, layout


def _layers(model: ResNet) -> Iterator[tuple[ConvNorm, str, str]]:
    """Each layer, with timm's names of its convolution and its batch norm."""
    yield model.body.stem.layer, "conv1", "bn1"
    for stage, blocks in enumerate(model.body.stages, 1):
        for index, block in enumerate(blocks):
            path = f"layer{stage}.{index}"
            for number, layer in enumerate(block.layers, 1):
                yield getattr(block, layer), f"{path}.conv{number}", f"{path}.bn{number}"
            if block.shortcut is not None:
                yield block.shortcut, f"{path}.downsample.0", f"{path}.downsample.1"


def _fill(model: ResNet, weights: Weights) -> None:
    left = dict(weights)

    def take(key: str, variable: nnx.Variable, split_signs: bool = False) -> None:
        if key not in left:
            raise _Mismatch(f"it has no {key}")
        array = left.pop(key)
        array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        array = jnp.concatenate([array, -array], 2) if split_signs else array
        if array.shape != variable.shape:
            raise _Mismatch(f"its {key} has the shape {weights[key].shape}")
        variable[...] = array.astype(variable.dtype)

    for layer, conv, norm in _layers(model):
        take(f"{conv}.weight", layer.conv.kernel, model.split_signs and conv == "conv1")
        _start_templates(layer.conv)
        for ours, theirs in _NORM.items():
            take(f"{norm}.{theirs}", getattr(layer.norm, ours))
    if "fc.weight" in left:
        take("fc.weight", model.classifier.kernel)
        take("fc.bias", model.classifier.bias)  # type: ignore[arg-type]
    if left:
        raise _Mismatch(f"it also has {min(left)}")


def _start_templates(layer: Any) -> None:
    if hasattr(layer, "templates"):
        layer.templates[...] = jnp.full_like(layer.templates[...], _TEMPLATE)


def _needs_split_signs(conv: LayerFactory) -> bool:
    """Tries a small layer. Its inputs and weights are small integers, which every precision holds exactly."""
    rng = np.random.default_rng(0)
    kernel, signed = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((3, 3, 2, 4), (1, 3, 3, 2)))
    x = np.concatenate([abs(signed), signed])

    def errors() -> jax.Array:
        layer = conv(2, 4, (3, 3), padding="VALID", use_bias=False, rngs=nnx.Rngs(0))
        if np.shape(getattr(layer, "kernel", 0)) != kernel.shape:
            return jnp.ones(2)
        layer.kernel[...] = kernel
        _start_templates(layer)
        return abs(layer(x)[:, 0, 0] - np.tensordot(x, kernel, 3)).max(-1)

    with jax.core.eval_context():
        if_positive, if_signed = np.asarray(jax.jit(errors)()) < 1e-3
    if not if_positive:
        raise ValueError(
            "conv must be able to start as an ordinary convolution, as nnx.Conv and an L1 SimilarityConv can, "
            f"got conv={conv!r}. To train it from scratch, pass it to ResNet18 or ResNet50"
        )
    return not if_signed
