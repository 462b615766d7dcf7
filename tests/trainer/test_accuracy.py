"""The shipped digits configs reach what the docs say."""

import pytest
from trainer.helpers import memconv, metrics

from train.config_files import shipped_configs


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in shipped_configs() if name.startswith("digits")])
def test_accuracy_on_the_digits(name, tmp_path):
    assert memconv("train", name, "--out", tmp_path, "--devices", 1) == 0
    assert metrics(tmp_path)[-1]["test_accuracy"] >= (0.97 if name in ("digits", "digits-compressed") else 0.95)
