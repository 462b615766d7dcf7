"""The cases, the saved results and what the page makes of them."""

import pytest

from benchmarks import report
from benchmarks.cases import all_cases
from benchmarks.rates import _PASSES
from benchmarks.results import CaseResult, Machine, Measurement, Results
from benchmarks.runner import waves
from benchmarks.targets import TARGETS, WIDE_LAYER
from benchmarks.work import terms_by_kind

MACHINE = Machine(
    platform="cpu",
    hardware="A <CPU> | 2 cores",
    versions={"jax": "1"},
    memory_bytes=1e9,
    instructions_per_second=1e9,
    bytes_per_second=1e9,
    limits_are_rated=False,
)


def case_result(work="work", **seconds):
    contenders = {
        name.replace("_", "-"): Measurement(status=time)
        if isinstance(time, str)
        else Measurement(status="ok", forward_backward=time)
        for name, time in seconds.items()
    }
    return CaseResult(work=work, instructions=5 * 10**8, least_bytes=10**8, contenders=contenders)


def summary_row(results, work):
    (row,) = (line for line in report.summary(results).splitlines() if work in line)
    return [cell.strip() for cell in row.split("|")[3:5]]


def step_verdict(**cases):
    results = Results(machine=MACHINE, cases={name.replace("_", "-"): result for name, result in cases.items()})
    return summary_row(results, "ResNet-18 step")


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_each_target_has_cases_and_each_case_one_name_and_one_wave(platform):
    cases = all_cases(platform)
    assert len({case.name for case in cases}) == len(cases)
    assert {target for case in cases for target in case.targets} >= {t for t in TARGETS if platform in t.platforms}
    grouped = waves([(case, case.entrants(platform)) for case in cases], platform)
    assert [case for wave in grouped for case, _ in wave] == cases


def test_the_work_has_the_sizes_that_the_targets_name():
    cases = {case.name: case for case in all_cases("gpu")}
    assert cases["similarity"].work.terms == 128 * 32 * 32 * 9 * 64 * 64
    assert round(cases["step-similarity"].work.terms / 1e9) == 71
    assert cases["distance"].work.output_shape == (128, 991, 5, 200)
    assert [sum(name.startswith(f"similarity-{size}-") for name in cases) for size in (32, 224)] == [11, 11]
    assert not any(case.cut_from for case in cases.values())


def test_a_seed_draws_only_the_random_shapes():
    changed = [a.name for a, b in zip(all_cases("cpu"), all_cases("cpu", seed=1), strict=True) if a.work != b.work]
    assert changed == ["random-similarity", "random-adder", "random-distance"]


def test_a_verdict_takes_the_fastest_exact_peer_of_every_case():
    ahead = case_result(memconv=1, jax_custom_vjp=9, torch_compile=4, expanded=0.1, ordinary=0.1)
    short = case_result(memconv=1, jax_custom_vjp=2, torch_compile=4)
    assert step_verdict(step_similarity=ahead, step_adder=ahead) == ["4.00×", "yes"]
    assert step_verdict(step_similarity=ahead, step_adder=short) == [
        "2.00× to 4.00×",
        "no: missed in 1 of 2, most in step-adder",
    ]


def test_a_target_never_holds_for_want_of_a_measurement():
    ahead = case_result(memconv=1, jax_custom_vjp=9, torch_compile=4)
    no_torch = case_result(memconv=1, jax_custom_vjp=9, torch_compile="not installed")
    wrong = case_result(memconv="wrong", jax_custom_vjp=9, torch_compile=4)
    assert step_verdict() == ["–", "not measured"]
    assert step_verdict(step_similarity=ahead, step_adder=wrong)[1] == "undecided: 1 of 2 cases measured"
    assert step_verdict(step_similarity=ahead, step_adder=no_torch)[1] == "undecided: a peer was not measured"


def test_a_section_shows_shares_cuts_and_missing_peers_as_plain_text():
    result = case_result("U[B]", memconv=1, torch_compile="not installed").model_copy(update={"cut_from": 128})
    text = report.full_tables(Results(machine=MACHINE, cases={"similarity": result}))
    for part in ("50% of instructions", r"U\[B\] (batch cut from 128)", "Not installed: torch.compile", "&lt;CPU&gt;"):
        assert part in text


def test_a_median_is_judged_in_place_of_each_case():
    wide = [case.name for case in all_cases("cpu") if WIDE_LAYER[0] in case.targets]
    cases = {name: case_result(memconv=1, jax_custom_vjp=9, torch_compile=2.5 + (i > 9)) for i, name in enumerate(wide)}
    results = Results(machine=MACHINE, cases=cases)
    assert summary_row(results, "at the median")[0] == "3.50×"
    results.cases = {name: cases[name] for name in wide[:11]}
    assert summary_row(results, "at the median") == ["2.50×", "no"]


def test_the_fastest_expanded_square_is_shown_with_its_error():
    result = case_result(memconv=2, expanded=4, expanded_conv=1)
    result.contenders["expanded-conv"].error = 0.3
    results = Results(machine=MACHINE, cases={"squared": result})
    assert "1,000 (error 3e-01)" in report.full_tables(results)
    assert summary_row(results, "expanded square") == ["0.50×", "no: missed in 1 of 1, most in squared"]


def test_a_cpu_has_a_limit_for_each_kind_of_term():
    rates = {"instructions_per_second": 0, "terms_per_second": {"adder": 100, "l1 similarity": 50}}
    result = case_result(memconv=4).model_copy(update={"terms": {"adder": 100, "l1 similarity": 100}})
    assert MACHINE.model_copy(update=rates).shares(result, "memconv")["instructions"] == 0.75
    assert {kind for case in all_cases("cpu") for kind in terms_by_kind(case.work)} <= _PASSES.keys()


def test_merging_keeps_other_contenders_of_the_same_work_only():
    results = Results(machine=MACHINE, cases={"a": case_result(memconv=2, jax_plain=8)})
    results.merge("a", case_result(memconv=1))
    assert results.cases["a"].lead_over("jax-plain") == 8
    results.merge("a", case_result("other work", memconv=1))
    assert list(results.cases["a"].contenders) == ["memconv"]


def test_results_of_another_machine_are_moved_aside(tmp_path):
    path, saved = tmp_path / "results.json", Results(machine=MACHINE, cases={"a": case_result(memconv=1)})
    saved.write(path)
    assert Results.continued(path, MACHINE) == saved
    assert Results.continued(path, MACHINE.model_copy(update={"versions": {"jax": "2"}})).cases == {}
    assert [Results.read(kept) for kept in tmp_path.iterdir()] == [saved]


@pytest.mark.parametrize("text", ["", "{", '{"format": 2}'])
def test_a_damaged_file_of_results_is_refused_and_kept(tmp_path, text):
    path = tmp_path / "results.json"
    path.write_text(text)
    with pytest.raises(SystemExit, match=r"results\.json does not hold benchmark results"):
        Results.continued(path, MACHINE)
    assert path.read_text() == text


def test_only_the_text_between_one_platforms_markers_is_replaced(tmp_path):
    page = tmp_path / "page.md"
    for platform, text in (("cpu", "old"), ("gpu", "kept"), ("cpu", "new")):
        report.write_section(page, platform, text)
    lines = [line for line in page.read_text().splitlines() if line and not line.startswith("<!--")]
    assert lines == ["# Performance", "## CPU", "new", "## GPU", "kept"]
    page.write_text("prose <!-- begin cpu results --> more prose")
    with pytest.raises(SystemExit, match="once each"):
        report.write_section(page, "cpu", "new")
