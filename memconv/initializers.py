"""Initialisers that take templates and filters from data."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from memconv import _checks
from memconv._contraction.sums import summing_dtype
from memconv._ops.distance import distance_conv
from memconv._reductions import ragged
from memconv._reductions.normalization import z_normalized
from memconv._window import Ints, Padding, Window, is_integer, positive_integer


def from_data(
    data: ArrayLike,
    *,
    iterations: int = 10,
    samples: int = 4096,
    lengths: ArrayLike | None = None,
    normalize: bool = False,
    per_channel: bool = False,
    strides: Ints = 1,
    padding: Padding = "VALID",
    kernel_dilation: Ints = 1,
    feature_group_count: int = 1,
) -> Callable[..., jax.Array]:
    """An initialiser `init(key, shape, dtype)` whose filters are windows of `data`, refined by k-means.

    It draws `samples` windows, each as likely as any other, and picks one for each filter by k-means++ (Arthur and
    Vassilvitskii, 2007). So filters differ, as long as there are enough different windows. Pass it to a layer as
    `kernel_init` or `templates_init`, and give both the same window and matching options. It works under `jax.jit`.

    Args:
        data: examples of the layer's input, `(*batch, *spatial, C)`.
        iterations: the number of k-means steps. With 0, each filter is a window of the data.
        samples: how many windows to cluster. They are held at once.
        lengths: `(*batch,)`, the valid length of each series. What lies past it is ignored.
        normalize: cluster shapes, not levels: windows and filters are z-normalised, channel by channel.
        per_channel: cluster each channel on its own.
        strides, padding, kernel_dilation, feature_group_count: where windows lie, as in `distance_conv`.
            Each group's filters come from its own channels.

    >>> series = jnp.array([0.0, 1.0, 0.0, 1.0, 0.0])[:, None]
    >>> filters = from_data(series)(jax.random.key(0), (2, 1, 2))
    >>> sorted(filters[:, 0].T.tolist())
    [[0.0, 1.0], [1.0, 0.0]]
    """
    if not is_integer(iterations) or iterations < 0:
        raise ValueError(f"iterations must be an integer of at least 0, got iterations={iterations!r}")
    samples = positive_integer("samples", samples)
    flags = _checks.flag("normalize", normalize), _checks.flag("per_channel", per_channel)
    x = _checks.real_array("data", data)
    if x.size == 0:
        raise ValueError(f"data must not be empty, got data.shape={x.shape}")

    def init(key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> jax.Array:
        try:
            window = Window.of(
                x.shape,
                shape,
                strides=strides,
                padding=padding,
                kernel_dilation=kernel_dilation,
                feature_group_count=feature_group_count,
            )
        except ValueError as error:
            raise ValueError(f"cannot take filters from data of shape {x.shape}: {error}") from None
        if samples < shape[-1] // window.groups:
            raise ValueError(f"samples={samples} is fewer than the {shape[-1] // window.groups} filters of a group")
        named_padding, batch = padding if isinstance(padding, str) else 0, x.shape[: window.batch_rank(x)]
        valid = None if lengths is None else ragged.checked_lengths(lengths, window, named_padding, batch)
        _check_finite(data, lengths)
        return _filters(key, x, valid, window, named_padding, shape[-1], samples, iterations, *flags).astype(dtype)

    return init


def _check_finite(data: ArrayLike, lengths: ArrayLike | None) -> None:
    """Whether a window with a NaN is drawn would depend on the key, so known data is checked whole."""
    values, ends = _checks.known_value(data), _checks.known_value(lengths)
    if values is None or ends is None:
        return
    bad = ~np.isfinite(values)
    if lengths is not None:
        bad &= np.arange(values.shape[-2])[:, None] < ends[..., None, None]
    if bad.any():
        index = tuple(int(i) for i in np.unravel_index(bad.argmax(), bad.shape))
        raise ValueError(f"data must be finite, got {values[index]} at index {index}. If that is padding, pass lengths")


@functools.partial(jax.jit, static_argnums=range(3, 10))
def _filters(
    key: jax.Array,
    data: jax.Array,
    lengths: jax.Array | None,
    window: Window,
    padding: Padding,
    features: int,
    samples: int,
    iterations: int,
    normalize: bool,
    per_channel: bool,
) -> jax.Array:
    """`(*window, C // groups, F)`. A part is a set of channels that is clustered together."""
    sample_key, cluster_key = jax.random.split(key)
    parts = data.shape[-1] if per_channel else window.groups
    windows = _sample_windows(sample_key, data, lengths, window, padding, samples)
    windows = jnp.moveaxis(windows.reshape(samples, window.taps, parts, -1), 2, 0)
    count = features // window.groups
    keys = jax.random.split(cluster_key, parts)
    centres = lax.map(lambda part: _kmeans(part[0], part[1], count, iterations, normalize), (keys, windows))
    centres = centres.reshape(window.groups, parts // window.groups, count, window.taps, -1)
    return jnp.einsum("gpfkc->kpcgf", centres).reshape(*window.shape, -1, features)


def _sample_windows(
    key: jax.Array, data: jax.Array, lengths: jax.Array | None, window: Window, padding: Padding, samples: int
) -> jax.Array:
    """`(samples, *window, C)` in floating point, drawn with replacement."""
    example_key, position_key = jax.random.split(key)
    data = data.reshape(-1, *data.shape[-window.rank - 1 :])
    if lengths is None:
        data = window.pad(data)
        examples = jax.random.randint(example_key, (samples,), 0, len(data))
        limits = jnp.array([window.output_shape])
    else:
        data, counts = ragged.padded_alone(data, lengths.reshape(-1), window, padding)
        counts = jnp.maximum(counts, 0)
        examples = jax.random.choice(example_key, len(data), (samples,), p=counts / counts.sum())
        limits = counts[examples, None]
    positions = jax.random.randint(position_key, (samples, window.rank), 0, limits)

    def take(example: jax.Array, position: jax.Array) -> jax.Array:
        axes = zip(position, window.strides, window.shape, window.dilation, strict=True)
        return data[(example, *jnp.ix_(*(p * stride + jnp.arange(k) * gap for p, stride, k, gap in axes)))]

    return jax.vmap(take)(examples, positions).astype(summing_dtype(data))


def _kmeans(key: jax.Array, points: jax.Array, count: int, iterations: int, normalize: bool) -> jax.Array:
    """`count` centres of `points`, which are `(N, taps, C)`. A centre that no point is nearest to stays put."""
    project = functools.partial(z_normalized, axis=1) if normalize else lambda points: points
    points = project(points)

    def seed(nearest: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        centre = points[jax.random.categorical(key, jnp.log(nearest))]
        return jnp.minimum(nearest, jnp.square(points - centre).sum((1, 2))), centre

    def refine(_: int, centres: jax.Array) -> jax.Array:
        distances = distance_conv(points, jnp.moveaxis(centres, 0, -1), metric="squared_l2")
        labels = distances[:, 0].argmin(-1)
        sizes = jnp.bincount(labels, length=count)[:, None, None]
        # Offsets are summed, not the points, which may be far from zero.
        return project(centres + jax.ops.segment_sum(points - centres[labels], labels, count) / jnp.maximum(sizes, 1))

    far = jnp.full(len(points), jnp.finfo(points.dtype).max, points.dtype)
    _, centres = lax.scan(seed, far, jax.random.split(key, count))
    return lax.fori_loop(0, iterations, refine, centres) if iterations else centres
