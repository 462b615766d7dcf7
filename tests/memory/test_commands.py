import gzip
import json
import os
from pathlib import Path

import pytest

from train import compare_measure, planning
from train.cli import main
from train.config_files import load_config

TINY = ["model.width=4", "model.blocks=[1]", "train.batch_size=16"]
PNG = b"\x89PNG"


def test_compare_as_json_and_as_a_plot(capsys, tmp_path):
    config = tmp_path / "$mine^$.toml"
    config.write_text('extends = "digits"')
    plot = tmp_path / "plots" / "memory.png"
    assert main(["compare", str(config), "digits-ordinary", *TINY, "--json", "--plot", str(plot)]) == 0
    own, plain, ordinary, other = rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["form"] for row in rows] == ["similarity", "plain formula", "ordinary", "ordinary"]
    assert other == ordinary | {"config": "digits-ordinary"}
    weights = 3 * 3 * (1 * 4 + 2 * 4 * 4)
    assert (ordinary["parameters"], own["parameters"]) == (weights + 74, 2 * weights + 74)
    assert own["optimizer_bytes"] == pytest.approx(2 * own["parameter_bytes"], abs=16)
    assert plain["activation_bytes"] > 5 * own["activation_bytes"]
    assert own["peak_bytes"] > own["temp_bytes"] + own["parameter_bytes"] + own["optimizer_bytes"]
    assert plot.read_bytes().startswith(PNG)


@pytest.mark.slow
def test_compare_fits_and_measures_beside_a_users_train_py(capsys, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text("raise SystemExit('the wrong train')")
    (tmp_path / "[red].toml").write_text('extends = "digits-ordinary"')
    monkeypatch.setenv(
        "PYTHONPATH", str(Path(planning.__file__).parents[1]), prepend=os.pathsep * ("PYTHONPATH" in os.environ)
    )
    monkeypatch.chdir(tmp_path)
    assert main(["compare", "[red].toml", *TINY, "--fit", "500kB", "--measure"]) == 0
    memory, fit, measured = (line for line in capsys.readouterr().out.splitlines() if line.startswith("    ordinary"))
    assert " kB" in memory
    assert " ms" in measured
    batch = int(fit.split()[-1])
    configs = [load_config("digits-ordinary", [*TINY, f"train.batch_size={size}"]) for size in (batch, batch + 1)]
    assert [planning.plan(config).peak_bytes <= 500_000 for config in configs] == [True, False]


def test_a_step_that_does_not_fit_is_not_run():
    config = load_config("digits-ordinary", [*TINY, "model.width=250", "data.size=500", "train.batch_size=4001"])
    figures = compare_measure.measure(config, "too large")
    assert figures["step_seconds"] is None
    assert "it needs" in figures["skipped"] or "out of memory" in figures["skipped"]


def test_profile_names_the_layers(tmp_path, capsys):
    assert main(["profile", "digits", *TINY, "--out", str(tmp_path)]) == 0
    assert "XLA's plan" in capsys.readouterr().out
    (trace,) = tmp_path.glob("trace/**/*.xplane.pb")
    assert b"similarity_conv" in trace.read_bytes()
    assert b"_convolve" in gzip.decompress((tmp_path / "memory.prof").read_bytes())
    assert "stage1/block1/first" in (tmp_path / "kept.txt").read_text(encoding="utf-8")
    assert (tmp_path / "kept.png").read_bytes().startswith(PNG)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["compare", "model.width=4"], "at least one config"),
        (["compare", "digits", "digitz"], "digitz"),
        (["compare", "digits", "--plot", "digits.toml"], "must be a file that ends in .png"),
        (["profile", "digits", "digits-p4"], "takes one config"),
    ],
)
def test_a_mistake_gets_one_message(words, message, capsys):
    assert main(words) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
