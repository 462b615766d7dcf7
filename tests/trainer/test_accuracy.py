"""Each row of the results in docs/training.md, less than a point below what it says."""

import re
from pathlib import Path

import numpy as np
import pytest
from trainer.helpers import memconv, metrics

from train.config_files import shipped_configs

PAGE = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
CLAIMS = {
    name: [float(percent) for percent in cell.split("%, ")]
    for name, cell in re.findall(r"^\| `(digits\S*)` \| ([\d.%, ]+)% \|$", PAGE, re.MULTILINE)
}


def test_each_digits_config_has_a_result():
    assert set(CLAIMS) == {name for name in shipped_configs() if name.startswith("digits")}


@pytest.mark.slow
@pytest.mark.parametrize("name", CLAIMS)
def test_accuracy_on_the_digits(name, tmp_path):
    runs = [tmp_path / str(seed) for seed in range(len(CLAIMS[name]))]
    for seed, out in enumerate(runs):
        assert memconv("train", name, f"train.seed={seed}", "--out", out, "--devices", 1, "--no-compare") == 0
    mean = np.mean([100 * metrics(out)[-1]["test_accuracy"] for out in runs])
    assert mean > np.mean(CLAIMS[name]) - 0.9  # Another processor's rounding moves up to 3 images.
