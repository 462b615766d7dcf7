"""The arrays that autodiff keeps from the forward pass for the backward pass."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp

from memconv._jaxprs import Graph, Step, Value, nbytes
from memconv._state import Split, as_pytree, is_float, replaced
from memconv.memory._cards import Target
from memconv.memory._report import MemoryReport, memory_report
from memconv.memory._sources import argument_names, layer_name, operation_name, source_line
from memconv.memory._tables import ShownAsTable, format_bytes, grouped_table, make_table
from memconv.memory._targets import compile_for, named_sharding, tracing_for

if TYPE_CHECKING:
    from rich.table import Table

_ROWS_SHOWN = 30


@dataclasses.dataclass(frozen=True)
class Residual:
    """One kept array.

    Attributes:
        shape: that of one device's part, if the array is sharded.
        kind: an "argument" of the function, a "constant" that it closes over, or an "activation" that it computes.
        name: the argument's name, or the operation that made the activation.
        layer: the `jax.named_scope`s around that operation.
        source: the user's line that led to it, as "file:line (function)".
        on_host: whether a policy has offloaded it to the host's memory.
    """

    shape: tuple[int, ...]
    dtype: Any
    kind: Literal["argument", "constant", "activation"]
    name: str = ""
    layer: str = ""
    source: str = ""
    on_host: bool = False

    @property
    def nbytes(self) -> int:
        return nbytes(self)


class SavedResiduals(ShownAsTable, Sequence[Residual]):
    """The `rows` that `saved_residuals` found, largest first. It prints as a table, with XLA's plan below."""

    def __init__(self, rows: Sequence[Residual], make_plan: Callable[[], MemoryReport]) -> None:
        self.rows = tuple(sorted(rows, key=lambda row: -row.nbytes))
        self._make_plan = make_plan

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    @property
    def total_bytes(self) -> int:
        """The bytes of all rows."""
        return sum(row.nbytes for row in self.rows)

    @property
    def activation_bytes(self) -> int:
        """The bytes of all rows but the arguments, which are alive anyway."""
        return sum(row.nbytes for row in self.rows if row.kind != "argument")

    @functools.cached_property
    def plan(self) -> MemoryReport:
        """XLA's plan for the forward and backward pass together, compiled on first use."""
        return self._make_plan()

    def summary(self) -> str:
        """The count and the plan, in two lines."""
        count = f"Kept: {format_bytes(self.total_bytes)}, or {format_bytes(self.activation_bytes)} without arguments."
        try:
            plan = self.plan
        except (RuntimeError, ValueError, ImportError) as error:  # What traces may still not compile here.
            return f"{count}\nXLA's plan is unavailable: {str(error).splitlines()[0]}"
        temporaries, peak = format_bytes(plan.temp_bytes), format_bytes(plan.peak_bytes)
        host = f", {format_bytes(plan.host_temp_bytes)} on the host" if plan.host_temp_bytes else ""
        return f"{count}\nXLA's plan for {plan.target}: {temporaries} of temporaries, {peak} at the peak{host}."

    def table(self, limit: int | None = _ROWS_SHOWN) -> "Table":
        """The `limit` largest rows, or all with None, as a table for the rich library."""
        shown = self.rows[:limit]
        cells = [
            (
                format_bytes(row.nbytes),
                f"{row.dtype}{list(row.shape)}{' on the host' if row.on_host else ''}",
                row.name if row.kind == "activation" else f"{row.kind} {row.name}",
                row.layer,
                Path(row.source).name,
            )
            for row in shown
        ]
        if rest := self.rows[len(shown) :]:
            cells.append((format_bytes(sum(row.nbytes for row in rest)), f"{len(rest)} more", "", "", ""))
        headings = ("size", "array", "from", "layer", "line")
        title = "Kept for the backward pass, before XLA optimises"
        return make_table(headings, cells, title=title, caption=self.summary(), numeric=("size",))

    def by_line(self, limit: int | None = _ROWS_SHOWN) -> "Table":
        """The rows summed for each of the user's lines, the `limit` largest or all with None. Printing shows this."""
        title = "Kept for the backward pass, before XLA optimises"
        return grouped_table(self.rows, _role, limit, title=title, caption=self.summary())

    def __rich__(self) -> "Table":
        return self.by_line()


def _role(row: Residual) -> str:
    return f"{row.kind} on the host" if row.on_host else row.kind


def differentiated(given: Split, count: int, argnums: int | Sequence[int] | None) -> list[bool]:
    """Which arrays of `given`, which is a function and its `count` arguments, get a gradient."""
    numbers = range(count) if argnums is None else argnums if isinstance(argnums, Sequence) else [argnums]
    if not all(isinstance(number, int) and -count <= number < count for number in numbers):
        raise ValueError(f"argnums must be positions among the {count} arguments, got argnums={argnums!r}")
    chosen = {number % count + 1 for number in numbers}
    pairs = zip(given.places(), given.arrays, strict=True)
    owners = [path[0].idx if learnable and is_float(array) else None for (path, learnable), array in pairs]
    flags = [owner == 0 or owner in chosen for owner in owners]
    if not any(flags) or (argnums is not None and not chosen.issubset(owners)):
        raise ValueError(f"an argument to differentiate must hold a floating-point array, got argnums={argnums!r}")
    return flags


