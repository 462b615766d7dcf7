"""Pickled lists, dicts and arrays of numbers or text, read without running anything that the file names."""

import io
import pickle
from typing import Any

import numpy as np


def _text(value: Any) -> Any:
    """Python 2 wrote its strings as bytes."""
    return value.decode() if isinstance(value, bytes) else value


class _Type:
    """Stands in for `numpy.dtype`, whose own unpickling trusts the file."""

    def __init__(self, code: str | bytes, *_: Any) -> None:
        self.dtype = np.dtype(_text(code))
        if self.dtype.kind not in "buifSUO":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}, not of numbers or text")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(_text(state[1]))


def _from_buffer(content: bytes, kind: _Type, shape: tuple[int, ...] = (), order: Any = "C") -> np.ndarray:
    return np.frombuffer(content, kind.dtype).reshape(shape, order=order)


class _Array:
    """Stands in for `numpy.ndarray`."""

    def __init__(self, *_: Any) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, is_fortran, content = state
        if kind.dtype.kind != "O":
            self.array = _from_buffer(content, kind, shape, "F" if is_fortran else "C")
        elif all(isinstance(entry, str | bytes) for entry in content):
            self.array = np.array(list(map(_text, content)), str).reshape(shape)
        elif all(isinstance(entry, int | float) for entry in content):
            self.array = np.array(content).reshape(shape)
        else:
            kinds = " and ".join(sorted({type(entry).__name__.strip("_") for entry in content}))
            raise TypeError(f"it holds Python objects of the types {kinds}, and must be all text or all numbers")


def _unwrap(value: Any) -> Any:
    return value.array if isinstance(value, _Array) else value


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {
            ("numpy", "dtype"): _Type,
            ("numpy", "ndarray"): _Array,
            ("numpy", "_reconstruct"): _Array,
            ("numpy", "_frombuffer"): lambda *args: _from_buffer(*args),
            ("numpy", "scalar"): lambda kind, content: _from_buffer(content, kind).item(),
            ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
        }
        if (key := (module.partition(".")[0], name)) not in stand_ins:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and memconv runs no code from a data file")
        return stand_ins[key]


def load_array(content: bytes) -> np.ndarray:
    """A pickled array of Python's strings or numbers, as pandas gives a column."""
    return _Unpickler(io.BytesIO(content), encoding="bytes").load().array


def load_table(content: bytes) -> dict[str, Any]:
    """The dict in a pickle, with text for keys and for the entries of its lists."""
    table = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    return {_text(key): list(map(_text, v)) if isinstance(v, list) else _unwrap(v) for key, v in table.items()}
