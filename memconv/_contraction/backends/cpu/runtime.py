"""Runs kernels as an XLA custom call, on XLA's own threads.

A program names a kernel by a hash of its description, so a cached program never holds an address. The first run of a
kernel calls back into Python to compile it; later runs take no lock.
"""

import atexit
import ctypes
import functools
import threading
import traceback
from collections.abc import Sequence

import jax
import llvmlite.binding as llvm
import numpy as np

from memconv._contraction.backends.cpu import handler
from memconv._contraction.backends.cpu.loops import Kernel
from memconv._contraction.backends.cpu.processor import Processor, host

TARGET = "memconv_loops"

_lock = threading.Lock()
_kernels: dict[int, Kernel] = {}


def call(kernel: Kernel, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """The results of all of the kernel's tasks."""
    _kernels[key := kernel.key] = kernel
    with _lock:
        _finder_slot().value = ctypes.cast(_find, ctypes.c_void_p).value
    zeros = [0] * len(arrays) + [a.size * a.dtype.itemsize * kernel.plan.scatters for a in kernel.results]
    launch = np.array([key, kernel.plan.tasks, *zeros], np.int64)
    return jax.ffi.ffi_call(TARGET, kernel.results)(*arrays, launch=launch)


@functools.cache
def _engine(processor: Processor) -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), processor.target_machine())


def load(processor: Processor, source: str) -> llvm.ExecutionEngine:
    engine, module = _engine(processor), llvm.parse_assembly(source)
    module.verify()
    engine.add_module(module)
    engine.finalize_object()
    return engine


@functools.cache
def _compiled(key: int) -> int:
    kernel, name = _kernels[key], f"memconv_{key % 2**64:x}"
    return load(kernel.processor, str(kernel.module(name))).get_function_address(name)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)
def _find(key: int) -> int:
    try:
        with _lock:
            return _compiled(key)
    except BaseException:  # It cannot pass through XLA, and ctypes would return a stray address.
        traceback.print_exc()
        return 0


@functools.cache
def _finder_slot() -> ctypes.c_void_p:
    """Registers the handler, and returns where it looks for `_find`."""
    engine = load(host(), handler.SOURCE)
    function = ctypes.CFUNCTYPE(None)(engine.get_function_address("memconv_handler"))
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(function))
    slot = ctypes.c_void_p.from_address(engine.get_global_value_address("memconv_finder"))

    @atexit.register
    def stop_compiling() -> None:
        """Work that nobody waited for must not call into an interpreter that is ending."""
        with _lock:
            slot.value = None

    return slot
