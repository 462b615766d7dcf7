"""Compile a function for this machine, or for a GPU that it does not have."""

import contextlib
import functools
import importlib.metadata
import math
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec

from memconv._jaxprs import equations
from memconv._state import Split, as_pytree
from memconv.memory import _plugin as plugin
from memconv.memory._cards import TARGETS as TARGETS
from memconv.memory._cards import Card, card_of

plugin.skip_library_check_without_gpu()

# Autotuning times candidates on the card, which is not there.
_COMPILER_OPTIONS: dict[str, Any] = {"xla_gpu_autotune_level": 0}
# XLA's CPU compiler counts an array's tiles in 32 bits, and ends the process when that count wraps to 0.
_TILE_COUNTS, _SMALLEST_REFUSED = 2**32, 2**35
_MESH_ERRORS = ("incompatible devices", "should match the mesh", "Memory kinds passed")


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
        return _devices(card_of(target), count)
    except ImportError as error:
        raise ImportError(
            f"target={target!r} needs memconv's `target` extra, which runs on Linux: "
            f'pip install "memconv[target]" "jax-cuda13-plugin=={importlib.metadata.version("jaxlib")}"'
        ) from error


@contextlib.contextmanager
def target_context(target: str | None) -> Iterator[None]:
    """A context in which functions are traced for `target`, so that `implementation="auto"` chooses for that card."""
    if target is None:
        yield
        return
    card = card_of(target)
    device = AbstractDevice(device_kind=card.device_kind, num_cores=card.cores, platform="gpu")
    mesh = jax.sharding.get_abstract_mesh()
    mesh = AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=device)
    with _explained(target), jax.sharding.use_abstract_mesh(mesh):
        yield


def named_sharding(leaf: Any) -> NamedSharding | None:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def _target_mesh(target: str, args: Any) -> Mesh | None:
    """The arguments' mesh, else the current one, rebuilt from the target's devices."""
    shardings = filter(None, map(named_sharding, jax.tree.leaves(args)))
    mesh = next((sharding.mesh for sharding in shardings), jax.sharding.get_abstract_mesh())
    if mesh.empty:
        # Without arrays, only a mesh can say which device the program is for.
        return None if Split(args).arrays else Mesh(target_devices(target), ("device",))
    devices = np.array(target_devices(target, mesh.size)).reshape(mesh.axis_sizes)
    return Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)


def _placed(leaf: Any, target: str, mesh: Mesh | None) -> Any:
    """The shape and type of `leaf`, laid out on the target's devices as it is on its own."""
    sharding: jax.sharding.Sharding
    if mesh is None:
        sharding = jax.sharding.make_single_device_sharding(target_devices(target)[0])
    else:
        own = named_sharding(leaf)
        sharding = NamedSharding(mesh, own.spec if own else PartitionSpec())
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding, weak_type=getattr(leaf, "weak_type", False))


@contextlib.contextmanager
def on_target(target: str | None, call: Any) -> Iterator[Any]:
    """A context in which functions are traced for `target`. It gives the tree `call`, placed on its devices."""
    if target is None:
        yield call
        return
    mesh, given = _target_mesh(target, call), Split(call)
    with _explained(target), jax.set_mesh(mesh) if mesh else target_context(target):
        yield given.merged([_placed(array, target, mesh) for array in given.arrays])


@contextlib.contextmanager
def tracing_for(target: str | None, arrays: list[Any]) -> Iterator[list[Any]]:
    """As `on_target`, for tracing alone. Unless the arrays are sharded, it needs none of the target's devices."""
    with on_target(target, arrays) if any(map(named_sharding, arrays)) else target_context(target) as placed:
        yield placed or arrays


