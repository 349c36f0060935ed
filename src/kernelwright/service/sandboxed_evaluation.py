"""Judges a submission whose task is no more trusted than its candidate. It runs where the device is."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from kernelwright import tasks
from kernelwright.core.errors import JudgeError, KernelwrightError, TaskError
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress
from kernelwright.core.task import Candidate, Task
from kernelwright.core.verdict import Verdict
from kernelwright.referee import entry
from kernelwright.referee.stages import COMPILER_MODULES, RUNNING_REFERENCE
from kernelwright.search.llm.assembly import with_loader
from kernelwright.search.llm.facts import facts_of
from kernelwright.service.submission import Finding, KernelCounts, Submission
from kernelwright.toolchain import device, sandbox, sandboxed, workers

READING = "Reading the task"
GRACE_S = 30.0
"""Beyond the time-out, for the task's first run: its process has to start too."""
STEPS_IN_ALL = 20
"""Time-outs for a whole verdict. The candidate's own limits come well before it."""
KERNELS_KEPT = 8
ALLOCATIONS = ("aten::empty", "aten::new_empty")
"""A CPU's profile lists ops, and these are no kernels."""

_prepared: set[str] = set()


@dataclass(frozen=True)
class Access:
    """The operator's settings. No request can change them."""

    hidden: Sequence[str] = ()
    """Folders that cannot be read, even within `allow_read`."""
    allow_read: Sequence[str] = ()
    allow_unconfined: bool = False


def evaluate(submission: Submission, device_name: str, access: Access, progress: Progress) -> Finding:
    """If `progress` raises, the work is ended at once."""
    policy = submission.policy.with_(device=device_name, allow_read=(), allow_unconfined=access.allow_unconfined)
    policy = entry.resolved(policy)
    env = _warm_up(submission, policy)
    step_s = policy.timeout_s + GRACE_S
    limits = sandboxed.Limits(
        device=policy.device,
        memory_bytes=int((policy.memory_limit_gb or 0) * 2**30) or sandbox.default_memory_limit(),
        total_s=STEPS_IN_ALL * step_s,
        stages_s={READING: step_s, RUNNING_REFERENCE: step_s},
        hidden=access.hidden,
        allow_read=access.allow_read,
    )
    try:
        text = sandboxed.call(
            f"{__name__}:_evaluate_inside", submission, policy, limits=limits, progress=progress, env=env
        )
        return Finding.model_validate_json(text)
    except sandboxed.Violation as violation:
        return Finding(verdict=Verdict(verdict="unusable_task", reason=f"The task {violation}.", seed=policy.seed))
    except JudgeError as error:
        return Finding.unjudged(str(error))


def _warm_up(submission: Submission, policy: Policy) -> dict[str, str] | None:
    """Nothing that is imported, measured or built inside outlasts its verdict, so that is done out here."""
    env = entry.warm_up((submission.task, submission.candidate), policy)
    modules = ["kernelwright.referee.judging", *["kernelwright.referee.profiling.breakdown"] * submission.count_kernels]
    compiles = policy.timing and set(policy.baselines) - {"eager"}
    workers.preload(*modules, *(COMPILER_MODULES if compiles else ()), env=env)
    name = device.lock_name(policy.device)
    # A CPU's peaks are measured again for as long as they have only been seen beside other work.
    if policy.timing if policy.device == "cpu" else name not in _prepared:
        workers.call(f"{__name__}:_prepare_device", policy, env=env)
        _prepared.add(name)
    return env


def _prepare_device(policy: Policy, progress: Progress) -> None:
    from kernelwright.referee.isolation.machine import Machine

    Machine(policy).start_triton(Candidate(name="", source="triton"))
    device.describe(policy.device)


def _evaluate_inside(submission: Submission, policy: Policy, progress: Progress) -> str:
    progress(READING)
    try:
        task = tasks.resized(tasks.task_from_source(_as_saved(submission.task), "task"), submission.sizes)
    except KernelwrightError as error:
        return Finding(verdict=Verdict(verdict="unusable_task", reason=str(error))).model_dump_json()
    if submission.survey:
        return _describe(task, policy, progress).model_dump_json()
    candidate = Candidate(name="candidate", source=with_loader(_as_saved(submission.candidate)))
    verdict = entry.judge_resolved(task, candidate, policy, progress)
    kernels = _count(task, candidate, policy, progress) if verdict.accepted and submission.count_kernels else None
    has_none = verdict.kernel_share == 0 or (kernels is not None and kernels.total > 0 == kernels.own)
    decoy = submission.detect_decoy and verdict.accepted and has_none
    return Finding(verdict=verdict, kernels=kernels, decoy=decoy).model_dump_json()


def _describe(task: Task, policy: Policy, progress: Progress) -> Finding:
    progress(RUNNING_REFERENCE)
    try:
        return Finding(verdict=Verdict(verdict="accepted", reason="The task runs"), facts=facts_of(task, policy))
    except TaskError as error:
        return Finding(verdict=Verdict.unjudged(error))


def _as_saved(source: str) -> str:
    """As if it had been read from a file."""
    return source.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")


def _count(task: Task, candidate: Candidate, policy: Policy, progress: Progress) -> KernelCounts | None:
    with suppress(JudgeError):
        return workers.call(f"{__name__}:_profiled", task, candidate, policy, progress=progress)
    return None


def _profiled(task: Task, candidate: Candidate, policy: Policy, progress: Progress) -> KernelCounts | None:
    from kernelwright.referee.profiling.breakdown import profile
    from kernelwright.referee.worker.events import OUTSIDE_OPS

    with suppress(KernelwrightError):
        seen = profile(task, candidate, policy, progress, counters=False).kernels
        kernels = [kernel for kernel in seen if kernel.own or not kernel.name.startswith((OUTSIDE_OPS, *ALLOCATIONS))]
        return KernelCounts(
            own=sum(kernel.own for kernel in kernels),
            total=len(kernels),
            slowest=tuple(kernels[:KERNELS_KEPT]),
            time_ms=sum(kernel.time_ms for kernel in kernels),
        )
    return None
