"""Steps that are too large: fitted to a budget, or refused."""

import json
import re

import numpy as np
import pytest
from trainer.helpers import losses, memconv

from train.config_files import load_config
from train.continuing import default_folder
from train.errors import UserError

DEEP = ("model.blocks=2", "data.size=16", "train.epochs=1", "train.batch_size=32")
TERABYTES = ("model.width=64", "model.blocks=1", "data.size=512", "train.batch_size=4096")


def peak(folder):
    return json.loads((folder / "summary.json").read_text())["memory"]["this run (ordinary)"]["peak_bytes"]


@pytest.mark.parametrize(
    ("devices", "parts"), [(1, 1), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(2, 1), (1, 2)])]
)
def test_a_budget_lowers_the_plan_and_keeps_the_losses(tiny, tmp_path, devices, parts):
    command = ("train", tiny, *DEEP, f"train.accumulate={parts}", "--devices", devices)
    plain, fitted = tmp_path / "plain", tmp_path / "fitted"
    assert memconv(*command, "--out", plain) == 0
    budget = int(0.9 * peak(plain))
    assert memconv(*command, f"train.memory_budget={budget / 1000}kB", "--out", fitted) == 0
    assert peak(fitted) <= budget
    np.testing.assert_allclose(losses(fitted), losses(plain), rtol=1e-4)
    assert memconv(*command, "--out", fitted) == 0  # It is the same run under any budget.


def test_a_budget_is_no_part_of_a_run_s_name(tiny):
    config = load_config(tiny, ["train.memory_budget=8GB"])
    assert config.train.memory_budget == 8 * 10**9
    assert default_folder("tiny", config) == default_folder("tiny", load_config(tiny))
    for text in ("0", "much", "true"):
        with pytest.raises(UserError, match=r"train\.memory_budget = "):
            load_config(tiny, [f"train.memory_budget={text}"])


def test_a_budget_that_cannot_be_met(tiny, tmp_path, refusal):
    message = refusal("train", tiny, "train.memory_budget=1kB", "--out", tmp_path, "--devices", 1)
    assert re.search(r"does not fit in 1.0 kB.*the least that was found is about [\d.]+ kB", message)
    assert "Alive at the peak" in message
    assert not (tmp_path / "run.json").exists()


def test_profile_shows_the_peak_before_it_refuses_a_step(tiny, tmp_path, refusal, monkeypatch):
    monkeypatch.setattr("train.devices.Devices.memory_limit", lambda _: 1000)
    assert "the step does not fit" in refusal("profile", tiny, "--out", tmp_path)
    assert "_resnet.py" in (tmp_path / "peak.txt").read_text(encoding="utf-8")
    assert (tmp_path / "peak.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("command", ["train", "compare", "profile"])
def test_a_plan_of_terabytes_is_an_error(command, tiny, tmp_path, refusal, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("train.fit.largest_batch", lambda *_, **__: 8)  # Its search has a test of its own.
    assert re.search("too large|does not fit", refusal(command, tiny, *TERABYTES))
