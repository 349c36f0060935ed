"""`bench`: a few threads for each device feed tasks to the workers, which take turns on the device themselves."""

import queue
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol

from kernelwright import referee, tasks
from kernelwright.api.doctor import hardware_name
from kernelwright.core.errors import KernelwrightError, UsageError
from kernelwright.core.files import claimed
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress, digest_of
from kernelwright.core.report import UNCHANGED
from kernelwright.core.shortages import is_out_of_memory
from kernelwright.core.task import Task
from kernelwright.core.verdict import Verdict
from kernelwright.core.version import source_digest
from kernelwright.llm.prompts import Prompts
from kernelwright.reports import Outcome, SuiteReport, write_suite_report
from kernelwright.search.evaluator import LOCAL, Evaluator
from kernelwright.search.llm.assembly import with_loader
from kernelwright.search.llm.settings import ModelSearch
from kernelwright.suites.formats import open_suite
from kernelwright.suites.formats.base import Case, Sample, Suite
from kernelwright.suites.journal import Journal
from kernelwright.suites.scores import score, score_by
from kernelwright.suites.selection import select
from kernelwright.suites.settings import sized_cases
from kernelwright.tasks.libraries import libraries_digest
from kernelwright.toolchain import workers

SELF = "self"
"""As `candidates`: judge each reference against itself."""
SHRINK_TIMEOUT_S = 600
STOP_PATIENCE_S = 3


@dataclass(frozen=True)
class Bench:
    """What to run."""

    suite: str
    out: Path
    policy: Policy
    devices: Sequence[str]
    candidates: str | None = None
    budget_s: float = 60
    language: str | None = None
    search: ModelSearch | None = None
    jobs: int = 1
    """Tasks in flight on each device."""
    only: str = ""
    sizes: Mapping[str, Any] = field(default_factory=dict)
    shrink: bool = False
    unseen: bool = False
    evaluator: Evaluator = LOCAL


class Watcher(Protocol):
    """Is told how the run goes. `working` is called from several threads."""

    def planned(self, count: int) -> None: ...

    def working(self, slot: int, line: str) -> None: ...

    def finished(self, outcome: Outcome, resumed: bool) -> None: ...


@dataclass(frozen=True)
class _Job:
    case: Case
    sample: Sample | None = None


def run_bench(bench: Bench, watcher: Watcher) -> SuiteReport:
    """Reports are written as tasks end, and once more on the way out, even after Ctrl-C."""
    folder = Path(bench.candidates) if bench.candidates not in (None, SELF) else None
    not_tasks = [bench.out, *filter(None, [folder, bench.search.comparison if bench.search else None])]
    suite = open_suite(bench.suite, backward=bench.policy.backward, skip=not_tasks)
    cases = sized_cases(suite, select(suite.cases, bench.only), bench.policy, bench.unseen)
    _check_sizes(cases, bench.sizes)
    jobs = _judging_jobs(suite, cases, folder) if folder else [_Job(case) for case in cases]
    suite.cases = cases  # only now: a candidate for a task that was left out must not go to another
    with claimed(bench.out), Journal(bench.out) as journal:
        return _Run(bench, suite, jobs, journal, watcher).complete()


def _judging_jobs(suite: Suite, cases: Sequence[Case], folder: Path) -> list[_Job]:
    if not folder.is_dir():
        raise UsageError(f"The folder of candidates {folder} does not exist", "Check the path.")
    samples = suite.samples(folder)
    if not any(samples.get(case.name) for case in cases):
        raise UsageError(f"{folder} holds no candidate for any of these tasks", suite.naming)
    return [_Job(case, sample) for case in cases for sample in samples.get(case.name) or [None]]  # type: ignore[list-item]


def _check_sizes(cases: Sequence[Case], sizes: Mapping[str, Any]) -> None:
    """A size need not be in every task, but one that is in none is a mistake."""
    unseen = set(sizes)
    for case in cases:
        if not unseen:
            return
        try:
            unseen -= tasks.settable_names(case.read())
        except KernelwrightError:
            continue
    if unseen:
        raise UsageError(f"No task has a module-level size named {min(unseen)}", "Check the name given to --set.")


