"""Which line and which layer of the user's program made a step."""

import inspect
from collections.abc import Callable
from typing import Any

import jax

from memconv._jaxprs import CUSTOM_RULES, Step, is_users
from memconv._state import Split


def source_line(step: Step) -> str:
    """The innermost line outside installed libraries that led to `step`, as "file:line (function)"."""
    frames = step.traceback.frames if step.traceback else ()
    frame = next((frame for frame in frames if is_users(frame.file_name)), None)
    return f"{frame.file_name}:{frame.line_num} ({frame.function_name})" if frame else ""


def layer_name(step: Step) -> str:
    """The `jax.named_scope`s around `step`, which Linen modules and memconv's layers set, joined by "/"."""
    return "/".join(entry.name for entry in step.name_stack.stack if type(entry).__name__ == "Scope")


def operation_name(step: Step) -> str:
    """The name of `step`'s primitive, or of the function with a derivative of its own that it calls, such as relu."""
    if step.name in CUSTOM_RULES:
        return step.equation.params["call_jaxpr"].jaxpr.debug_info.func_name
    return step.name


def argument_names(fn: Callable[..., Any], count: int, given: Split) -> list[str]:
    """A name such as "params['w']" for each array of `given`, which is `fn` and its `count` arguments."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        parameters = []
    names = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
    names = ["fn", *names, *(f"args[{index}]" for index in range(len(names), count))]
    return [names[path[0].idx] + jax.tree_util.keystr(path[1:]) for path, _ in given.places()]
