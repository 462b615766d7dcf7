"""A set of shapelets."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from memconv.shapelets._series import Scaling
from memconv.shapelets._windows import Kinds


@dataclasses.dataclass(frozen=True, eq=False)
class Shapelet:
    """One entry of an estimator's `shapelets_`.

    Attributes:
        values: `(len(channels), length)`. They are z-scores if `normalized`, and otherwise in the series' units.
        channels: the channels of a series that it is compared with.
        dilation: the steps from one of its values to the next.
        normalized: whether each window is z-normalised first, channel by channel, so that only its shape counts.
        differenced: whether it is compared with the changes `x[t + 1] − x[t]` instead of the values.
        threshold: the distance below which a window counts as a match.
    """

    values: np.ndarray
    channels: tuple[int, ...]
    dilation: int
    normalized: bool
    differenced: bool
    threshold: float

    def steps(self, start: int) -> np.ndarray:
        """The step of each value, in a match that begins at `start`."""
        return start + self.dilation * np.arange(self.values.shape[1])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bank(Sequence[Shapelet]):
    """Shapelets as arrays, in the scaled units of `Series`. Users see it as a sequence of `Shapelet`."""

    scaling: Scaling
    kinds: Kinds
    kind: np.ndarray  # (shapelets,): an index into `kinds`
    values: np.ndarray  # (shapelets, channels, taps)
    thresholds: np.ndarray  # (shapelets,)

    def only(self, index: np.ndarray) -> "Bank":
        return Bank(self.scaling, self.kinds, self.kind[index], self.values[index], self.thresholds[index])

    def __len__(self) -> int:
        return len(self.kind)

    def __repr__(self) -> str:
        return f"<{len(self)} shapelets>"

    def __getitem__(self, index: Any) -> Any:
        if np.ndim(self.kind[index]):
            return [self[one] for one in np.arange(len(self))[index]]
        kind = self.kinds.at(self.kind[index])
        channels = kind.channels[kind.used[:, 0] > 0]
        values = self.values[index, : len(channels), : kind.length].astype(float)
        if not kind.normalized:
            values = values * self.scaling.deviation[channels] + (
                0 if kind.differenced else self.scaling.mean[channels]
            )
        flags = bool(kind.normalized), bool(kind.differenced)
        return Shapelet(values, tuple(channels.tolist()), int(kind.dilation), *flags, float(self.thresholds[index]))
