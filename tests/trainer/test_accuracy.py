"""Each digits row of the results in docs/training.md, less than a point below what it says."""

import re
from pathlib import Path

import pytest
from trainer.helpers import memconv, metrics

from train.config_files import shipped_configs

PAGE = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
ROW = r"^\| `memconv train ?(digits\S*)?(?: ?train\.seed=N`, for N from (\d) to (\d)|`) \| 359 \| ([\d.]+)%"
CLAIMS = [
    (name or "digits", seed, float(percent))
    for name, first, last, percent in re.findall(ROW, PAGE, re.MULTILINE)
    for seed in range(int(first or 0), int(last or 0) + 1)
]


def test_each_digits_config_has_a_result():
    assert {name for name, _, _ in CLAIMS} == {name for name in shipped_configs() if name.startswith("digits")}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "seed", "percent"), CLAIMS)
def test_accuracy_on_the_digits(name, seed, percent, tmp_path):
    assert memconv("train", name, f"train.seed={seed}", "--out", tmp_path, "--devices", 1) == 0
    assert 100 * metrics(tmp_path)[-1]["test_accuracy"] > percent - 0.7  # Another processor's rounding moves 2 images.
