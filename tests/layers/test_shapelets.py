import argparse
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

shapelets = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "shapelets.py")))

HEADER = "#A comment: with a colon\n@problemName Tiny\n@timeStamps false\n@classLabel true a b\n@data\n"
QUICK = ["--shapelets", "8", "--steps", "60"]


def write(path, text):
    path.write_text(text, encoding="utf-8", newline="")
    return path


def accuracy(capsys):
    return float(re.search(r"accuracy: (\S+)", capsys.readouterr().out)[1])


def test_it_learns_the_generated_series(tmp_path, capsys):
    shapelets.main([*QUICK, "--lengths", "20", "--plot", str(tmp_path / "new" / "plot.png")])
    assert accuracy(capsys) >= 0.95
    assert (tmp_path / "new" / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_it_scores_the_test_file_beside_the_one_named(tmp_path, capsys):
    up, down = "0,1,2,2:5,5,5,5:$\\up$\n", "9,5,1:5,5,5:down\n"
    train = write(tmp_path / "Tiny_TRAIN.ts", HEADER + (up + down) * 2)
    write(tmp_path / "Tiny_TEST.ts", HEADER + up + down * 2 + up.replace("$\\up$", "down"))
    shapelets.main([str(train), *QUICK, "--raw", "--plot", str(tmp_path / "plot.png")])
    assert accuracy(capsys) == 0.75


def test_each_shapelet_is_drawn_on_its_best_match():
    data = shapelets.Series(np.float32([[0, 0, 0, 0], [0, 5, 6, 0]])[..., None], np.array([4, 4]), np.array(["a", "b"]))
    bank = SimpleNamespace(kernel=np.float32([5, 7]).reshape(2, 1, 1), out_features=1, normalize=False)
    (axes,) = shapelets.plot(SimpleNamespace(banks=[bank]), data).axes
    assert axes.lines[0].get_ydata().tolist() == [0, 5, 6, 0]
    assert axes.lines[1].get_xydata().tolist() == [[1, 5], [2, 7]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", "a\t1\t2.5\t3\nb\t4\t-5\tNaN\n"),
        ("a.TSV", '\ufeff"a"\t1\t2.5\t3\r\n\t\t\t\r\nb \t 4\t-5e0\t'),
        ("a.ts", HEADER + "1,2.5,3:a\n4,-5:b\n"),
        ("a.ts", "\ufeff" + HEADER.upper().replace("\n", "\r\n") + "1, 2.5, 3:a \r\n\r\n4,-5,?:b"),
    ],
)
def test_both_formats_give_the_same_series(tmp_path, name, text):
    data = shapelets.read(write(tmp_path / name, text))
    assert_array_equal(data.values[..., 0], [[1, 2.5, 3], [4, -5, np.nan]])
    assert (data.lengths.tolist(), data.labels.tolist()) == ([3, 2], ["a", "b"])


def test_a_label_may_begin_as_a_comment_does(tmp_path):
    assert shapelets.read(write(tmp_path / "a.tsv", "#1\t1\n@home\t2\n")).labels.tolist() == ["#1", "@home"]


def test_cross_validation_scores_each_training_series_once_with_a_model_that_has_not_seen_it(monkeypatch, capsys):
    scored = []

    def count_correct(seen, data):
        assert seen.isdisjoint(data.values[:, 0, 0])
        scored.extend(data.values[:, 0, 0])
        return len(data.labels) - 2

    monkeypatch.setitem(shapelets.run.__globals__, "fit", lambda data, *_: set(data.values[:, 0, 0]))
    monkeypatch.setitem(shapelets.run.__globals__, "count_correct", count_correct)
    shapelets.main(["--folds", "4"])
    assert accuracy(capsys) == 72 / 80
    train, _ = shapelets.load(argparse.Namespace(train=None, test=None, seed=0))
    assert sorted(scored) == sorted(train.values[:, 0, 0])


def test_series_are_scaled_by_the_training_split_alone(tmp_path):
    train = write(tmp_path / "a.tsv", "a\t1000000001\nb\t1000000003\n")
    _, test = shapelets.load(argparse.Namespace(train=train, test=write(tmp_path / "b.tsv", "a\t1000000007\n")))
    assert test.values.item() == 5


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "a,1,2\n", "expected a .tsv or .ts file"),
        ("a.tsv", "\n", "no series"),
        ("a.tsv", "a,1,2\nb,3,4\n", "separated by tabs"),
        ("a.tsv", "a\t1\t2\nb\t3\n", "columns changed from 3 to 2 at row 2"),
        ("a.tsv", "a\t1\t2\nb\t3,5\t4\n", "series 2.*'3,5'"),
        ("a.tsv", "a\t1\tNaN\t3\nb\t3\t5\t4\n", "series 1: step 2 is missing"),
        ("a.tsv", "a\t1\t2\n\t3\t4\n", "series 2: it has no label"),
        ("a.tsv", "label\t0\t1\t2\na\t1\t5\t3\nb\t3\t5\t4\n", "first line numbers the columns"),
        ("a.tsv", "a\t1\t2\na\t3\t4\n", "two classes"),
        ("a.ts", "@targetLabel true\n@data\n1,2:0.5\n", "@classLabel true"),
        ("a.ts", HEADER + "1,2:3:a\n", "series 1.*same length"),
    ],
)
def test_a_bad_file_gets_a_message(tmp_path, capsys, name, text, message):
    with pytest.raises(SystemExit, match="1"):
        shapelets.main([str(write(tmp_path / name, text))])
    assert re.search(f"{name}.*{message}", capsys.readouterr().err)
