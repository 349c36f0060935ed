"""Hands a patch to the compiler, inside the sandbox. This imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from kernelwright.core.compilation import Compilation
from kernelwright.core.errors import JudgeError
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress
from kernelwright.core.task import Candidate, Task
from kernelwright.toolchain import readable, sandbox, sandboxed, workers

TUNING_S = 10.0
STEPS_IN_ALL = 5
"""Time-outs for one patch, beside its tuning."""


@dataclass(frozen=True)
class Request:
    task: Task
    policy: Policy
    code: str
    helper: str
    """Source that defines the decorators, and the loader of the patch's own kernels."""
    compilers_language: str | None
    tunings: Mapping[str, str]
    budget_s: float
    """For tuning the kernels that are new."""
    show: Sequence[str] = ()
    is_timed: bool = False


def compiled(request: Request, progress: Progress) -> Compilation:
    """Whatever comes back is the patch's own word: only the referee's verdict on its file counts."""
    policy = request.policy
    sandbox.require_isolation(policy.allow_unconfined is not False)
    workers.preload("kernelwright.search.warm_imports")
    limits = sandboxed.Limits(
        device=policy.device,
        memory_bytes=int((policy.memory_limit_gb or 0) * 2**30) or sandbox.default_memory_limit(),
        total_s=STEPS_IN_ALL * policy.timeout_s + 2 * request.budget_s,
        stages_s={},
        allow_read=workers.call(f"{__name__}:_needed", request.task, policy),
    )
    try:
        function = "kernelwright.search.patches.compiling:compile_patch"
        return Compilation.model_validate_json(sandboxed.call(function, request, limits=limits, progress=progress))
    except (sandboxed.Violation, JudgeError, ValidationError) as error:
        cause = str(error).replace("the referee's", "the compiler's")
        return Compilation(problem=f"The patch {cause}." if isinstance(error, sandboxed.Violation) else cause)


def _needed(task: Task, policy: Policy, progress: Progress) -> list[str]:
    """The files that the task reads. The device's peaks are measured here too, where they can be kept."""
    from kernelwright.referee.isolation import access
    from kernelwright.toolchain import device

    reads = access.with_inputs(task, Candidate(name="", source=""), policy)
    device.describe(policy.device)
    return sorted(reads.trees - readable.software().trees)
