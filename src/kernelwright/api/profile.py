"""Profiling a task or a candidate."""

from pathlib import Path
from typing import Any

from kernelwright import referee
from kernelwright.api.options import policy_from
from kernelwright.api.verify import Source, candidate_from, task_from
from kernelwright.core.errors import UsageError
from kernelwright.core.policy import Policy
from kernelwright.core.profile import Profile
from kernelwright.core.record import Progress, silent
from kernelwright.core.task import Candidate, Task
from kernelwright.reports.trace import write_trace


def profile(
    task: Source | Task,
    candidate: Source | Candidate | None = None,
    *,
    device: str | None = None,
    sizes: dict[str, Any] | None = None,
    trace: Source | None = None,
    policy: Policy | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Profile:
    """Where the time of `candidate`, or else of the task's reference, goes. `options` are fields of Policy.

    `trace` is a file to write a timeline to, which Perfetto opens.
    """
    if trace is not None and (Path(trace).suffix == ".py" or Path(trace).is_dir()):
        raise UsageError(f"Cannot write the trace to {trace}", "Name a file for it, such as trace.json.")
    subject = None if candidate is None else candidate_from(candidate)
    result = referee.profile(task_from(task, sizes), subject, policy_from(policy, device, options), progress)
    if trace is not None:
        write_trace(result, Path(trace))
    return result
