"""ResNets that take their convolution as an argument (He et al., 2015, arXiv:1512.03385)."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import memconv
from memconv import _checks
from memconv.memory.offload import offload_block

LayerFactory = Callable[..., Any]
Transform = Callable[[Callable[..., Any]], Callable[..., Any]]


class ConvNorm(nnx.Module):
    """A square convolution without bias, then normalisation."""

    def __init__(
        self,
        inputs: int,
        features: int,
        size: int,
        stride: int,
        *,
        conv: LayerFactory,
        norm: LayerFactory,
        even: bool,
        scale: float = 1.0,
        **options: Any,
    ) -> None:
        window = {"strides": (stride, stride)} | ({"padding": ((size // 2,) * 2,) * 2} if even else {})
        self.conv = conv(inputs, features, (size, size), use_bias=False, **window, **options)
        self.norm = norm(features, momentum=0.9, scale_init=nnx.initializers.constant(scale), **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        with jax.named_scope("conv"):
            x = self.conv(x)
        with jax.named_scope("norm"):
            return self.norm(x)


class Stem(nnx.Module):
    """The first layer: 3×3, or for ImageNet 7×7 with a stride and a max pool that together quarter each side."""

    def __init__(
        self, channels: int, features: int, layer: LayerFactory, *, imagenet: bool, even: bool, split_signs: bool
    ) -> None:
        self.imagenet, self.even, self.split_signs = imagenet, even, split_signs
        self.layer = layer(channels * (1 + split_signs), features, *((7, 2) if imagenet else (3, 1)))

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.split_signs:
            x = jnp.concatenate([nnx.relu(x), nnx.relu(-x)], -1)
        x = nnx.relu(self.layer(x))
        return nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)) if self.even else "SAME") if self.imagenet else x


class Block(nnx.Module):
    """Two 3×3 layers and a shortcut around them, which is a 1×1 layer where the shape changes."""

    expansion: ClassVar[int] = 1
    layers: ClassVar[tuple[str, ...]] = ("first", "second")

    def __init__(self, inputs: int, width: int, stride: int, layer: LayerFactory) -> None:
        # The block starts near the identity, which trains faster (after Goyal et al., 2017, arXiv:1706.02677).
        self._add_layers(inputs, width, stride, layer, functools.partial(layer, scale=0.1))
        features = width * self.expansion
        self.shortcut = layer(inputs, features, 1, stride) if (stride, inputs) != (1, features) else None

    def _add_layers(self, inputs: int, width: int, stride: int, layer: LayerFactory, last: LayerFactory) -> None:
        self.first, self.second = layer(inputs, width, 3, stride), last(width, width, 3, 1)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x
        for name in self.layers[:-1]:
            with jax.named_scope(name):
                y = nnx.relu(getattr(self, name)(y))
        if self.shortcut is not None:
            with jax.named_scope("shortcut"):
                x = self.shortcut(x)
        with jax.named_scope(self.layers[-1]):
            return nnx.relu(x + getattr(self, self.layers[-1])(y))


class Bottleneck(Block):
    """A 1×1, a 3×3 that has the stride, and a 1×1 layer of four times the width, with a shortcut around them."""

    expansion = 4
    layers = ("first", "second", "third")

    def _add_layers(self, inputs: int, width: int, stride: int, layer: LayerFactory, last: LayerFactory) -> None:
        self.first, self.second = layer(inputs, width, 1, 1), layer(width, width, 3, stride)
        self.third = last(width, width * self.expansion, 1, 1)


def _call_through(transform: Transform | None, module: Any, x: jax.Array) -> jax.Array:
    """`module(x)` under a transform of pure functions, keeping the module's new batch statistics."""
    if transform is None:
        return module(x)
    graph, state = nnx.split(module)

    def pure(state: nnx.State, x: jax.Array) -> tuple[jax.Array, nnx.State]:
        copy = nnx.merge(graph, state, copy=True)
        return copy(x), nnx.state(copy, nnx.Not(nnx.Param))

    y, changed = transform(pure)(state, x)
    nnx.update(module, changed)
    return y


class Body(nnx.Module):
    """The stem and the stages of blocks, each under the checkpoint policy if there is one."""

    def __init__(
        self, stem: Stem, width: int, blocks: Sequence[int], block: type[Block], layer: LayerFactory, policy: Any
    ) -> None:
        self.stem, self.policy = stem, policy
        stages, inputs = [], width
        for stage, count in enumerate(blocks):
            first = block(inputs, width << stage, 2 if stage else 1, layer)
            inputs = (width << stage) * block.expansion
            stages.append(nnx.List([first, *(block(inputs, width << stage, 1, layer) for _ in range(count - 1))]))
        self.stages, self.features = nnx.List(stages), inputs

    def __call__(self, x: jax.Array) -> jax.Array:
        checkpoint: Transform | None = None
        if self.policy is memconv.policies.offload_layer_outputs:
            checkpoint = offload_block
        elif self.policy:
            checkpoint = functools.partial(jax.checkpoint, policy=self.policy)
        with jax.named_scope("stem"):
            x = _call_through(checkpoint, self.stem, x)
        for stage, blocks in enumerate(self.stages, 1):
            for index, block in enumerate(blocks, 1):
                with jax.named_scope(f"stage{stage}/block{index}"):
                    x = _call_through(checkpoint, block, x)
        return x


