"""What a shapelet is compared with.

A *kind* is what shapelets must share to be compared with the same windows. Windows of every kind have one shape,
`(channels, taps)` with zeros in the unused entries, so a kind is data and one program serves them all.
"""

from typing import Any, NamedTuple

import numpy as np

from memconv.shapelets._series import Series


class Kinds(NamedTuple):
    """Arrays with the same leading axes."""

    channels: Any  # (..., channels): which of the series' channels each row of the window reads
    used: Any  # (..., channels, taps): 1 or 0
    length: Any
    dilation: Any
    normalized: Any
    differenced: Any  # whether the window reads x[t + 1] − x[t]

    def at(self, index: Any) -> "Kinds":
        return Kinds(*(a[index] for a in self))

    def positions(self, lengths: Any) -> Any:
        """How many windows series of `lengths` have. One that is too short has one, which runs past its end."""
        return (lengths - (self.length - 1) * self.dilation - self.differenced).clip(1)


def compared(taps: Any, kinds: Kinds, level: Any, noise: Any) -> Any:
    """Windows as they are compared, from the series' values as `(..., channels, taps, positions)`.

    `level` and `noise` are those of `Series`, as `(..., channels)`. The arrays may be NumPy's or JAX's.
    """
    xp = taps.__array_namespace__()
    length, normalized, differenced = (
        xp.asarray(a, dtype=taps.dtype)[..., None, None, None]
        for a in (kinds.length, kinds.normalized, kinds.differenced)
    )
    used, level, noise, raw = kinds.used[..., None], level[..., None, None], noise[..., None, None], 1 - normalized
    taps = (taps - taps[..., :1, :] * normalized) * used  # This leaves exact zeros of a constant window.
    mean = taps.sum(-2, keepdims=True) / length
    taps = (taps + (level * (raw * (1 - differenced)) - mean * normalized)) * used
    return taps * (normalized / xp.sqrt((taps * taps).sum(-2, keepdims=True) / length + noise * noise) + raw)


def windows_at(series: Series, kinds: Kinds, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """`(..., channels, taps)`: the windows that begin at `starts` of the series `rows`, which broadcast to `kinds`."""
    rows, channels = rows[..., None], kinds.channels
    steps = starts[..., None] + np.arange(kinds.used.shape[-1]) * kinds.dilation[..., None]
    here, after = (series.values[channels[..., None], series.index(rows, steps + i)[..., None, :]] for i in (0, 1))
    taps = np.where(kinds.differenced[..., None, None], after - here, here)
    return compared(taps[..., None], kinds, series.levels[rows, channels], series.noise[rows, channels])[..., 0]
