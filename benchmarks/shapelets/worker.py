"""Runs one contender, in whichever environment has it: `python -m benchmarks.shapelets.worker NAME FOLDER SET:SEED...`

It prints a line of JSON for each run.
"""

import importlib.metadata
import json
import os
import pathlib
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.shapelets import data

Entrant = tuple[Any, Any, Any]  # an estimator, and the training and test series in its layout


def _memconv(seed: int, train: Any, test: Any, **options: Any) -> Entrant:
    from memconv.shapelets import ShapeletClassifier

    return ShapeletClassifier(random_state=seed, **options), train, test


def _rdst(seed: int, train: Any, test: Any) -> Entrant:
    from aeon.classification.shapelet_based import RDSTClassifier

    # Numba compiles, or loads what it has cached, before the clock starts.
    RDSTClassifier(max_shapelets=10, n_jobs=-1).fit(train, np.arange(len(train)) % 2).predict(train[:4])
    return RDSTClassifier(random_state=seed, n_jobs=-1), train, test


def _learning_shapelets(seed: int, train: Any, test: Any) -> Entrant:
    """Its default, 10,000 epochs of plain gradient descent, takes many minutes for each set."""
    os.environ["KERAS_BACKEND"] = "torch"
    from keras.optimizers import Adam
    from tslearn.shapelets import LearningShapelets
    from tslearn.utils import to_time_series_dataset

    series = to_time_series_dataset([one.T for one in (*train, *test)])
    known = series[: len(train)]
    series = (series - np.nanmean(known, (0, 1))) / np.nanstd(known, (0, 1))
    model = LearningShapelets(optimizer=Adam(0.01), max_iter=500, max_size=series.shape[1], random_state=seed)
    return model, series[: len(train)], series[len(train) :]


# The package of each contender, and what sets it up.
CONTENDERS: dict[str, tuple[str, Callable[..., Entrant]]] = {
    "memconv": ("jax", _memconv),
    "memconv-100": ("jax", lambda *args: _memconv(*args, max_shapelets=100)),
    "RDST": ("aeon", _rdst),
    "LearningShapelets": ("tslearn", _learning_shapelets),
}


def _timed(name: str, call: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = call()
    seconds = {f"{name}_s": time.perf_counter() - wall, f"{name}_cpu_s": time.process_time() - cpu}
    return result, {key: round(value, 2) for key, value in seconds.items()}


def measure(contender: str, folder: pathlib.Path, name: str, seed: int) -> dict[str, Any]:
    (train, labels), (test, truth) = data.load(folder, name)
    package, set_up = CONTENDERS[contender]
    model, train, test = set_up(seed, train, test)
    _, fit = _timed("fit", lambda: model.fit(train, labels))
    predicted, predict = _timed("predict", lambda: model.predict(test))
    return {
        "contender": contender,
        "set": name,
        "seed": seed,
        "accuracy": round(float(np.mean(predicted == truth)), 5),
        **fit,
        **predict,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10),
        "version": f"{package} {importlib.metadata.version(package)}",
    }


if __name__ == "__main__":
    for run in sys.argv[3:]:
        name, seed = run.split(":")
        print(json.dumps(measure(sys.argv[1], pathlib.Path(sys.argv[2]), name, int(seed))), flush=True)
