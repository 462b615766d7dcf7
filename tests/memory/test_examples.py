import re
import runpy
from pathlib import Path

import jax
import pydantic
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "kept_saving", "planned_saving"),
    [
        ("tied_weights", 5, 5),
        ("channel_distances", 100, 100),
        ("similarity_resnet", 50, 10),
        ("weighted_loop", 10, 1),
        ("kept_twice", 5, 2),
    ],
)
def test_an_example_prints_less_memory_after_than_before(name, kept_saving, planned_saving, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [name])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    printed, size = capsys.readouterr().out, pydantic.TypeAdapter(pydantic.ByteSize).validate_python
    savings = {r"Kept: (\S+ \w+)": kept_saving}
    if jax.__version_info__ >= (0, 11):  # An older XLA schedules a CPU's program without its barriers.
        savings[r"(\S+ \w+) of temporaries"] = planned_saving
    for figure, saving in savings.items():
        before, after = (size(re.search(f"{word}:.*?{figure}", printed, re.DOTALL)[1]) for word in ("Before", "After"))
        assert before >= saving * after
