"""The tables of the page, in Markdown."""

import html
import pathlib
import re
import statistics
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from benchmarks.cases import Case, all_cases
from benchmarks.contenders import CONTENDERS
from benchmarks.results import CaseResult, Machine, Results
from benchmarks.targets import TARGETS, Target
from memconv.memory._tables import format_bytes

TITLES = {contender.name: contender.title for contender in CONTENDERS}
_NOTHING = "–"


def _text(text: str) -> str:
    """`text` as it is, whatever Markdown would make of it."""
    return re.sub(r"([\\|*`\[\]])", r"\\\1", html.escape(text, quote=False))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    table = tabulate([[_text(cell) for cell in row] for row in rows], headings, "github", disable_numparse=True)
    return re.sub(r"-{4,}", "---", re.sub(r" {2,}", " ", table))


def _cell(value: float | None, form: str) -> str:
    return _NOTHING if value is None else form.format(value)


def _milliseconds(seconds: float | None) -> str:
    return _cell(seconds and 1e3 * seconds, "{:,.0f}" if seconds and seconds >= 0.1 else "{:.3g}")


def _share(machine: Machine, result: CaseResult, name: str) -> str:
    shares = {} if name == "ordinary" or name.startswith("expanded") else machine.shares(result, name)
    limit = max(shares, key=shares.__getitem__, default=None)
    return f"{shares[limit]:.0%} of {limit}" if limit else _NOTHING


def _lacks_a_rival(target: Target, case: Case, result: CaseResult, platform: str) -> bool:
    rivals = [c.name for c in case.entrants(platform) if c.name in target.rivals or c.role in target.rivals]
    return any(
        name not in result.contenders or result.contenders[name].status not in ("ok", "too large") for name in rivals
    )


def _verdict(target: Target, cases: Sequence[Case], results: Results) -> tuple[str, str]:
    """The range of a target's figures, and whether it holds."""
    machine, run = results.machine, [(case, results.cases[case.name]) for case in cases if case.name in results.cases]
    figures = {case.name: figure for case, result in run if (figure := target.figure(result, machine)) is not None}
    if not figures:
        return _NOTHING, "not measured"
    measured = len(figures)
    figures = {"the median": statistics.median(figures.values())} if target.median else figures
    span = " to ".join(dict.fromkeys(target.form.format(pick(figures.values())) for pick in (min, max)))
    misses = [name for name, figure in figures.items() if not target.holds(figure)]
    if misses:
        worst = (max if target.at_most else min)(misses, key=figures.__getitem__)
        return span, "no" if target.median else f"no: missed in {len(misses)} of {len(figures)}, most in {worst}"
    if measured < len(cases):
        return span, f"undecided: {measured} of {len(cases)} cases measured"
    if any(_lacks_a_rival(target, case, result, machine.platform) for case, result in run):
        return span, "undecided: a peer was not measured"
    return span, "yes"


def summary(results: Results) -> str:
    platform = results.machine.platform
    cases = all_cases(platform)
    rows = [
        (
            target.work,
            f"{target.against}: at {'most' if target.at_most else 'least'} {target.form.format(target.bound)}",
            *_verdict(target, [case for case in cases if target in case.targets], results),
        )
        for target in TARGETS
        if platform in target.platforms
    ]
    return _table(("Work", "Target", "Measured", "Holds"), rows)


def _expanded(result: CaseResult) -> str:
    if not (name := result.fastest("inexact")):
        return _NOTHING
    return f"{_milliseconds(result.seconds(name))} (error {_cell(result.contenders[name].error, '{:.0e}')})"


def _overview(machine: Machine, cases: dict[str, CaseResult]) -> str:
    def row(name: str, result: CaseResult) -> tuple[str, ...]:
        peer, ours = result.fastest("exact", "kernel"), result.contenders.get("memconv")
        return (
            name,
            result.work + (f" (batch cut from {result.cut_from})" if result.cut_from else ""),
            ours.status if ours and ours.status != "ok" else _milliseconds(result.seconds("memconv")),
            f"{_milliseconds(result.seconds(peer))} ({TITLES[peer]})" if peer else _NOTHING,
            _cell(result.lead_over(peer), "{:.2f}×"),
            _expanded(result),
            _milliseconds(result.seconds("ordinary")),
        )

    others = ("Expanded square, ms", "Ordinary layer, ms")
    headings = ("Case", "Work", "memconv, ms", "Fastest exact peer, ms", "Lead", *others)
    return _table(headings, (row(name, result) for name, result in cases.items()))


