"""Which GPU a program is being traced for, and whether the kernels run on it."""

import contextlib
import dataclasses
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh

_CAPABILITIES = ("7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "10.3", "12.0", "12.1")
# An abstract device has only a name. The first pattern that matches gives its compute capability.
_NAMES = {
    r"\bGB10\b": "12.1",
    r"GeForce RTX 50|RTX PRO \d+ Blackwell": "12.0",
    r"\bG?B300\b": "10.3",
    r"\bG?B[12]00\b": "10.0",
    r"\b(G?H[128]00|H20)\b": "9.0",
    r"\b(L4|L20|L40S?|Ada)\b|GeForce RTX 40": "8.9",
    r"\b(A[18]00|A30)\b": "8.0",
    r"\b(A2|A10G?|A16|A40)\b|RTX A[2-6]\d00|GeForce RTX 30": "8.6",
    r"\bT4G?\b|GeForce (RTX 20|GTX 16)|Quadro RTX": "7.5",
}
_BY_SELECTION: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "max": lambda a, b: jnp.where((a > b) | (a != a), a, b),
    "min": lambda a, b: jnp.where((a < b) | (a != a), a, b),
}


@dataclasses.dataclass(frozen=True)
class Card:
    name: str = "NVIDIA H100"
    capability: str | None = "9.0"
    multiprocessors: int = 132

    @property
    def stand_ins(self) -> dict[str, Callable[[jax.Array, jax.Array], jax.Array]]:
        """Operations that Mosaic lowers to instructions which this card lacks, in others."""
        return _BY_SELECTION if self.capability == "7.5" else {}


def current_card() -> Card:
    """The abstract mesh's GPU, else the attached one, else an H100."""
    attached = jax.local_devices()[0]
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is not None and device.device_kind not in ("cpu", attached.device_kind):
        capability = next((value for name, value in _NAMES.items() if re.search(name, device.device_kind)), None)
        return Card(device.device_kind, capability, device.num_cores or Card.multiprocessors)
    if attached.platform == "gpu":
        return Card(attached.device_kind, attached.compute_capability, attached.core_count)
    return Card()


class _DeviceWithCapability(AbstractDevice):
    compute_capability: str | None


def announced(card: Card) -> contextlib.AbstractContextManager[None]:
    """A context in which Mosaic knows the capability of an abstract `card`. Else it emits Hopper's instructions, and
    compiling those for an older card aborts the process."""
    mesh = jax.sharding.get_abstract_mesh()
    if card.capability == Card.capability:
        return contextlib.nullcontext()
    device = _DeviceWithCapability(device_kind=card.name, num_cores=card.multiprocessors, platform="gpu")
    object.__setattr__(device, "compute_capability", card.capability)
    return jax.sharding.use_abstract_mesh(
        AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=device)
    )


def why_unsupported(card: Card, dtype: jnp.dtype) -> str | None:
    """Why the kernels cannot run on `card` in `dtype`, or None if they can."""
    if card.capability not in _CAPABILITIES:
        known = card.capability or "unknown"
        return f"the kernels need a compute capability in {_CAPABILITIES}, and {card.name}'s is {known}"
    if dtype == jnp.float64:
        return "the kernels sum in float32, and an argument is float64"
    return None
