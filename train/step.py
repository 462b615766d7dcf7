"""The pure functions of a run: its first state, its loss and its training step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from memconv.models import Preprocessing, ResNet
from memconv.models._classifier import merge_network, split_network

from .augment import augment
from .config import DIGITS, Config
from .optimizer import make_optimizer


class TrainState(NamedTuple):
    """All that a step changes. Checkpoints store its arrays under these names."""

    params: Any
    stats: Any
    opt_state: Any
    step: jax.Array


class Training:
    """A config's network, optimiser and step. Making one allocates nothing."""

    def __init__(self, config: Config, preprocessing: Preprocessing, classes: int, steps: int) -> None:
        self.config, self.preprocessing, self.classes = config, preprocessing, classes
        self.graph, params, stats = split_network(nnx.eval_shape(lambda: self._build(jax.random.key(0))))
        self.optimizer = make_optimizer(config, params, steps)
        self.abstract_state: TrainState = jax.eval_shape(self._state_of, params, stats)

    def _build(self, key: jax.Array) -> ResNet:
        return self.config.model.build(self.preprocessing.shape[2], self.classes, rngs=nnx.Rngs(key))

    def _state_of(self, params: Any, stats: Any) -> TrainState:
        return TrainState(params, stats, self.optimizer.init(params), jnp.zeros((), jnp.int32))

    def _keys(self) -> jax.Array:
        """One key for the first weights, and one for crops and flips."""
        return jax.random.split(jax.random.key(jnp.uint32(self.config.train.seed)))

    def first_state(self, weights: tuple[Any, Any] | None = None) -> TrainState:
        """`weights` are the parameters of a trained body, and its statistics. The classifier is always new."""
        _, params, stats = split_network(self._build(self._keys()[0]))
        if weights:
            params, stats = params | {"body": weights[0]}, weights[1]
        return self._state_of(params, stats)

    def abstract_batch(self, count: int, dtype: Any = jnp.uint8) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        return jax.ShapeDtypeStruct((count, *self.preprocessing.shape), dtype), jax.ShapeDtypeStruct(
            (count,), jnp.int32
        )

    def logits(self, state: TrainState, images: jax.Array) -> jax.Array:
        """The network's result in inference mode, for images as the data set holds them."""
        network = merge_network(self.graph, state.params, state.stats)
        network.eval()
        return network(self.preprocessing.normalize(images))

    def statistics(self, state: TrainState, images: jax.Array) -> Any:
        """Each norm's mean and variance over these images alone."""
        network = merge_network(self.graph, state.params, state.stats)
        network.train(momentum=0.0)
        network(self.preprocessing.normalize(images))
        return nnx.to_pure_dict(nnx.state(network, nnx.BatchStat))

    def loss(self, params: Any, stats: Any, images: jax.Array, labels: jax.Array) -> tuple[jax.Array, Any]:
        """The mean cross-entropy on normalised images, and the new batch statistics."""
        network = merge_network(self.graph, params, stats)
        network.train()
        targets = optax.smooth_labels(jax.nn.one_hot(labels, self.classes), self.config.train.label_smoothing)
        return optax.softmax_cross_entropy(network(images), targets).mean(), split_network(network)[2]

    def step(
        self, state: TrainState, images: jax.Array, labels: jax.Array, loss: Callable[..., Any] | None = None
    ) -> tuple[TrainState, jax.Array]:
        """One update on a batch as the data set holds it, and the batch's loss. `loss` stands in for `self.loss`."""
        data, key = self.config.data, jax.random.fold_in(self._keys()[1], state.step)
        with jax.named_scope("data"):
            images = augment(key, self.preprocessing.normalize(images), data.crop_padding, data.flip)
        (value, stats), grads = self._gradients(loss or self.loss, state.params, state.stats, images, labels)
        with jax.named_scope("optimizer"):
            updates, opt_state = self.optimizer.update(grads, state.opt_state, state.params)
            return TrainState(optax.apply_updates(state.params, updates), stats, opt_state, state.step + 1), value

    def _gradients(self, loss: Any, params: Any, stats: Any, images: jax.Array, labels: jax.Array) -> Any:
        """((loss, stats), gradients), averaged over the batch's parts."""
        gradients, parts = jax.value_and_grad(loss, has_aux=True), self.config.train.accumulate
        if parts == 1:
            return gradients(params, stats, images, labels)

        def add_part(carry: Any, part: tuple[jax.Array, ...]) -> tuple[Any, jax.Array]:
            (loss, stats), grads = gradients(params, carry[0], *part)
            return (stats, jax.tree.map(lambda total, grad: total + grad / parts, carry[1], grads)), loss

        # A part takes every n-th example, so each device has its share of each part and nothing moves between them.
        batch = tuple(array.reshape(-1, parts, *array.shape[1:]).swapaxes(0, 1) for array in (images, labels))
        (stats, grads), losses = jax.lax.scan(add_part, (stats, jax.tree.map(jnp.zeros_like, params)), batch)
        return (losses.mean(), stats), grads


def with_shape(config: Config) -> Config:
    """`config` with `data.size`, `data.channels` and `data.classes` set. It opens the data only if it has to."""
    data = config.data
    if data.size and data.channels and data.classes:
        return config
    if data.path == DIGITS:
        return config.replace(
            data={"size": data.size or 8, "channels": data.channels or 1, "classes": data.classes or 10}
        )
    from .data.formats import read_source
    from .data.labels import number_classes

    source = read_source(config)
    _, height, width, channels = source.train.images.shape
    classes = len(number_classes(source, data).names)
    return config.replace(
        data={"size": data.size or (height, width), "channels": data.channels or channels, "classes": classes}
    )


def abstract_training(config: Config) -> Training:
    """The functions of `config`'s run, with stand-ins for what only the data can tell: good for plans and timings."""
    data = with_shape(config).data
    assert data.size and data.channels and data.classes
    preprocessing = Preprocessing(shape=(*data.size, data.channels), mean=(128,), std=(64,))
    return Training(config, preprocessing, data.classes, steps=100 * config.train.epochs)


def tree_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
