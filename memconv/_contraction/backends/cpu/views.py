"""Operands as strided views of arrays, from which a CPU gathers any tile in any order.

Axes go by letter: `p` position, `g` group, `k` tap and channel within the group, `f` filter within the group.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from memconv._contraction.sums import INPUTS, KERNELS
from memconv._hints import written
from memconv._window import Window

# An axis as nested (count, stride) pairs, outermost first.
Steps = Sequence[tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class View:
    array: jax.Array
    axes: Mapping[str, Steps]
    window: Window | None = None  # if `array` is a padded input and not just the entries in the order of `axes`

    @classmethod
    def of(cls, kind: int, a: jax.Array, window: Window) -> "View":
        """An operand of `kind`. An input appears as its windows, which overlap."""
        width = a.shape[-1] // window.groups
        rows, groups, columns = [(a.size // a.shape[-1], a.shape[-1])], [(window.groups, width)], [(width, 1)]
        if kind != INPUTS:
            return cls(written(a), {"k" if kind == KERNELS else "p": rows, "g": groups, "f": columns})
        a = window.pad(a)
        example, *pitches = (math.prod(a.shape[axis + 1 :]) for axis in range(window.rank + 1))
        positions = [(n, s * pitch) for n, s, pitch in zip(window.output_shape, window.strides, pitches, strict=True)]
        taps = [(n, d * pitch) for n, d, pitch in zip(window.shape, window.dilation, pitches, strict=True)]
        dense = window.taps == 1 and window.output_shape == window.padded_shape
        return cls(
            written(a),
            {"p": [(len(a), example), *positions], "g": groups, "k": taps + columns},
            None if dense else window,
        )

    def length(self, axis: str) -> int:
        return math.prod(count for count, _ in self.axes[axis])

    @property
    def size(self) -> int:
        return math.prod(map(self.length, self.axes))

    def run(self, axis: str) -> int:
        """How many entries along `axis` lie side by side."""
        run = 1
        for count, stride in reversed(self.axes[axis]):
            if count > 1 and stride != run:
                break
            run *= count
        return run

    def offsets(self, axis: str, length: int) -> np.ndarray:
        """Where the first `length` entries along `axis` lie. Those past its end lie past the end of the array."""
        offsets = np.ravel(sum(np.ix_(*(stride * np.arange(count) for count, stride in self.axes[axis]))))
        return np.pad(offsets, (0, length - len(offsets)), constant_values=self.array.size).astype(np.int32)

    def repeats(self, terms: int) -> bool:
        """Whether this is a view of windows, in which every `terms` entries along `k` lie as the first do."""
        inner = 1
        for count, _ in reversed(self.axes["k"] if self.window else []):
            if terms % inner == 0 and count % (terms // inner) == 0:
                return True
            inner *= count
        return False

    def columns(self, window: Window, terms: int, turn: int | jax.Array) -> list[jax.Array]:
        """The `(p, g)` arrays at the `terms` entries along `k` of pass `turn`, as slices that XLA reads in place.

        Each is a fixed shift of the input, cut at a place that all share. So its address costs one addition.
        """
        x = self.array.reshape(*self.array.shape[:-1], window.groups, -1)
        grid = np.indices((1, *window.shape, 1, x.shape[-1]), np.int32).reshape(x.ndim, -1).T
        entries: np.ndarray = (grid * np.array((1, *window.dilation, 1, 1), np.int32)).reshape(-1, terms, x.ndim)
        reach = [(n - 1) * stride + 1 for n, stride in zip(window.output_shape, window.strides, strict=True)]
        sizes, strides = (len(x), *reach, window.groups, 1), (1, *window.strides, 1, 1)
        start = list(entries[0, 0] if len(entries) == 1 else written(jnp.unstack(jnp.asarray(entries[:, 0])[turn])))

        def column(shift: np.ndarray) -> jax.Array:
            shifted = lax.slice(x, shift.tolist(), (shift + entries[-1, 0] + sizes).tolist())
            cut = lax.dynamic_slice(shifted, start, sizes, allow_negative_indices=False)
            return lax.slice(cut, (0,) * x.ndim, sizes, strides).reshape(-1, window.groups)

        return list(map(column, entries[0]))

    def gather(self, starts: jax.Array, run: int, *, fill: bool) -> jax.Array:
        """`run` entries from each of `starts`, in that order. With `fill`, those past the end are zeros."""
        starts = lax.squeeze(starts, [i for i, n in enumerate(starts.shape) if n == 1])
        dimensions = lax.GatherDimensionNumbers((starts.ndim,) if run > 1 else (), () if run > 1 else (0,), (0,))
        mode = "fill" if fill else "clip"
        return lax.gather(self.array.ravel(), starts[..., None], dimensions, (run,), mode=mode, fill_value=0)


def gathered_windows(x: jax.Array, window: Window) -> jax.Array:
    """The entries of `patches(x, window)`, by one gather."""
    view = View.of(INPUTS, x, window)
    p, g, k = (view.offsets(axis, view.length(axis)) for axis in "pgk")
    run = view.run("k")
    return view.gather(jnp.asarray(p[:, None]) + (g[:, None] + k[::run]).reshape(1, -1), run, fill=False)
