"""The command, with real worker processes."""

import pytest

from benchmarks import cli
from benchmarks.cases import all_cases
from benchmarks.contenders import Contender
from benchmarks.results import Results
from benchmarks.runner import Runner


@pytest.mark.slow
def test_a_run_is_saved_written_up_and_resumed(tmp_path, monkeypatch):
    arguments = ["similarity", "--tiny", "--out", str(tmp_path), "--contenders", "memconv", "jax-plain"]
    assert cli.main(arguments) == 0
    (path,) = tmp_path.glob("*.json")
    results = Results.read(path)
    assert results.cases["similarity"].lead_over("jax-plain") > 0
    page = (tmp_path / "performance.md").read_text()
    assert "`python -m benchmarks similarity --tiny --contenders memconv jax-plain`" in page
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.setattr(cli.worker, "describe_machine", lambda: results.machine)
    (tmp_path / "performance.md").unlink()
    assert cli.main([*arguments, "--resume"]) == 0
    assert Results.read(path) == results
    assert (tmp_path / "performance.md").read_text() == page

    missing = Contender("missing", "missing", "nowhere:build", needs=("a_module_that_is_not_installed",))
    crashing = Contender("crashing", "crashing", "math:sqrt")
    case = next(case for case in all_cases("cpu", "tiny") if case.name == "loop")
    ((_, result),) = Runner(results.machine, 1, 1e9, str(tmp_path)).run([(case, [missing, crashing])])
    assert [found.status for found in result.contenders.values()] == ["not installed", "failed"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["simlarity"], "No case matches 'simlarity'"),
        (["--contenders", "numpy"], "No contender matches 'numpy'"),
        (["--report"], "holds no saved results"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(["--out", str(tmp_path), *arguments])
    assert not any(tmp_path.iterdir())
