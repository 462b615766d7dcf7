"""Window geometry: Flax's convolution arguments, checked and resolved against an input's shape."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Ints = int | Sequence[int] | None
Padding = str | int | Sequence[int | tuple[int, int]]

_NAMED_PADDINGS = ("SAME", "SAME_LOWER", "VALID", "CIRCULAR", "REFLECT", "CAUSAL")
_PAD_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _listed(value: Any) -> Any:
    """NumPy and JAX arrays as Python numbers and lists."""
    return (
        value.tolist()
        if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer)
        else value
    )


def padding_name(padding: Padding) -> str | None:
    """A named padding in capitals, which Flax does not insist on. None if `padding` is given in numbers."""
    return padding.upper() if isinstance(padding, str) else None


def positive_integer(name: str, value: Any) -> int:
    if not is_integer(value) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {name}={value!r}")
    return int(value)


def per_axis(name: str, value: Ints, rank: int) -> tuple[int, ...]:
    """One positive integer for each of `rank` spatial axes. None means 1, as in Flax."""
    values: Any = 1 if value is None else _listed(value)
    values = values if isinstance(values, Sequence) else (values,) * rank
    if len(values) != rank or not all(is_integer(v) and v >= 1 for v in values):
        raise ValueError(f"{name} must be a positive integer or a sequence of {rank} of them, got {name}={value!r}")
    return tuple(int(v) for v in values)


def window_shape(name: str, value: int | Sequence[int]) -> tuple[int, ...]:
    """A layer's `kernel_size` as a tuple. An integer means a 1-D window, as in Flax."""
    value = _listed(value)
    rank = len(value) if isinstance(value, Sequence) else 1
    if value is None or not 1 <= rank <= 3:
        raise ValueError(f"{name} must have 1 to 3 spatial axes, got {name}={value!r}")
    return per_axis(name, value, rank)


