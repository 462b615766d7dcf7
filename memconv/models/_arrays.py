"""Arrays of images, which do not say which axis holds their channels, or in what units they are."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from memconv.models._images import Shape

Layout = Literal["auto", "channels_last", "channels_first"]
Range = tuple[float, float]

_CHANNEL_SIGNS = {1: 2, 3: 2, 2: 1, 4: 1}
_MOST_DEVIATIONS = 10
_MANY = 8


class AmbiguousError(ValueError):
    """An array can be read in two ways, and `setting` chooses. The caller says how that is set."""

    def __init__(self, message: str, setting: Literal["layout", "range"]) -> None:
        super().__init__(message)
        self.setting = setting

    def advice(self, spelling: str) -> str:
        """The message, then the setting as `spelling` formats its name and its value."""
        if self.setting == "layout":
            last, first = (spelling.format("layout", layout) for layout in ("channels_last", "channels_first"))
            return f"{self}. Say which with {last} or {first}"
        return f"{self}. Give its values for black and white, as in {spelling.format('range', '0,1')}"


def as_batch(array: np.ndarray, layout: Layout, expected: Shape | None, *, may_be_single: bool = False) -> np.ndarray:
    """`array` as (count, height, width, channels). `expected` is the shape that a trained run takes."""
    if array.dtype.kind not in "buif" or not (2 if may_be_single else 3) <= array.ndim <= 4:
        axes = "[count,] height" if may_be_single else "count, height"
        raise ValueError(f"must be numbers of ({axes}, width[, channels]), got {array.dtype} {array.shape}")
    if array.ndim == 2:
        if expected and array.shape != expected[:2] and array.shape[1] == math.prod(expected):
            raise ValueError(f"its rows are flattened images; reshape it to {(len(array), *expected)}")
        return array[None, ..., None]
    if array.ndim == 3 and not may_be_single:
        return array[..., None]
    batch = array if array.ndim == 4 else array[None]
    readings = {"channels_last": batch, "channels_first": np.moveaxis(batch, 1, -1)}
    if layout != "auto":
        return readings[layout]
    options = [*readings.values(), *([array[..., None]] if array.ndim == 3 else [])]
    ranks = [_rank(option.shape[1:], expected) for option in options]
    best = [option for option, rank in zip(options, ranks, strict=True) if rank == max(ranks)]
    if len(best) > 1 and not np.array_equal(best[0], best[1]):
        raise AmbiguousError(f"its shape {array.shape} does not tell whether the channels are first or last", "layout")
    return best[0]


def _rank(shape: tuple[int, ...], expected: Shape | None) -> tuple[bool, bool, int]:
    """How well a reading fits: the run's own shape first, then a square image and a usual number of channels."""
    height, width, channels = shape
    fits = expected is not None and (channels == expected[2] or {channels, expected[2]} == {1, 3})
    signs = 2 * (height == width) + _CHANNEL_SIGNS.get(channels, 0) + bool(expected and channels == expected[2])
    return shape == expected, fits, signs


def usual_range(images: np.ndarray) -> Range:
    """Black and white: the least of the usual ranges that holds the values, or else their own."""
    if images.dtype == np.uint8:
        return 0, 255
    low, high = float(images.min()), float(images.max())
    white = next(white for white in (1, 255, 65535, math.inf) if high <= white)
    return (0, white) if low >= 0 and white < math.inf else (low, high if high > low else low + 1)


def convert(images: np.ndarray, source: Range, target: Range) -> np.ndarray:
    """Images whose black and white are `source`, as float32 whose black and white are `target`."""
    if source[0] == source[1]:
        raise ValueError(f"black and white must differ, got {source}")
    scale = (target[1] - target[0]) / (source[1] - source[0])
    return target[0] + (images.astype(np.float32) - source[0]) * scale


def check_units(images: np.ndarray, units: Range, mean: Sequence[float], std: Sequence[float]) -> None:
    """Raise unless `images` could come from training data of these units and statistics of each channel."""
    low, high, (black, white) = float(images.min()), float(images.max()), sorted(units)
    centre = float(np.mean(mean))
    spread = math.sqrt(np.mean(np.square(std)) + np.var(mean))
    margin = (white - black) * (0.25 if black == 0 else 1)  # Resampling overshoots, and a measured range is a sample's.
    sample = images[:: -(-len(images) // 256)].astype(np.float32)
    signs = (
        low < black - margin or high > white + margin,
        black >= 0 and low < -abs(high) / 4,
        np.mean(np.square((sample - centre) / spread)) > _MOST_DEVIATIONS**2,
        low >= 0 and any(0 < high <= top < (centre + spread) / 2 for top in (1, 255)),
        low >= 0 and high > 0 and centre + spread / 2 < spread and black < -spread / 2,
        len(images) >= _MANY and 0 < max(high, -low) < spread / 3,
    )
    if any(signs):
        raise AmbiguousError(
            f"its pixels run from {low:g} to {high:g}, but the training images have a range of {black:g} to {white:g} "
            f"and a mean of {centre:.4g}, so their units may differ",
            "range",
        )
