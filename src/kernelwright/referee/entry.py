"""The referee as its callers see it. The work is done in workers, so this imports no torch."""

import logging
import math
import secrets
import signal
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kernelwright import tasks
from kernelwright.core.errors import JudgeError, TaskError, UsageError
from kernelwright.core.policy import BASELINES, Policy
from kernelwright.core.profile import Profile
from kernelwright.core.race import Heat
from kernelwright.core.record import Progress, silent
from kernelwright.core.shortages import was_killed
from kernelwright.core.task import Candidate, Task
from kernelwright.core.verdict import Verdict
from kernelwright.referee.pending import PendingCandidate
from kernelwright.referee.stages import RUNNING_REFERENCE, Probing, ReferenceCrashed
from kernelwright.toolchain import device, sandbox, workers

MOST_ATTEMPTS = 12
_NEEDED_PROBES = ("own inputs", "a repeat", "earlier outputs", "timed calls", "the work of its own kernels")
_not_yet_warned = threading.Semaphore(1)

_PICKLED_REFERENCE = """\
def ModelNew(reference):
    return reference
"""


def judge(task: Task, candidate: Candidate, policy: Policy, progress: Progress = silent) -> Verdict:
    """Thread-safe. Raises only UsageError, for a policy that cannot be followed."""
    return judge_resolved(task, candidate, resolved(policy), progress)


def check(task: Task, candidate: Candidate, policy: Policy, progress: Progress = silent) -> Verdict:
    """Only the probe on the task's own inputs. A rejection stands, but an acceptance here proves little."""
    policy = resolved(policy.with_(timing=False))
    try:
        return _call("judging:check", task, candidate, policy, progress=progress)
    except (TaskError, JudgeError) as error:
        return Verdict.unjudged(error, policy.seed)


def judge_except(task: Task, candidate: Candidate, policy: Policy, skip: Collection[str]) -> Verdict:
    """Without the probes that a kernel's own author has waived. The verdict lists them as skipped."""
    if needed := [name for name in skip if name in _NEEDED_PROBES]:
        raise UsageError(f"The probe {needed[0]!r} cannot be skipped", "Leave it out of `skip`.")
    verdict = judge_resolved(task, candidate, resolved(policy), silent, skip)
    waived = {"detail": "the caller waived it"}
    probes = [
        each.with_(**waived) if each.name in skip and each.outcome == "skipped" else each for each in verdict.probes
    ]
    return verdict.with_(probes=probes)


@contextmanager
def early_judging(task: Task, policy: Policy, progress: Progress) -> Iterator[Callable[[Candidate], Verdict]]:
    """Begins one verdict now, so that its processes and a GPU's baselines are ready when the candidate is."""
    verdict, is_delivered = Future[Verdict](), threading.Event()

    def tell(line: str) -> None:
        if is_delivered.is_set():
            progress(line)

    def run() -> None:
        try:
            verdict.set_result(judge_resolved(task, pending, policy, tell))
        except BaseException as error:
            verdict.set_exception(error)

    def deliver(candidate: Candidate) -> Verdict:
        is_delivered.set()
        pending.deliver(candidate)
        return verdict.result()

    policy = resolved(policy)
    with tempfile.TemporaryDirectory(prefix="kernelwright-") as folder:
        pending = PendingCandidate(Path(folder) / "candidate.json")
        threading.Thread(target=run, daemon=True).start()
        yield deliver


def judge_resolved(
    task: Task, candidate: Candidate | PendingCandidate, policy: Policy, progress: Progress, skip: Collection[str] = ()
) -> Verdict:
    """For a policy that `resolved` has given."""
    try:
        verdict = _judge_past_crashes(task, candidate, policy, progress, skip)
        if isinstance(candidate, PendingCandidate):
            candidate = candidate.wait()
        if policy.sanitize and verdict.accepted:
            verdict = _call("profiling.nvidia_tools:sanitize", task, candidate, policy, verdict, progress=progress)
        if policy.rules == "kernelbench":
            theirs = _call("kernelbench:evaluate", task, candidate, policy, progress=progress)
            verdict = verdict.with_(kernelbench=theirs)
    except TaskError as error:
        return Verdict.unjudged(error, policy.seed)
    except JudgeError as error:
        logging.getLogger(__name__).debug("The judge failed", exc_info=True)
        return Verdict.unjudged(error, policy.seed)
    if sandbox.isolation() is None and _not_yet_warned.acquire(blocking=False):
        warning = "Landlock is not available here, so candidates can read and write your files."
        verdict = verdict.with_(warnings=(*verdict.warnings, warning))
    return verdict


