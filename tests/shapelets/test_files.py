"""`read_ucr`, and the example that uses it."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from memconv.shapelets import read_ucr

HEADER = "#A comment: with a colon\n@problemName Tiny\n@timeStamps false\n@classLabel true a b\n@data\n"


def write(path, text):
    path.write_text(text, encoding="utf-8", newline="")
    return path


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
    series, labels = read_ucr(write(tmp_path / name, text))
    assert [one.tolist() for one in series] == [[[1, 2.5, 3]], [[4, -5]]]
    assert labels.tolist() == ["a", "b"]


def test_a_missing_value_within_a_series_is_a_gap(tmp_path):
    (one,), _ = read_ucr(write(tmp_path / "a.ts", HEADER + "1,?,3:4,5,NaN:a\n"))
    assert_array_equal(one, [[1, np.nan, 3], [4, 5, np.nan]])


def test_a_label_may_begin_as_a_comment_does(tmp_path):
    assert read_ucr(write(tmp_path / "a.tsv", "#1\t1\n@home\t2\n"))[1].tolist() == ["#1", "@home"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "a,1,2\n", "expected a .tsv or .ts file"),
        ("a.tsv", "\n", "no series"),
        ("a.ts", "", "no series"),
        ("a.tsv", "a,1,2\nb,3,4\n", "separated by tabs"),
        ("a.tsv", "a\t1\t2\nb\t3\n", "columns changed from 3 to 2 at row 2"),
        ("a.tsv", "a\t1\t2\nb\t3,5\t4\n", "series 2.*'3,5'"),
        ("a.tsv", "a\t1\tinf\t3\nb\t3\t5\t4\n", "series 1: it holds an infinity"),
        ("a.tsv", "a\t1\t2\n\t3\t4\n", "series 2: it has no label"),
        ("a.tsv", "label\t0\t1\t2\na\t1\t5\t3\nb\t3\t5\t4\n", "first line numbers the columns"),
        ("a.ts", "@targetLabel true\n@data\n1,2:0.5\n", "@classLabel true"),
        ("a.ts", HEADER + "1,2:3:a\n", "series 1.*same length"),
    ],
)
def test_a_bad_file_gets_a_message(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_ucr(write(tmp_path / name, text))


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    def run(*args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["shapelets.py", *map(str, args)])
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "shapelets.py"))
        return float(re.search(r"accuracy: (\S+)", capsys.readouterr().out)[1])

    return run


def test_the_example_learns_the_generated_series(example, tmp_path):
    assert example() >= 0.95
    assert (tmp_path / "shapelets.png").read_bytes().startswith(b"\x89PNG")


def test_the_example_scores_the_test_file_beside_the_one_named(example, tmp_path):
    up, down = "0,1,2,2:5,5,5,5:$\\up$\n", "9,5,1:5,5,5:down\n"
    train = write(tmp_path / "Tiny_TRAIN.ts", HEADER + (up + down) * 2)
    write(tmp_path / "Tiny_TEST.ts", HEADER + up + down * 2 + up.replace("$\\up$", "down"))
    assert example(train, "--shapelets", 600) == 0.75
    assert example(train, "--shapelets", 600, "--folds", 2) == 1
