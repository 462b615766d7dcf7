"""XLA's memory plan for a function."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import jax

from memconv.memory._tables import ShownAsTable, format_bytes, make_table
from memconv.memory._targets import compile_for

if TYPE_CHECKING:
    from rich.table import Table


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

    def __rich__(self) -> "Table":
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
        return make_table(("memory", "size"), rows, title=f"XLA's plan for {self.target}", numeric=("size",))


def memory_report(fn: Callable[..., Any], *args: Any, target: str | None = None) -> MemoryReport:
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
    return MemoryReport.from_compiled(compile_for(target, fn, *args, assemble=False), target)
