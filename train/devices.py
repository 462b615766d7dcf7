"""The devices that a run shares each batch over, in one process or in several."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from .errors import AgreedError, UserError, describe, is_user_error

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def connect(coordinator: str, processes: int, process_id: int) -> None:
    """Join the other processes. Process 0 listens at `coordinator`, and on no other address."""
    # JAX's preemption service would swallow SIGTERM, and a run can be stopped at any moment without it.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator, processes, process_id, cluster_detection_method="deactivate", coordinator_bind_address=coordinator
    )


class Devices:
    """A mesh with one axis, over which batches are sharded and all else is replicated."""

    def __init__(self, count: int | None = None) -> None:
        devices = jax.devices()
        if count is not None and count > len(devices):
            raise UserError(f"--devices {count}: JAX sees only {len(devices)}")
        self.mesh = Mesh(np.array(devices[:count]), ("batch",), axis_types=(AxisType.Auto,))
        self.count = self.mesh.size
        self.sharded = NamedSharding(self.mesh, PartitionSpec("batch"))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.is_first = jax.process_index() == 0

    def __str__(self) -> str:
        return f"{self.count} × {self.mesh.local_devices[0].device_kind}"

    def own_rows(self, batch_size: int) -> np.ndarray:
        """The rows of a batch that this process's devices take."""
        owners = np.repeat([device.process_index for device in self.mesh.devices], batch_size // self.count)
        return np.flatnonzero(owners == jax.process_index())

    def shard(self, rows: Any) -> Any:
        """A batch over all devices, from each process's own rows."""
        return jax.make_array_from_process_local_data(self.sharded, rows)

    def replicate(self, tree: Any) -> Any:
        """A copy on each device, of arrays that every process holds."""
        return jax.make_array_from_process_local_data(self.replicated, tree)

    def memory_limit(self) -> int | None:
        """The bytes that each device has, or None if its platform does not say."""
        devices = self.mesh.local_devices
        if devices[0].platform != "cpu":
            return min((device.memory_stats() or {}).get("bytes_limit", 0) for device in devices) or None
        if not hasattr(os, "sysconf"):
            return None
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(_CONTAINER_LIMIT.read_text()))
        return total // len(devices)


def gather(value: Any) -> list[Any]:
    """A JSON value from each process, in every process."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = multihost_utils.process_allgather(np.int32(len(text))).max()
    rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def from_first(arrays: Any) -> Any:
    """Process 0's arrays, in every process. The others pass arrays of the same shapes."""
    return arrays if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(arrays)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """If the user's input stops one process inside this block, all stop with its message, and none is left waiting."""
    message = None
    try:
        yield
    except Exception as error:
        if jax.process_count() == 1 or not is_user_error(error):
            raise
        message = describe(error)
    for process, reported in enumerate(gather(message)):
        if reported is not None:
            raise AgreedError(f"process {process}: {reported}")
