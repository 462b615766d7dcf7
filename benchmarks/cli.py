"""`python -m benchmarks`: check and time memconv and its peers on the device that JAX picks, and write the page."""

import argparse
import fnmatch
import pathlib
import shlex
import tempfile
import time
from collections.abc import Sequence
from typing import TypeVar

from benchmarks import machine, report, worker
from benchmarks.cases import Case, all_cases
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.results import Results
from benchmarks.runner import Entry, Runner, waves

Named = TypeVar("Named", Case, Contender)

_ROOT = pathlib.Path(__file__).parents[1]
_SAVED = _ROOT / "benchmarks" / "saved"
_PLATFORMS = ("cpu", "gpu")


def _positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"must be positive, got {text}")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, size = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("cases", nargs="*", metavar="CASE", help="names or patterns, such as 'distance*' (default: all)")
    add("--contenders", nargs="+", default=[], metavar="NAME", help=f"of {', '.join(c.name for c in CONTENDERS)}")
    add("--list", action="store_true", help="show the cases, and run nothing")
    add("--report", action="store_true", help="write the page and the plots from the saved results, and run nothing")
    add("--resume", action="store_true", help="skip what is already measured")
    size("--full", dest="size", action="store_const", const="full", help="whole batches and every peer on every case")
    size("--tiny", dest="size", action="store_const", const="tiny", help="tiny shapes, to try the harness")
    add("--seed", type=int, default=0, help="draws the random shapes (default: 0)")
    add("--out", type=pathlib.Path, help="the folder for results, page and plot (default: benchmarks/saved and docs)")
    add("--jobs", type=int, default=machine.cores(), help="programs that compile at once (default: one for each core)")
    add("--memory-gb", type=_positive, help="the largest plan that may run (default: 12 on a CPU, 60%% of a GPU)")
    add("--minutes", type=_positive, help="start no cases that are likely to end later than this")
    parser.set_defaults(size="default")
    return parser


def _matching[Named: (Case, Contender)](items: Sequence[Named], patterns: Sequence[str], kind: str) -> list[Named]:
    names = [item.name for item in items]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise SystemExit(f"No {kind} matches {pattern!r}. There are: {', '.join(names)}")
    return [item for item in items if not patterns or any(fnmatch.fnmatch(item.name, p) for p in patterns)]


def _entries(options: argparse.Namespace, chosen: Sequence[Contender], results: Results) -> list[Entry]:
    """What to run. A contender that is asked for by its whole name runs even where it is known to be slow."""

    def is_done(case: Case, contender: Contender) -> bool:
        saved = results.cases.get(case.name)
        found = saved.contenders.get(contender.name) if saved and saved.work == str(case.work) else None
        return options.resume and found is not None and found.status == "ok"

    platform = results.machine.platform
    entries: list[Entry] = []
    for case in _matching(all_cases(platform, options.size, options.seed), options.cases, "case"):
        entrants = case.entrants(platform, asked_for=options.contenders)
        if contenders := [c for c in entrants if c in chosen and not is_done(case, c)]:
            entries.append((case, contenders))
    return entries


def _command(options: argparse.Namespace) -> str:
    """The command that repeats these measurements."""
    words = ["python", "-m", "benchmarks", *options.cases]
    words += [f"--{options.size}"] * (options.size != "default") + ["--seed", str(options.seed)] * bool(options.seed)
    return shlex.join(words + ["--contenders"] * bool(options.contenders) + options.contenders)


def _run(options: argparse.Namespace, out: pathlib.Path) -> bool:
    """Measures and saves the chosen cases. Returns whether every contender that ran was right."""
    start, all_right = time.monotonic(), True
    chosen, this = _matching(CONTENDERS, options.contenders, "contender"), worker.describe_machine()
    worker.preload(chosen, this.platform)
    out.mkdir(parents=True, exist_ok=True)
    path = out / f"performance-{this.platform}.json"
    results = Results.continued(path, this)
    with tempfile.TemporaryDirectory() as torch_cache:
        runner = Runner(this, options.jobs, 1e9 * (options.memory_gb or 0) or this.memory_bytes, torch_cache)
        began = time.monotonic()
        for wave in waves(_entries(options, chosen, results), this.platform):
            last_wave, began = time.monotonic() - began, time.monotonic()
            if options.minutes and began + min(last_wave, 60) - start > 60 * options.minutes:
                print(f"Stopped, so as to end within {options.minutes:g} minutes. Go on with --resume.")
                break
            for case, result in runner.run(wave):
                for measurement in result.contenders.values():
                    measurement.command = _command(options)
                    all_right &= measurement.status not in ("wrong", "failed")
                results.merge(case.name, result)
                results.write(path)
                table = report.details(results.machine, {case.name: results.cases[case.name]})
                print(f"\n[{time.monotonic() - start:.0f} s] {case.name}: {case.work}\n{table}", flush=True)
    return all_right


def _write_page(out: pathlib.Path, docs: pathlib.Path) -> None:
    from benchmarks.plot import write_plot

    saved = [path for platform in _PLATFORMS if (path := out / f"performance-{platform}.json").exists()]
    if not saved:
        raise SystemExit(f"{out} holds no saved results.")
    for path in saved:
        results, plot = Results.read(path), docs / path.with_suffix(".png").name
        path.with_suffix(".md").write_text(report.full_tables(results), encoding="utf-8")
        write_plot(results, plot)
        report.write_section(docs / "performance.md", results.machine.platform, report.section(results, plot.name))
        print(f"\n{results.machine.hardware}\n{report.summary(results)}")
    print(f"\nWrote {docs / 'performance.md'}, and the full tables in {out}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error(f"argument --jobs: must be positive, got {options.jobs}")
    cases = _matching(
        all_cases("cpu", options.size if options.size == "tiny" else "full", options.seed), options.cases, "case"
    )
    if options.list:
        print("\n".join(f"{case.name:28} {case.work}" for case in cases))
        return 0
    out = options.out or _ROOT / ("runs/tiny" if options.size == "tiny" else _SAVED)
    all_right = options.report or _run(options, out)
    _write_page(out, _ROOT / "docs" if out == _SAVED else out)
    return 0 if all_right else 1
