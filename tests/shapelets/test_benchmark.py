"""The comparison with aeon and tslearn, as far as it runs without them."""

from pathlib import Path

import numpy as np

from benchmarks.shapelets import data, worker
from benchmarks.shapelets.__main__ import main


def test_the_docs_show_the_saved_results(capsys):
    main([])
    page = (Path(__file__).parents[2] / "docs" / "shapelets.md").read_text("utf-8")
    tables = capsys.readouterr().out.strip().split("\n\n")
    assert [table in page for table in tables] == [True, True]


def test_a_contender_is_scored_on_the_exported_test_split(tmp_path, monkeypatch):
    series = [np.full((2, steps), steps % 2.0) for steps in range(20, 28)]
    labels = np.arange(8) % 2
    monkeypatch.setattr(data, "_shipped", lambda *_: [(series, labels), (series[:4], np.array([0, 1, 0, 0]))])
    data.export(tmp_path)
    assert worker.measure("memconv", tmp_path, "GunPoint", 0)["accuracy"] == 0.75
