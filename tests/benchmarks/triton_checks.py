"""Checks the Triton peer without a GPU. A script, as Triton chooses its interpreter when it is imported."""

import functools
import math
import sys

import jax
import jax_triton
import numpy as np
import torch

from benchmarks import worker
from benchmarks.contenders import triton_kernels, triton_peer
from benchmarks.measure import measure
from benchmarks.work import Conv, cotangent_of
from memconv.memory._targets import compile_for

LAYERS = [
    Conv("similarity", 2, (7, 5), 9, (3, 3), 67),
    Conv("similarity", 1, (4, 4, 4), 2, (2, 1, 3), 5, stride=2, metric="squared_l2"),
    Conv("adder", 2, (8, 8), 3, (3, 3), 64, stride=2),
    Conv("similarity", 1, (40,), 4, (3,), 8, dtype="bfloat16"),
]


def interpreted_call(*arrays, kernel, out_type, grid, zeroed_outputs, backend_options, **constants):
    tile = kernel.configs[-1].kwargs

    def run(*arrays):
        outputs = [torch.zeros(output.shape) for output in out_type]
        kernel.fn[grid(tile)](
            *(torch.from_numpy(np.array(a, order="C")) for a in arrays), *outputs, **constants, **tile
        )
        return [output.numpy() for output in outputs]

    assert zeroed_outputs == tuple(range(len(out_type)))
    return jax.pure_callback(run, out_type, *arrays)


def check_values():
    jax_triton.triton_call = interpreted_call
    for layer in LAYERS:
        program = triton_peer.build(layer)
        program.compile(math.inf)
        measurement = measure(program, layer, worker.reference_samples(layer, math.inf))
        assert measurement.status == "ok", (layer, measurement)
        print(layer, measurement.error)


def check_compiling():
    jax_triton.triton_call = functools.partial(jax_triton.triton_call, compute_capability=90)
    for layer in (Conv("similarity", 8, (32, 32), 64, (3, 3), 64), *LAYERS[1:3]):
        program = triton_peer.build(layer)
        text = compile_for("h100", program.both_passes, program.inputs, cotangent_of(layer)).as_text()
        assert text.count('custom_call_target="triton_kernel_call') == 3, text
        print(layer, "compiled", len(triton_kernels.sums.configs), "tiles of each kernel")


if __name__ == "__main__":
    {"values": check_values, "compiling": check_compiling}[sys.argv[1]]()
