"""Distances between windows and filters, and their reductions over positions."""

from typing import Any, Literal

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from memconv import _checks, _names
from memconv._contraction.backend import Backend, Implementation
from memconv._contraction.metrics import l1, squared_l2
from memconv._reductions import ragged
from memconv._reductions.distances import Distance
from memconv._reductions.matching import Matching, match
from memconv._reductions.search import Search
from memconv._window import Ints, Padding, Window, positive_integer

Metric = Literal["l1", "l2", "squared_l2"]
Reduce = Literal["min", "mean", "softmin"] | None

# Each metric's term, and whether a square root follows the sum.
METRICS = {"l1": (l1, False), "l2": (squared_l2, True), "squared_l2": (squared_l2, False)}
REDUCTIONS = (None, "min", "mean", "softmin")


def distance_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    metric: Metric = "l2",
    per_channel: bool = False,
    reduce: Reduce = None,
    temperature: ArrayLike = 1.0,
    lengths: ArrayLike | None = None,
    normalize: bool = False,
    padding: Padding = "VALID",
    strides: Ints = 1,
    kernel_dilation: Ints = 1,
    feature_group_count: int = 1,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The distance between each window of `x` and each filter.

    Differences are taken directly, so the result is exact on data far from zero. The derivative of an L2 distance
    of 0 is 0. A NaN in a valid window reaches the result.

    >>> import jax.numpy as jnp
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
    k: int | None = None,
    exclusion: Ints = None,
    skip_gaps: bool = False,
    metric: Metric = "l2",
    per_channel: bool = False,
    reduce: Reduce = "min",
    temperature: ArrayLike = 1.0,
    lengths: ArrayLike | None = None,
    normalize: bool = False,
    padding: Padding = "VALID",
    strides: Ints = 1,
    kernel_dilation: Ints = 1,
    feature_group_count: int = 1,
    implementation: Implementation = "auto",
) -> tuple[jax.Array, jax.Array]:
    """The least distance of each filter, as `distance_conv(..., reduce="min")` gives it, and where it lies.

    It takes all the arguments of `distance_conv`, so one set of options serves both. `reduce` must be "min" or None.

    >>> import jax.numpy as jnp
    >>> distance, position = best_match(jnp.array([[9.0], [1.0], [2.0]]), jnp.array([[[1.0]], [[3.0]]]))
    >>> distance.tolist(), position.tolist()
    ([1.0], [1])
    >>> x = jnp.array([2.0, 1.0, 0.0, 0.0, jnp.nan, 3.0, 4.0])[:, None]
    >>> distance, position = best_match(x, jnp.zeros((2, 1, 1)), k=3, skip_gaps=True, metric="l1")
    >>> distance[:, 0].tolist(), position[:, 0].tolist()
    ([0.0, 3.0, 7.0], [2, 0, 5])

    Args:
        k: return this many matches, best first. Each is the best of the windows that no earlier one excludes.
        exclusion: with `k`, a match excludes the windows that begin within this many steps of it along every axis:
            an integer, or one for each axis. By default those are the windows that overlap it. 0 excludes no other.
        skip_gaps: leave out each window that holds a NaN or an infinity. Otherwise a NaN wins over all others.

    Returns:
        The distances, `(*batch, [k,] [C // feature_group_count,] F)`, and int32 positions of the same shape that count
        output positions in row-major order. Of equal matches the first wins. Where no window is left, the distance is
        +inf with a gradient of 0, and the position is −1.
    """
    _checks.one_of("reduce", reduce, ("min", None))
    reduce = "min"
    distance, position = _match(**locals())
    return distance, position


def _match(
    x: Any,
    kernel: Any,
    *,
    metric: Metric,
    per_channel: bool,
    reduce: Reduce,
    temperature: Any,
    lengths: Any,
    normalize: bool,
    implementation: Implementation,
    k: Any = None,
    exclusion: Any = None,
    skip_gaps: bool = False,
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
    distance = Distance(*METRICS[metric], _checks.flag("normalize", normalize), backend)
    search = _checked_search(window, k, exclusion, _checks.flag("skip_gaps", skip_gaps))
    layer = Matching(distance, window, padding, _checks.flag("per_channel", per_channel), reduce, dtype, search)
    with jax.named_scope("distance_conv"):
        y, *rest = match(layer, x, lengths, kernel, temperature if reduce == "softmin" else None)
        return checkpoint_name(y, _names.LAYER_OUTPUT), *rest


def _checked_search(window: Window, k: Any, exclusion: Any, skip_gaps: bool) -> Search | None:
    if k is None:
        if exclusion is not None:
            raise ValueError(f"exclusion={exclusion!r} needs several matches, got k=None")
        return Search(None, (), skip_gaps) if skip_gaps else None
    steps = np.subtract(window.spans, 1) if exclusion is None else np.asarray(exclusion)
    if steps.shape not in ((), (window.rank,)) or steps.dtype.kind not in "iu" or steps.min() < 0:
        raise ValueError(
            f"exclusion must be an integer of 0 or more, or a sequence of {window.rank} of them, "
            f"got exclusion={exclusion!r}"
        )
    return Search(positive_integer("k", k), tuple(np.minimum(steps, window.padded_shape).tolist()), skip_gaps)


def _checked_temperature(temperature: Any) -> jax.Array:
    array, known = _checks.real_array("temperature", temperature), _checks.known_value(temperature)
    if array.shape or (known is not None and not known > 0):
        raise ValueError(f"temperature must be a positive scalar, got temperature={temperature!r}")
    return array
