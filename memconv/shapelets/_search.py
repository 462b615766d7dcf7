"""Every shapelet's least distance to every series, its place and the count of matches, from one fused pass."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from memconv._contraction.backend import Backend
from memconv._contraction.convolve import Convolution
from memconv._contraction.folding import fold_positions
from memconv._contraction.sums import Fold, Operands, State
from memconv._window import Window
from memconv.shapelets._bank import Bank
from memconv.shapelets._drawing import PER_KIND
from memconv.shapelets._progress import Advance
from memconv.shapelets._series import Series
from memconv.shapelets._windows import Kinds, compared

FEATURES = ("distance", "place", "count")
# Entries of the windows that are written at a time, and the same for series that four such blocks can hold.
_BLOCK, _SMALL_BLOCK = 2**19, 2**15
_FEWEST_STEPS = 32
# Compiling a program takes about as long as searching this many steps.
_COMPILING = 2**16
# The shapelets that a call takes, if few are of one kind.
_NARROW = 8
# A window is left out if more than this share of it is missing, by moving it far from any shapelet.
_MOST_MISSING, _FAR = 1 / 3, 1e18


def _in_thresholds(x: jax.Array, scaled: jax.Array, gain: jax.Array) -> jax.Array:
    """A squared difference, in the unit that puts a shapelet's threshold at 1: two multiply-adds."""
    return jnp.square(x * gain - scaled)


def _joined(second: jax.Array, a: State, b: State) -> State:
    return jnp.where(second, b[0], a[0]), jnp.where(second, b[1], a[1]), a[2] + b[2]


# The least result, its first position, and how many results are below 1. None is NaN.
_LEAST_AND_COUNT = Fold(
    (jnp.inf, 0, 0),
    lambda d, p: (d, p, (d < 1).astype(jnp.int32)),
    lambda _, a, b: _joined((b[0] < a[0]) | ((b[0] == a[0]) & (b[1] < a[1])), a, b),
    lambda _, a, b: _joined(b[0] < a[0], a, b),
)


class _Block(NamedTuple):
    """Some of a `Series`, as `(series, channels, steps)`. Rows that fill the block have a length of 0."""

    values: Any
    gaps: Any
    levels: Any
    noise: Any
    lengths: Any


class Matches(NamedTuple):
    """Of the series `rows`: `(rows, shapelets, FEATURES)`, and the step at which each best match begins."""

    rows: np.ndarray
    features: np.ndarray
    starts: np.ndarray


def _taps(x: jax.Array, kind: Kinds) -> jax.Array:
    """`(series, channels, taps, steps)`: `x` as each tap sees it. Past its end, it keeps its last value."""
    steps, starts = x.shape[-1], lax.iota(jnp.int32, kind.used.shape[-1]) * kind.dilation
    x = jnp.concatenate([x, jnp.broadcast_to(x[..., -1:], x.shape)], -1)
    of_row = jax.vmap(lambda row, start: lax.dynamic_slice_in_dim(row, start, steps), (None, 0))
    # With starts for each row, XLA gathers in the result's order and needs no transpose.
    return jax.vmap(jax.vmap(of_row))(x, jnp.broadcast_to(starts, (*x.shape[:2], len(starts))))