class _Run:
    def __init__(self, bench: Bench, suite: Suite, jobs: list[_Job], journal: Journal, watcher: Watcher) -> None:
        self.bench, self.suite, self.jobs, self.journal, self.watcher = bench, suite, jobs, journal, watcher
        watcher.planned(len(jobs))
        names = (bench.evaluator.on_device(hardware_name, device) for device in dict.fromkeys(bench.devices))
        self.hardware = ", ".join(dict.fromkeys(names))
        self.outcomes: dict[int, Outcome] = {}
        self.done: queue.SimpleQueue[tuple[int, Outcome | None, bool] | BaseException] = queue.SimpleQueue()
        self.threads: list[threading.Thread] = []
        self.stopping = threading.Event()

    def complete(self) -> SuiteReport:
        try:
            self._work_off(self.bench.jobs)
            self._work_off(1)  # the tasks that ran short of memory beside others
        finally:
            self.stopping.set()
            deadline = time.monotonic() + STOP_PATIENCE_S
            for thread in filter(threading.Thread.is_alive, self.threads):
                thread.join(max(0, deadline - time.monotonic()))
            report = self._write() if self.outcomes else None
        assert report is not None
        return report

    def _work_off(self, at_once: int) -> None:
        """Gives each job that has no outcome one try, with so many at once on each device."""
        left = [(index, job) for index, job in enumerate(self.jobs) if index not in self.outcomes]
        devices, waiting, next_write = (list(self.bench.devices) * at_once)[: len(left)], iter(left), 0.0
        is_shared = len(devices) > len(self.bench.devices)
        for slot, device in enumerate(devices):
            self.threads.append(
                threading.Thread(target=self._serve, args=(slot, device, waiting, is_shared), daemon=True)
            )
            self.threads[-1].start()
        for _ in left:
            if isinstance(item := self.done.get(), BaseException):
                raise item
            index, outcome, resumed = item
            if outcome:
                self.outcomes[index] = outcome
                self.watcher.finished(outcome, resumed)
                if not resumed and (now := time.monotonic()) >= next_write:
                    self._write()
                    next_write = now + 20 * (time.monotonic() - now)  # keeps reports to a twentieth of the run

    def _write(self) -> SuiteReport:
        outcomes = tuple(outcome for _, outcome in sorted(self.outcomes.items()))
        report = SuiteReport(
            suite=self.suite.name,
            mode="verify" if self.bench.candidates else "optimize",
            policy=self.bench.policy,
            hardware=self.hardware,
            budget_s=None if self.bench.candidates else self.bench.budget_s,
            pending=len(self.jobs) - len(outcomes),
            scores=score(outcomes),
            by_level=score_by(outcomes, lambda outcome: outcome.level),
            by_category=score_by(outcomes, lambda outcome: outcome.category),
            tasks=outcomes,
        )
        write_suite_report(report, self.bench.out)
        self.suite.export(report, self.bench.out)
        return report

    def _serve(self, slot: int, device: str, waiting: Iterator[tuple[int, _Job]], is_shared: bool) -> None:
        try:
            for index, job in waiting:

                def progress(line: str, name: str = job.case.name) -> None:
                    if self.stopping.is_set():
                        raise KeyboardInterrupt  # so that a search writes its best so far
                    self.watcher.working(slot, f"{name}: {line}")

                progress("starting")
                self.done.put((index, *self._settle(job, device, progress, is_shared)))
            self.watcher.working(slot, "")
        except BaseException as error:
            self.done.put(error)

    def _settle(self, job: _Job, device: str, progress: Progress, is_shared: bool) -> tuple[Outcome | None, bool]:
        """The job's outcome, and whether an earlier run had it. It has none yet if others may have taken its memory."""
        bench, started = self.bench, time.monotonic()
        policy = bench.policy.with_(device=device)
        key, extra = None, dict[str, Any]()
        try:
            task = job.case.read()
            asked = {name: bench.sizes[name] for name in bench.sizes.keys() & tasks.settable_names(task)}
            task = tasks.resized(task, {**job.case.sizes, **asked})
            extra |= {"sizes": {**job.case.sizes, **asked}} if job.case.sizes else {}
            candidate = job.sample.read() if job.sample else None
            candidate = candidate and candidate.with_(source=with_loader(candidate.source))
            work = bench.candidates == SELF if bench.candidates else (bench.budget_s, bench.language)
            model = bench.search and (bench.search.digest, Prompts(bench.search.prompts).digest)
            terms = (bench.policy.with_(device="cpu").digest, self.hardware, bench.shrink, work, model, source_digest())
            texts = [text for each in (task, candidate) if each for text in (each.source, *each.siblings.values())]
            code = (task.digest, candidate and candidate.digest, libraries_digest(texts))
            key = digest_of(job.case.name, code, job.sample and job.sample.number, terms)
            if (known := self.journal.find(key)) and self._still_there(known):
                return known, True
            if bench.shrink:
                function = "kernelwright.suites.shrinking:shrunk_sizes"
                shrunk = bench.evaluator.on_device(
                    workers.call, function, task, policy, progress=progress, timeout_s=SHRINK_TIMEOUT_S
                )
                task, extra["sizes"] = tasks.resized(task, shrunk), extra.get("sizes", {}) | shrunk
            if bench.candidates == SELF:
                candidate = referee.reference_as_candidate(task)
            if candidate:
                verdict = bench.evaluator.judge(task, candidate, policy, progress)
                extra["algebraic"] = _outruns_its_arithmetic(verdict)
            elif bench.candidates:
                verdict = Verdict(verdict="rejected", reason="There is no candidate for this task.")
            else:
                verdict = self._optimize(job.case, task, policy, progress, extra)
        except KernelwrightError as error:
            if isinstance(error, UsageError) and key:
                raise  # no compiler, no space: every other task would fail alike
            verdict = _unjudged(error)
        except Exception as error:  # a fault of ours costs one task, not the suite
            reason = f"Internal error: {type(error).__name__}: {error}"
            verdict = Verdict(verdict="error", reason=reason, short_of_memory=is_out_of_memory(error))
        if is_shared and verdict.short_of_memory:
            return None, False
        outcome = _outcome(job, verdict, elapsed_s=round(time.monotonic() - started, 2), **extra)
        unfinished = outcome.verdict == "error" or outcome.lost_baselines or (outcome.llm and outcome.llm.problem)
        if key and not unfinished and not self.stopping.is_set():
            self.journal.append(key, outcome)
        return outcome, False

    def _optimize(self, case: Case, task: Task, policy: Policy, progress: Progress, extra: dict[str, Any]) -> Verdict:
        from kernelwright.api.optimize import optimize_task

        folder = f"tasks/{case.name}"
        report = optimize_task(
            task,
            policy,
            self.bench.out / folder,
            budget_s=self.bench.budget_s,
            language=self.bench.language,
            early_result=False,  # nobody waits on one task, and it would cost a second verdict
            search=self.bench.search,
            evaluator=self.bench.evaluator,
            progress=progress,
        )
        extra |= {"folder": folder, "improved": report.improved, "algebraic": report.algebraic, "llm": report.llm}
        extra["unchanged"] = report.method == UNCHANGED
        return report

    def _still_there(self, outcome: Outcome) -> bool:
        """Its files have not been deleted, nor replaced by a run on other terms."""
        if outcome.folder is None or not outcome.accepted:
            return True
        folder = self.bench.out / outcome.folder
        try:
            written = (folder / "model_new.py").stat().st_mtime
        except OSError:
            return False
        return written <= datetime.fromisoformat(outcome.finished_at).timestamp() + 1


def _outruns_its_arithmetic(verdict: Verdict) -> bool:
    """Whether the device's fastest units could not have done even half of the reference's arithmetic in this time."""
    if not (verdict.roofline and verdict.target and verdict.target.flops_tf_s and verdict.time_ms):
        return False
    return verdict.roofline.flops > 2 * max(verdict.target.flops_tf_s.values()) * 1e9 * verdict.time_ms


def _unjudged(error: KernelwrightError) -> Verdict:
    if isinstance(error, UsageError):  # from reading the candidate
        return Verdict(verdict="rejected", fault="build", reason=str(error))
    return Verdict.unjudged(error)


def _outcome(job: _Job, verdict: Verdict, **extra: Any) -> Outcome:
    """Passed probes are dropped, so that a long run's memory stays small."""
    fields = {name: getattr(verdict, name) for name in Verdict.model_fields}
    fields["probes"] = tuple(probe for probe in verdict.probes if probe.outcome in ("failed", "refused"))
    if job.sample:
        fields |= {"sample": job.sample.number, "candidate": job.sample.name}
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return Outcome(
        name=job.case.name, level=job.case.level, category=job.case.category, finished_at=now, **fields, **extra
    )
