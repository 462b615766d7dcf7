"""Run folders of format 1 must open in every release. Never write format-1.zip again: add a file for a new format.

It holds this run, stopped after its first epoch:

    memconv train model.width=2 model.blocks=1,1 train.epochs=2 train.batch_size=256 data.crop_padding=1 data.flip=true
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from trainer.helpers import losses, memconv

from memconv.models._run_format import named_arrays
from train.config_files import load_config
from train.step import abstract_training


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    return tmp_path


def test_its_weights_give_the_same_result(stored, capsys):
    assert memconv("eval", stored, "--json") == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["step"], result["examples"], result["correct"]) == (6, 359, 40)
    assert result["loss"] == pytest.approx(2.290038, abs=1e-5)


def test_it_resumes_to_the_same_losses(stored):
    assert memconv("train", stored / "config.toml", "--out", stored, "--devices", 1, "--no-compare") == 0
    assert list(json.loads((stored / "summary.json").read_text())["memory"]) == ["this run (similarity)"]
    np.testing.assert_allclose(losses(stored), [(2.363824, 2.290038), (2.297957, 2.287243)], atol=5e-4)


@pytest.mark.parametrize(
    ("conv", "name", "shape"),
    [
        ("ordinary", "kernel", (3, 3, 8, 8)),
        ("distance", "kernel", (3, 3, 8, 8)),
        ("adder", "kernel", (3, 3, 8, 8)),
        ("mirror", "free", (3, 2, 8, 8)),
        ("p4", "free", (3, 3, 8, 2)),
    ],
)
def test_the_other_layers_and_sgd_keep_their_names(conv, name, shape):
    config = load_config("digits", [f"model.conv={conv}", "model.width=8", "model.blocks=1", "optimizer.name=sgd"])
    arrays = named_arrays(abstract_training(config).abstract_state)
    for part in ("params", "opt_state.1.0.trace"):
        assert arrays[f"{part}.body.stages.0.0.first.conv.{name}"].shape == shape
