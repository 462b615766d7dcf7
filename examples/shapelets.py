"""Learn shapelets that tell classes of series apart, and plot each on its best match.

    python examples/shapelets.py                       # generated series
    python examples/shapelets.py GunPoint_TRAIN.tsv    # a UCR archive file, .tsv or .ts; tests on GunPoint_TEST.tsv

A shapelet is a short series. Its distance to the closest window of a series is one feature of a linear classifier, and
both are learned together (Grabocka, Schilling, Wistuba and Schmidt-Thieme, 2014).
"""

import argparse
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.typing import ArrayLike
from matplotlib.figure import Figure
from sklearn.model_selection import StratifiedKFold, train_test_split

import memconv
from memconv.initializers import from_data
from memconv.nnx import DistanceConv

FRACTIONS = (0.1, 0.2, 0.4, 0.8)  # The shapelets' lengths, as parts of the shortest series.
BATCH_SIZE = 128


@dataclasses.dataclass
class Series:
    """Labelled series. `values` is `(N, steps, channels)`, and NaN past each one's length."""

    values: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Series":
        return Series(self.values[rows], self.lengths[rows], self.labels[rows])


def generate(count: int = 120, steps: int = 80) -> Series:
    """Noisy series of unequal length, each with its class's shape at a random place."""
    rng, t = np.random.default_rng(0), np.linspace(0, 1, steps // 4)
    shapes = {"bump": np.sin(np.pi * t), "wave": np.sin(4 * np.pi * t), "ramp": t}
    labels, lengths = np.resize(list(shapes), count), rng.integers(3 * steps // 4, steps + 1, count)
    values = rng.normal(0, 0.1, (count, steps, 1))
    for row, length, label in zip(values, lengths, labels, strict=True):
        start = rng.integers(length - len(t))
        row[start : start + len(t), 0] += shapes[label]
        row[length:] = np.nan
    return Series(values, lengths, labels)


def read_rows(path: Path) -> list[tuple[str, list[Sequence[str]]]]:
    """The label and the channels of each series in a file, as text."""
    if path.suffix.lower() not in (".ts", ".tsv"):
        raise ValueError("expected a .tsv or .ts file")
    lines = [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    if path.suffix.lower() == ".tsv":
        table = split_lines(lines, "\t")
        if table.shape[1] < 2:
            raise ValueError("each line must hold a label and values, separated by tabs")
        return [(row[0], [row[1:]]) for row in table]
    header = {tuple(line.lower().split()[:2]) for line in lines if line.lstrip().startswith("@")}
    if ("@classlabel", "true") not in header or ("@timestamps", "true") in header:
        raise ValueError("its header must say '@classLabel true', and not '@timeStamps true'")
    table = split_lines([line for line in lines if not line.lstrip().startswith(("#", "%", "@"))], ":")
    return [(row[-1], [channel.split(",") for channel in row[:-1]]) for row in table]


def split_lines(lines: list[str], delimiter: str) -> np.ndarray:
    if not lines:
        raise ValueError("it holds no series")
    return np.loadtxt(lines, object, delimiter=delimiter, comments=None, quotechar='"', ndmin=2)


def parse_series(channels: list[Sequence[str]]) -> np.ndarray:
    """`(length, channels)`. Missing values at the end are padding."""
    if len({len(channel) for channel in channels}) != 1:
        raise ValueError("it needs one or more channels, all of the same length")
    values = np.array([[v if v.strip() not in ("", "?") else "nan" for v in c] for c in channels], float).T
    length = np.flatnonzero(~np.isnan(values).all(-1)).max(initial=0) + 1
    if (bad := np.flatnonzero(~np.isfinite(values[:length]).all(-1))).size:
        raise ValueError(f"step {bad[0] + 1} is missing or infinite; fill it in first")
    return values[:length]


def read(path: Path) -> Series:
    """A file in one of the two formats of the UCR archive."""
    where, series = str(path), []
    try:
        rows = read_rows(path)
        for number, (label, channels) in enumerate(rows, 1):
            where = f"{path}, series {number}"
            if not label.strip():
                raise ValueError("it has no label")
            series.append(parse_series(channels))
    except ValueError as error:
        cause = str(error).partition("; use `usecols`")[0]  # NumPy's advice is for programmers.
        raise ValueError(f"{where}: {cause}") from None
    steps = max(map(len, series))
    labels = np.array([label.strip() for label, _ in rows])
    if steps > 2 and (labels == labels[0]).sum() == 1 and (np.diff(series[0], axis=0) == 1).all():
        raise ValueError(f"{path}: the first line numbers the columns; remove it")
    values = [np.pad(s, ((0, steps - len(s)), (0, 0)), constant_values=np.nan) for s in series]
    return Series(np.stack(values), np.array([len(s) for s in series]), labels)


class Classifier(nnx.Module):
    """A bank of shapelets for each length, then a linear classifier on their standardised distances."""

    def __init__(self, data: Series, sizes: Sequence[int], count: int, normalize: bool, rngs: nnx.Rngs) -> None:
        self.classes = tuple(np.unique(data.labels).tolist())
        init = from_data(data.values, lengths=data.lengths, normalize=normalize)
        bank = functools.partial(DistanceConv, padding="VALID", reduce="min", normalize=normalize, use_bias=False)
        channels, features = data.values.shape[-1], count * len(sizes)
        self.banks = nnx.List([bank(channels, count, size, kernel_init=init, rngs=rngs) for size in sizes])
        self.norm = nnx.BatchNorm(
            features, momentum=0.8, use_scale=False, use_bias=False, use_fast_variance=False, rngs=rngs
        )
        self.linear = nnx.Linear(features, len(self.classes), kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, values: ArrayLike, lengths: ArrayLike) -> jax.Array:
        return self.linear(self.norm(jnp.concatenate([bank(values, lengths) for bank in self.banks], -1)))


@nnx.jit
def optimize(
    model: Classifier, examples: tuple[np.ndarray, ...], batches: np.ndarray, learning_rate: float, penalty: float
) -> None:
    """One step of Adam for each row of `batches`, which index the values, lengths and targets in `examples`."""

    def loss(model: Classifier, values: ArrayLike, lengths: ArrayLike, targets: jax.Array) -> jax.Array:
        errors = optax.softmax_cross_entropy_with_integer_labels(model(values, lengths), targets)
        return errors.mean() + penalty * jnp.square(model.linear.kernel[...]).sum()

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    def train(state: tuple[Classifier, nnx.Optimizer], rows: np.ndarray) -> tuple[Classifier, nnx.Optimizer]:
        model, optimizer = state
        optimizer.update(model, nnx.grad(loss)(model, *(array[rows] for array in examples)))
        return state

    adam = optax.adam(optax.cosine_decay_schedule(learning_rate, len(batches)))
    train((model, nnx.Optimizer(model, adam, wrt=nnx.Param)), batches)


def fit(data: Series, sizes: Sequence[int], args: argparse.Namespace) -> Classifier:
    model = Classifier(data, sizes, args.shapelets, args.normalize, nnx.Rngs(args.seed))
    rng, targets = np.random.default_rng(args.seed), np.searchsorted(model.classes, data.labels)
    batches = np.stack([rng.permutation(len(targets))[:BATCH_SIZE] for _ in range(args.steps)])
    optimize(model, (data.values, data.lengths, targets), batches, args.learning_rate, args.penalty)
    model.eval()
    return model


def count_correct(model: Classifier, data: Series) -> int:
    logits = nnx.jit(Classifier.__call__)(model, data.values, data.lengths)
    return int((np.array(model.classes)[np.argmax(logits, -1)] == data.labels).sum())


def plot(model: Classifier, data: Series) -> Figure:
    """A panel for each shapelet: the series that it matches best, with the shapelet laid on the match."""
    count = model.banks[0].out_features
    columns = min(count, 8)
    rows = -(-count * len(model.banks) // columns)
    figure = Figure((2.2 * columns, 1.6 * rows), layout="constrained")
    for bank in model.banks:
        kernel = np.asarray(bank.kernel[...])
        matches = memconv.best_match(data.values, kernel, lengths=data.lengths, normalize=bank.normalize)
        distances, positions = jax.device_get(matches)
        for f, row in enumerate(distances.argmin(0)):
            steps, shapelet = positions[row, f] + np.arange(len(kernel)), kernel[..., f]
            if bank.normalize:  # Drawn at the level and scale of its match.
                match = data.values[row, steps]
                shapelet = match.mean(0) + match.std(0) * jax.nn.standardize(shapelet, 0)
            axes = figure.add_subplot(rows, columns, len(figure.axes) + 1, xticks=[], yticks=[])
            axes.plot(data.values[row], color="0.6", linewidth=1)
            axes.plot(steps, shapelet, color="C3")
            axes.set_title(f"{len(kernel)} steps, on class {data.labels[row]}", fontsize=9, parse_math=False)
    return figure


def load(args: argparse.Namespace) -> tuple[Series, Series]:
    """The training and test series, each channel scaled by the training series' mean and deviation."""
    data, test_path = read(args.train) if args.train else generate(), args.test
    if args.train and not test_path and args.train.stem.endswith("_TRAIN"):
        beside = args.train.with_stem(args.train.stem.removesuffix("TRAIN") + "TEST")
        test_path = beside if beside.exists() else None
    if len(set(data.labels)) < 2:
        raise ValueError(f"{args.train}: every series has the label {data.labels[0]}; two classes are needed")
    if test_path:
        train, test = data, read(test_path)
        if test.values.shape[-1] != train.values.shape[-1]:
            raise ValueError(f"{test_path} has {test.values.shape[-1]} channels, not {train.values.shape[-1]}")
        if unknown := sorted(set(test.labels.tolist()) - set(train.labels)):
            raise ValueError(f"{test_path} has labels that {args.train} lacks: {unknown}")
    else:
        rows = np.arange(len(data.labels))
        held_out = max(len(rows) // 3, len(set(data.labels)))
        split = train_test_split(rows, test_size=held_out, stratify=data.labels, random_state=args.seed)
        train, test = data[split[0]], data[split[1]]
    print(f"{len(train.labels)} training series, {len(test.labels)} test series ({test_path or 'held out'})")
    mean, deviation = np.nanmean(train.values, (0, 1)), np.nanstd(train.values, (0, 1))
    for part in (train, test):
        part.values = ((part.values - mean) / np.where(deviation > 0, deviation, 1)).astype(np.float32)
    return train, test


def run(args: argparse.Namespace) -> None:
    train, test = load(args)
    shortest = int(min(train.lengths.min(), test.lengths.min()))
    sizes = args.lengths or sorted({min(shortest, max(3, round(part * shortest))) for part in FRACTIONS})
    if max(sizes) > shortest:
        raise ValueError(f"--lengths {max(sizes)} is longer than the shortest series, which has {shortest} steps")
    print(f"{args.shapelets} shapelets of each length in {sizes}")
    if args.folds:
        folds = StratifiedKFold(args.folds, shuffle=True, random_state=args.seed).split(train.labels, train.labels)
        correct = sum(count_correct(fit(train[kept], sizes, args), train[rest]) for kept, rest in folds)
        print(f"cross-validated training accuracy: {correct / len(train.labels):.4f}")
        return
    model = fit(train, sizes, args)
    print(f"test accuracy: {count_correct(model, test) / len(test.labels):.4f}")
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    plot(model, train).savefig(args.plot)
    print(f"plot: {args.plot}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", nargs="?", type=Path, help="a .tsv or .ts file (default: generated series)")
    parser.add_argument("test", nargs="?", type=Path, help="default: the _TEST file beside it, else a third held out")
    parser.add_argument("--lengths", type=positive, nargs="+", help="the shapelets' lengths, in steps")
    parser.add_argument("--shapelets", type=positive, default=16, help="of each length (default: %(default)s)")
    parser.add_argument("--raw", dest="normalize", action="store_false", help="do not z-normalise the windows")
    parser.add_argument("--steps", type=positive, default=300, help="training steps (default: %(default)s)")
    parser.add_argument("--learning-rate", type=float, default=0.02, help="default: %(default)s")
    parser.add_argument("--penalty", type=float, default=0.01, help="on squared weights (default: %(default)s)")
    parser.add_argument("--folds", type=positive, help="cross-validate on the training series alone, to pick settings")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("shapelets.png"), help="default: %(default)s")
    args = parser.parse_args(argv)
    try:
        run(args)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
