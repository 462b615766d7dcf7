"""A few shapelets that do the work of thousands.

The classifier on all the candidates is a teacher. It scores the training series and random variants of them, which say
far more than the labels do. The shapelets that best predict those scores are picked, and gradients then move them.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import ridge_regression
from threadpoolctl import threadpool_limits

from memconv.shapelets._bank import Bank
from memconv.shapelets._linear import Linear, bounds, relevance, standardize
from memconv.shapelets._progress import Advance
from memconv.shapelets._search import FEATURES, Matches, gathered
from memconv.shapelets._series import Series, filled
from memconv.shapelets._windows import Kinds, windows_at

# The most shapelets that are distilled. More than these are as accurate when drawn at random.
MOST = 512
# Variants bring the series up to the first number, in no more steps than the second. No more than the third are used.
_FEWEST_SERIES, _VARIANT_STEPS, MOST_SERIES = 800, 2**20, 2048
# The ridge penalty for each series and shapelet.
_PENALTY = 0.004
# The most searches, the steps after each, and one series in how many judges them.
_SEARCHES, _STEPS, _HOLDING = 6, 2, 6
# The first step's length, as a share of a shapelet's mean distance.
_RATE = 0.06


def _variant(one: np.ndarray, other: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`one`, shifted and scaled, perhaps warped in time, and perhaps blended or spliced with `other`."""
    blend, warp = rng.uniform(0, 0.5) * (rng.random() < 0.4), 0.05 * (rng.random() < 0.5)
    steps = np.arange(round((1 - blend) * one.shape[1] + blend * other.shape[1]))
    offsets = np.interp(steps, np.linspace(0, len(steps), 5), rng.normal(0, warp * len(steps), 5))
    times = (steps + offsets + round(rng.normal(0, 0.02 * len(steps)))) / max(len(steps) - 1, 1)
    times = 1 - abs(1 - abs(times))  # Mirrored at the ends.
    one, other = (np.array([np.interp(times, np.linspace(0, 1, len(row)), row) for row in a]) for a in (one, other))
    fade = (rng.uniform(0.05, 0.3) - abs(np.linspace(0, 1, len(steps)) - rng.random())) / 0.1 + 0.5
    spliced = fade.clip(0, 1) * (rng.random() < 0.6)  # Here the two change roles.
    mixed = one + (blend + (1 - 2 * blend) * spliced) * np.nan_to_num(other - one)
    mean = mixed.mean(1, keepdims=True)
    return mean + (mixed - mean) * rng.lognormal(0, 0.1)


