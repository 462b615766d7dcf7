"""Triton kernels for similarity and adder layers, with no copy of the windows.

Each program holds a tile of sums in registers, and adds one outer difference to it in each step. There are N windows
of K values and F filters. `TERM` is "l1", "squared_l2" or "adder"; the third axis of the grid takes `PART` steps of
the sum. Tiles past an edge read the last row or column again, and are not stored.
"""

# Triton reads annotations as part of a kernel, and pointers have none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


def _tuned(*outputs):  # noqa: ANN002
    tiles = ((64, 64, 2), (128, 64, 4), (64, 64, 4))
    configs = [triton.Config({"ROWS": rows, "COLUMNS": columns}, num_warps=warps) for rows, columns, warps in tiles]
    return triton.autotune(configs, key=["N", "K", "F"], reset_to_zero=outputs)


@triton.jit
def _tile(axis: tl.constexpr, length: tl.constexpr, size: tl.constexpr):
    """This program's indices along one axis of its tile, held within `size`, and which of them lie within it."""
    index = tl.program_id(axis) * length + tl.arange(0, length)
    return (index if size % length == 0 else tl.minimum(index, size - 1)), index < size


@triton.jit
def _add(pointers, values, mask, is_whole_sum: tl.constexpr):
    if is_whole_sum:
        tl.store(pointers, values, mask)
    else:
        tl.atomic_add(pointers, values, mask, sem="relaxed")


@_tuned("y")
@triton.jit
def sums(
    starts, offsets, x, compared, weights, y,
    N: tl.constexpr, K: tl.constexpr, F: tl.constexpr, TERM: tl.constexpr,
    PART: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    n, n_inside = _tile(1, ROWS, N)
    f, f_inside = _tile(0, COLUMNS, F)
    windows = x + tl.load(starts + n)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    first = tl.program_id(2) * PART
    for k in tl.range(first, tl.minimum(first + PART, K), loop_unroll_factor=2):
        d = tl.load(windows + tl.load(offsets + k))[:, None] - tl.load(compared + k * F + f)[None, :]
        if TERM == "adder":
            total += tl.abs(d)
        else:
            total += tl.load(weights + k * F + f)[None, :] * (tl.abs(d) if TERM == "l1" else d * d)
    _add(y + n[:, None] * F + f[None, :], total, n_inside[:, None] & f_inside[None, :], PART >= K)


@_tuned("d_x")
@triton.jit
def input_gradient(
    starts, offsets, x, compared_t, weights_t, g_t, d_x,
    N: tl.constexpr, K: tl.constexpr, F: tl.constexpr, TERM: tl.constexpr,
    PART: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    k, k_inside = _tile(1, ROWS, K)
    n, n_inside = _tile(0, COLUMNS, N)
    places = tl.load(offsets + k)[:, None] + tl.load(starts + n)[None, :]
    values = tl.load(x + places)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    first = tl.program_id(2) * PART
    for f in tl.range(first, tl.minimum(first + PART, F), loop_unroll_factor=2):
        t, g = tl.load(compared_t + f * K + k)[:, None], tl.load(g_t + f * N + n)[None, :]
        if TERM == "adder":
            total += g * tl.clamp(values - t, -1.0, 1.0)
        elif TERM == "l1":
            total += tl.load(weights_t + f * K + k)[:, None] * tl.where(values >= t, g, -g)
        else:
            total += 2 * tl.load(weights_t + f * K + k)[:, None] * g * (values - t)
    _add(d_x + places, total, k_inside[:, None] & n_inside[None, :], False)


@_tuned("d_compared", "d_weights")
@triton.jit
def filter_gradients(
    starts, offsets, x, compared, weights, g, d_compared, d_weights,
    N: tl.constexpr, K: tl.constexpr, F: tl.constexpr, TERM: tl.constexpr,
    PART: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    k, k_inside = _tile(1, ROWS, K)
    f, f_inside = _tile(0, COLUMNS, F)
    places, inside = k[:, None] * F + f[None, :], k_inside[:, None] & f_inside[None, :]
    taps, t = x + tl.load(offsets + k), tl.load(compared + places)
    slopes, terms = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    first = tl.program_id(2) * PART
    for n in tl.range(first, tl.minimum(first + PART, N)):
        d, g_row = tl.load(taps + tl.load(starts + n))[:, None] - t, tl.load(g + n * F + f)[None, :]
        slope = tl.where(d >= 0, g_row, -g_row) if TERM == "l1" else g_row * d
        slopes += slope
        terms += slope * d
    if TERM != "adder":
        slopes *= tl.load(weights + places) * (1 if TERM == "l1" else 2)
        _add(d_weights + places, terms, inside, PART >= N)
    _add(d_compared + places, -slopes, inside, PART >= N)
