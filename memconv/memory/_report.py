"""XLA's memory plan for a function."""

import contextlib
import dataclasses
import functools
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax

from memconv._state import Split, as_pytree
from memconv.memory._buffers import Buffer, Buffers
from memconv.memory._cards import TARGETS, Target
from memconv.memory._sources import argument_names
from memconv.memory._tables import ShownAsTable, format_bytes, grouped_table, make_table
from memconv.memory._targets import compile_for

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import RenderableType
    from rich.table import Table

_LINES_SHOWN = 12
_FRAME_LIMIT = "jax_traceback_in_locations_limit"
_ALLOCATOR_SHARE = 0.75  # Of a GPU's memory, unless XLA_CLIENT_MEM_FRACTION says otherwise.


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryReport(ShownAsTable):
    """The bytes that one call of a compiled program needs on each device.

    Attributes:
        target: the card, or this machine's platform.
        argument_bytes: the inputs.
        output_bytes: the results.
        temp_bytes: the scratch space for everything between them, kept activations included.
        alias_bytes: results written over donated inputs, which both figures above count.
        host_temp_bytes: scratch space in the host's memory, which is what offloading uses.
        code_bytes: the program and its constants, or None where the platform does not say.
    """

    target: str
    argument_bytes: int
    output_bytes: int
    temp_bytes: int
    alias_bytes: int
    host_temp_bytes: int = 0
    code_bytes: int | None = None
    _buffers: ClassVar[Buffers | None] = None  # `memory_report` gives each report its own.

    @property
    def peak_bytes(self) -> int:
        """Arguments + outputs + temporaries − aliases. XLA's own peak leaves out the temporaries on a CPU."""
        return self.argument_bytes + self.output_bytes + self.temp_bytes - self.alias_bytes

    @classmethod
    def from_compiled(cls, compiled: jax.stages.Compiled, target: str | None = None) -> Self:
        """The plan of a program that is already compiled, for `target` or for this machine."""
        target = target or jax.default_backend()
        plan = compiled.memory_analysis()
        if plan is None:
            raise RuntimeError(f"XLA's memory plan is unavailable on {target}; try target='h100'")
        return cls(
            target=target,
            argument_bytes=plan.argument_size_in_bytes,
            output_bytes=plan.output_size_in_bytes,
            temp_bytes=plan.temp_size_in_bytes,
            alias_bytes=plan.alias_size_in_bytes,
            host_temp_bytes=plan.host_temp_size_in_bytes,
            code_bytes=plan.generated_code_size_in_bytes or None,
        )

    @functools.cached_property
    def at_peak(self) -> tuple[Buffer, ...]:
        """A row for each buffer that is alive at the peak, largest first. The rest of the peak is gaps between them."""
        return tuple(self._known_buffers().at_peak())

    def _known_buffers(self) -> Buffers:
        if self._buffers is None:
            raise RuntimeError("the buffers of a program that was already compiled are unavailable: use memory_report")
        return self._buffers

    @property
    def capacity_bytes(self) -> int | None:
        """The memory of the target card, or what JAX may take of this machine's. None for a CPU."""
        if self.target.lower() in TARGETS:
            return TARGETS[self.target.lower()].memory_gib << 30
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")

    def _verdict(self) -> str:
        if (capacity := self.capacity_bytes) is None:
            return ""
        room = f"the {format_bytes(capacity)} of {self.target}"
        if self.peak_bytes > capacity:
            return f"It does not fit in {room}."
        if self.target.lower() in TARGETS and self.peak_bytes > _ALLOCATOR_SHARE * capacity:
            return f"It fits in {room}, if XLA_CLIENT_MEM_FRACTION lets JAX take more than {_ALLOCATOR_SHARE:.0%}."
        return f"It fits in {room}."

    def by_line(self, limit: int | None = _LINES_SHOWN) -> "Table":
        """`at_peak` summed for each of the user's lines, the `limit` largest or all with None, as a table for rich."""
        share = min(sum(row.nbytes for row in self.at_peak) / max(self.peak_bytes, 1), 1)
        caption = f"These hold {share:.0%} of the peak; the rest is gaps between buffers."
        return grouped_table(self.at_peak, _role, limit, title="Alive at the peak", caption=caption)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """A matplotlib figure of the memory in use over the program's steps. It is saved to `path` if that is given."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter

        usage, figure = self._known_buffers().over_time(), Figure(figsize=(8, 4), layout="constrained")
        axes, count = figure.subplots(), len(usage["forward"])
        colours = ["0.6", "0.8", "tab:blue", "tab:green", "tab:orange"]
        axes.stackplot(range(count), *usage.values(), labels=list(usage), colors=colours, step="post")
        axes.axhline(self.peak_bytes, color="black", linestyle="--", linewidth=1, label="planned peak")
        axes.set(xlabel="XLA's operations in order; a loop's appear once", xlim=(0, max(count - 1, 1)))
        axes.set_title(f"Memory over the step on {self.target}: {format_bytes(self.peak_bytes)} at the peak")
        axes.yaxis.set_major_formatter(EngFormatter("B"))
        figure.legend(loc="outside lower center", ncols=6, frameon=False, fontsize="small")
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure

    def __rich__(self) -> "RenderableType":
        from rich.console import Group

        figures = {
            "arguments": self.argument_bytes,
            "outputs": self.output_bytes,
            "temporaries": self.temp_bytes,
            "outputs that reuse arguments": self.alias_bytes,
            "peak": self.peak_bytes,
            "program code": self.code_bytes,
        }
        if self.host_temp_bytes:
            figures["temporaries on the host"] = self.host_temp_bytes
        rows = [(name, format_bytes(count)) for name, count in figures.items()]
        totals = make_table(("memory", "size"), rows, title=f"XLA's plan for {self.target}", numeric=("size",))
        return Group(totals, self._verdict(), *([self.by_line()] if self._buffers else []))


def _role(row: Buffer) -> str:
    return row.kind if row.kind != "temporary" else "recomputed" if row.recomputed else row.phase


@contextlib.contextmanager
def _whole_tracebacks() -> Iterator[None]:
    """JAX gives XLA ten frames of each operation's stack, which can all lie in libraries."""
    before = jax.config.values[_FRAME_LIMIT]
    jax.config.update(_FRAME_LIMIT, -1)
    try:
        yield
    finally:
        jax.config.update(_FRAME_LIMIT, before)


