"""Small data sets and runs for the trainer's tests."""

import json

import numpy as np
from PIL import Image

from train.cli import main

# One ordinary block: all of the machinery, and quick to compile.
TINY = """
[data]
path = '{path}'
crop_padding = 1
flip = true
[model]
conv = "ordinary"
width = 4
blocks = [1]
[optimizer]
name = "sgd"
learning_rate = 0.1
weight_decay = 0.001
[train]
epochs = 4
batch_size = 16
checkpoint_steps = 3
"""


def shades(count, seed=0):
    """Noisy 6×6 images whose class, 0 to 2, is their brightness."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    return (80 * labels[:, None, None] + rng.integers(0, 90, (count, 6, 6))).astype(np.uint8), labels


def write_tiny(folder, seed=0):
    """A config and its data: 70 training images, which is 5 steps an epoch, and 21 test images."""
    (x, y), (x_test, y_test) = shades(70, seed), shades(21, seed + 1)
    np.savez(folder / "tiny.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test, class_names=["dark", "[b]", "é"])
    (folder / "tiny.toml").write_text(TINY.format(path=folder / "tiny.npz"))
    return folder / "tiny.toml"


def write_folder(root, images, names):
    for index, (image, name) in enumerate(zip(images, names, strict=True)):
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / name / f"{index:03}.png")


def memconv(*words):
    return main([str(word) for word in words])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [(line["train_loss"], line["test_loss"]) for line in metrics(folder)]
