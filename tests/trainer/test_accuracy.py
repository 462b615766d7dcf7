"""The shipped digits configs reach what the docs say."""

import pytest
from trainer.helpers import memconv, metrics

from train.config_files import shipped_configs


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in shipped_configs() if name.startswith("digits")])
def test_accuracy_on_the_digits(name, tmp_path):
    assert memconv("train", name, "--out", tmp_path, "--devices", 1) == 0
    assert metrics(tmp_path)[-1]["test_accuracy"] >= (0.97 if name in ("digits", "digits-compressed") else 0.95)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("name", ["digits-distance", "digits-adder"])
def test_recipes_with_fast_templates_do_not_rest_on_one_seed(name, seed, tmp_path):
    assert memconv("train", name, f"train.seed={seed}", "--out", tmp_path, "--devices", 1) == 0
    assert metrics(tmp_path)[-1]["test_accuracy"] >= 0.95