def _original(value: Value) -> Value:
    """`value` without the tags and barriers around it, which make no new array."""
    while value.step and value.step.name in ("name", "reduce_precision", "optimization_barrier"):
        value = value.step.inputs[value.step.outputs.index(value)]
    return value


def _maker(value: Value) -> Step | None:
    """The operation that computed `value`, inside a loop or a branch if need be, and before it moved to the host."""
    if not (step := (value := _original(value)).step):
        return None
    index = step.outputs.index(value)
    inner = [step.inputs[index]] if step.name == "device_put" else [body.outputs[index] for body in step.bodies]
    # A branch fills the places of the other branches' residuals by a broadcast.
    return min(filter(None, map(_maker, inner)), key=lambda maker: maker.name == "broadcast_in_dim", default=step)


def _rows(graph: Graph, shardings: dict[Value, Any], names: Sequence[str]) -> list[Residual]:
    arguments = dict(zip(graph.inputs, names, strict=True))
    rows = []
    for value in dict.fromkeys(map(_original, graph.outputs)):
        shape = shardings[value].shard_shape(value.aval.shape) if shardings[value] else value.aval.shape
        row = functools.partial(Residual, shape, value.aval.dtype)
        if value in arguments:
            rows.append(row("argument", arguments[value]))
        elif step := _maker(value):
            on_host = value.aval.memory_space == jax.memory.Space.Host
            rows.append(row("activation", operation_name(step), layer_name(step), source_line(step), on_host))
        elif value.aval.shape:  # A scalar constant is part of the code.
            rows.append(row("constant"))
    return rows


def saved_residuals(
    fn: Callable[..., Any], *args: Any, argnums: int | Sequence[int] | None = None, target: Target | str | None = None
) -> SavedResiduals:
    """Each array that the backward pass of `fn(*args)` keeps, largest first. One that is kept twice counts once.

    It only traces `fn`, so it works on a model too large to run. It counts before XLA fuses and recomputes, so what
    a device needs can be far less, or more: that figure is the result's `plan`, which printing shows as well.
    With sharded arguments both are for each device, and it compiles the forward pass to learn how XLA splits it.

    Args:
        fn: the forward function, such as a loss; not its gradient. If it is an NNX module, its parameters get
            gradients. What it closes over gets none.
        *args: arrays, `jax.ShapeDtypeStruct`s, Flax modules, or pytrees of them. Other values are constants.
        argnums: the arguments that get a gradient; all of them by default. Integers and NNX state never do.
        target: the card to trace and plan for, as in `memory_report`.

    >>> import jax, jax.numpy as jnp
    >>> kept = saved_residuals(lambda x: jnp.sin(x) * x, jax.ShapeDtypeStruct((1024,), jnp.float32))
    >>> sorted(row.name for row in kept), kept.total_bytes, kept.activation_bytes
    (['cos', 'sin', 'x'], 12288, 8192)
    """
    fn = as_pytree(fn)
    given = Split((fn, *args))
    arrays, flags = given.arrays, differentiated(given, len(args), argnums)

    def forward(*arrays: jax.Array) -> tuple[list[jax.Array], Any]:
        def of_differentiated(*chosen: jax.Array) -> list[jax.Array]:
            fn, *args = given.merged(replaced(arrays, flags, chosen))
            return list(filter(is_float, Split(fn(*args)).arrays))

        return jax.vjp(of_differentiated, *itertools.compress(arrays, flags))

    def both_passes(*arrays: jax.Array) -> Any:
        results, pullback = forward(*arrays)
        # XLA must not know the cotangents, or it would simplify the backward pass around them.
        _, cotangents = jax.lax.optimization_barrier((results, [jnp.ones_like(result) for result in results]))
        return results, pullback(cotangents)

    def residuals(*arrays: jax.Array) -> Any:
        return forward(*arrays)[1]  # The pullback is a pytree whose leaves are the residuals.

    meshes = [sharding.mesh for sharding in map(named_sharding, arrays) if sharding]
    is_sharded = any(mesh.size > 1 for mesh in meshes)
    with tracing_for(target, arrays) as placed:
        graph = Graph(jax.make_jaxpr(residuals)(*placed))
    shardings = {value: getattr(value.aval, "sharding", None) for value in graph.outputs}
    if is_sharded and (target or all(isinstance(mesh, jax.sharding.Mesh) for mesh in meshes)):
        # Only XLA knows how it will split the arrays between the arguments and the results.
        compiled = compile_for(target, jax.jit(lambda *a: jax.tree.leaves(residuals(*a))), *arrays, assemble=False)
        shardings.update(zip(graph.outputs, compiled.output_shardings, strict=True))
    shardings = {_original(value): sharding for value, sharding in shardings.items()}
    shardings.update(zip(graph.inputs, map(named_sharding, arrays), strict=True))
    make_plan = functools.partial(memory_report, both_passes, *arrays, target=target)
    return SavedResiduals(_rows(graph, shardings, argument_names(fn, len(args), given)), make_plan)
