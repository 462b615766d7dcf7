"""Running a function of one batch axis on any batch axes, each device on its own share of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec


def over_batch(fn: Callable[..., Any], batch_rank: int, batched: Sequence[Any], shared: Sequence[Any]) -> Any:
    """`fn(*batched, *shared)`, where the first `batch_rank` axes of `batched` and of the results appear to it as one.

    XLA would gather a sharded batch to run a kernel or a loop over it, so under a mesh `fn` runs in `shard_map`.
    """

    def local(batched: Sequence[Any], shared: Sequence[Any]) -> Any:
        batch = batched[0].shape[:batch_rank]
        flat = jax.tree.map(lambda a: a.reshape(math.prod(batch), *a.shape[batch_rank:]), batched)
        arrays, count = varying_alike([*flat, *shared]), len(flat)
        if jax.export.is_symbolic_dim(math.prod(batch)):  # Blocks and tiles need a known size.
            results = lax.map(lambda one: fn(*jax.tree.map(lambda a: a[None], one), *arrays[count:]), arrays[:count])
            results = jax.tree.map(lambda a: a[:, 0], results)
        else:
            results = fn(*arrays)
        return jax.tree.map(lambda a: a.reshape(*batch, *a.shape[1:]), results)

    meshes = [
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(a).sharding.mesh for a in jax.tree.leaves((batched, shared))),
    ]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or mesh.are_all_axes_manual:
        return local(batched, shared)

    explicit = _explicit_batch_axes(batched[0], batch_rank)
    if mesh.explicit_axes:
        batched = jax.reshard(batched, NamedSharding(mesh, PartitionSpec(*explicit)))
        shared = jax.reshard(shared, NamedSharding(mesh, PartitionSpec()))
    spec = PartitionSpec(*_with_auto_axes(explicit, batched[0].shape, mesh))
    names = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
    return jax.shard_map(local, mesh=mesh, in_specs=(spec, PartitionSpec()), out_specs=spec, axis_names=names)(
        batched, shared
    )


def _explicit_batch_axes(x: jax.Array, batch_rank: int) -> list[tuple[str, ...]]:
    """The Explicit mesh axes that shard each batch axis."""
    entries = [*jax.typeof(x).sharding.spec, *[None] * batch_rank][:batch_rank]
    return [entry if isinstance(entry, tuple) else () if entry is None else (entry,) for entry in entries]


def _with_auto_axes(axes: Sequence[tuple[str, ...]], shape: Sequence[int], mesh: AbstractMesh) -> list[tuple[str, ...]]:
    """Tracing cannot see what an Auto axis shards, so each takes the first batch axis that it divides."""
    axes = list(axes)
    for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True):
        fits = (i for i, taken in enumerate(axes) if shape[i] % math.prod(mesh.shape[n] for n in (*taken, name)) == 0)
        if kind == AxisType.Auto and (i := next(fits, None)) is not None:
            axes[i] += (name,)
    return axes


def varying_alike(arrays: list[Any]) -> list[Any]:
    """Inside `shard_map`, mark all arrays as varying over the same axes. The transpose sums their gradients."""

    def varying(a: jax.Array) -> frozenset[Any]:
        return jax.typeof(a).manual_axis_type.varying

    every = frozenset().union(*map(varying, jax.tree.leaves(arrays)))
    return jax.tree.map(lambda a: lax.pcast(a, tuple(every - varying(a)), to="varying") if every else a, arrays)
