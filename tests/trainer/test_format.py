"""Run folders of format 1 must open in every release. Never write these files again: add one for a new format.

memconv 0.1 wrote them. format-1.zip holds this run, stopped after its first epoch:

    memconv train model.width=2 model.blocks=1,1 train.epochs=2 train.batch_size=256 data.crop_padding=1 data.flip=true

format-1-images.zip holds a folder of 16-bit images, and the runs `digits-distance` and `digits-adder` on it with
`SMALL`. The adder's is stopped after its first epoch.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from trainer.helpers import contents, losses, memconv

from memconv.models import load
from memconv.models._run_format import named_arrays, read_record
from train.config_files import load_config
from train.continuing import stored_config
from train.step import abstract_training

SMALL = ("data.path=images", "model.width=2", "model.blocks=1", "train.epochs=2", "train.batch_size=8")


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    return tmp_path


@pytest.fixture
def beside_images(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format-1-images.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def evaluated(capsys, *words):
    capsys.readouterr()
    assert memconv("eval", *words, "--json") == 0
    return json.loads(capsys.readouterr().out)


def test_its_weights_give_the_same_result(stored, capsys):
    result = evaluated(capsys, stored)
    assert (result["split"], result["step"], result["examples"], result["correct"]) == ("test", 6, 359, 40)
    assert result["loss"] == pytest.approx(2.290038, abs=1e-5)


def test_its_config_file_still_means_its_run(stored):
    assert load_config(stored / "config.toml") == stored_config(read_record(stored), stored)


def test_it_gives_the_same_predictions_and_stays_as_it_is(beside_images):
    before, classifier = contents(Path("distance")), load("distance")
    probabilities = classifier.probabilities(classifier.preprocessing.read("images/b/001.png"))
    np.testing.assert_allclose(probabilities, [[0.30188462, 0.34516397, 0.35295141]], atol=2e-6)
    assert memconv("train", "digits-distance", *SMALL, "--out", "distance", "--devices", 1) == 0
    assert before.items() <= contents(Path("distance")).items()


def test_its_training_images_are_known_while_its_data_last(beside_images, capsys, refusal):
    shutil.copytree("images", "more")
    shutil.copy("images/a/000.png", "more/a/copy.png")
    result = evaluated(capsys, "distance", "data.path=more")
    assert (result["split"], result["examples"], result["left_out"]) == ("test", 6, 25)
    shutil.copy("images/a/000.png", "images/a/copy.png")
    assert "has changed" in refusal("eval", "distance")
    assert evaluated(capsys, "distance", "data.path=more")["split"] == "unverified"


def test_its_own_command_resumes_it_to_the_same_losses_in_format_2(beside_images):
    assert memconv("train", "digits-adder", *SMALL, "--out", "adder", "--devices", 1, "--no-compare") == 0
    np.testing.assert_allclose(losses(Path("adder")), [(1.304700, 1.195931), (1.159453, 1.133269)], atol=5e-4)
    assert list(json.loads(Path("adder/summary.json").read_text())["memory"]) == ["this run (adder)"]
    record = json.loads(Path("adder/run.json").read_text())
    assert (record["format"], record["config"]["model"]["raw"], len(np.load("adder/trained-on.npy"))) == (2, True, 48)
    assert memconv("train", "digits-adder", *SMALL, "--out", "adder", "--devices", 1) == 0


@pytest.mark.slow
def test_a_similarity_resumes_to_the_same_losses(stored):
    assert memconv("train", stored / "config.toml", "--out", stored, "--devices", 1, "--no-compare") == 0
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
    config = load_config(
        "digits", [f"model.conv={conv}", "model.width=8", "model.blocks=1", "optimizer.name=sgd", "model.raw=true"]
    )
    arrays = named_arrays(abstract_training(config).abstract_state)
    for part in ("params", "opt_state.1.0.trace"):
        assert arrays[f"{part}.body.stages.0.0.first.conv.{name}"].shape == shape
