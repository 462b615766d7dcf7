"""Which line and which layer of the user's program made a step."""

import itertools
import sysconfig
from pathlib import Path
from typing import Any

import jax

from memconv._jaxprs import Step

_MEMCONV = Path(__file__).parents[1]
_PYTHON = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_LIBRARIES = (*_PYTHON, Path(jax.__file__).parents[1], _MEMCONV, _MEMCONV.parent / "pallas_kernels")


def _is_users(frame: Any) -> bool:
    path = Path(frame.file_name)
    return path.is_relative_to(_MEMCONV / "models") or not any(map(path.is_relative_to, _LIBRARIES))


def source_line(step: Step) -> str:
    """The innermost line outside installed libraries that led to `step`, as "file:line (function)"."""
    tracebacks: list[Any] = [equation.source_info.traceback for equation in (step.equation, *reversed(step.calls))]
    stacks = [traceback.frames for traceback in tracebacks if traceback]
    # JAX caches traces, so the frames above the start of an inner one may be those of some earlier call.
    current = [itertools.takewhile(lambda frame: "trace_to_jaxpr" not in frame.function_name, s) for s in stacks[:-1]]
    frame = next(filter(_is_users, itertools.chain(*current, *stacks[-1:])), None)
    return f"{frame.file_name}:{frame.line_num} ({frame.function_name})" if frame else ""


def layer_name(step: Step) -> str:
    """The `jax.named_scope`s around `step`, which Linen modules and memconv's layers set, joined by "/"."""
    return "/".join(entry.name for entry in step.name_stack.stack if type(entry).__name__ == "Scope")


def operation_name(step: Step) -> str:
    """The name of `step`'s primitive, or of the function with a derivative of its own that it calls, such as relu."""
    if step.name in ("custom_jvp_call", "custom_vjp_call"):
        return step.equation.params["call_jaxpr"].jaxpr.debug_info.func_name
    return step.name