@jax.jit
def _match(block: _Block, kind: Kinds, values: jax.Array, thresholds: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`Matches` for shapelets of one kind. Their windows are written out, and the distances never are."""
    x = block.values[:, kind.channels]
    x = jnp.where(kind.differenced, jnp.concatenate([x[..., 1:], x[..., -1:]], -1) - x, x)
    with jax.numpy_rank_promotion("allow"):
        taps = compared(_taps(x, kind), kind, block.levels[:, kind.channels], block.noise[:, kind.channels])
    positions = searched = kind.positions(block.lengths)

    if block.gaps is not None:
        missing = jnp.where(_taps(block.gaps[:, kind.channels], kind), kind.used[..., None], 0).sum((1, 2))
        inside = lax.broadcasted_iota(jnp.int32, missing.shape, 1) < positions[:, None]
        whole = inside & (missing <= _MOST_MISSING * kind.used.sum())
        whole = jnp.where(whole.any(1, keepdims=True), whole, inside)
        taps, searched = jnp.where(whole[:, None, None], taps, _FAR), whole.sum(1, jnp.int32)

    # With its taps along an axis of their own, a window is a column of an image.
    windows = lax.collapse(taps, 1, 3)[..., None]
    filters = lax.collapse(values, 1).T[:, None, None]
    gains = jnp.broadcast_to(1 / thresholds, filters.shape)
    operands = Operands((windows,), (filters * gains, gains))
    backend = Backend.of("auto", x.dtype)
    layer = Convolution(_in_thresholds, Window.of(windows.shape, filters.shape, padding="VALID"), backend, x.dtype)
    valid = jnp.where(block.lengths > 0, positions, 0)
    least, start, count = fold_positions(_LEAST_AND_COUNT, layer.job(operands), operands, valid, 0, backend)
    positions, searched = (a[:, None].astype(x.dtype) for a in (positions, searched))
    place, count = (start.astype(x.dtype) + 0.5) / positions, count.astype(x.dtype) * (positions / searched)
    return jnp.stack([jnp.sqrt(least) * thresholds[None], place, count], -1), start


def _steps(lengths: np.ndarray) -> int:
    """For a block that begins with the longest of `lengths`: a power of 2, unless less repays a program of its own."""
    longest = int(lengths.max())
    power = max(1 << (longest - 1).bit_length(), _FEWEST_STEPS)
    close = longest + -longest % (power // 8)
    return close if (power - close) * np.count_nonzero(lengths > power // 2) > _COMPILING else power


def _blocks(series: Series, entries: int) -> Iterator[tuple[np.ndarray, _Block]]:
    """The longest series first. A block's shape follows from its steps, of which there are few, like programs."""
    order, entries = np.argsort(-series.lengths, kind="stable"), max(entries, len(series.values))
    steps = _steps(series.lengths)
    room = _SMALL_BLOCK if len(series) * steps * entries <= 4 * _SMALL_BLOCK else _BLOCK
    while len(order):
        if _FEWEST_STEPS < steps >= 2 * series.lengths[order[0]]:
            steps = min(steps, _steps(series.lengths[order]))
        size = max(room // (steps * entries), 1)
        rows, order = order[:size], order[size:]
        filled = np.resize(rows, size)
        index = series.index(filled[:, None], np.arange(steps))
        values, gaps = (a if a is None else a[:, index].swapaxes(0, 1) for a in (series.values, series.gaps))
        lengths = series.lengths[filled] * (np.arange(size) < len(rows))
        yield rows, jax.device_put(_Block(values, gaps, series.levels[filled], series.noise[filled], lengths))


def _calls(bank: Bank) -> list[np.ndarray]:
    """The shapelets of each call, which are of one kind."""
    kinds = [np.flatnonzero(bank.kind == kind) for kind in np.unique(bank.kind)]
    width = PER_KIND if len(bank) > 2 * _NARROW * len(kinds) else _NARROW
    return [np.resize(same[start : start + width], width) for same in kinds for start in range(0, len(same), width)]


def search(bank: Bank, series: Series, advance: Advance) -> Iterator[Matches]:
    """The matches of a block of series at a time. `advance` is told each further share of the work that is done."""
    calls = _calls(bank)
    arguments = jax.device_put([(bank.kinds.at(bank.kind[i[0]]), bank.values[i], bank.thresholds[i]) for i in calls])
    columns = np.unique(np.concatenate(calls), return_index=True)[1]
    for rows, block in _blocks(series, bank.values[0].size):
        results = jax.device_get([_match(block, *one) for one in arguments])
        parts = ([a[: len(rows)] for a in part] for part in zip(*results, strict=True))
        yield Matches(rows, *(np.concatenate(part, 1).take(columns, 1) for part in parts))
        advance(series.lengths[rows].sum() / series.lengths.sum())


def gathered(bank: Bank, series: Series, advance: Advance) -> Matches:
    """The matches of all the series, in their order."""
    shape = len(series), len(bank)
    whole = Matches(np.arange(len(series)), np.empty((*shape, len(FEATURES)), np.float32), np.empty(shape, np.int32))
    for rows, features, starts in search(bank, series, advance):
        whole.features[rows], whole.starts[rows] = features, starts
    return whole
