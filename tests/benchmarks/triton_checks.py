"""Checks the Triton peer without a GPU. A script, as Triton chooses its interpreter when it is imported."""

import math

from benchmarks import worker
from benchmarks.contenders import triton_kernels, triton_peer
from benchmarks.measure import measure
from benchmarks.work import Conv

LAYERS = [
    Conv("similarity", 2, (7, 5), 9, (3, 3), 67),
    Conv("similarity", 1, (4, 4, 4), 2, (2, 1, 3), 5, stride=2, metric="squared_l2"),
    Conv("adder", 2, (8, 8), 3, (3, 3), 64, stride=2),
    Conv("similarity", 1, (40,), 4, (3,), 8, dtype="bfloat16"),
]

if __name__ == "__main__":
    for kernel in (triton_kernels.sums, triton_kernels.input_gradient, triton_kernels.filter_gradients):
        del kernel.configs[:-1]  # Choosing between several needs a GPU.
    for layer in LAYERS:
        measurement = measure(triton_peer.build(layer), layer, worker.reference_samples(layer, math.inf))
        assert measurement.status == "ok", (layer, measurement)