@contextlib.contextmanager
def _explained(target: str) -> Iterator[None]:
    """Name the cause when a function needs something that a card which is not there cannot give."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if "__cudnn$fmha" in str(error) or any("cudnn" in frame.filename for frame in frames):
            cause = 'cuDNN attention asks the attached GPU what it supports. Plan it with implementation="xla"'
        elif any(words in str(error) for words in _MESH_ERRORS):
            cause = (
                "it holds a mesh or a sharding of this machine's devices. Give the shardings with the arguments, and "
                "inside it use a bare PartitionSpec, and shard_map without mesh="
            )
        elif "Unknown backend" in str(error):
            cause = "it has a host callback, such as jax.debug.print"
        else:
            raise
        raise RuntimeError(f"fn cannot be planned for target={target!r}: {cause}") from error


def _traced(fn: Any, *args: Any) -> Any:
    if hasattr(fn, "trace") and not Split(fn).arrays:  # Already jitted: its donated and static arguments hold.
        return fn.trace(*args)
    given = Split((fn, *args))

    def program(*arrays: jax.Array) -> Any:
        fn, *args = given.merged(arrays)
        results = Split(fn(*args)).arrays
        # What fn changed in place, as NNX optimisers do, is a result too: else XLA would drop the work behind it.
        old = set(map(id, (*arrays, *results)))
        return results, [leaf for leaf in Split((fn, *args)).arrays if id(leaf) not in old]

    return jax.jit(program, keep_unused=True).trace(*given.arrays)


def _check_size_for_cpu(traced: Any) -> None:
    jaxpr = getattr(traced, "traced", traced).jaxpr.jaxpr  # nnx.jit wraps JAX's object.
    for variable in (variable for equation in equations(jaxpr) for variable in equation.outvars):
        shape = getattr(variable.aval, "shape", ())
        if math.prod(shape) >= _SMALLEST_REFUSED and math.prod(shape) % _TILE_COUNTS == 0:
            raise jax.errors.JaxRuntimeError(
                f"RESOURCE_EXHAUSTED: an array of shape {shape} is too large for XLA to compile for a CPU. "
                "Use a smaller batch, or plan for a GPU with a target"
            )


def compile_here(jitted: Any, *args: Any) -> jax.stages.Compiled:
    """`jitted.lower(*args).compile()`, which raises where XLA would end the process."""
    traced = jitted.trace(*args)
    if jax.default_backend() == "cpu":
        _check_size_for_cpu(traced)
    return traced.lower().compile()


@contextlib.contextmanager
def _kernels_unassembled(lowered: Any) -> Iterator[None]:
    """Give the Mosaic kernels in `lowered` a name that XLA does not know. Their buffers are planned all the same.

    Mosaic assembles every kernel of a process for the card of the first, and ends the process on some others.
    """
    from jaxlib.mlir import ir

    module, calls = getattr(lowered, "lowered", lowered).compiler_ir(), []

    def visit(operation: Any) -> Any:
        if operation.name == "stablehlo.custom_call" and "mosaic_gpu" in str(operation.attributes["call_target_name"]):
            calls.append((operation.attributes, operation.attributes["call_target_name"]))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    try:
        for attributes, _ in calls:
            attributes["call_target_name"] = ir.StringAttr.get("unassembled_kernel", module.context)
        yield
    finally:  # JAX caches the module.
        for attributes, name in calls:
            attributes["call_target_name"] = name


def compile_for(
    target: str | None, fn: Callable[..., Any], *args: Any, assemble: bool = True, **options: Any
) -> jax.stages.Compiled:
    """Compile `fn(*args)` for the card `target`, or for this machine with None, with XLA's `options`.

    Nothing is allocated or run. The result is for reading, by `as_text()` or `memory_analysis()`, and not for timing.
    A process can `assemble` Pallas kernels for one compute capability only. A plan does not need that.

    `args` may hold arrays, `jax.ShapeDtypeStruct`s and Flax modules. Other values are constants, unless `fn` is
    already jitted. Arguments sharded over a mesh, concrete or abstract, are compiled for as many cards as it has.
    """
    with on_target(target, (as_pytree(fn), *args)) as call:
        traced = _traced(*call)
        if target is not None:
            options |= _COMPILER_OPTIONS
        elif jax.default_backend() == "cpu":
            _check_size_for_cpu(traced)
            options["xla_backend_optimization_level"] = 0  # It takes most of the time and changes nothing in the plan.
        lowered = traced.lower()
        if assemble or target is None:
            return lowered.compile(options)
        with _kernels_unassembled(lowered):
            return lowered.compile(options | {"xla_gpu_mock_custom_calls": True})
