"""The peers' arithmetic, written once for JAX and PyTorch.

A layer is applied to `rows` of shape `(N, G, K)`: N windows, G groups of channels, and K values in each. Its
`filters` are `(G, K, F)`: the array that rows are compared with, then for a similarity the weights.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.terms import CUSTOM
from benchmarks.work import ADDER_ETA, Conv, Dense, Inputs, Loop, Step, Tied, Work
from memconv.symmetry import Circulant

Array = Any
Function = Callable[[Inputs], Array]
Contraction = Callable[..., Array]  # (layer, rows, *filters) -> (N, G, F)


@dataclasses.dataclass(frozen=True)
class Library:
    """An array namespace, and the operations that JAX and PyTorch spell differently."""

    xp: Any
    pad: Callable[[Array, Sequence[tuple[int, int]]], Array]
    cast: Callable[[Array, Any], Array]
    take: Callable[[Array, Array], Array]
    take_along: Callable[[Array, Array, int], Array]
    stop_gradient: Callable[[Array], Array]
    softmax: Callable[[Array, int], Array]
    logsumexp: Callable[[Array, int], Array]
    relu: Callable[[Array], Array]
    convolve: Callable[[Conv, Array, Array], Array]


def plain_sums(xp: Any, layer: Conv, rows: Array, compared: Array, weights: Array = None) -> Array:
    """Σ_k weights·φ(rows − compared), by broadcasting."""
    d = rows[..., None] - compared
    terms = xp.abs(d) if layer.metric == "l1" else d * d
    return (terms if weights is None else weights * terms).sum(2)


def expanded_sums(xp: Any, layer: Conv, rows: Array, compared: Array, weights: Array = None) -> Array:
    """Σ_k weights·(rows − compared)² as x² − 2xt + t², by matrix products. It cancels on data far from zero."""
    product = "ngk,gkf->ngf"
    if weights is None:
        return (rows * rows).sum(2)[..., None] - 2 * xp.einsum(product, rows, compared) + (compared * compared).sum(1)
    scaled = weights * compared
    return xp.einsum(product, rows * rows, weights) - 2 * xp.einsum(product, rows, scaled) + (scaled * compared).sum(1)


def gradients(xp: Any, layer: Conv, g: Array, rows: Array, compared: Array, weights: Array = None) -> tuple[Array, ...]:
    """The gradients of `plain_sums` in its arrays, by hand; for an adder, AdderNet's before scaling."""
    d, spread = rows[..., None] - compared, g[:, :, None]
    if layer.op == "adder":
        return (xp.clip(d, -1, 1) * spread).sum(3), adder_kernel_gradient(xp, g, rows, compared)
    slope, power = (xp.where(d >= 0, spread, -spread), 1) if layer.metric == "l1" else (d * spread, 2)
    if weights is None:
        return power * slope.sum(3), -power * slope.sum(0)
    return power * (slope * weights).sum(3), -power * weights * slope.sum(0), (slope * d).sum(0)


def adder_kernel_gradient(xp: Any, g: Array, rows: Array, kernel: Array) -> Array:
    return kernel * g.sum(0)[:, None] - xp.einsum("ngk,ngf->gkf", rows, g)


def scaled(layer: Conv, grads: Sequence[Array]) -> tuple[Array, ...]:
    """`grads`, with an adder's kernel gradient brought to the norm that AdderNet gives it."""
    if layer.op != "adder":
        return tuple(grads)
    d_input, d_kernel = grads
    return d_input, d_kernel * (ADDER_ETA * math.prod(layer.kernel_shape) ** 0.5 / (d_kernel * d_kernel).sum() ** 0.5)


def windows(lib: Library, layer: Conv) -> Callable[[Array], Array]:
    """From x to `(batch, positions, G, K)`, as one strided slice for each tap."""
    geometry, groups = layer.geometry, layer.channels if layer.per_channel else layer.groups
    pads, positions = geometry.pads, math.prod(geometry.output_shape)
    along_axes = [
        [slice(tap, tap + (size - 1) * layer.stride + 1, layer.stride) for tap in range(taps)]
        for taps, size in zip(layer.window, geometry.output_shape, strict=True)
    ]
    slices = list(itertools.product([slice(None)], *along_axes))

    def unfold(x: Array) -> Array:
        x = lib.pad(x, pads)
        x = x.reshape(*x.shape[:-1], groups, -1)
        return lib.xp.stack([x[tap] for tap in slices], -2).reshape(x.shape[0], positions, groups, -1)

    return unfold