class ResNet(nnx.Module):
    """What `ResNet18` and `ResNet50` share. Each goes from `(*batch, height, width, channels)` to `(*batch, classes)`.

    `model.train()` and `model.eval()` switch its batch normalisation. `width`, `classes`, `channels`, `blocks`, `stem`,
    `padding` and `split_signs` are attributes too.

    Args:
        conv: a class that is built like `flax.nnx.Conv`, such as `memconv.nnx.SimilarityConv`, or a partial of one.
        width: channels of the first stage. Each later stage doubles them and halves the image's sides.
        classes: the number of logits.
        channels: the images' channels.
        blocks: the number of blocks in each stage, if not the class's own.
        stem: "small" for images of about 32×32, or "imagenet".
        padding: "even" pads strided layers and the max pool alike on both sides, as PyTorch's ResNets do. "SAME"
            pads more at the end.
        split_signs: give the first layer each channel's positive and negative part, so that no input is negative.
        stem_conv: the first convolution's class, if it is not `conv`.
        norm: a class that is built like `flax.nnx.BatchNorm`.
        group_size: for a group convolution, the number of neighbouring channels that are one feature. The
            classifier sees their mean.
        dtype: the type of the activations. Parameters stay in float32.
        policy: a `jax.checkpoint` policy for the stem and for each block, such as one of `memconv.policies`.
        compress: "bfloat16", "float16" or "int8", the form in which activations wait for the backward pass.
        rngs: seeds the parameters; `nnx.Rngs(0)` if not given.
    """

    _block: ClassVar[type[Block]] = Block
    _blocks: ClassVar[tuple[int, ...]] = (2, 2, 2, 2)

    def __init__(
        self,
        conv: LayerFactory = nnx.Conv,
        *,
        width: int = 64,
        classes: int = 10,
        channels: int = 3,
        blocks: Sequence[int] | None = None,
        stem: Literal["small", "imagenet"] = "small",
        padding: Literal["SAME", "even"] = "SAME",
        split_signs: bool = False,
        stem_conv: LayerFactory | None = None,
        norm: LayerFactory = nnx.BatchNorm,
        group_size: int = 1,
        dtype: DTypeLike | None = None,
        policy: Callable[..., Any] | None = None,
        compress: DTypeLike | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        blocks = self._blocks if blocks is None else blocks
        _check_options(blocks, policy, width=width, classes=classes, channels=channels, group_size=group_size)
        _checks.one_of("stem", stem, ("small", "imagenet"))
        _checks.one_of("padding", padding, ("SAME", "even"))
        self.width, self.classes, self.channels, self.blocks = width, classes, channels, tuple(blocks)
        self.stem, self.padding, self.split_signs = stem, padding, _checks.flag("split_signs", split_signs)
        self.group_size, self.compress = group_size, compress

        rngs, even = nnx.Rngs(0) if rngs is None else rngs, padding == "even"
        layer = functools.partial(ConvNorm, conv=conv, norm=norm, even=even, dtype=dtype, rngs=rngs)
        stem_layer = functools.partial(layer, conv=stem_conv or conv)
        first = Stem(channels, width, stem_layer, imagenet=stem == "imagenet", even=even, split_signs=split_signs)
        self.body = Body(first, width, blocks, self._block, layer, policy)
        self.classifier = nnx.Linear(self.body.features // group_size, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        if images.ndim < 3 or images.shape[-1] != self.channels:
            raise ValueError(f"images must have shape (*batch, height, width, {self.channels}), got {images.shape}")
        compress = None if self.compress is None else functools.partial(memconv.compress_residuals, dtype=self.compress)
        x = _call_through(compress, self.body, images)
        with jax.named_scope("classifier"):
            x = x.mean((-3, -2), dtype=jnp.promote_types(x.dtype, jnp.float32))
            return self.classifier(x.reshape(*x.shape[:-1], self.classifier.in_features, self.group_size).mean(-1))


class ResNet18(ResNet):
    """Stages of 2, 2, 2 and 2 blocks, each of two 3×3 layers. It takes the arguments of `ResNet`.

    >>> import jax.numpy as jnp
    >>> from flax import nnx
    >>> nnx.eval_shape(lambda: ResNet18(conv=nnx.Conv, width=8)(jnp.ones((2, 32, 32, 3)))).shape
    (2, 10)
    """


class ResNet50(ResNet):
    """Stages of 3, 4, 6 and 3 bottleneck blocks, which put out four times `width`. It takes the arguments of `ResNet`.

    >>> from flax import nnx
    >>> nnx.eval_shape(lambda: ResNet50(conv=nnx.Conv, blocks=(1, 1))).classifier.in_features
    512
    """

    _block = Bottleneck
    _blocks = (3, 4, 6, 3)


def _check_options(blocks: Sequence[int], policy: Any, **counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} must be a positive integer, got {name}={count!r}")
    if counts["width"] % counts["group_size"]:
        raise ValueError(f"width must be a multiple of group_size={counts['group_size']}, got width={counts['width']}")
    if not isinstance(blocks, Sequence) or not blocks or not all(isinstance(n, int) and n > 0 for n in blocks):
        raise ValueError(f"blocks must hold a positive count for each stage, got blocks={blocks!r}")
    if policy is not None and not callable(policy):
        raise TypeError(f"policy must be a function, such as memconv.policies.save_nothing, got policy={policy!r}")
