"""More epochs, runs side by side, TensorBoard, fine-tuning and layers of one's own."""

import json
import shutil

import numpy as np
import pytest
from trainer.helpers import memconv, metrics

from train.config_files import load_config
from train.continuing import default_folder


@pytest.fixture(scope="module")
def longer(unbroken, tiny, tmp_path_factory):
    run = shutil.copytree(unbroken, tmp_path_factory.mktemp("runs") / "_$longer^[b]$")
    assert memconv("train", tiny, "train.epochs=6", "--out", run, "--devices", 1, "--tensorboard") == 0
    return run


def test_added_epochs_follow_the_run_s_own(longer, unbroken, tiny, refusal):
    lines = metrics(longer)
    assert (lines[:4], [line["epoch"] for line in lines[4:]]) == (metrics(unbroken), [5, 6])
    assert lines[-1]["train_loss"] < lines[3]["train_loss"]
    assert json.loads((longer / "summary.json").read_text())["accuracy"] == lines[-1]["test_accuracy"]
    assert load_config(longer / "config.toml") == load_config(tiny, ["train.epochs=6", "train.restarts=4"])
    assert memconv("train", tiny, "train.epochs=6", "--out", longer) == 0
    assert "train.epochs is 6 there and 4 here" in refusal("train", tiny, "--out", longer)
    assert "train.seed" in refusal("train", tiny, "train.epochs=8", "train.seed=1", "--out", longer)


def test_tensorboard_has_each_step(longer):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(longer / "tensorboard")).Reload()
    losses, scores = (
        {event.step: make_ndarray(event.tensor_proto) for event in events.Tensors(name)}
        for name in ("train/loss", "test/accuracy")
    )
    assert (list(losses), list(scores)) == (list(range(21, 31)), [25, 30])
    last = metrics(longer)[-1]
    np.testing.assert_allclose(np.mean(list(losses.values())[5:]), last["train_loss"], rtol=1e-6)
    np.testing.assert_allclose(scores[30], last["test_accuracy"], rtol=1e-6)


def test_runs_side_by_side(longer, unbroken, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert memconv("runs", unbroken, longer.parent, tmp_path, "--plot", tmp_path / "all.svg") == 1
    shown = capsys.readouterr()
    assert f"{tmp_path}: not a run folder" in shown.err
    for text in (longer.name, "train.epochs=4", "6/6", f"{metrics(longer)[-1]['test_accuracy']:.2%} test"):
        assert text in shown.out
    assert "train.seed" not in shown.out
    assert longer.name in (tmp_path / "all.svg").read_text()
    assert memconv("runs", longer, unbroken, "--json") == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["metrics"] for row in rows] == [metrics(longer), metrics(unbroken)]


def test_a_command_finds_its_run_under_another_release_s_name(unbroken, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(unbroken, "runs/tiny-0123abcd")
    assert default_folder("tiny.toml", load_config(tiny)).name == "tiny-0123abcd"
    for override in ("train.epochs=5", "data.path=other.npz"):
        assert default_folder("tiny.toml", load_config(tiny, [override])).name != "tiny-0123abcd"