def details(machine: Machine, cases: dict[str, CaseResult]) -> str:
    def row(case: str, result: CaseResult, name: str) -> tuple[str, ...]:
        found = result.contenders[name]
        if found.status != "ok":
            return case, TITLES[name], ": ".join(filter(None, (found.status, found.detail))), *[_NOTHING] * 7
        return (
            case,
            TITLES[name],
            _milliseconds(found.forward),
            _milliseconds(found.forward_backward),
            _cell(result.lead_over(name), "{:.2f}×"),
            str(found.runs),
            format_bytes(found.peak_bytes),
            _cell(found.compile, "{:.1f}"),
            _share(machine, result, name),
            _cell(found.error, "{:.0e}"),
        )

    times = ("Forward, ms", "With backward, ms", "Over memconv", "Runs")
    headings = ("Case", "Contender", *times, "Peak memory", "Compile, s", "Share of limit", "Error")
    rows = (row(case, result, name) for case, result in cases.items() for name in TITLES if name in result.contenders)
    return _table(headings, rows)


def tables(results: Results) -> dict[str, dict[str, CaseResult]]:
    """The measured cases, under the title of their table."""
    found: dict[str, dict[str, CaseResult]] = {}
    for case in all_cases(results.machine.platform):
        if case.name in results.cases:
            found.setdefault(case.table, {})[case.name] = results.cases[case.name]
    return found


def _conditions(results: Results) -> str:
    machine = results.machine
    measured = [(name, found) for result in results.cases.values() for name, found in result.contenders.items()]
    absent = dict.fromkeys(TITLES.get(name, name) for name, found in measured if found.status == "not installed")
    rates = ", ".join(f"{kind} {rate / 1e9:.1f}" for kind, rate in machine.terms_per_second.items())
    instructions = f"{machine.instructions_per_second / 1e9:,.0f} G instructions and " * bool(
        machine.instructions_per_second
    )
    limits = (
        f"{instructions}{machine.bytes_per_second / 1e9:,.0f} GB a second"
        + f"; in G terms a second, {rates}" * bool(rates)
    )
    lines = [
        f"Hardware: {_text(machine.hardware)}",
        f"Limits, {'as rated' if machine.limits_are_rated else 'measured'}: {limits}",
        "Versions: " + ", ".join(f"{name} {version}" for name, version in machine.versions.items()),
        "Command: " + "; ".join(dict.fromkeys(f"`{found.command}`" for _, found in measured)),
        *["Not installed: " + "; ".join(absent)] * bool(absent),
    ]
    return "\n".join(f"- {line}" for line in lines)


def section(results: Results, plot_name: str) -> str:
    """What stands between one platform's markers on the page."""
    plot = f"![Each peer's time over memconv's, for each case]({plot_name})"
    return "\n\n".join([_conditions(results), summary(results), plot])


def full_tables(results: Results) -> str:
    """A page with every case and contender."""
    parts = [f"# Benchmark results on a {results.machine.platform.upper()}", _conditions(results)]
    for title, cases in tables(results).items():
        every = f"<details><summary>Every contender</summary>\n\n{details(results.machine, cases)}\n\n</details>"
        parts += [f"## {title}", _overview(results.machine, cases), every]
    return "\n\n".join(parts) + "\n"


def write_section(page: pathlib.Path, platform: str, text: str) -> None:
    """Replaces what stands between the platform's markers. A page without them gets them at its end."""
    begin, end = f"<!-- begin {platform} results -->", f"<!-- end {platform} results -->"
    old = page.read_text(encoding="utf-8") if page.exists() else "# Performance\n"
    if begin not in old and end not in old:
        old += f"\n## {platform.upper()}\n\n{begin}\n{end}\n"
    if old.count(begin) != 1 or old.count(end) != 1 or old.index(end) < old.index(begin):
        raise SystemExit(f"{page} must hold {begin} and then {end}, once each. Mend it and run with --report.")
    page.write_text(f"{old[: old.index(begin)]}{begin}\n{text}\n{old[old.index(end) :]}", encoding="utf-8")
