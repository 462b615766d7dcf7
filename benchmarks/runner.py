"""Runs cases in waves: a wave's programs compile side by side, and then each is checked and timed alone."""

import contextlib
import dataclasses
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from benchmarks import worker
from benchmarks.cases import Case
from benchmarks.contenders import Contender
from benchmarks.measure import Samples, is_worth_repeating
from benchmarks.program import VALUE, TooLargeError
from benchmarks.results import CaseResult, Machine, Measurement
from benchmarks.work import Step, least_bytes, terms_by_kind

Entry = tuple[Case, Sequence[Contender]]

# A wave ends once it holds this many programs. Each waits in a process of its own, on a GPU with a CUDA context.
_WAVE_PROGRAMS = {"cpu": 8, "gpu": 40}
# A CPU's speed drifts, a shared one's most, so a case's contenders are timed in turns. On a GPU each frees its memory.
_FURTHER_TURNS = {"cpu": 2, "gpu": 0}


def waves(entries: Sequence[Entry], platform: str) -> Iterator[list[Entry]]:
    """Whole networks take longest to compile, so they share waves with each other only."""

    def kind(case: Case) -> tuple[bool, bool]:
        return isinstance(case.work, Step), case.alone

    wave: list[Entry] = []
    for case, contenders in entries:
        if wave and (sum(len(c) for _, c in wave) >= _WAVE_PROGRAMS[platform] or kind(case) != kind(wave[0][0])):
            yield wave
            wave = []
        wave.append((case, contenders))
    if wave:
        yield wave


def _failure(error: Exception) -> Measurement:
    if isinstance(error, TooLargeError):
        return Measurement(status="too large", detail=str(error))
    print(error.__cause__ or error, file=sys.stderr)
    return Measurement(status="failed", detail=f"{type(error).__name__}: {error}".splitlines()[0][:160])


@dataclasses.dataclass
class Runner:
    """`jobs` programs compile at once, and none that plans more than `most_bytes` runs."""

    machine: Machine
    jobs: int
    most_bytes: float
    torch_cache: str

    def run(self, wave: Sequence[Entry]) -> Iterator[tuple[Case, CaseResult]]:
        """Each case of the wave, as soon as its contenders are measured."""
        programs = [(case, contender) for case, contenders in wave for contender in contenders if contender.installed]
        programs.sort(key=lambda program: "compile" not in program[1].name)  # The slowest to compile start first.
        with contextlib.ExitStack() as stack:
            workers = {(case.name, c.name): stack.enter_context(self._worker(c)) for case, c in programs}
            pool = ThreadPoolExecutor(self.jobs)
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            compiles = {
                (case.name, c.name): pool.submit(self._compile, workers[case.name, c.name], case, c)
                for case, c in programs
            }
            references = {case.name: pool.submit(self._reference, case) for case, _ in wave}
            pool.shutdown()
            for case, contenders in wave:
                result = CaseResult(
                    work=str(case.work),
                    cut_from=case.cut_from,
                    instructions=case.work.instructions,
                    terms=terms_by_kind(case.work),
                    least_bytes=least_bytes(case.work),
                )
                for contender in contenders:
                    key = case.name, contender.name
                    result.contenders[contender.name] = (
                        self._measure(workers[key], case, contender, compiles[key], references[case.name])
                        if key in workers
                        else Measurement(status="not installed")
                    )
                self._take_turns(result, {c.name: workers[case.name, c.name] for c in contenders if c.installed})
                yield case, result

    def _take_turns(self, result: CaseResult, processes: dict[str, worker.Worker]) -> None:
        for name, process in list(processes.items()) * _FURTHER_TURNS[self.machine.platform]:
            if is_worth_repeating(result.contenders[name]):
                try:
                    result.contenders[name] = process.call(worker.time_program_again, result.contenders[name])
                except Exception as error:
                    result.contenders[name] = _failure(error)
        for process in processes.values():
            process.shutdown()

    def _worker(self, contender: Contender) -> worker.Worker:
        if "torch" not in contender.needs:
            return worker.Worker()
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if self.machine.platform == "cpu" else {}
        empty = tempfile.mkdtemp(dir=self.torch_cache)  # A shared cache would shorten later compile times.
        return worker.Worker(JAX_PLATFORMS="cpu", TORCHINDUCTOR_CACHE_DIR=empty, **hidden)

    def _compile(self, process: worker.Worker, case: Case, contender: Contender) -> float:
        return process.call(worker.compile_program, contender, case.work, self.machine.platform, self.most_bytes)

    def _reference(self, case: Case) -> Samples | None:
        if case.alone:
            return None
        with worker.Worker() as process:
            return process.call(worker.reference_samples, case.work, self.most_bytes)

    def _measure(
        self,
        process: worker.Worker,
        case: Case,
        contender: Contender,
        compiled: Future[float],
        reference: Future[Samples | None],
    ) -> Measurement:
        if reference.exception():
            return _failure(RuntimeError(f"no reference to check against: {reference.exception()!r}"))
        expected = None if contender.role == "scale" else reference.result()
        expected = {VALUE: expected[VALUE]} if expected and contender.forward_only else expected
        try:
            seconds = compiled.result()
            found = process.call(worker.measure_program, case.work, expected, contender.role != "inexact")
            found.compile = seconds or None
        except Exception as error:  # Whatever one contender does, the others still run.
            found = _failure(error)
        if not (_FURTHER_TURNS[self.machine.platform] and is_worth_repeating(found)):
            process.shutdown()
        return found