def _as_filters(xp: Any, layer: Conv, kernel: Array) -> Array:
    if layer.per_channel:
        return xp.moveaxis(kernel.reshape(-1, layer.channels, layer.features), 1, 0)
    return xp.moveaxis(kernel.reshape(-1, layer.groups, layer.features // layer.groups), 1, 0)


def _root(xp: Any, layer: Conv, sums: Array) -> Array:
    """An L2 distance from its square, with a derivative of 0 at 0."""
    if layer.metric != "l2":
        return sums
    return xp.where(sums > 0, xp.sqrt(xp.where(sums > 0, sums, 1)), 0)


def _best_windows(lib: Library, layer: Conv, rows: Array, kernel: Array, sums: Array) -> Array:
    """The least sums over positions, recomputed from the winning windows so that only those are differentiated."""
    xp = lib.xp
    winners = lib.take_along(xp.moveaxis(rows, 1, 2), lib.stop_gradient(sums).argmin(1)[..., None], 2)
    d = winners - xp.moveaxis(kernel, 1, 2)
    return (xp.abs(d) if layer.metric == "l1" else d * d).sum(3)


def contracted(
    lib: Library, layer: Conv, contract: Contraction, *, by_winners: bool = False, takes_root: bool = False
) -> Function:
    """A whole similarity, distance or adder layer around `contract`, in float32 or wider.

    `by_winners` differentiates a minimum at its winning windows alone. `takes_root` says that `contract` returns an
    L2 distance, not its square, and needs `by_winners`.
    """
    xp, unfold, shape = lib.xp, windows(lib, layer), layer.output_shape[1:]
    names = ("templates", "kernel") if layer.op == "similarity" else ("kernel",)

    def apply(inputs: Inputs) -> Array:
        x = inputs["x"]
        wide = xp.promote_types(x.dtype, xp.float32)
        rows = unfold(lib.cast(x, wide))
        filters = [_as_filters(xp, layer, lib.cast(inputs[name], wide)) for name in names]
        sums = contract(layer, rows.reshape(-1, *rows.shape[2:]), *filters).reshape(*rows.shape[:3], -1)
        if layer.reduce == "min":
            sums = _best_windows(lib, layer, rows, filters[0], sums) if by_winners else xp.amin(sums, 1)
        y = sums if takes_root and layer.reduce != "min" else _root(xp, layer, sums)
        if layer.reduce == "mean":
            y = y.mean(1)
        elif layer.reduce == "softmin":
            y = (y * lib.softmax(-y, 1)).sum(1)
        return lib.cast((-y if layer.op == "adder" else y).reshape(-1, *shape), x.dtype)

    return apply


def expanded_by_convolutions(lib: Library, layer: Conv) -> Function:
    """The expanded square of a layer without groups or a reduction, whose windows are never written out."""
    xp, axes = lib.xp, tuple(range(len(layer.kernel_shape) - 1))

    def apply(inputs: Inputs) -> Array:
        x, kernel = inputs["x"], inputs["kernel"]
        if layer.op == "similarity":
            scaled = kernel * inputs["templates"]
            sums = lib.convolve(layer, x * x, kernel) + (scaled * inputs["templates"]).sum(axes)
        else:
            scaled, ones = kernel, xp.ones_like(kernel[..., :1, :1])
            sums = lib.convolve(layer, (x * x).sum(-1)[..., None], ones) + (kernel * kernel).sum(axes)
        return _root(xp, layer, sums - 2 * lib.convolve(layer, x, scaled))

    return apply


def custom(lib: Library, layer: Conv) -> Function:
    """A custom layer's plain formula. Where padding is left out, it is far below all values."""
    xp, (term, kinds, combine), pads = lib.xp, CUSTOM[layer.metric], layer.geometry.pads
    padded = dataclasses.replace(layer, spatial=layer.geometry.padded_shape, padding="VALID")
    unfold, shape = windows(lib, padded), layer.output_shape[1:]
    reduce = {"sum": xp.sum, "max": xp.amax, "logsumexp": lib.logsumexp}[combine]

    def apply(inputs: Inputs) -> Array:
        x = lib.pad(inputs["x"], pads)
        if combine != "sum":
            x = x + (lib.pad(xp.ones_like(inputs["x"][:1]), pads) - 1) * 1e30
        params = [inputs[f"parameter{i}"].reshape(-1, layer.features) for i in range(len(kinds))]
        return reduce(term(xp, unfold(x)[:, :, 0, :, None], *params), 2).reshape(-1, *shape)

    return apply


def by_fft(lib: Library, work: Tied) -> Function:
    """A circulant or Toeplitz dense layer as a circular convolution: of twice the length for the latter."""
    xp, size, wraps = lib.xp, work.layer.features, isinstance(work.symmetry, Circulant)

    def apply(inputs: Inputs) -> Array:
        table, length = inputs["table"], size if wraps else 2 * size
        # The first row, then the first column from its end. No output meets the entry between them.
        places = table[0] if wraps else xp.concatenate([table[0], table[:1, 0], xp.flip(table[1:, 0], (0,))])
        product = xp.fft.rfft(inputs["x"], length) * xp.fft.rfft(lib.take(inputs["free"], places))
        return xp.fft.irfft(product, length)[:, :size]

    return apply


def function_of(lib: Library, work: Work, conv: Callable[[Conv], Function]) -> Function:
    """Any piece of work as its plain formula, but with `conv` for similarity, distance and adder layers."""
    if isinstance(work, Conv) and work.op == "custom":
        return custom(lib, work)
    if isinstance(work, Conv):
        return (lambda a: lib.convolve(work, a["x"], a["kernel"])) if work.op == "ordinary" else conv(work)
    if isinstance(work, Dense):
        return lambda a: a["x"] @ a["kernel"]
    if isinstance(work, Tied):
        layer = function_of(lib, work.layer, conv)
        return lambda a: layer({"x": a["x"], "kernel": lib.take(a["free"].reshape(-1), a["table"])})
    if isinstance(work, Loop):
        return lambda a: sum(loop_term(lib.xp, work, a["w"][i], a["fixed"], a["x"]) for i in range(work.length))
    return _resnet_loss(lib, work, {path: function_of(lib, layer, conv) for path, layer in work.layers().items()})


def loop_term(xp: Any, loop: Loop, w: Array, fixed: Array, x: Array) -> Array:
    term = w * (fixed * x)
    return xp.tanh(term) if loop.tanh else term


def cross_entropy(xp: Any, logits: Array, labels: Array) -> Array:
    return (xp.log(xp.exp(logits).sum(1)) - (logits * labels).sum(1)).mean()


def _resnet_loss(lib: Library, step: Step, convs: dict[str, Function]) -> Function:
    blocks, group = [name for name, _, _ in step.block_names()], step.group_size

    def layer(inputs: Inputs, path: str, x: Array) -> Array:
        prefix = f"{path}/conv/"
        y = convs[path]({"x": x, **{name[len(prefix) :]: a for name, a in inputs.items() if name.startswith(prefix)}})
        grouped = y.reshape(-1, y.shape[-1] // group, group)
        centred = grouped - grouped.mean((0, 2))[:, None]
        scale = inputs[f"{path}/norm/scale"] * ((centred * centred).mean((0, 2)) + 1e-5) ** -0.5
        return (centred * scale[:, None] + inputs[f"{path}/norm/bias"][:, None]).reshape(y.shape)

    def loss(inputs: Inputs) -> Array:
        x = lib.relu(layer(inputs, "body/stem/layer", inputs["images"]))
        for block in blocks:
            y = layer(inputs, f"{block}/second", lib.relu(layer(inputs, f"{block}/first", x)))
            x = lib.relu(y + (layer(inputs, f"{block}/shortcut", x) if f"{block}/shortcut" in convs else x))
        pooled = x.reshape(x.shape[0], -1, x.shape[-1] // group, group).mean((1, 3))
        logits = pooled @ inputs["classifier/kernel"] + inputs["classifier/bias"]
        return cross_entropy(lib.xp, logits, inputs["labels"])

    return loss
