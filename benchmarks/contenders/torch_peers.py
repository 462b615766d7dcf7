"""The peers in PyTorch."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from benchmarks.contenders import formulas
from benchmarks.contenders.formulas import Function
from benchmarks.contenders.torch_program import TorchProgram
from benchmarks.work import Conv, Tied, Work

# Eager PyTorch writes every term out, so it takes the rows in pieces: of a cache's size on a CPU.
_TERMS_PER_PIECE = {"cpu": 2**20, "cuda": 2**28}


def _pad(x: torch.Tensor, pads: Sequence[tuple[int, int]]) -> torch.Tensor:
    return functional.pad(x, [0, 0, *itertools.chain(*reversed(pads))])


def _convolve(layer: Conv, x: torch.Tensor, kernel: torch.Tensor) -> torch.Tensor:
    """A 2-D convolution on channels-last memory. PyTorch pads both sides alike; an uneven rest is written out."""
    pads = [_same_pads(size, taps, layer.stride) for size, taps in zip(layer.spatial, layer.window, strict=True)]
    if any(low != high for low, high in pads):
        x = _pad(x, [(0, high - low) for low, high in pads])
    padding = [low for low, _ in pads]
    y = functional.conv2d(x.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1), stride=layer.stride, padding=padding)
    return y.permute(0, 2, 3, 1)


def _same_pads(size: int, taps: int, stride: int) -> tuple[int, int]:
    total = max(taps - 1 - (size - 1) % stride, 0)
    return total // 2, total - total // 2


TORCH = formulas.Library(
    xp=torch,
    pad=_pad,
    cast=lambda x, dtype: x.to(dtype),
    take=lambda free, table: free.index_select(0, table.reshape(-1)).reshape(table.shape),
    take_along=torch.take_along_dim,
    stop_gradient=torch.detach,
    softmax=torch.softmax,
    logsumexp=torch.logsumexp,
    relu=torch.relu,
    convolve=_convolve,
)
_plain_sums = functools.partial(formulas.plain_sums, torch)
_gradients = functools.partial(formulas.gradients, torch)


def _by_hand(sums: Callable[..., Any], gradients: Callable[..., Any]) -> Callable[[Conv], Function]:
    """Layers on an `autograd.Function` that keeps only its arguments."""

    def conv(layer: Conv) -> Function:
        class Contract(torch.autograd.Function):
            @staticmethod
            def forward(context: Any, *arrays: torch.Tensor) -> torch.Tensor:
                context.save_for_backward(*arrays)
                return sums(layer, *arrays)

            @staticmethod
            def backward(context: Any, g: torch.Tensor) -> tuple[torch.Tensor, ...]:
                return formulas.scaled(layer, gradients(layer, g, *context.saved_tensors))

        return formulas.contracted(TORCH, layer, lambda _, *arrays: Contract.apply(*arrays), by_winners=True)

    return conv


def _split(array: torch.Tensor, filters: torch.Tensor) -> Sequence[torch.Tensor]:
    return array.split(max(1, _TERMS_PER_PIECE[array.device.type] // filters.numel()))


def _sums_in_pieces(layer: Conv, rows: torch.Tensor, *filters: torch.Tensor) -> torch.Tensor:
    return torch.cat([_plain_sums(layer, piece, *filters) for piece in _split(rows, filters[0])])


def _gradients_in_pieces(layer: Conv, g: torch.Tensor, rows: torch.Tensor, *filters: torch.Tensor) -> Sequence[Any]:
    d_rows, totals = torch.empty_like(rows), [torch.zeros_like(f) for f in filters]
    for d_piece, g_piece, piece in zip(*(_split(array, filters[0]) for array in (d_rows, g, rows)), strict=True):
        d_piece[:], *d_filters = _gradients(layer, g_piece, piece, *filters)
        for total, d in zip(totals, d_filters, strict=True):
            total += d
    return d_rows, *totals


def _cdist(layer: Conv, rows: torch.Tensor, kernel: torch.Tensor) -> torch.Tensor:
    """`torch.cdist` without its matrix product, which is the expanded square."""
    p = 1 if layer.metric == "l1" else 2
    y = torch.cdist(rows.transpose(0, 1), kernel.transpose(1, 2), p, "donot_use_mm_for_euclid_dist")
    return (y * y if layer.metric == "squared_l2" else y).transpose(0, 1)


def eager(work: Work) -> TorchProgram:
    return TorchProgram(work, formulas.function_of(TORCH, work, _by_hand(_sums_in_pieces, _gradients_in_pieces)))


def compiled(work: Work) -> TorchProgram:
    return TorchProgram(work, formulas.function_of(TORCH, work, _by_hand(_plain_sums, _gradients)), compiled=True)


def compiled_plain(work: Work) -> TorchProgram:
    """The plain formula with autograd's gradients, which may keep an array of all terms."""
    function = formulas.function_of(TORCH, work, lambda layer: formulas.contracted(TORCH, layer, _plain_sums))
    return TorchProgram(work, function, compiled=True, keeps_terms=True)


def cdist(work: Work) -> TorchProgram:
    """For an adder, whose gradients are not those of the distance, `cdist` is the forward pass alone."""

    def conv(layer: Conv) -> Function:
        if layer.op == "adder":
            return _by_hand(_cdist, _gradients_in_pieces)(layer)
        return formulas.contracted(TORCH, layer, _cdist, by_winners=True, takes_root=True)

    # On a GPU, cdist's backward pass writes out every term.
    return TorchProgram(work, formulas.function_of(TORCH, work, conv), keeps_terms=torch.cuda.is_available())


def by_fft(work: Tied) -> TorchProgram:
    return TorchProgram(work, formulas.by_fft(TORCH, work))
