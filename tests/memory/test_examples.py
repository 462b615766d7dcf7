import re
import runpy
from pathlib import Path

import pydantic
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def figures(name, capsys, monkeypatch):
    """What the example printed, and its kept and planned bytes before and after."""
    monkeypatch.setattr("sys.argv", [name])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    printed, size = capsys.readouterr().out, pydantic.TypeAdapter(pydantic.ByteSize).validate_python
    return printed, *(
        [size(re.search(f"{word}:.*?{figure}", printed, re.DOTALL)[1]) for word in ("Before", "After")]
        for figure in (r"Kept: (\S+ \w+)", r"(\S+ \w+) of temporaries")
    )


@pytest.mark.parametrize(
    ("name", "kept_saving", "planned_saving"),
    [("tied_weights", 5, 5), ("channel_distances", 100, 100), ("similarity_resnet", 50, 10), ("kept_twice", 5, 2)],
)
def test_an_example_prints_less_memory_after_than_before(name, kept_saving, planned_saving, capsys, monkeypatch):
    printed, kept, planned = figures(name, capsys, monkeypatch)
    assert kept[0] >= kept_saving * kept[1]
    assert planned[0] >= planned_saving * planned[1]
    if name == "kept_twice":
        assert re.findall(r"without jit: (\d)", printed) == ["2", "1", "1"]
        assert "x is kept once" in printed


def test_a_loop_of_30_terms_plans_two_copies_of_its_input(capsys, monkeypatch):
    _, kept, planned = figures("weighted_loop", capsys, monkeypatch)
    copy = 10 * 1024 * 1024 * 4
    assert min(kept[0], planned[0]) >= 28 * copy
    assert kept[1] <= 3.2 * copy  # The input, the sum and the factor of its square.
    assert planned[1] <= 2.01 * copy