def memory_report(fn: Callable[..., Any], *args: Any, target: Target | str | None = None) -> MemoryReport:
    """XLA's memory plan for `fn(*args)`. It compiles `fn`, and allocates and runs nothing.

    Args:
        fn: any function or NNX module that JAX can trace. For a training step's memory, pass the step or
            `jax.grad(loss)`. A jitted function keeps its donated and static arguments.
        *args: arrays, `jax.ShapeDtypeStruct`s, Flax modules, or pytrees of them. Other values are constants.
            With sharded arguments, the figures are for each device.
        target: a card, such as "h100", to compile for without having one, which needs the `target` extra.
            None compiles for this machine.

    >>> import jax, jax.numpy as jnp
    >>> report = memory_report(jnp.square, jax.ShapeDtypeStruct((1024,), jnp.float32))
    >>> report.argument_bytes, report.output_bytes, report.peak_bytes
    (4096, 4096, 8192)
    """
    names = argument_names(as_pytree(fn), len(args), Split((as_pytree(fn), *args)))
    with tempfile.TemporaryDirectory() as folder, _whole_tracebacks():
        # The pattern matches no kernel, and is new each time: a hit in JAX's cache on disk would write no dump.
        options: dict[str, Any] = {"xla_dump_to": folder, "xla_dump_emitter_re": uuid.uuid4().hex}
        compiled = compile_for(target, fn, *args, assemble=False, **options)
        buffers = Buffers.read(Path(folder), {f"arrays[{index}]": name for index, name in enumerate(names)})
    report = MemoryReport.from_compiled(compiled, target)
    object.__setattr__(report, "_buffers", buffers)
    return report
