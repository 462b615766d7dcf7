"""How many terms a second this CPU computes, forward and backward, when all operands stay in registers."""

import ctypes
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from memconv._contraction.backends.cpu import processor, runtime
from memconv._contraction.backends.cpu.instructions import I64, POINTER, Builder, Values
from memconv._contraction.formula import Formula
from memconv._contraction.simplify import _times_sign

# What one pass adds up, of the input, what it is compared with, and two factors.
Pass = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], Sequence[jax.Array]]

_SUMS, _STEPS, _REPEATS = 10, 10**6, 7

# The passes of each `Conv.kind`: the output, the input's gradient and the parameters'. Where a layer has no weights,
# `w` stands for a factor of 1 that moves an addition to the idle multipliers.
_L1, _SQUARE = (lambda x, t, w, g: [w * jnp.abs(x - t)]), (lambda x, t, w, g: [(x - t) * (x - t)])
_L1_SLOPE, _SQUARE_SLOPE = (lambda x, t, w, g: [_times_sign(x - t, w) * g]), (lambda x, t, w, g: [g * (x - t)])
_PASSES: dict[str, tuple[Pass, ...]] = {
    "l1 similarity": (_L1, _L1_SLOPE, lambda x, t, w, g: [slope := _times_sign(x - t, g), slope * (x - t)]),
    "squared similarity": (
        lambda x, t, w, g: [w * (x - t) * (x - t)],
        lambda x, t, w, g: [w * (x - t) * g],
        lambda x, t, w, g: [slope := g * (x - t), slope * (x - t)],
    ),
    "adder": (_L1, lambda x, t, w, g: [jnp.clip(w * x - t, -1, 1) * g], _SQUARE_SLOPE),
    "squared distance": (_SQUARE, _SQUARE_SLOPE, _SQUARE_SLOPE),
    "l1 distance": (_L1, _L1_SLOPE, _L1_SLOPE),
    "squared minimum": (_SQUARE,),
    "l1 minimum": (_L1,),
}


def _module(name: str, term: Formula, lanes: int) -> ir.Module:
    """With `void name(float *values, int64 steps)`, which adds to `_SUMS` vectors in each step."""
    module = ir.Module()
    module.triple = processor.host().triple
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER, I64]), name)
    b, (values, steps) = Builder(function.append_basic_block()), function.args
    x, t, w, g = (b.read(b.offset(values, np.float32, i * lanes), np.float32, lanes, lanes) for i in range(4))

    def step(_: object, state: Values) -> Values:
        (x, *sums), new = state, Values()
        while len(new) < _SUMS:
            x = b.unknown(x, *(new or sums)[-len(term.results) :])  # Else LLVM would compute one term for all sums.
            for value in b.formula(term, [[x, t, w, g]]):
                new.append(b.combined("sum", sums[len(new)], value, fuse=True))
        return [x, *new]

    for i, total in enumerate(b.loop(0, steps, 1, step, [x] * (1 + _SUMS))):
        b.write(b.offset(values, np.float32, i * lanes), total, lanes)
    b.ret_void()
    return module


def _seconds_per_term(name: str, one_pass: Pass, cores: int) -> float:
    host, term = processor.host(), Formula.of(lambda values: one_pass(*values), [[np.float32] * 4])
    assert host.registers
    lanes = host.registers[0] // 4
    address = runtime.load(host, str(_module(name, term, lanes))).get_function_address(name)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address)

    def timed(seed: int) -> float:
        values, start = np.random.default_rng(seed).random((1 + _SUMS) * lanes, np.float32), time.thread_time()
        function(values.ctypes.data, _STEPS)
        return time.thread_time() - start

    with ThreadPoolExecutor(cores) as pool:
        seconds = statistics.median(pool.map(timed, range(cores * _REPEATS)))
    return seconds / (cores * _STEPS * lanes * _SUMS / len(term.results))


def terms_per_second(cores: int) -> dict[str, float]:
    """For each kind of term, on all cores at once. Empty without AVX-512, AVX2 or NEON."""
    return {
        kind: 1 / sum(_seconds_per_term(f"rate_{i}_{n}", one_pass, cores) for n, one_pass in enumerate(passes))
        for i, (kind, passes) in enumerate(_PASSES.items())
        if processor.host().registers
    }
