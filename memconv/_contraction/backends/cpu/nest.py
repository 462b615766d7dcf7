"""A windowed sum as nested loops, in which every array's address is linear in the loops' indices.

The output, both gradients and a fold are the same loops, over example `n`, position `p`, group `g`, tap `k`, channel
`c` and filter `f`. They differ in which array is the result. An axis along which it does not move is *summed*. One
operand is *held*: the kernels, or for their own gradient the outputs. Of the other axes, it moves along the *columns*,
and is reused along the *rows*.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax

from memconv._contraction.sums import INPUTS, KERNELS, OUTPUTS
from memconv._window import Window

# Beside the three groups of operands, these have strides: the result, and a fold's position and example.
RESULT, POSITION, EXAMPLE = range(3, 6)

Role = Literal["row", "column", "summed"]


@dataclasses.dataclass(frozen=True)
class Axis:
    """One loop.

    Attributes:
        shared: whether its steps meet in the same entries of the result, so that threads cannot divide it freely.
        lanes: how many of its steps a vector holds.
        tile: how many of its steps registers hold.
        block: how many of its steps a cache holds.
        task: how many of its steps a thread takes at a time.
    """

    size: int
    strides: tuple[int, ...]
    role: Role
    shared: bool
    lanes: int = 1
    tile: int = 1
    block: int = 1
    task: int = 1

    @property
    def vectors(self) -> int:
        return -(-self.size // self.lanes)

    @property
    def tasks(self) -> int:
        return -(-self.size // self.task)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The dimensions of an array in their usual order, and the order that they have in memory."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    order: tuple[int, ...]

    @classmethod
    def of(cls, sizes: dict[str, int], last: Sequence[str]) -> "Layout":
        names = tuple(sizes)
        return cls(names, tuple(sizes.values()), tuple(sorted(range(len(names)), key=lambda i: names[i] in last)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_copy(self) -> bool:
        order = [i for i in self.order if self.shape[i] > 1]
        return order != sorted(order)

    def stride(self, name: str) -> int:
        if name not in self.names:
            return 0
        return math.prod(self.shape[i] for i in self.order[self.order.index(self.names.index(name)) + 1 :])

    def arranged(self, a: jax.Array) -> jax.Array:
        return a.reshape(self.shape).transpose(self.order) if self.is_copy else a

    def restored(self, a: jax.Array) -> jax.Array:
        return a.reshape([self.shape[i] for i in self.order]).transpose(
            [*map(self.order.index, range(len(self.order)))]
        )


@dataclasses.dataclass(frozen=True)
class Problem:
    """The shapes of a sum whose padding is written out, with channels and filters counted within a group."""

    window: Window
    batch: int
    channels: int
    filters: int
    onto: int
    folds: bool
    unused: frozenset[int]  # the groups that are neither read nor summed onto

    @property
    def sizes(self) -> dict[str, int]:
        w = self.window
        positions, taps = _numbered("p", w.output_shape), _numbered("k", w.shape)
        return {"n": self.batch, **positions, "g": w.groups, **taps, "c": self.channels, "f": self.filters}

    @property
    def held(self) -> int:
        return OUTPUTS if self.onto == KERNELS else KERNELS

    def vector_axes(self) -> list[str]:
        """The axes whose steps can be made neighbours in every array."""
        w, last = self.window, self.window.rank - 1
        names = ["c", "g", "n", *[f"p{last}"] * (w.strides[-1] == 1), *[f"k{last}"] * (w.dilation[-1] == 1)]
        return ["f", *(name for name in names if self.sizes[name] > 1)]

    def nest(self, along: str, lanes: int) -> tuple[list[Axis], list[Layout]]:
        """The loops with vectors along one axis, and the layouts of the three groups and the result."""
        w, sizes = self.window, self.sizes
        positions, taps = [*_numbered("p", w.shape)], [*_numbered("k", w.shape)]

        def layout(*names: str) -> Layout:
            # With channels in the lanes, the taps go along, so that both can be one axis.
            return Layout.of({name: sizes[name] for name in names}, [*taps, "c"] if along == "c" else [along])

        inputs = {"n": self.batch, **_numbered("s", w.input_shape), "g": w.groups, "c": self.channels}
        layouts = [
            Layout.of(inputs, [f"s{along[1:]}" if along[1:] else along]),
            layout(*taps, "c", "g", "f"),
            layout("n", *positions, "g", "c" if self.folds else "f"),
        ]
        layouts[KERNELS:] = [layout() if group in self.unused else layouts[group] for group in (KERNELS, OUTPUTS)]
        # With positions in the lanes, each lane has a state of its own.
        states = {"n": self.batch, "g": w.groups, "f": self.filters, "lane": lanes if along in positions else 1}
        layouts.append(Layout.of(states, [along]) if self.folds else layouts[self.onto])
        position = Layout.of(_numbered("p", w.output_shape) if self.folds else {}, [])

        def axis(name: str) -> Axis:
            strides = [a.stride(name) for a in (*layouts, position)] + [int(self.folds and name == "n")]
            overlaps = False
            if name[1:]:
                i = int(name[1:])
                strides[INPUTS] = layouts[INPUTS].stride(f"s{i}") * (w.strides if name in positions else w.dilation)[i]
                overlaps = self.onto == INPUTS and w.spans[i] > w.strides[i]
            strides[RESULT] = strides[RESULT if self.folds else self.onto]
            moves = strides[RESULT] or strides[POSITION]
            role: Role = "summed" if not moves else "column" if strides[self.held] else "row"
            shared = overlaps or not strides[RESULT]
            return Axis(sizes[name], tuple(strides), role, shared, lanes if name == along else 1)

        axes = _merged([axis(name) for name, size in sizes.items() if size > 1 or name == along])
        return sorted(axes, key=lambda a: a.lanes), layouts


def _numbered(letter: str, sizes: Sequence[int]) -> dict[str, int]:
    return {f"{letter}{i}": size for i, size in enumerate(sizes)}


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """Neighbours that step through every array as one axis would become one."""
    merged = [axes[0]]
    for axis in axes[1:]:
        outer = merged[-1]
        # Threads could no longer divide the inner one, which is worth it only to fill vectors.
        worth_it = outer.shared == axis.shared or axis.size % axis.lanes
        if worth_it and outer.lanes == 1 and outer.strides == tuple(stride * axis.size for stride in axis.strides):
            merged[-1] = dataclasses.replace(axis, size=outer.size * axis.size, shared=outer.shared or axis.shared)
        else:
            merged.append(axis)
    return merged
