"""Where an environment's verdicts come from."""

from typing import Any, Protocol

from kernelwright import languages, referee
from kernelwright.api.options import policy_from
from kernelwright.core.policy import Policy
from kernelwright.core.task import Candidate, Task
from kernelwright.core.verdict import Verdict
from kernelwright.languages import building
from kernelwright.search.llm.facts import Facts, facts_of
from kernelwright.toolchain import sandbox


class Judge(Protocol):
    """Thread-safe."""

    policy: Policy
    usual_jobs: int
    """Verdicts to have under way at once."""

    def facts(self, task: Task) -> Facts: ...

    def verdict(self, task: Task, source: str) -> Verdict: ...


class LocalJudge:
    """The referee on this machine."""

    def __init__(self, device: str | None, language: str | None, options: dict[str, Any]) -> None:
        self.policy = policy_from(None, device, options).for_untrusted_code()
        sandbox.require_isolation(self.policy.allow_unconfined)
        found = languages.find(language or languages.native(self.policy.device), self.policy.device)
        building.toolchain(found.name)  # without it, every candidate would take the blame
        self.usual_jobs = 1 if self.policy.device == "cpu" else 4  # on a CPU, a build would disturb another's timing

    def facts(self, task: Task) -> Facts:
        return facts_of(task, self.policy)

    def verdict(self, task: Task, source: str) -> Verdict:
        return referee.judge(task, Candidate(name="model_new", source=source, path=task.path), self.policy)
