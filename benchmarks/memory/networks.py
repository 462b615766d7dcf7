"""Networks in plain Flax and JAX. Each takes `wrap`, which it applies where one would put `jax.checkpoint` by hand."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx

import memconv.nnx
from memconv.models import ResNet18

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclasses.dataclass(frozen=True)
class Network:
    """`loss(params, *batch, wrap=...)`, and a function that makes seeded arguments for it."""

    loss: Callable[..., jax.Array]
    arguments: Callable[[], tuple[Any, ...]]

    def shapes(self) -> tuple[Any, ...]:
        return jax.eval_shape(self.arguments)


def unwrapped(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn


def _key(seed: int) -> jax.Array:
    return jax.random.key(seed)


def _initialised(modules: list[linen.Module], *example: jax.Array) -> list[Any]:
    return [module.init(_key(index), *example) for index, module in enumerate(modules)]


class _TransformerBlock(linen.Module):
    heads: int

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        mask = jnp.tril(jnp.ones((1, 1, x.shape[1], x.shape[1]), bool))
        x += linen.MultiHeadDotProductAttention(self.heads)(linen.LayerNorm()(x), mask=mask)
        hidden = linen.gelu(linen.Dense(4 * x.shape[-1])(linen.LayerNorm()(x)))
        return x + linen.Dense(x.shape[-1])(hidden)


def transformer(
    blocks: int = 8, width: int = 512, heads: int = 8, length: int = 1024, batch: int = 8, words: int = 8192
) -> Network:
    """A causal language model whose embedding is also its output layer."""
    block = _TransformerBlock(heads)

    def head(embedding: jax.Array, x: jax.Array, targets: jax.Array) -> jax.Array:
        logits = jax.nn.standardize(x) @ embedding.T
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    def loss(params: Any, tokens: jax.Array, wrap: Wrap = unwrapped) -> jax.Array:
        x = params["embedding"][tokens[:, :-1]]
        for weights in params["blocks"]:
            x = wrap(block.apply)(weights, x)
        return head(params["embedding"], x, tokens[:, 1:])

    def arguments() -> tuple[Any, ...]:
        embedding = jax.random.normal(_key(0), (words, width)) / width**0.5
        params = {"embedding": embedding, "blocks": _initialised([block] * blocks, jnp.zeros((1, 1, width)))}
        return params, jax.random.randint(_key(1), (batch, length + 1), 0, words)

    return Network(loss, arguments)


class _DoubleConv(linen.Module):
    features: int

    @linen.compact
    def __call__(self, *parts: jax.Array) -> jax.Array:
        x = jnp.concatenate(parts, -1)
        for _ in range(2):
            x = linen.silu(linen.GroupNorm(4)(linen.Conv(self.features, (3, 3))(x)))
        return x


def unet(levels: int = 3, width: int = 32, side: int = 128, batch: int = 16) -> Network:
    """A U-Net with group norm and max pooling that labels each pixel."""
    down = [width << level for level in range(levels + 1)]
    inputs = [3, *down[:-1], *(3 * features for features in down[-2::-1])]
    blocks = [_DoubleConv(features) for features in (*down, *down[-2::-1])]

    def loss(params: Any, images: jax.Array, labels: jax.Array, wrap: Wrap = unwrapped) -> jax.Array:
        x, skips = images, list[jax.Array]()
        for level, (block, weights) in enumerate(zip(blocks, params["blocks"], strict=True)):
            if level > levels:
                x = wrap(block.apply)(weights, x.repeat(2, 1).repeat(2, 2), skips.pop())
            else:
                x = wrap(block.apply)(weights, x)
            if level < levels:
                skips.append(x)
                x = linen.max_pool(x, (2, 2), (2, 2))
        return optax.softmax_cross_entropy_with_integer_labels(x @ params["head"], labels).mean()

    def arguments() -> tuple[Any, ...]:
        weights = [block.init(_key(n), jnp.zeros((1, 1, 1, n))) for block, n in zip(blocks, inputs, strict=True)]
        params = {"blocks": weights, "head": jax.random.normal(_key(0), (width, 4)) / width**0.5}
        return (
            params,
            jax.random.normal(_key(1), (batch, side, side, 3)),
            jax.random.randint(_key(2), (batch, side, side), 0, 4),
        )

    return Network(loss, arguments)


def recurrent(steps: int = 1000, width: int = 512, batch: int = 64, inputs: int = 64) -> Network:
    """An LSTM in a `scan`, which predicts each next input. `wrap` goes around each 25 steps."""
    cell = linen.LSTMCell(width)

    def loss(params: Any, series: jax.Array, wrap: Wrap = unwrapped) -> jax.Array:
        start = (jnp.zeros((batch, width)),) * 2
        run = functools.partial(jax.lax.scan, lambda carry, x: cell.apply(params["cell"], carry, x))
        if wrap is unwrapped:
            states = run(start, series[:-1])[1]
        else:
            chunks = series[:-1].reshape(-1, 25, batch, inputs)
            states = jax.lax.collapse(jax.lax.scan(wrap(run), start, chunks)[1], 0, 2)
        return jnp.square(states @ params["head"] - series[1:]).mean()

    def arguments() -> tuple[Any, ...]:
        (weights,) = _initialised([cell], (jnp.zeros((1, width)),) * 2, jnp.zeros((1, inputs)))  # type: ignore[arg-type]
        params = {"cell": weights, "head": jax.random.normal(_key(0), (width, inputs)) / width**0.5}
        return params, jax.random.normal(_key(1), (steps + 1, batch, inputs))

    return Network(loss, arguments)


class _MessagePassing(linen.Module):
    @linen.compact
    def __call__(self, nodes: jax.Array, edges: jax.Array) -> jax.Array:
        width, (senders, receivers) = nodes.shape[-1], edges
        hidden = linen.silu(linen.Dense(2 * width)(jnp.concatenate([nodes[senders], nodes[receivers]], -1)))
        messages = linen.Dense(width)(hidden) * linen.sigmoid(linen.Dense(1)(hidden))
        gathered = jnp.concatenate([nodes, jax.ops.segment_sum(messages, receivers, len(nodes))], -1)
        return linen.LayerNorm()(nodes + linen.Dense(width)(linen.silu(linen.Dense(width)(gathered))))


def graph_network(layers: int = 6, width: int = 128, nodes: int = 20_000, edges: int = 200_000) -> Network:
    """Gated message passing over a random graph."""
    layer = _MessagePassing()

    def loss(params: Any, features: jax.Array, pairs: jax.Array, wrap: Wrap = unwrapped) -> jax.Array:
        x = features
        for weights in params:
            x = wrap(layer.apply)(weights, x, pairs)
        return jnp.square(x - features).mean()

    def arguments() -> tuple[Any, ...]:
        params = _initialised([layer] * layers, jnp.zeros((1, width)), jnp.zeros((2, 1), int))
        return params, jax.random.normal(_key(1), (nodes, width)), jax.random.randint(_key(2), (2, edges), 0, nodes)

    return Network(loss, arguments)


class _GatedBlock(linen.Module):
    dilation: int

    @linen.compact
    def __call__(self, x: jax.Array, skips: jax.Array) -> tuple[jax.Array, jax.Array]:
        width = x.shape[-1]
        signal, gate = jnp.split(linen.Conv(2 * width, 2, kernel_dilation=self.dilation, padding="CAUSAL")(x), 2, -1)
        hidden = jnp.tanh(signal) * linen.sigmoid(gate)
        return x + linen.Dense(width)(hidden), skips + linen.Dense(width)(hidden)


def wavenet(layers: int = 10, width: int = 128, length: int = 16_000, batch: int = 8, levels: int = 256) -> Network:
    """Gated, dilated causal convolutions with a sum of skip connections, which predict each next sample."""
    blocks = [_GatedBlock(2**layer) for layer in range(layers)]

    def loss(params: Any, samples: jax.Array, wrap: Wrap = unwrapped) -> jax.Array:
        x = params["embedding"][samples[:, :-1]]
        skips = jnp.zeros_like(x)
        for block, weights in zip(blocks, params["blocks"], strict=True):
            x, skips = wrap(block.apply)(weights, x, skips)
        logits = linen.relu(skips) @ params["embedding"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, samples[:, 1:]).mean()

    def arguments() -> tuple[Any, ...]:
        weights = _initialised(list(blocks), *[jnp.zeros((1, 1, width))] * 2)
        params = {"embedding": jax.random.normal(_key(0), (levels, width)) / width**0.5, "blocks": weights}
        return params, jax.random.randint(_key(1), (batch, length + 1), 0, levels)

    return Network(loss, arguments)


def similarity_resnet(width: int = 64, side: int = 32, batch: int = 128) -> Network:
    """The similarity ResNet-18."""

    def parts(policy: Any = None) -> tuple[Any, ...]:
        return nnx.split(ResNet18(memconv.nnx.SimilarityConv, width=width, policy=policy), nnx.Param, ...)

    def loss(params: Any, state: Any, images: jax.Array, labels: jax.Array, wrap: Wrap = unwrapped) -> jax.Array:
        policy = (
            None if wrap is unwrapped else getattr(wrap, "keywords", {}).get("policy", memconv.policies.save_nothing)
        )
        model = nnx.merge(jax.eval_shape(lambda: parts(policy))[0], params, state, copy=True)
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    def arguments() -> tuple[Any, ...]:
        images = jax.random.normal(_key(1), (batch, side, side, 3))
        return *parts()[1:], images, jax.random.randint(_key(2), (batch,), 0, 10)

    return Network(loss, arguments)
