"""Learn shapelets that tell classes of series apart, and plot the most important ones on their best matches."""

import argparse
from pathlib import Path

import numpy as np
from sklearn.model_selection import cross_val_score, train_test_split

from memconv.shapelets import ShapeletClassifier, read_ucr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", nargs="?", type=Path, help="a .tsv or .ts file (default: generated series)")
parser.add_argument("test", nargs="?", type=Path, help="default: the _TEST file beside it, else a third held out")
parser.add_argument("--shapelets", type=int, default=100, help="default: %(default)s")
parser.add_argument("--lengths", type=int, nargs="+", help="the shapelets' lengths")
parser.add_argument("--folds", type=int, help="cross-validate on the training series instead")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", type=Path, default=Path("shapelets.png"), help="default: %(default)s")
args = parser.parse_args()

try:
    if args.train:
        X, y = read_ucr(args.train)
        beside = args.train.with_name(args.train.name.replace("_TRAIN.", "_TEST."))
        args.test = args.test or (beside if beside != args.train and beside.exists() else None)
    else:  # Noise with a bump or a dip at a random place.
        rng, y = np.random.default_rng(0), np.array(["bump", "dip"] * 45)
        bumps = np.exp(-(((np.arange(80) - rng.uniform(10, 70, (90, 1))) / 4) ** 2))
        X = list(np.where(y[:, None] == "bump", bumps, -bumps) + rng.normal(0, 0.1, bumps.shape))
    if args.test:
        X_test, y_test = read_ucr(args.test)
    else:
        X, X_test, y, y_test = train_test_split(X, y, test_size=1 / 3, stratify=y, random_state=args.seed)
    if unknown := set(y_test.tolist()) - set(y):
        raise ValueError(f"the test series have labels that the training series lack: {sorted(unknown)}")

    model = ShapeletClassifier(args.shapelets, shapelet_lengths=args.lengths, random_state=args.seed)
    if args.folds:
        scores = cross_val_score(model, X, y, cv=args.folds, error_score="raise")
        print(f"cross-validated training accuracy: {scores.mean():.4f}")
    else:
        print(f"test accuracy: {model.fit(X, y).score(X_test, y_test):.4f}")
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        model.plot(X, y).savefig(args.plot)
except (OSError, ValueError) as error:
    parser.exit(1, f"error: {error}\n")