def _pad_widths(
    padding: Padding, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    rank, name, padding = len(sizes), padding_name(padding), _listed(padding)
    if name in _NAMED_PADDINGS:
        if name in _PAD_MODES:
            return tuple(((span - 1) // 2, span // 2) for span in spans)
        if name != "CAUSAL":
            return tuple((int(lo), int(hi)) for lo, hi in lax.padtype_to_pads(sizes, spans, strides, name))
        if rank != 1:
            raise ValueError(f"padding='CAUSAL' needs 1 spatial axis, but the window has {rank}")
        return ((spans[0] - 1, 0),)
    entries: Any = padding if isinstance(padding, Sequence) and not isinstance(padding, str) else (padding,) * rank
    pairs = [entry if isinstance(entry, Sequence) else (entry, entry) for entry in entries]
    if len(pairs) != rank or not all(len(pair) == 2 and all(map(is_integer, pair)) for pair in pairs):
        raise ValueError(
            f"padding must be one of {_NAMED_PADDINGS}, an integer, or {rank} integers or (low, high) pairs, "
            f"got padding={padding!r}"
        )
    return tuple((int(lo), int(hi)) for lo, hi in pairs)


@dataclasses.dataclass(frozen=True)
class Window:
    """Where each window lies. Along each axis, tap k of position p reads p·stride + k·dilation − low padding."""

    shape: tuple[int, ...]
    input_shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]
    mode: str = "constant"
    groups: int = 1

    @classmethod
    def of(
        cls,
        x_shape: Sequence[int],
        kernel_shape: Sequence[int],
        *,
        strides: Ints = 1,
        padding: Padding = "SAME",
        kernel_dilation: Ints = 1,
        feature_group_count: int = 1,
        name: str = "kernel",
    ) -> "Window":
        """The geometry of `(*window, C // groups, F)` on `(*batch, *spatial, C)`. Errors call the kernel `name`."""
        x_shape, kernel_shape = tuple(x_shape), tuple(kernel_shape)
        rank = len(kernel_shape) - 2
        if not 1 <= rank <= 3 or 0 in kernel_shape:
            raise ValueError(
                f"{name} must have shape (*window, channels // groups, features) with 1 to 3 window axes "
                f"and no empty axis, got {name}.shape={kernel_shape}"
            )
        if len(x_shape) <= rank:
            raise ValueError(
                f"x must have shape (*batch, *spatial, channels) with {rank} spatial axes to match "
                f"{name}.shape={kernel_shape}, got x.shape={x_shape}"
            )
        groups = positive_integer("feature_group_count", feature_group_count)
        if x_shape[-1] != kernel_shape[-2] * groups:
            raise ValueError(
                f"x.shape={x_shape} has {x_shape[-1]} channels, but {name}.shape={kernel_shape} with "
                f"feature_group_count={groups} takes {kernel_shape[-2] * groups}"
            )
        if kernel_shape[-1] % groups:
            raise ValueError(f"feature_group_count={groups} must divide the features of {name}.shape={kernel_shape}")

        shape, sizes = kernel_shape[:rank], x_shape[-rank - 1 : -1]
        try:
            steps, dilation = per_axis("strides", strides, rank), per_axis("kernel_dilation", kernel_dilation, rank)
            spans = tuple((k - 1) * d + 1 for k, d in zip(shape, dilation, strict=True))
            pads = _pad_widths(padding, sizes, spans, steps)
            mode = _PAD_MODES.get(padding_name(padding) or "", "constant")
            window = cls(shape, sizes, steps, dilation, pads, mode, groups)
            if 0 in sizes or min(window.output_shape) < 1:
                raise ValueError(
                    f"the window of {name}.shape={kernel_shape} spans {spans}, which is longer than the input: "
                    f"x.shape={x_shape} has spatial size {sizes}, and padding={padding!r}"
                )
        except ValueError as error:
            if rank == 1 and len(x_shape) == 4:
                hint = f"An integer kernel_size means a 1-D window; for images use kernel_size={shape * 2}"
                raise ValueError(f"{error}. {hint}") from None
            raise
        return window

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def taps(self) -> int:
        return math.prod(self.shape)

    @property
    def spans(self) -> tuple[int, ...]:
        """The extent of one dilated window."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.shape, self.dilation, strict=True))

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return tuple(n + lo + hi for n, (lo, hi) in zip(self.input_shape, self.pads, strict=True))

    @property
    def output_shape(self) -> tuple[int, ...]:
        return tuple(
            (n - span) // s + 1 for n, span, s in zip(self.padded_shape, self.spans, self.strides, strict=True)
        )

    @property
    def has_zeros(self) -> bool:
        """Whether the padding adds zeros."""
        return self.mode == "constant" and max(map(max, self.pads)) > 0

    @property
    def low_pads(self) -> tuple[int, ...]:
        return tuple(lo for lo, _ in self.pads)

    def batch_rank(self, x: jax.Array) -> int:
        """How many of the axes of `x` are batch axes."""
        return x.ndim - self.rank - 1

    def first_rows(self, rows: int) -> "Window":
        """The windows of the first `rows` positions of the first axis, which must have no padding if that cuts it."""
        if rows == self.output_shape[0]:
            return self
        height = (rows - 1) * self.strides[0] + self.spans[0]
        return dataclasses.replace(self, input_shape=(height, *self.input_shape[1:]))

    def pad(self, x: jax.Array) -> jax.Array:
        """`(*batch, *spatial, C)` with its padding written out. A negative width crops."""
        widths = [(0, 0)] * self.batch_rank(x) + [*self.pads, (0, 0)]
        if self.mode != "constant":
            return jnp.pad(x, widths, mode=self.mode)
        return lax.pad(x, jnp.zeros((), x.dtype), [(lo, hi, 0) for lo, hi in widths])

    def after_padding(self) -> "Window":
        """The same windows, on the result of `pad`."""
        return dataclasses.replace(self, input_shape=self.padded_shape, pads=((0, 0),) * self.rank, mode="constant")
