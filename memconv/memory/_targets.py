"""Compile a function for this machine, or for a GPU that it does not have."""

import contextlib
import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec

from memconv.memory import _plugin as plugin
from memconv.memory._arguments import as_pytree, is_array, split_arrays

plugin.skip_library_check_without_gpu()

# Autotuning times candidates on the card, which is not there.
_COMPILER_OPTIONS: dict[str, Any] = {"xla_gpu_autotune_level": 0}


@dataclasses.dataclass(frozen=True)
class Card:
    """What XLA's compiler has to know about a GPU."""

    device_kind: str
    compute_capability: int
    cores: int
    lanes_per_core: int
    clock_ghz: float
    shared_memory_kib: int
    l2_cache_mib: int
    memory_gib: int
    bandwidth_gb: int

    def target_config(self) -> str:
        """The card as the text of XLA's `GpuTargetConfigProto`."""
        return f"""
            platform_name: "CUDA" device_description_str: "{self.device_kind}"
            runtime_version {{ major: 13 }} dnn_version_info {{ major: 9 minor: 19 }}
            gpu_device_info {{
                cuda_compute_capability {{ major: {self.compute_capability} }}
                core_count: {self.cores} fpus_per_core: {self.lanes_per_core} clock_rate_ghz: {self.clock_ghz}
                device_memory_size: {self.memory_gib << 30} l2_cache_size: {self.l2_cache_mib << 20}
                memory_bandwidth: {self.bandwidth_gb * 10**9}
                shared_memory_per_core: {self.shared_memory_kib << 10} shared_memory_per_block: {48 << 10}
                shared_memory_per_block_optin: {(self.shared_memory_kib - 1) << 10}
                threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
                registers_per_block_limit: 65536 registers_per_core_limit: 65536
                block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            }}"""


TARGETS = {
    "h100": Card("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 228, 50, 79, 3352),
    "a100": Card("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 164, 40, 79, 2039),
}


def _card(target: str) -> Card:
    if not isinstance(target, str) or target.lower() not in TARGETS:
        raise ValueError(f"target must be {' or '.join(map(repr, TARGETS))}, or None for this machine; got {target!r}")
    return TARGETS[target.lower()]


@functools.cache
def _devices(card: Card, count: int) -> tuple[jax.Device, ...]:
    describe = functools.partial(
        topologies.get_topology_desc, "offline", "cuda", target_config=card.target_config(), topology=f"1x1x{count}"
    )
    jax.devices()  # Starts JAX, and with it the plugins.
    try:
        return tuple(describe().devices)
    except (NotImplementedError, RuntimeError):
        plugin.load_late()
        return tuple(describe().devices)


def target_devices(target: str, count: int = 1) -> tuple[jax.Device, ...]:
    """`count` devices of the card `target`. Programs can be compiled for them, and cannot run on them."""
    try:
        return _devices(_card(target), count)
    except ImportError as error:
        raise ImportError(
            f"target={target!r} needs memconv's `target` extra, which runs on Linux: "
            f'pip install "memconv[target]" "jax-cuda13-plugin=={importlib.metadata.version("jaxlib")}"'
        ) from error


def target_context(target: str | None) -> contextlib.AbstractContextManager[None]:
    """A context in which functions are traced for `target`, so that `implementation="auto"` chooses for that card."""
    if target is None:
        return contextlib.nullcontext()
    card = _card(target)
    device = AbstractDevice(device_kind=card.device_kind, num_cores=card.cores, platform="gpu")
    mesh = jax.sharding.get_abstract_mesh()
    return jax.sharding.use_abstract_mesh(
        AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=device)
    )


def _named_sharding(leaf: Any) -> NamedSharding | None:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def _target_mesh(target: str, args: Any) -> Mesh | None:
    """The arguments' mesh, else the current one, rebuilt from the target's devices."""
    shardings = filter(None, map(_named_sharding, jax.tree.leaves(args)))
    mesh = next((sharding.mesh for sharding in shardings), jax.sharding.get_abstract_mesh())
    if mesh.empty:
        # Without arrays, only a mesh can say which device the program is for.
        return None if split_arrays(args)[0] else Mesh(target_devices(target), ("device",))
    devices = np.array(target_devices(target, mesh.size)).reshape(mesh.axis_sizes)
    return Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)


def _placed(leaf: Any, target: str, mesh: Mesh | None) -> Any:
    """The shape and type of `leaf`, laid out on the target's devices as it is on its own."""
    if not is_array(leaf):
        return leaf
    sharding: jax.sharding.Sharding
    if mesh is None:
        sharding = jax.sharding.make_single_device_sharding(target_devices(target)[0])
    else:
        own = _named_sharding(leaf)
        sharding = NamedSharding(mesh, own.spec if own else PartitionSpec())
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding, weak_type=getattr(leaf, "weak_type", False))


def _lower(fn: Callable[..., Any], *args: Any) -> jax.stages.Lowered:
    if hasattr(fn, "lower") and not split_arrays(fn)[0]:  # Already jitted: its donated and static arguments hold.
        return fn.lower(*args)
    arrays, rebuild = split_arrays((fn, args))

    def program(*arrays: jax.Array) -> Any:
        fn, args = rebuild(arrays)
        results = split_arrays(fn(*args))[0]
        # What fn changed in place, as NNX optimisers do, is a result too: else XLA would drop the work behind it.
        given = set(map(id, arrays))
        return results, [leaf for leaf in split_arrays((fn, args))[0] if id(leaf) not in given]

    return jax.jit(program, keep_unused=True).lower(*arrays)


def compile_for(target: str | None, fn: Callable[..., Any], *args: Any) -> jax.stages.Compiled:
    """Compile `fn(*args)` for the card `target` ("h100" or "a100"), or for this machine with None.

    Nothing is allocated or run. The result is for reading, by `as_text()` or `memory_analysis()`, and not for timing.

    `args` may hold arrays, `jax.ShapeDtypeStruct`s and Flax modules. Other values are constants, unless `fn` is
    already jitted. Arguments sharded over a mesh, concrete or abstract, are compiled for as many cards as it has.
    """
    call = (as_pytree(fn), *args)
    if target is None:
        # On a CPU, optimising the machine code takes most of the time and changes nothing in the plan.
        return _lower(*call).compile({"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {})
    mesh = _target_mesh(target, call)
    call = jax.tree.map(lambda leaf: _placed(leaf, target, mesh), call)
    with jax.set_mesh(mesh) if mesh else target_context(target):
        try:
            return _lower(*call).compile(_COMPILER_OPTIONS)
        except RuntimeError as error:
            if "Unknown backend" in str(error):
                error.add_note(f"A host callback, such as jax.debug.print, cannot be compiled for target={target!r}.")
            raise
