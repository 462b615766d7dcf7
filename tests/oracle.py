"""Float64 NumPy formulas with hand-derived gradients. They share no code with memconv."""

import itertools

import numpy as np


def _per_axis(value, rank):
    return (value,) * rank if isinstance(value, int) else tuple(value)


def _sources(size, taps, stride, dilation, padding):
    """For one axis, the input index that each (position, tap) reads, or -1 for a zero."""
    span, index = (taps - 1) * dilation + 1, np.arange(size)
    if padding in ("CIRCULAR", "REFLECT"):
        index = np.pad(index, ((span - 1) // 2, span // 2), "wrap" if padding == "CIRCULAR" else "reflect")
    else:
        total = max((-(-size // stride) - 1) * stride + span - size, 0)
        named = {
            "VALID": (0, 0),
            "CAUSAL": (span - 1, 0),
            "SAME": (total // 2, total - total // 2),
            "SAME_LOWER": (total - total // 2, total // 2),
        }
        low, high = named[padding] if isinstance(padding, str) else padding
        index = np.arange(-low, size + high)
        index = np.where((index >= 0) & (index < size), index, -1)
    return [index[start : start + span : dilation] for start in range(0, len(index) - span + 1, stride)]


class Windows:
    """`values` is (batch, positions, taps, C // groups, F): what each entry of the kernel is compared with."""

    def __init__(self, x, kernel_shape, strides=1, padding="SAME", kernel_dilation=1, feature_group_count=1):
        *window, channels, features = kernel_shape
        rank = len(window)
        self.x_shape, self.batch, sizes = x.shape, x.shape[: -rank - 1], x.shape[-rank - 1 : -1]
        paddings = [padding] * rank if isinstance(padding, str | int) else padding
        paddings = [(p, p) if isinstance(p, int) else p for p in paddings]
        axes = list(map(_sources, sizes, window, _per_axis(strides, rank), _per_axis(kernel_dilation, rank), paddings))
        self.positions = tuple(map(len, axes))
        pixels = int(np.prod(sizes))
        pixel = [
            [np.ravel_multi_index(tap, sizes) if min(tap) >= 0 else pixels for tap in itertools.product(*position)]
            for position in itertools.product(*axes)
        ]
        channel = np.arange(channels)[:, None] + np.arange(features) // (features // feature_group_count) * channels
        self.index = (slice(None), np.array(pixel)[:, :, None, None], channel)
        self.padded = np.pad(np.asarray(x, np.float64).reshape(-1, pixels, x.shape[-1]), [(0, 0), (0, 1), (0, 0)])
        self.values = self.padded[self.index]

    def fold(self, gradient):
        """The input's gradient, from that of `values`."""
        total = np.zeros_like(self.padded)
        np.add.at(total, self.index, gradient)
        return total[:, :-1].reshape(self.x_shape)


def _by_tap(kernel):
    return np.asarray(kernel, np.float64).reshape(-1, *kernel.shape[-2:])


def _term(metric, d):
    return (np.abs(d), np.where(d >= 0, 1.0, -1.0)) if metric == "l1" else (d * d, 2 * d)


def similarity(x, templates, weights, metric="l1", **geometry):
    """The output, and a function from its cotangent to the three gradients."""
    windows, w = Windows(x, templates.shape, **geometry), _by_tap(weights)
    value, slope = _term(metric, windows.values - _by_tap(templates))
    y = (w * value).sum((2, 3))

    def pullback(g):
        g = np.asarray(g, np.float64).reshape(y.shape)[:, :, None, None]
        dt, dw = -(g * w * slope).sum((0, 1)), (g * value).sum((0, 1))
        return windows.fold(g * w * slope), dt.reshape(weights.shape), dw.reshape(weights.shape)

    return y.reshape(*windows.batch, *windows.positions, -1), pullback


def adder(x, kernel, eta=0.2, **geometry):
    windows = Windows(x, kernel.shape, **geometry)
    d = windows.values - _by_tap(kernel)
    y = -np.abs(d).sum((2, 3))

    def pullback(g):
        g = np.asarray(g, np.float64).reshape(y.shape)[:, :, None, None]
        dk = (g * d).sum((0, 1)).reshape(kernel.shape)
        scale = 1 if eta is None else eta * np.sqrt(dk.size) / np.linalg.norm(dk)
        return windows.fold(g * np.clip(-d, -1, 1)), dk * scale

    return y.reshape(*windows.batch, *windows.positions, -1), pullback


def _z_scores(a):
    """Along the taps; and the function that takes their gradient to that of `a`."""
    deviation = np.where(np.ptp(a, -3, keepdims=True) == 0, np.inf, a.std(-3, keepdims=True))
    z = (a - a.mean(-3, keepdims=True)) / deviation
    return z, lambda g: (g - g.mean(-3, keepdims=True) - z * (g * z).mean(-3, keepdims=True)) / deviation


def distance(
    x,
    kernel,
    metric="l2",
    per_channel=False,
    reduce=None,
    temperature=1.0,
    normalize=False,
    padding="VALID",
    **geometry,
):
    windows = Windows(x, kernel.shape, padding=padding, **geometry)
    (a, back_a), (k, back_k) = (
        _z_scores(v) if normalize else (v, lambda g: g) for v in (windows.values, _by_tap(kernel))
    )
    value, slope = _term(metric, a - k)
    d = value.sum(2 if per_channel else (2, 3), keepdims=True)
    if metric == "l2":
        d = np.sqrt(d)
        slope = slope / np.where(d == 0, np.inf, 2 * d)
    y, share = d, 1.0
    if reduce == "min":
        y, share = d.min(1, keepdims=True), np.indices(d.shape)[1] == d.argmin(1, keepdims=True)
    elif reduce == "mean":
        y, share = d.mean(1, keepdims=True), 1 / d.shape[1]
    elif reduce == "softmin":
        weights = np.exp((d.min(1, keepdims=True) - d) / temperature)
        weights /= weights.sum(1, keepdims=True)
        y = (weights * d).sum(1, keepdims=True)
        share = weights * (1 - (d - y) / temperature)

    def pullback(g):
        g = np.asarray(g, np.float64).reshape(y.shape) * share * slope
        return windows.fold(back_a(g)), back_k(-g.sum((0, 1))).reshape(kernel.shape)

    shape = (*windows.batch, *(() if reduce else windows.positions), *kernel.shape[-2 if per_channel else -1 :])
    return y.reshape(shape), pullback
