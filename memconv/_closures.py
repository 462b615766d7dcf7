"""A function apart from the stateful objects that it closes over, so that it can be called on copies of them."""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

Rebuild = Callable[[Sequence[Any]], Any]


@functools.lru_cache(1024)
def _global_names(code: types.CodeType) -> list[str]:
    inner = [name for const in code.co_consts if isinstance(const, types.CodeType) for name in _global_names(const)]
    return [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"] + inner


def _function_parts(fn: types.FunctionType) -> tuple[list[Any], Rebuild]:
    cells = {}
    for index, cell in enumerate(fn.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The cell is still empty.
            cells[index] = cell.cell_contents
    named = {name: fn.__globals__[name] for name in _global_names(fn.__code__) if name in fn.__globals__}

    def rebuild(parts: Sequence[Any]) -> Any:
        new_cells, new_named, defaults, keyword_defaults = parts
        # Cells and globals that hold nothing stateful stay the function's own, so that it can still assign to them.
        closure = tuple(
            cell if new_cells.get(index) is cells.get(index) else types.CellType(new_cells[index])
            for index, cell in enumerate(fn.__closure__ or ())
        )
        scope = fn.__globals__ if new_named is named else fn.__globals__ | new_named
        copy = types.FunctionType(fn.__code__, scope, fn.__name__, defaults, closure)
        copy.__kwdefaults__ = keyword_defaults
        return copy

    return [cells, named, fn.__defaults__, fn.__kwdefaults__], rebuild


def _parts(value: Any, home: str | None) -> tuple[Sequence[Any], Rebuild]:
    """What `value` refers to, and a function that makes its like from other such parts."""
    if isinstance(value, types.FunctionType) and (value.__module__ == home or value.__closure__):
        return _function_parts(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords], lambda new: functools.partial(new[0], *new[1], **new[2])
    if inspect.ismethod(value):
        return [value.__func__, value.__self__], lambda new: types.MethodType(*new)
    if type(value) is dict:
        return list(value.values()), lambda new: dict(zip(value, new, strict=True))
    return (value, type(value)) if type(value) in (list, tuple) else ((), tuple)


def opened(fn: Any, is_stateful: Callable[[Any], bool]) -> tuple[list[Any], Rebuild]:
    """The stateful objects that `fn` is or refers to, and a function that rebuilds `fn` around others.

    It looks in closures, defaults, the globals that the code names, partials, methods, lists, tuples and dicts.
    """
    found: list[Any] = []
    seen: dict[int, tuple[Any, Rebuild | None]] = {}

    def visit(value: Any) -> Rebuild | None:
        if id(value) not in seen:
            seen[id(value)] = value, None  # A cycle ends here.
            seen[id(value)] = value, rebuilder(value)
        return seen[id(value)][1]

    def rebuilder(value: Any) -> Rebuild | None:
        if is_stateful(value):
            position = len(found)
            found.append(value)
            return lambda objects: objects[position]
        parts, rebuild = _parts(value, getattr(fn, "__module__", None))
        if not any(inner := [visit(part) for part in parts]):
            return None
        return lambda objects: rebuild([f(objects) if f else part for f, part in zip(inner, parts, strict=True)])

    rebuild = visit(fn)
    seen.clear()
    return found, rebuild or (lambda _: fn)
