"""One task as a model meets it: the prompts of `optimize --llm`, and the way from its code to a verdict."""

from kernelwright import languages
from kernelwright.core.errors import TaskError
from kernelwright.core.task import Candidate, Task
from kernelwright.core.verdict import Verdict
from kernelwright.languages import building
from kernelwright.llm.prompts import Prompts
from kernelwright.rl.judges import Judge
from kernelwright.search.llm import assembly, briefing, feedback
from kernelwright.search.llm.candidate_evaluator import unbuilt

LONGEST_CODE = 250_000
"""In characters. Whatever they are, that many fit in a request to a server."""
Message = dict[str, str]


class Problem:
    """Thread-safe. Making one runs the reference once."""

    def __init__(self, task: Task, judge: Judge, language: str | None, prompts: Prompts) -> None:
        self._task, self._judge, self._prompts = task, judge, prompts
        self._facts = facts = judge.facts(task)
        self._language = languages.find(language or languages.native(facts.device_type), facts.device_type)
        self._brief = briefing.brief(self._language, facts.reference, facts.signature, facts.device)

    def opening(self) -> list[Message]:
        return self._prompts.chat("write", self._brief)

    def follow_up(self, verdict: Verdict, code: str) -> Message:
        """`code` is what the next reply may edit."""
        turn = {"feedback": feedback.on_verdict(verdict), "accepted": verdict.accepted, "parent": code}
        return {"role": "user", "content": self._prompts.render("turn", self._brief | turn)}

    def verdict(self, code: str) -> Verdict:
        """What the referee fails to judge is put to it once more."""
        if len(code) > LONGEST_CODE:
            return unbuilt(f"The file is over the limit of {LONGEST_CODE:,} characters.")
        if problem := building.syntax_error(code):
            return unbuilt(problem)
        if self._judge.policy.require_kernel and not self._language.is_used_in(code):
            return unbuilt(f"The file has no kernel in {self._language.name}. Define and call one as the example does.")
        try:
            code = assembly.pasteable(Candidate(name="candidate", source=code))
            assembled = assembly.assemble(code, self._task, self._facts, self._language, rebase=False)
        except TaskError as error:
            return unbuilt(error.cause)
        except RecursionError:
            return unbuilt("The file is nested too deeply.")
        verdict = self._judge.verdict(self._task, assembled.source)
        if verdict.verdict == "error":
            verdict = self._judge.verdict(self._task, assembled.source)
        warnings = (*verdict.warnings, *[feedback.UNGUARDED] * (not assembly.inherits(code, rebase=False)))
        reason = feedback.in_written_lines(verdict.reason, code, assembled.lines_before)
        return verdict.with_(reason=reason, warnings=warnings)
