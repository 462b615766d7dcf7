"""Batches, from arrays that stay on the device or streamed from the host."""

import contextlib
import math
import os
from collections.abc import Iterator

import jax
import numpy as np

from ..devices import Devices
from ..errors import UserError
from .source import Split

_READ_AHEAD = 512


def training_order(count: int, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """The examples of each step of an epoch, as (steps, batch_size). The first ones return to fill the last batch."""
    # NumPy keeps RandomState's numbers the same in every release, so a run resumes alike after an upgrade.
    order = np.random.RandomState([seed, epoch]).permutation(count)
    return np.resize(order, (math.ceil(count / batch_size), batch_size)).astype(np.int32)


def host_batches(split: Split, order: np.ndarray, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Images and labels in `order`. Grain's threads read image files ahead."""
    if isinstance(split.images, np.ndarray):
        parts = np.split(order, range(batch_size, len(order), batch_size))
        yield from ((split.images[rows], split.labels[rows]) for rows in parts)
        return
    try:
        import grain
    except ModuleNotFoundError:
        raise UserError(
            f"{split.origin}: streaming its images needs Grain, which has no build for Python 3.15: "
            "use Python 3.14, or raise data.resident_mb"
        ) from None
    examples = grain.MapDataset.range(len(order)).map(lambda at: (split.images[order[at]], split.labels[order[at]]))
    options = grain.ReadOptions(num_threads=min(os.cpu_count() or 1, 32), prefetch_buffer_size=_READ_AHEAD)
    with contextlib.closing(iter(examples.to_iter_dataset(options).batch(batch_size))) as batches:
        yield from batches


class Feeder:
    """Gives the devices batches of one split. Both ways of doing so give the same batches."""

    def __init__(self, split: Split, devices: Devices, resident: bool) -> None:
        self.split, self.devices = split, devices
        self._arrays = devices.replicate((split.images, split.labels)) if resident else None
        self._take = jax.jit(lambda arrays, rows: tuple(array[rows] for array in arrays), out_shardings=devices.sharded)

    def batches(self, order: np.ndarray) -> Iterator[tuple[jax.Array, jax.Array]]:
        """Images and labels for each row of `order`, shared out over the devices."""
        own = order[:, self.devices.own_rows(order.shape[1])]
        if self._arrays is None:
            return map(self.devices.shard, host_batches(self.split, own.ravel(), own.shape[1]))
        return (self._take(self._arrays, self.devices.shard(rows)) for rows in own)
