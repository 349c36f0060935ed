"""One task as a coding agent works on it. Each method answers in text that the agent can act on."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kernelwright import languages
from kernelwright.api.optimize import DEFAULT_BUDGET_S, compilers_best
from kernelwright.core.attempts import Attempt
from kernelwright.core.errors import UsageError
from kernelwright.core.files import cache_folder, claimed
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress, digest_of
from kernelwright.core.task import Task
from kernelwright.languages import building
from kernelwright.llm import replies
from kernelwright.llm.prompts import Prompts
from kernelwright.reports import wording
from kernelwright.search.job import RESULT_FILE, Job, write_result
from kernelwright.search.llm import assembly, constants, feedback
from kernelwright.search.llm.abridging import abridged, restored
from kernelwright.search.llm.candidate_evaluator import CandidateEvaluator
from kernelwright.search.llm.memory import MEMORY_FILE
from kernelwright.search.llm.results import best_result, remember
from kernelwright.search.llm.wins import Wins
from kernelwright.toolchain import locks

AGENTS = "mcp"
"""As the server that a remembered kernel belongs to."""


class AgentState:
    """Its candidates are kept in the user's cache, so that a later server finds them again."""

    def __init__(self, task: Task, policy: Policy, language: str | None) -> None:
        found = languages.find(language or languages.native(policy.device), policy.device)
        building.toolchain(found.name)
        self.id = self.id_of(task, policy, language)
        job = Job(task, policy, cache_folder("mcp", self.id), DEFAULT_BUDGET_S, language, early_result=False)
        self.evaluator = CandidateEvaluator(job, found, requires_language=bool(language), identity="agent")
        self.wins = Wins(cache_folder() / MEMORY_FILE, task.digest, self.evaluator.facts.device_type, AGENTS)

    @staticmethod
    def id_of(task: Task, policy: Policy, language: str | None) -> str:
        return digest_of(task.digest, policy.digest, language)[:10]

    def describe(self) -> str:
        earlier = f"\n\n# Candidates so far\n\n{self.listing(5)}" if self.evaluator.tree.written else ""
        return f"task_id: {self.id}\n\n{Prompts().render('context', self.evaluator.brief())}{earlier}"

    def compile(self, budget_s: float, progress: Progress) -> str:
        with locks.lock(f"mcp-{self.id}-compiler"):
            start = compilers_best(replace(self.evaluator.job, budget_s=budget_s), progress)
        with self._numbering():
            self.evaluator.start_from(*start)
        source, report = start
        parts = [feedback.on_start(report)]
        if editable := self.evaluator.find_duplicate(source):
            parts.append(f"Its whole file is candidate {editable.number}, which you can read, profile and edit.")
        self.evaluator.offers = self.wins.offers(self.evaluator.steps)
        brief = self.evaluator.brief()
        if self.evaluator.steps.steps and not (timed := self.evaluator.compile("", progress, is_timed=True)).problem:
            brief["steps"] = feedback.on_steps(timed)
        return "\n\n".join([*parts, Prompts().render("patches", brief)])

    def show(self, names: list[str], number: int | None, progress: Progress) -> str:
        code = "" if number is None else self._attempt(number).code
        if code and self._attempt(number or 0).origin == "compiler":
            code = ""
        elif code and not assembly.is_patch(code):
            raise UsageError(f"Candidate {number} is no patch, so the compiler had no part in it")
        self._require_start()
        made = self.evaluator.compile(code, progress, names)
        return made.problem or made.shown or feedback.on_steps(made)

    def _require_start(self) -> None:
        if self.evaluator.start is None:
            raise UsageError("A patch and the compiler's stages need the compiler's result", "Call compile_task first.")

    def _code(self, text: str, parent: int | None) -> str:
        """`text` is a whole file, or edits to the parent."""
        base = "" if parent is None else self._attempt(parent).code
        try:
            code = text if not building.syntax_error(text) else replies.candidate_in(text, base, may_patch=True)
        except replies.NoCode as lack:
            if "<<<<< SEARCH" in text:
                raise UsageError(str(lack) if base else "Edits need `parent`, the number of a candidate") from None
            code = text
        if assembly.is_patch(code):
            self._require_start()
        return restored(code, base or (self.evaluator.start[0] if self.evaluator.start else ""))

    def check(self, text: str, parent: int | None, progress: Progress) -> str:
        fields = {"search": "", "number": 0, "task": "", "language": self.evaluator.language.name}
        draft = Attempt.model_validate(fields | {"origin": "agent", "code": self._code(text, parent)})
        checked = self.evaluator.evaluate(draft, progress, quick=True)
        assert checked.verdict is not None
        return feedback.on_check(checked.verdict) + self.evaluator.on_patch(checked)

    def submit(self, text: str, parent: int | None, progress: Progress) -> str:
        code = self._code(text, parent)
        with self._numbering():
            known = self.evaluator.find_duplicate(code)
            attempt = known or self.evaluator.add(code, "agent", parents=() if parent is None else (parent,))
        if attempt.verdict is None or attempt.verdict.verdict not in ("accepted", "rejected"):
            attempt = self.evaluator.record(self.evaluator.evaluate(attempt, progress))
        lines = [
            f"Candidate {attempt.number}{', which is the same code' * bool(known)}. {self.evaluator.feedback(attempt)}"
        ]
        if attempt.accepted and (best := self.evaluator.tree.ranking()[0]).number != attempt.number:
            lines.append(f"The fastest so far is candidate {best.number}, at {wording.ratio(best.score)}.")
        if attempt.accepted and (setting := constants.setting_of(code)):
            lines.append(f"`tune` can search its constants ({setting}).")
        if attempt.accepted and not self.evaluator.start:
            lines.append("`compile_task` gives the result to beat.")
        return "\n".join(lines)

    def tune(self, budget_s: float, progress: Progress) -> str:
        deadline, lines = time.monotonic() + budget_s, []
        while time.monotonic() < deadline:
            left_over = next((each for each in self.evaluator.tree if each.pending and each.origin == "tuner"), None)
            with self._numbering():
                variant = left_over or self.evaluator.add_variant()
            if not variant:
                lines.append("Nothing is left to try. Only the two fastest candidates' `# tune:` constants are tuned.")
                break
            lines.append(self._line(self.evaluator.record(self.evaluator.evaluate(variant, progress))))
        else:
            lines.append("The time is up. Call again to go on.")
        return "\n".join([*lines, "", self.listing(3)])

    def read(self, number: int) -> str:
        attempt = self._attempt(number)
        code = abridged(attempt.code).rstrip()
        return f"Candidate {number}. {self.evaluator.feedback(attempt)}\n\n```python\n{code}\n```"

    def profile(self, number: int | None, progress: Progress) -> str:
        attempt = None if number is None else self._attempt(number)
        if attempt and not attempt.accepted:
            raise UsageError(f"Candidate {number} was not accepted", "Mend it first.")
        return self.evaluator.profile(attempt, progress) or "It could not be profiled."

    def listing(self, count: int) -> str:
        written = self.evaluator.tree.written
        total = f"{sum(each.accepted for each in written)} of your {len(written)} candidates were accepted."
        return "\n".join(
            [*map(self._line, self.evaluator.tree.ranking()[:count]), f"{total} Speed-ups are over eager."]
        )

    def export(self, folder: Path, progress: Progress) -> str:
        task = self.evaluator.job.task
        if task.path and Path(task.path).resolve() == (folder / RESULT_FILE).resolve():
            raise UsageError(f"The result would replace the task {task.path}", "Choose another folder.")
        with claimed(folder):
            if self.evaluator.start is None:
                self.compile(DEFAULT_BUDGET_S, progress)
            source, report, winner = best_result(self.evaluator, "a coding agent", progress)
            write_result(source, report, folder)
        remember(self.wins, self.evaluator, winner, report)
        chosen = (
            f"Candidate {winner.number}" if winner else "No candidate was confirmed faster, so the compiler's result"
        )
        where = f"{chosen} is in {folder / RESULT_FILE}, with report.json and report.html."
        speed = f"It runs at {wording.speedup(report)} of PyTorch's best ({', '.join(report.baselines_ms)})."
        raced = {each.detail: each.time_ms for each in report.trials if each.subject == "race" and each.time_ms}
        times = [f"In the same rounds: {'; '.join(f'{x}, {wording.duration(ms)}' for x, ms in raced.items())}."]
        return " ".join([where, speed, *times * bool(raced), *(report.notes if winner else ())])

    @contextmanager
    def _numbering(self) -> Iterator[None]:
        """Another agent's server may have the same task open, and must not give out the same number."""
        with locks.lock(f"mcp-{self.id}"):
            self.evaluator.catch_up()
            yield

    def _attempt(self, number: int) -> Attempt:
        if number not in self.evaluator.tree:
            raise UsageError(f"There is no candidate {number}", "`list_best` gives their numbers.")
        return self.evaluator.tree[number]

    @staticmethod
    def _line(attempt: Attempt) -> str:
        verdict = attempt.verdict
        result = f"{wording.ratio(attempt.score)}, {wording.duration(verdict.time_ms)}" if verdict else ""
        result = result if attempt.accepted or not verdict else verdict.reason[:200]
        return f"Candidate {attempt.number} ({', '.join(filter(None, (attempt.origin, attempt.plan)))}): {result}"
