"""Distances between windows and filters, and their reductions over positions."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from memconv import _checks, _hints, _names
from memconv._contraction.backend import Backend
from memconv._contraction.metrics import L1, SQUARED_L2
from memconv._reductions import ragged, reductions
from memconv._reductions.distances import Distance
from memconv._reductions.pieces import map_pieces
from memconv._sharding import over_batch
from memconv._window import Ints, Padding, Window

# Each metric's term, and whether a square root follows the sum.
METRICS = {"l1": (L1, False), "l2": (SQUARED_L2, True), "squared_l2": (SQUARED_L2, False)}
REDUCTIONS = (None, "min", "mean", "softmin")


def distance_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    metric: str = "l2",
    per_channel: bool = False,
    reduce: str | None = None,
    temperature: ArrayLike = 1.0,
    lengths: ArrayLike | None = None,
    normalize: bool = False,
    padding: Padding = "VALID",
    strides: Ints = 1,
    kernel_dilation: Ints = 1,
    feature_group_count: int = 1,
    implementation: str = "auto",
) -> jax.Array:
    """The distance between each window of `x` and each filter.

    Differences are taken directly, so the result is exact on data far from zero. The derivative of an L2 distance
    of 0 is 0. A NaN in a valid window reaches the result.

    >>> x, kernel = jnp.array([[0.0], [3.0], [4.0]]), jnp.zeros((2, 1, 1))
    >>> distance_conv(x, kernel).tolist(), distance_conv(x, kernel, reduce="mean").tolist()
    ([[3.0], [5.0]], [4.0])

    Args:
        x: `(*batch, *spatial, C)`, with 1 to 3 spatial axes.
        kernel: `(*window, C // feature_group_count, F)`.
        metric: "l1", "l2" or "squared_l2".
        per_channel: give one distance for each channel of the kernel, instead of one over all of them.
        reduce: "min", "mean" or "softmin" over all positions, without holding the map of distances.
            "softmin" is `Σ d·softmax(−d / temperature)`; "min" sends its gradient to the first best match.
        temperature: a positive scalar. It may be traced, and has a gradient; traced, 0 or less gives the minimum.
        lengths: with `reduce` and one spatial axis, the valid length of each series, of shape `batch`. Each series
            is padded and matched as if it ended there. A length that leaves no window, or that exceeds the series,
            is an error. If it is traced, the first gives +inf with a gradient of 0, and the second is the whole series.
        normalize: z-normalise each window and each filter, per channel, by the population deviation. A constant
            one becomes zeros.
        padding, strides, kernel_dilation, feature_group_count, implementation: as in `similarity_conv`.

    Returns:
        `(*batch, *positions, F)`, or `(*batch, *positions, C // feature_group_count, F)` per channel. With `reduce`,
        the positions are left out.
    """
    return _match(**locals())[0]


def best_match(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    metric: str = "l2",
    per_channel: bool = False,
    reduce: str | None = "min",
    temperature: ArrayLike = 1.0,
    lengths: ArrayLike | None = None,
    normalize: bool = False,
    padding: Padding = "VALID",
    strides: Ints = 1,
    kernel_dilation: Ints = 1,
    feature_group_count: int = 1,
    implementation: str = "auto",
) -> tuple[jax.Array, jax.Array]:
    """The least distance of each filter, as `distance_conv(..., reduce="min")` gives it, and where it lies.

    The arguments are `distance_conv`'s, so one set of options serves both. `reduce` must be "min" or None.

    >>> distance, position = best_match(jnp.array([[9.0], [1.0], [2.0]]), jnp.array([[[1.0]], [[3.0]]]))
    >>> distance.tolist(), position.tolist()
    ([1.0], [1])

    Returns:
        The distances, and int32 positions of the same shape that count output positions in row-major order. Of equal
        matches the first wins, and a window with a NaN wins over all others. A series whose traced length leaves no
        window has the position −1.
    """
    _checks.one_of("reduce", reduce, ("min", None))
    reduce = "min"
    distance, position = _match(**locals())
    return distance, position


def _match(
    x: Any,
    kernel: Any,
    *,
    metric: str,
    per_channel: bool,
    reduce: str | None,
    temperature: Any,
    lengths: Any,
    normalize: bool,
    implementation: str,
    **geometry: Any,
) -> tuple[jax.Array, ...]:
    _checks.one_of("metric", metric, METRICS)
    _checks.one_of("reduce", reduce, REDUCTIONS)
    dtype, (x, kernel) = _checks.floating(x=x, kernel=kernel)
    window = Window.of(x.shape, kernel.shape, **geometry)
    padding = geometry["padding"] if isinstance(geometry["padding"], str) else 0
    if lengths is not None:
        if reduce is None:
            raise ValueError("lengths needs a reduction over positions, got reduce=None")
        lengths = ragged.checked_lengths(lengths, window, padding, x.shape[: window.batch_rank(x)])
    temperature = _checked_temperature(temperature)
    backend = Backend.of(implementation, dtype)
    distance = Distance(*METRICS[metric], _checks.flag("normalize", normalize), backend, _hints.is_likely_target())
    layer = _Layer(distance, window, padding, _checks.flag("per_channel", per_channel), reduce, dtype)
    with jax.named_scope("distance_conv"):
        y, *rest = _run(layer, x, lengths, kernel, temperature if reduce == "softmin" else None)
        return checkpoint_name(y, _names.LAYER_OUTPUT), *rest


def _checked_temperature(temperature: Any) -> jax.Array:
    array, known = _checks.real_array("temperature", temperature), _checks.known_value(temperature)
    if array.shape or (known is not None and not known > 0):
        raise ValueError(f"temperature must be a positive scalar, got temperature={temperature!r}")
    return array


@dataclasses.dataclass(frozen=True)
class _Layer:
    distance: Distance
    window: Window
    padding: Padding
    per_channel: bool
    reduce: str | None
    dtype: jnp.dtype


@functools.partial(jax.jit, static_argnums=0)
def _run(
    layer: _Layer, x: jax.Array, lengths: jax.Array | None, kernel: jax.Array, temperature: jax.Array | None
) -> tuple[jax.Array, ...]:
    compute = _per_channel if layer.per_channel else _joint
    return over_batch(
        functools.partial(compute, layer), layer.window.batch_rank(x), [x, lengths], [kernel, temperature]
    )


def _per_channel(
    layer: _Layer, x: jax.Array, lengths: jax.Array | None, kernel: jax.Array, temperature: jax.Array | None
) -> tuple[jax.Array, ...]:
    """A joint distance in which every channel is a group, with its own filters."""
    *shape, channels, features = kernel.shape
    groups = layer.window.groups
    kernel = kernel.reshape(*shape, channels, groups, features // groups).swapaxes(-3, -2).reshape(*shape, 1, -1)
    kernel = lax.optimization_barrier(kernel)  # XLA can take minutes to fuse this reordering with a normalisation.
    layer = dataclasses.replace(layer, window=dataclasses.replace(layer.window, groups=x.shape[-1]))
    return tuple(
        lax.collapse(a.reshape(*a.shape[:-1], groups, channels, features // groups).swapaxes(-3, -2), a.ndim)
        for a in _joint(layer, x, lengths, kernel, temperature)
    )


def _joint(
    layer: _Layer, x: jax.Array, lengths: jax.Array | None, kernel: jax.Array, temperature: Any
) -> tuple[jax.Array, ...]:
    distance, window, filters = layer.distance, layer.window, layer.distance.filters(kernel)

    if layer.reduce is None:
        return (_unreduced(layer, x, filters),)

    if lengths is None:
        x, counts = window.pad(x), jnp.full_like(x, window.output_shape[0], jnp.int32, x.shape[:1])
    else:
        x, counts = ragged.padded_alone(x, lengths, window, layer.padding)
    window = window.after_padding()
    match layer.reduce:
        case "min":
            y, position = reductions.best(distance, window, x, filters, counts)
            return y.astype(layer.dtype), position
        case "mean":
            y = reductions.mean(distance, window, x, filters, counts)
        case _:
            y = reductions.softmin(distance, window, x, filters, counts, temperature)
    return (y.astype(layer.dtype),)


def _unreduced(layer: _Layer, x: jax.Array, filters: jax.Array) -> jax.Array:
    distance, window = layer.distance, layer.window
    if not distance.needs_pieces(filters):
        return distance(window, x, filters, layer.dtype)

    def piece(part: Window, x: jax.Array, _: jax.Array) -> jax.Array:
        return distance.finish(distance.grouped_sums(part, x, filters, read_once=True)).astype(layer.dtype)

    counts, positions = jnp.zeros_like(x, jnp.int32, x.shape[:1]), distance.piece_positions(window, filters)
    pieces = map_pieces(piece, window.after_padding(), window.pad(x), counts, positions, round_up=False)
    y = lax.collapse(pieces, 1, 3)[:, : math.prod(window.output_shape)]
    y = y.reshape(len(x), *window.output_shape, filters.shape[-1])
    if distance.normalize:
        return y
    return _with_derivative_of(y, distance(window, *lax.stop_gradient((x, filters)), layer.dtype))


@jax.custom_jvp
def _with_derivative_of(slow: jax.Array, same: jax.Array) -> jax.Array:
    """The same values, computed in a faster way. Only the derivative of `slow` is ever run."""
    return same


_with_derivative_of.defjvps(lambda change, *_: change, None)
