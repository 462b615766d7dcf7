"""A peer with hand-written Triton kernels, called from PyTorch."""

import math
from typing import Any

import numpy as np
import torch
import triton

from benchmarks.contenders import formulas, triton_kernels
from benchmarks.contenders.formulas import Function
from benchmarks.contenders.torch_peers import TORCH
from benchmarks.contenders.torch_program import TorchProgram
from benchmarks.work import Conv, Inputs, Work

# Enough programs to fill an H100's multiprocessors several times, where splitting a sum can give them.
_PROGRAMS = 1024


def _grid(rows: int, columns: int, summed: int) -> tuple[Any, int]:
    """A program for each tile and each part of the sum, and the length of such a part."""
    parts = max(1, min(_PROGRAMS // math.ceil(rows * columns / 64**2), summed // 32))
    part = triton.cdiv(summed, parts)
    parts = triton.cdiv(summed, part)
    return lambda meta: (triton.cdiv(columns, meta["COLUMNS"]), triton.cdiv(rows, meta["ROWS"]), parts), part


def _addresses(layer: Conv) -> tuple[np.ndarray, np.ndarray]:
    """Value k of window n lies at `starts[n] + offsets[k]` in the padded input, laid out channels first."""
    geometry = layer.geometry
    padded = (layer.channels, layer.batch, *geometry.padded_shape)
    example, *position = np.indices((layer.batch, *geometry.output_shape))
    *tap, channel = np.indices((*layer.window, layer.channels))
    starts = np.ravel_multi_index((0, example, *(p * layer.stride for p in position)), padded)
    return starts.ravel().astype(np.int32), np.ravel_multi_index((channel, 0, *tap), padded).ravel().astype(np.int32)


def conv(layer: Conv) -> Function:
    tables = [torch.from_numpy(a).to("cuda" if torch.cuda.is_available() else "cpu") for a in _addresses(layer)]
    sizes = {"N": len(tables[0]), "K": len(tables[1]), "F": layer.features}
    constants = sizes | {"TERM": "adder" if layer.op == "adder" else layer.metric}

    def run(kernel: Any, axes: str, arrays: tuple[torch.Tensor, ...], *shapes: Any) -> list[torch.Tensor]:
        grid, part = _grid(*(sizes[axis] for axis in axes))
        outputs = [arrays[0].new_zeros(shape) for shape in shapes]
        kernel[grid](*tables, *(a.contiguous() for a in arrays), *outputs, PART=part, **constants)
        return outputs

    class Contract(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *arrays: torch.Tensor) -> torch.Tensor:
            context.save_for_backward(*arrays)
            return run(triton_kernels.sums, "NFK", arrays, (sizes["N"], sizes["F"]))[0]

        @staticmethod
        def backward(context: Any, g: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
            x, compared, weights = arrays = context.saved_tensors
            (d_x,) = run(triton_kernels.input_gradient, "KNF", (x, compared.T, weights.T, g.T), x.shape)
            d_filters = run(triton_kernels.filter_gradients, "KFN", (*arrays, g), compared.shape, weights.shape)
            return (*formulas.scaled(layer, (d_x, d_filters[0])), None if layer.op == "adder" else d_filters[1])

    pads, shape = layer.geometry.pads, layer.output_shape

    def apply(a: Inputs) -> torch.Tensor:
        x = TORCH.pad(a["x"], pads).moveaxis(-1, 0).float().contiguous()
        names = ("kernel" if layer.op == "adder" else "templates", "kernel")
        y = Contract.apply(x, *(a[name].reshape(-1, layer.features).float() for name in names)).reshape(shape)
        return (-y if layer.op == "adder" else y).to(a["x"].dtype)

    return apply


def build(work: Work) -> TorchProgram:
    return TorchProgram(work, formulas.function_of(TORCH, work, conv))