def profile(task: Task, candidate: Candidate | None, policy: Policy, progress: Progress = silent) -> Profile:
    """Where the time of the candidate, or else of the reference, goes. Nothing is checked for correctness."""
    candidate = candidate or reference_as_candidate(task)
    return _call("profiling.breakdown:profile", task, candidate, resolved(policy), progress=progress)


def race(task: Task, candidates: Sequence[Candidate], policy: Policy, progress: Progress = silent) -> Heat:
    """Time candidates with distinct names against each other. Each should have had a verdict: this gives none."""
    sources = [text for each in candidates for text in (each.source, *each.siblings.values())]
    env = warm_up((task.source, *sources), policy := resolved(policy))
    return workers.call("kernelwright.referee.racing:race", task, candidates, policy, progress=progress, env=env)


def reference_as_candidate(task: Task) -> Candidate:
    if task.pickle_path:
        return Candidate(name=task.name, source=_PICKLED_REFERENCE)
    return Candidate(name=task.name, source=f"{tasks.standalone_source(task)}\n\nModelNew = Model\n", path=task.path)


def resolved(policy: Policy) -> Policy:
    if unknown := [name for name in policy.baselines if name not in BASELINES]:
        raise UsageError(f"Unknown baseline {unknown[0]!r}", f"Choose from: {', '.join(BASELINES)}.")
    if not 0 < policy.timeout_s < math.inf:
        raise UsageError(f"The time-out is {policy.timeout_s:g} s", "Give a positive number of seconds.")
    if policy.allow_unconfined is False:
        sandbox.require_isolation(is_waived=False)
    seed = secrets.randbits(31) if policy.seed is None else policy.seed % 2**62
    return policy.with_(device=device.resolve_device(policy.device), seed=seed)


def _call(
    function: str,
    task: Task,
    candidate: Candidate | PendingCandidate,
    policy: Policy,
    *args: Any,
    progress: Progress,
) -> Any:
    sources = (candidate.source, *candidate.siblings.values()) if isinstance(candidate, Candidate) else ()
    env = warm_up((task.source, *sources), policy)
    return workers.call(f"kernelwright.referee.{function}", task, candidate, policy, *args, progress=progress, env=env)


def warm_up(sources: Sequence[str], policy: Policy) -> dict[str, str] | None:
    """Preload what workers for these sources will need. Gives the settings to start them with."""
    env = {"TRITON_INTERPRET": "1"} if device.interprets_triton(policy.device, sources) else None
    workers.preload("kernelwright.referee.worker.runner", env=env)
    if policy.device != "cpu":
        workers.preload("kernelwright.toolchain.triton_cache", env=env)
    if policy.backward:
        workers.preload("torch.fx.experimental.symbolic_shapes", env=env)  # autograd imports it at its first use
    return env


def _judge_past_crashes(
    task: Task, candidate: Candidate | PendingCandidate, policy: Policy, progress: Progress, skip: Collection[str]
) -> Verdict:
    """A probe that crashes the reference, as a failed assertion on a GPU does, is left out of the next attempt."""
    unsafe = set(skip)
    killed_at: set[str] = set()
    stage = ""

    def remember(line: str) -> None:
        nonlocal stage
        stage = line
        progress(line)

    while True:
        try:
            return _call("judging:judge", task, candidate, policy, frozenset(unsafe), progress=remember)
        except (workers.WorkerDied, ReferenceCrashed) as death:
            if stage == RUNNING_REFERENCE:
                raise _blame_task(task, death) from None
            if not isinstance(stage, Probing) or (isinstance(death, workers.WorkerDied) and death.raised):
                raise
            if (probe := stage.probe) in (*unsafe, *_NEEDED_PROBES) or len(unsafe) >= MOST_ATTEMPTS + len(skip):
                raise
            if isinstance(death, workers.WorkerDied) and was_killed(death.status) and probe not in killed_at:
                killed_at.add(probe)  # it may have been killed from outside, which must not cost a probe
            else:
                unsafe.add(probe)


def _blame_task(task: Task, death: JudgeError) -> TaskError | JudgeError:
    if not isinstance(death, workers.WorkerDied) or death.raised or death.status is None or was_killed(death.status):
        return death
    if death.status == -signal.SIGALRM:
        return TaskError(f"The reference of {task.name} did not finish", "Use smaller sizes, or raise --timeout.")
    cause = f"The task {task.name} ended its own process (status {death.status})"
    return TaskError(cause, "Correct the task so that it runs in plain PyTorch.")
