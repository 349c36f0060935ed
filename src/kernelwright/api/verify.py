"""Judging one candidate."""

import os
from collections.abc import Callable
from typing import Any

from kernelwright import referee, tasks
from kernelwright.api.options import policy_from
from kernelwright.core.errors import TaskError, UsageError
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress, silent
from kernelwright.core.task import Candidate, Task
from kernelwright.core.verdict import Verdict
from kernelwright.search.job import RESULT_FILE
from kernelwright.search.llm.assembly import is_patch, with_loader

Source = str | os.PathLike[str]


def verify(
    task: Source | Task,
    candidate: Source | Candidate | Callable[..., Any],
    *,
    device: str | None = None,
    sizes: dict[str, Any] | None = None,
    policy: Policy | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Verdict:
    """Check that `candidate` computes what `task` does, and time it against PyTorch.

    `options` are fields of Policy, such as `backward=True`, `timing=False` or `timeout_s=30`. A wrong candidate or an
    unusable task gives a Verdict; only a bad option or an unreadable candidate file raises.

    Given the folder of a saved result and a module, it judges that result again, on the calls that it was made for.
    """
    if callable(candidate):
        from kernelwright.api.recheck import verify_saved

        return verify_saved(task, candidate, progress, options | ({"device": device} if device else {}))  # type: ignore[arg-type]
    policy = policy_from(policy, device, options)
    try:
        task = task_from(task, sizes)
    except TaskError as error:
        return Verdict(verdict="unusable_task", reason=str(error))
    return referee.judge(task, candidate_from(candidate), policy, progress)


def task_from(task: Source | Task, sizes: dict[str, Any] | None) -> Task:
    if not isinstance(task, str | os.PathLike | Task):
        raise UsageError(f"Expected the path of a task file, not a {type(task).__name__}", "Write it as a task file.")
    return tasks.resized(task, sizes or {}) if isinstance(task, Task) else tasks.read_task(task, sizes or {})


def candidate_from(candidate: Source | Candidate) -> Candidate:
    """A folder that `optimize` wrote stands for its result."""
    if not isinstance(candidate, Candidate):
        result = os.path.join(candidate, RESULT_FILE)
        candidate = tasks.read_candidate(result if os.path.isfile(result) else candidate)
    if is_patch(candidate.source) and "ModelNew" not in candidate.source:
        remedy = "Pass it to `optimize --from`, which writes the whole file as model_llm.py."
        raise UsageError(f"{candidate.name} is a patch, which needs the compiler's result", remedy)
    return candidate.with_(source=with_loader(candidate.source))