def _variants(series: Sequence[np.ndarray], classes: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Half of the blends are within a class."""
    count = min(_FEWEST_SERIES - len(series), _VARIANT_STEPS * len(series) // sum(one.shape[1] for one in series))
    rows = [index % len(series) for index in range(count)]
    others = [int(rng.choice(np.flatnonzero((classes == classes[row]) | (rng.random() < 0.5)))) for row in rows]
    return [_variant(filled(series[row]), filled(series[other]), rng) for row, other in zip(rows, others, strict=True)]


def _plausible(real: np.ndarray, variants: np.ndarray) -> np.ndarray:
    """The variants whose features look like real ones: a warp can ruin a series that oscillates."""
    limits, (mean, gain) = bounds(real), standardize(real.copy())
    usual, oddity = ([np.linalg.norm((one.clip(*limits) - mean) * gain) for one in part] for part in (real, variants))
    return np.flatnonzero(oddity <= 2 * np.quantile(usual, 0.9))


def _regressed(z: np.ndarray, scales: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From z-scores and centred targets: `(classes, shapelets, features)` of weights, and what is left unexplained.

    A weight is penalised in units of its entry of `scales`.
    """
    flat = (z * scales).reshape(len(z), -1)
    weights = ridge_regression(flat, targets, _PENALTY * z[..., 0].size, solver="cholesky", check_input=False)
    return weights.reshape(-1, *z.shape[1:]) * scales, targets - flat @ weights.T


def _picked(features: np.ndarray, scales: np.ndarray, targets: np.ndarray, count: int) -> np.ndarray:
    """Forward selection: again and again, the shapelet whose features would lower the ridge loss most.

    With those picked so far, what ridge regression leaves of any `v` is `v − basis.T @ basis @ v`.
    """
    standardize(z := features.copy())
    z *= scales
    flat, penalty = z.reshape(len(z), -1), _PENALTY * len(z) * count
    overlaps, squares = targets.T @ flat, np.einsum("nf,nf->f", flat, flat)
    picked, basis = list[int](), np.zeros((0, len(z)), z.dtype)
    for _ in range(count):
        merit = (np.einsum("cf,cf->f", overlaps, overlaps) / (penalty + squares)).reshape(scales.shape).sum(1)
        merit[picked] = -1
        picked.append(int(merit.argmax()))
        new = z[:, picked[-1]].T
        left = new - new @ basis.T @ basis
        more = np.linalg.solve(np.linalg.cholesky(left @ new.T + penalty * np.eye(len(new), dtype=z.dtype)), left)
        basis, explained = np.vstack([basis, more]), more @ flat
        overlaps -= (more @ targets).T @ explained
        squares -= np.square(explained).sum(0)
    return np.array(picked)


def gradient(
    values: np.ndarray, windows: np.ndarray, features: np.ndarray, scales: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Of the ridge loss at its best weights, in the shapelets' `values`, while each keeps its best `windows`."""
    differences = values - windows
    z, distances = features.copy(), np.sqrt(np.einsum("nsck,nsck->ns", differences, differences))
    z[..., FEATURES.index("distance")] = distances
    gain = standardize(z)[1]
    weights, left = _regressed(z, scales, targets)
    weights, z, gain = (a[..., FEATURES.index("distance")] for a in (weights, z, gain))
    slopes = -2 * left @ weights
    slopes = gain * (slopes - z * (slopes * z).mean(0))  # Back through the z-scores.
    return np.einsum("ns,nsck->sck", slopes / np.where(distances > 0, distances, np.inf), differences)


def _unit(a: np.ndarray, axis: int | tuple[int, int]) -> np.ndarray:
    return a / np.maximum(np.linalg.vector_norm(a, axis=axis, keepdims=True), 1e-20)


def _renormalized(values: np.ndarray, kinds: Kinds) -> np.ndarray:
    length = kinds.length[:, None, None].astype(values.dtype)
    z = _unit((values - values.sum(-1, keepdims=True) / length) * kinds.used, -1) * np.sqrt(length)
    return np.where(kinds.normalized[:, None, None], z, values)


def _held_out_loss(features: np.ndarray, scales: np.ndarray, targets: np.ndarray, held: int) -> float:
    """On the first `held` series, of the ridge model that the others give."""
    (mean, gain), bias = standardize(z := features[held:].copy()), targets[held:].mean(0)
    model = Linear(mean, bounds(features[held:]), _regressed(z, scales, targets[held:] - bias)[0] * gain, bias)
    return float(np.square(model(features[:held]) - targets[:held]).sum())


def _refined(
    bank: Bank, series: Series, matches: Matches, scales: np.ndarray, targets: np.ndarray, advance: Advance
) -> tuple[Bank, np.ndarray]:
    """Gradient descent from `bank` and its `matches`, to a new bank and its features.

    Several steps share a search. The first series take no part: descent ends when their loss no longer falls.
    """
    kinds, held = bank.kinds.at(bank.kind), -(-len(series) // _HOLDING)
    least, centred = _held_out_loss(matches.features, scales, targets, held), targets[held:] - targets[held:].mean(0)
    for rates in np.linspace(_RATE, 0, _SEARCHES * _STEPS, endpoint=False, dtype=np.float32).reshape(_SEARCHES, -1):
        rows, features, starts = (a[held:] for a in matches)
        windows, values = windows_at(series, kinds, rows[:, None], starts), bank.values
        reach = features[..., FEATURES.index("distance")].mean(0)[:, None, None]
        for rate in rates:
            direction = _unit(gradient(values, windows, features, scales, centred), (1, 2))
            values = _renormalized(values - rate * reach * direction, kinds)
        moved = dataclasses.replace(bank, values=values)
        found = gathered(moved, series, lambda share: advance(share / _SEARCHES))
        if (loss := _held_out_loss(found.features, scales, targets, held)) >= least:
            break
        bank, matches, least = moved, found, loss
    return bank, matches.features


@dataclasses.dataclass(frozen=True)
class Lesson:
    """Series, their matches with all the candidates, and the teacher's logits. The real series come first."""

    candidates: Bank
    series: Series
    matches: Matches
    logits: np.ndarray

    @classmethod
    def of(
        cls,
        candidates: Bank,
        teacher: Linear,
        series: list[np.ndarray],
        classes: np.ndarray,
        real: Matches,
        rng: np.random.Generator,
        advance: Advance,
    ) -> "Lesson":
        """From real `series`, with their `classes` and their matches."""
        _, features, starts = real
        if variants := _variants(series, classes, rng):
            more = gathered(candidates, Series.of(variants, candidates.scaling), advance)
            kept = _plausible(features, more.features)
            features, starts = np.vstack([features, more.features[kept]]), np.vstack([starts, more.starts[kept]])
            series = series + [variants[row] for row in kept]
        matches = Matches(np.arange(len(series)), features, starts)
        return cls(candidates, Series.of(series, candidates.scaling), matches, teacher(features).astype(np.float32))


def distil(lesson: Lesson, classes: np.ndarray, count: int, advance: Advance) -> tuple[Bank, Linear, np.ndarray]:
    """`count` shapelets, the model on them that comes nearest the teacher, and their features in the real series."""
    (rows, features, starts), bias = lesson.matches, lesson.logits.mean(0)
    standardize(real := features[: len(classes)].copy())
    targets, scales = lesson.logits - bias, relevance(real, classes)
    scales /= scales.mean() or 1
    with threadpool_limits(1, "blas"):  # The matrices are small, and idle threads would spin on the search's cores.
        picked = _picked(features, scales, targets, count)
        matches, scales = Matches(rows, features[:, picked], starts[:, picked]), scales[picked]
        bank, features = _refined(lesson.candidates.only(picked), lesson.series, matches, scales, targets, advance)
        mean, gain = standardize(z := features.copy())
        weights = _regressed(z, scales, targets)[0] * gain
    return bank, Linear(mean, bounds(features), weights, bias), features[: len(classes)]
