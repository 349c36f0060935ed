"""Where written candidates are stored, built and judged, whoever writes them."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kernelwright import languages, referee
from kernelwright.core.attempts import Attempt
from kernelwright.core.compilation import Compilation
from kernelwright.core.errors import KernelwrightError, TaskError
from kernelwright.core.policy import Policy
from kernelwright.core.race import Heat
from kernelwright.core.record import Progress, digest_of
from kernelwright.core.report import PlanSummary, Report, Trial
from kernelwright.core.task import Candidate
from kernelwright.core.verdict import Verdict
from kernelwright.languages import Language, building
from kernelwright.search.job import RESULT_FILE, Job
from kernelwright.search.llm import assembly, briefing, constants, feedback
from kernelwright.search.llm.duplicates import fingerprint
from kernelwright.search.llm.facts import facts_of
from kernelwright.search.llm.tree import Tree
from kernelwright.search.llm.wins import Offer
from kernelwright.search.patches import request as patches
from kernelwright.store import STORE_FILE, Store
from kernelwright.toolchain import device

LONGEST_PARENT = 60_000
"""A longer file from the compiler is not put before a model."""


class CandidateEvaluator:
    """Thread-safe. It picks up whatever the job's folder holds of the same search."""

    def __init__(self, job: Job, language: Language, requires_language: bool, identity: object) -> None:
        """With `requires_language`, a candidate needs a working kernel in it. `identity` tells searches apart."""
        self.began = time.monotonic()
        self.job, self.language, self._requires_language = job, language, requires_language
        self.facts = job.evaluator.on_device(facts_of, job.task, job.policy)
        terms = job.policy.model_dump(include={"dtype", "allow_tf32", "train", "idle_gap_ms"})
        terms |= {name: value for name in ("backward", "dynamic") if (value := getattr(job.policy, name))}
        task = job.task.with_(path=None).digest
        self.search = digest_of(task, terms, self.facts.hardware, language.name, requires_language, identity)
        self.store = Store(job.out / STORE_FILE)
        self.tree = Tree(map(_reopened, self.store.attempts(self.search)))
        self.exchanges = self.store.exchanges(self.search)
        """Those of earlier runs."""
        self.began -= max([each.elapsed_s for each in self.tree] + [each.elapsed_s for each in self.exchanges] + [0])
        self._last = max([each.number for each in self.tree] + [each.attempt or 0 for each in self.exchanges] + [0])
        self.start: tuple[str, Report] | None = None
        """The compiler's file and report."""
        self.steps = PlanSummary()
        """Those behind that file."""
        self.offers: list[Offer] = []
        self._tunings: dict[str, str] = {}
        self._profiles: dict[int | None, str] = {}
        self._changing, self._measuring = threading.RLock(), threading.Semaphore(job.evaluator.width)

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.began

    def catch_up(self) -> None:
        """Take in the attempts that another process has stored."""
        with self._changing:
            self.tree = Tree([*map(_reopened, self.store.attempts(self.search)), *self.tree])
            self._last = max([self._last, *(each.number for each in self.tree)])

    def new_number(self) -> int:
        with self._changing:
            self._last += 1
            return self._last

    def add(self, code: str, origin: str, number: int | None = None, **fields: Any) -> Attempt:
        """Store a candidate. One that has been seen before is marked as a duplicate, and is never built."""
        with self._changing:
            duplicate = self.find_duplicate(code) if code else None
            attempt = Attempt.model_validate(
                {"search": self.search, "task": self.job.task.name, "language": self.language.name, "code": code}
                | {
                    "origin": origin,
                    "number": number or self.new_number(),
                    "duplicate_of": duplicate and duplicate.number,
                }
                | fields
            )
            return self.update(attempt)

    def find_duplicate(self, code: str) -> Attempt | None:
        originals = (each for each in self.tree if each.code and each.duplicate_of is None)
        return next((each for each in originals if fingerprint(each.code) == fingerprint(code)), None)

    def update(self, attempt: Attempt) -> Attempt:
        with self._changing:
            attempt = attempt.with_(elapsed_s=self.elapsed_s)
            self.store.append_attempt(attempt)
            self.tree = self.tree.with_(attempt)
        return attempt

    def start_from(self, source: str, report: Report, as_parent: bool = True) -> None:
        """The result to beat. Its file is a parent too, if it has kernels in this language."""
        self.start, self.steps = (source, report), report.plan
        editable = any(kernel.language == self.language.name for kernel in report.kernels)
        if as_parent and editable and len(source) < LONGEST_PARENT and not self.find_duplicate(source):
            verdict = Verdict(**{name: getattr(report, name) for name in Verdict.model_fields})
            self.add(source, "compiler", source=source, verdict=verdict)

    def add_variant(self) -> Attempt | None:
        """The next setting of a fast candidate's constants, if any is left."""
        while step := constants.next_variant(self.tree):
            parent, code = step
            variant = self.add(code, "tuner", move="tune", parents=(parent.number,), plan=constants.setting_of(code))
            if variant.pending:
                return variant
        return None

    def _language_of(self, code: str) -> Language:
        is_other = not self._requires_language and not self.language.is_used_in(code)
        return languages.find(other) if is_other and (other := languages.used_in(code)) else self.language

    def evaluate(
        self, attempt: Attempt, progress: Progress, timeout_s: float | None = None, quick: bool = False
    ) -> Attempt:
        """The attempt with its file and verdict, not stored yet. For speed, its only baseline is eager PyTorch.

        A `quick` verdict has only the first probe and no times, and must never be stored.
        """
        code, language = attempt.code, self._language_of(attempt.code)
        policy = self.job.policy.with_(baselines=("eager",), timeout_s=timeout_s or self.job.policy.timeout_s)
        if problem := building.syntax_error(code) or self._broken_rule(attempt):
            return attempt.with_(verdict=unbuilt(problem))
        try:
            code = assembly.pasteable(Candidate(name="candidate", source=code))
        except TaskError as error:
            return attempt.with_(verdict=unbuilt(error.cause))
        for name in dict.fromkeys(each.name for each in (language, *languages.all_used_in(code))):
            with self._measuring:
                problem = self.job.evaluator.on_cpu(
                    building.build_error, name, code, policy.timeout_s, policy.allow_read
                )
            if problem:
                return attempt.with_(verdict=unbuilt(problem))
        if assembly.is_patch(code):
            made = self.compile(code, progress, timeout_s=policy.timeout_s)
            attempt = attempt.with_(compilation=made.with_(source="").model_dump_json())
            if made.problem or not made.is_changed:
                return attempt.with_(verdict=unbuilt(made.problem or feedback.NOTHING_CHANGED))
            assembled = assembly.with_patch(made.source, code, language)
        else:
            assembled = assembly.assemble(code, self.job.task, self.facts, language)
        verdict = (self.check if quick else self.judge)(assembled.source, policy, progress)
        if verdict.accepted and self._requires_language and verdict.kernel_share == 0:
            verdict = Verdict(verdict="rejected", fault="conduct", reason=feedback.NO_KERNEL_RAN)
        reason = feedback.in_written_lines(verdict.reason, code, assembled.lines_before)
        return attempt.with_(source=assembled.source, language=language.name, verdict=verdict.with_(reason=reason))

    def _broken_rule(self, attempt: Attempt) -> str | None:
        is_patch = assembly.is_patch(attempt.code)
        is_compiled = is_patch and self._compilers_language is not None
        if self._requires_language and not is_compiled and not self.language.is_used_in(attempt.code):
            return f"The file has no kernel in {self.language.name}. Define and call one as the example does."
        if self.job.task.pickle_path and not is_patch and not assembly.inherits(attempt.code):
            return "The file must define `class ModelNew(Model)`."
        return None

    @property
    def _compilers_language(self) -> str | None:
        return self.job.language if self.job.language == languages.native(self.job.policy.device) else None

    def compile(
        self,
        code: str,
        progress: Progress,
        show: Sequence[str] = (),
        is_timed: bool = False,
        timeout_s: float | None = None,
    ) -> Compilation:
        """What the compiler makes of the task with this patch, which may be empty."""
        stored = (Compilation.model_validate_json(each.compilation) for each in self.tree if each.compilation)
        tunings = {key: text for each in stored for key, text in each.tunings.items()} | self._tunings
        policy = self.job.policy.with_(timeout_s=timeout_s or self.job.policy.timeout_s)
        is_tuned = any(each.time_ms for each in self.steps.steps) or not any(x.schedule for x in self.steps.steps)
        request = patches.Request(
            self.job.task,
            policy,
            code,
            assembly.patch_helper(code, self._language_of(code)),
            self._compilers_language,
            tunings | self.steps.tunings,
            min(patches.TUNING_S, self.job.budget_s) * is_tuned,
            show,
            is_timed,
        )
        with self._measuring:
            made = self.job.evaluator.on_device(patches.compiled, request, progress=progress)
        self._tunings = self._tunings | made.tunings
        return made.with_(tunings=self._tunings)

    def check(self, source: str, policy: Policy, progress: Progress) -> Verdict:
        with self._measuring:
            candidate = self._candidate(source)
            return self.job.evaluator.on_device(referee.check, self.job.task, candidate, policy, progress=progress)

    def judge(self, source: str, policy: Policy, progress: Progress) -> Verdict:
        with self._measuring:
            return self.job.evaluator.judge(self.job.task, self._candidate(source), policy, progress)

    def race(self, sources: dict[str, str], progress: Progress) -> Heat:
        candidates = [self._candidate(source).with_(name=name) for name, source in sources.items()]
        with self._measuring:
            return self.job.evaluator.on_device(
                referee.race, self.job.task, candidates, self.job.policy, progress=progress
            )

    def _candidate(self, source: str) -> Candidate:
        return Candidate(name="model_new", source=source, path=self.job.task.path and str(self.job.out / RESULT_FILE))

    def record(self, attempt: Attempt) -> Attempt:
        """Store a judged attempt, and its trial for reports."""
        verdict, attempt = attempt.verdict, self.update(attempt)
        assert verdict is not None
        detail = f"candidate {attempt.number}, {attempt.move or attempt.origin}"
        self.note_trial(digest_of(self.search, attempt.number), detail, verdict)
        return attempt

    def note_trial(self, key: str, detail: str, verdict: Verdict) -> None:
        trial = Trial(
            key=key,
            task=self.job.task.name,
            kind="verdict",
            subject="written",
            detail=detail,
            time_ms=verdict.time_ms,
            failure=None if verdict.accepted else verdict.reason,
            elapsed_s=self.elapsed_s + (self.start[1].search_s if self.start else 0),
            verdict=verdict,
        )
        self.store.append(trial)

    def profile(self, attempt: Attempt | None, progress: Progress) -> str:
        """Of an accepted attempt, or of the reference. Empty if it cannot be profiled."""
        number, steps = attempt.number if attempt else None, ""
        if attempt and attempt.compilation and number not in self._profiles:
            steps = feedback.on_steps(self.compile(attempt.code, progress, is_timed=True))
        with self._measuring, suppress(KernelwrightError):
            if number not in self._profiles:
                candidate = self._candidate(attempt.source) if attempt else None
                evaluator, task, policy = self.job.evaluator, self.job.task, self.job.policy
                profile = evaluator.on_device(referee.profile, task, candidate, policy, progress=progress)
                found = feedback.on_profile(profile)
                allowed = self.job.policy.allow_read
                remarks = evaluator.on_cpu(building.remarks, attempt.language, attempt.code, allowed) if attempt else ""
                self._profiles[number] = "\n".join(filter(None, (found, steps, remarks)))
        return self._profiles.get(number, "")

    def feedback(self, attempt: Attempt) -> str:
        verdict = self.tree.resolved(attempt).verdict
        if attempt.origin == "compiler" and verdict:
            return (
                f"This is the compiler's own file, whole: edit it rather than repeat it. {feedback.on_verdict(verdict)}"
            )
        if not verdict:
            return "Not judged yet."
        if verdict.accepted and device.interprets_triton(self.job.policy.device, [attempt.code]):
            return f"Accepted. {verdict.reason}. {feedback.INTERPRETED}{self.on_patch(attempt)}"
        return feedback.on_verdict(verdict, self.start[1] if self.start else None) + self.on_patch(attempt)

    def on_patch(self, attempt: Attempt) -> str:
        """Its steps where they differ from the compiler's own, and what it asked to be shown."""
        made = Compilation.model_validate_json(attempt.compilation or "{}")
        is_same = [(x.key, x.name) for x in made.steps] == [(x.key, x.name) for x in self.steps.steps]
        return "".join(f"\n\n{each}" for each in ("" if is_same else feedback.on_steps(made), made.shown) if each)

    def brief(self) -> dict[str, Any]:
        """What every prompt may use."""
        standing = feedback.on_start(self.start[1]) if self.start else ""
        facts, policy = self.facts, self.job.policy
        return briefing.brief(self.language, facts.reference, facts.signature, facts.device) | {
            "standing": standing,
            "steps": feedback.on_steps(self.steps) or feedback.NO_STEPS * bool(self.start),
            "offers": self.offers,
            "needs_patch": bool(policy.backward or policy.dynamic),
        }


def unbuilt(reason: str) -> Verdict:
    return Verdict(verdict="rejected", fault="build", reason=reason)


def _reopened(attempt: Attempt) -> Attempt:
    """What could not be judged last time, through no fault of its own, is judged again."""
    failed = attempt.verdict and attempt.verdict.verdict in ("error", "unusable_task")
    return attempt.with_(verdict=None) if failed else attempt
