"""The pieces of work, as plain values: their shapes, their seeded inputs and how much arithmetic they hold."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import memconv
from benchmarks.terms import CUSTOM
from memconv._window import Window

Inputs = dict[str, Any]
ADDER_ETA = 0.2
CLASSES = 10


def _normal(rng: np.random.Generator, shape: tuple[int, ...], scale: float = 1.0) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) * np.float32(scale)


def _times(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def is_learned(name: str) -> bool:
    """Whether the input of this name gets a gradient."""
    return name.rpartition("/")[2] not in ("table", "fixed", "images", "labels")


@dataclasses.dataclass(frozen=True)
class Conv:
    """One layer on `(batch, *spatial, channels)`. `op` is "similarity", "distance", "adder", "ordinary" or "custom".

    A custom layer's `metric` is a name in `CUSTOM`.
    """

    op: str
    batch: int
    spatial: tuple[int, ...]
    channels: int
    window: tuple[int, ...]
    features: int
    stride: int = 1
    groups: int = 1
    padding: str = "SAME"
    metric: str = "l1"
    per_channel: bool = False
    reduce: Literal["min", "mean", "softmin"] | None = None
    dtype: str = "float32"
    mean: float = 0.0

    def __str__(self) -> str:
        fields = ("stride", "groups", "dtype", "reduce", "mean")
        notes = [f"{name} {getattr(self, name)}" for name in fields if getattr(self, name) != getattr(Conv, name)]
        name = self.op if self.op in ("adder", "ordinary") else f"{self.metric} {self.op}"
        layer = f"{name} of {_times(self.x_shape)} to {self.features} filters of {_times(self.window)}"
        return ", ".join([layer, *["per channel"] * self.per_channel, *notes])

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.batch, *self.spatial, self.channels)

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return (*self.window, self.channels // self.groups, self.features)

    @property
    def geometry(self) -> Window:
        return Window.of(self.x_shape, self.kernel_shape, **self.options)

    @property
    def options(self) -> dict[str, Any]:
        return {"strides": self.stride, "padding": self.padding, "feature_group_count": self.groups}

    @property
    def output_shape(self) -> tuple[int, ...]:
        positions = () if self.reduce else self.geometry.output_shape
        return (self.batch, *positions, *[self.channels] * self.per_channel, self.features)

    @property
    def terms(self) -> int:
        """The number of (position, tap, channel, filter) combinations."""
        return self.batch * math.prod(self.geometry.output_shape) * math.prod(self.kernel_shape)

    @property
    def instructions(self) -> int:
        """The fewest instructions that forward and backward can take, counted for each lane."""
        distance = 2 if self.reduce == "min" else 5
        return self.terms * {"similarity": 7, "adder": 6, "distance": distance, "ordinary": 0, "custom": 0}[self.op]

    @property
    def kind(self) -> str:
        """What decides the instructions of a term."""
        power = "l1" if self.metric == "l1" else "squared"
        return f"{power} {'minimum' if self.reduce == 'min' else self.op}" if self.op != "adder" else self.op

    def parameters(self, rng: np.random.Generator) -> Inputs:
        if self.op == "custom":
            draws: dict[str, Any] = {
                "normal": lambda: _normal(rng, self.kernel_shape),
                "positive": lambda: np.exp(_normal(rng, self.kernel_shape, 0.3)),
                "exponent": lambda: 1.5 + _normal(rng, (self.features,), 0.1),
            }
            return {f"parameter{i}": draws[kind]() for i, kind in enumerate(CUSTOM[self.metric].params)}
        compared = _normal(rng, self.kernel_shape) + np.float32(self.mean)
        weights = _normal(rng, self.kernel_shape, math.prod(self.kernel_shape[:-1]) ** -0.5)
        if self.op == "similarity":
            return {"templates": compared, "kernel": weights}
        return {"kernel": weights if self.op == "ordinary" else compared}

    def inputs(self, rng: np.random.Generator) -> Inputs:
        arrays = {"x": _normal(rng, self.x_shape) + np.float32(self.mean), **self.parameters(rng)}
        return {name: array.astype(jnp.dtype(self.dtype)) for name, array in arrays.items()}

    def ordinary(self) -> "Conv":
        """The ordinary convolution with the same number of terms."""
        layer = dataclasses.replace(self, op="ordinary", per_channel=False, reduce=None)
        if self.per_channel:
            return dataclasses.replace(layer, groups=self.channels, features=self.channels * self.features)
        return layer


@dataclasses.dataclass(frozen=True)
class Tied:
    """An ordinary layer whose weight is tied. A dense one has no spatial axes.

    `symmetry` is one of memconv's, or the number of values that a random `Indexed` table picks from.
    """

    symmetry: Any
    layer: "Conv | Dense"
    dtype = "float32"
    terms = instructions = 0

    def __str__(self) -> str:
        name = f"Indexed(table, size={self.symmetry})" if isinstance(self.symmetry, int) else repr(self.symmetry)
        return f"{name}, {str(self.layer).replace('ordinary', 'convolution')}"

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.layer.output_shape

    def parameters(self, rng: np.random.Generator) -> Inputs:
        """The free values U, and the table B with W = U[B]."""
        shape = self.layer.kernel_shape
        if isinstance(self.symmetry, int):
            free_shape, table = (self.symmetry,), rng.permutation(math.prod(shape)).reshape(shape) % self.symmetry
        else:
            free_shape = self.symmetry.free_shape(shape)
            places = np.arange(math.prod(free_shape), dtype=np.int32).reshape(free_shape)
            table = jax.jit(lambda places: self.symmetry.expand(places, shape))(places)
        return {"free": _normal(rng, free_shape, math.prod(shape[:-1]) ** -0.5), "table": np.array(table, np.int32)}

    def inputs(self, rng: np.random.Generator) -> Inputs:
        return {"x": _normal(rng, self.layer.x_shape), **self.parameters(rng)}

    def ordinary(self) -> "Conv | Dense":
        return self.layer


@dataclasses.dataclass(frozen=True)
class Dense:
    """`x @ kernel`, with a square kernel."""

    batch: int
    features: int
    dtype = "float32"
    terms = instructions = 0

    def __str__(self) -> str:
        return f"dense layer of {_times(self.kernel_shape)} at batch {self.batch}"

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.batch, self.features)

    output_shape = x_shape

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return (self.features, self.features)

    def inputs(self, rng: np.random.Generator) -> Inputs:
        return {"x": _normal(rng, self.x_shape), "kernel": _normal(rng, self.kernel_shape)}


@dataclasses.dataclass(frozen=True)
class Loop:
    """`Σ_i w[i]·(fixed·x)`, elementwise, for x of `(batch, size, size)`; with `tanh`, the sum of those terms' tanh.

    memconv finds that the first is linear in w, and sums w first. The second leaves it no such shortcut.
    """

    length: int
    batch: int
    size: int
    tanh: bool = False
    dtype = "float32"
    terms = instructions = 0

    def __str__(self) -> str:
        term = "tanh(w[i]·(M·x))" if self.tanh else "w[i]·(M·x), linear in w,"
        return f"{self.length} terms {term} on {_times(self.output_shape)}"

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.batch, self.size, self.size)

    def inputs(self, rng: np.random.Generator) -> Inputs:
        shapes = {"w": (self.length,), "fixed": self.output_shape[1:], "x": self.output_shape}
        return {name: _normal(rng, shape) for name, shape in shapes.items()}


@dataclasses.dataclass(frozen=True)
class Step:
    """A training step of ResNet-18: loss, gradients and an SGD update. The fields are `ModelSpec`'s."""

    conv: str
    batch: int
    metric: str = "auto"
    width: int = 64
    blocks: tuple[int, ...] = (2, 2, 2, 2)
    size: int = 32
    dtype = "float32"
    output_shape = ()

    def __str__(self) -> str:
        name = self.conv if self.metric == "auto" else f"{self.metric} {self.conv}"
        return f"{name} ResNet-18 of width {self.width} on {_times((self.batch, self.size, self.size, 3))}"

    @property
    def group_size(self) -> int:
        return 4 if self.conv == "p4" else 1

    def block_names(self) -> Iterator[tuple[str, int, int]]:
        """Each block's path in `memconv.models.ResNet18`, with its features and its stride."""
        for stage, count in enumerate(self.blocks):
            for index in range(count):
                yield f"body/stages/{stage}/{index}", self.width << stage, 2 if stage and not index else 1

    def layers(self) -> dict[str, Conv | Tied]:
        """Each convolution by its path."""
        size, channels = self.size, self.width
        layers = {"body/stem/layer": self._layer(size, 3, 3, channels, 1, stem=True)}
        for name, features, stride in self.block_names():
            layers[f"{name}/first"] = self._layer(size, channels, 3, features, stride)
            layers[f"{name}/second"] = self._layer(size // stride, features, 3, features, 1)
            if stride > 1:
                layers[f"{name}/shortcut"] = self._layer(size, channels, 1, features, stride)
            size, channels = size // stride, features
        return layers

    def _layer(self, size: int, channels: int, k: int, features: int, stride: int, stem: bool = False) -> Conv | Tied:
        layer = Conv("ordinary", self.batch, (size, size), channels, (k, k), features, stride)
        if self.conv in ("mirror", "p4"):
            return Tied(memconv.symmetry.P4(lift=stem) if self.conv == "p4" else memconv.symmetry.Mirror((1,)), layer)
        if self.conv == "adder" and stem:
            return layer
        default = "l2" if self.conv == "distance" else "l1"
        return dataclasses.replace(layer, op=self.conv, metric=default if self.metric == "auto" else self.metric)

    @property
    def terms(self) -> int:
        return sum(layer.terms for layer in self.layers().values())

    @property
    def instructions(self) -> int:
        return sum(layer.instructions for layer in self.layers().values())

    def inputs(self, rng: np.random.Generator) -> Inputs:
        arrays = {
            "images": _normal(rng, (self.batch, self.size, self.size, 3)),
            "labels": np.eye(CLASSES, dtype=np.float32)[rng.integers(CLASSES, size=self.batch)],
        }
        for path, layer in self.layers().items():
            features = layer.output_shape[-1] // self.group_size
            arrays |= {f"{path}/conv/{name}": array for name, array in layer.parameters(rng).items()}
            arrays[f"{path}/norm/scale"] = 1 + _normal(rng, (features,), 0.1)
            arrays[f"{path}/norm/bias"] = _normal(rng, (features,), 0.1)
        return arrays | {
            "classifier/kernel": _normal(rng, (features, CLASSES), features**-0.5),
            "classifier/bias": np.zeros(CLASSES, np.float32),
        }

    def ordinary(self) -> "Step":
        return dataclasses.replace(self, conv="ordinary", metric="auto")


Work = Conv | Tied | Dense | Loop | Step


def inputs_of(work: Work) -> Inputs:
    """The same arrays in every process."""
    return work.inputs(np.random.default_rng(0))


def cotangent_of(work: Work) -> np.ndarray:
    """The output's gradient. A large one repeats a random block of prime length, which is quick to make."""
    if isinstance(work, Step):
        return np.ones((), np.float32)
    block = _normal(np.random.default_rng(1), (1_000_003,)).astype(jnp.dtype(work.dtype))
    return np.resize(block, work.output_shape)


def terms_by_kind(work: Work) -> dict[str, int]:
    """Those of the built-in layers."""
    terms = collections.Counter[str]()
    for layer in work.layers().values() if isinstance(work, Step) else [work]:
        if isinstance(layer, Conv) and layer.instructions:
            terms[layer.kind] += layer.terms
    return dict(terms)


def least_bytes(work: Work) -> int:
    """What a layer must move, forward and backward: its input and its output, each with its gradient."""
    if not isinstance(work, Conv):
        return 0
    return 2 * (math.prod(work.x_shape) + math.prod(work.output_shape)) * jnp.dtype(work.dtype).itemsize
