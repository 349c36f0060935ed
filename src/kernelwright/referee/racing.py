"""One heat, from start to end. This runs in a worker that never loads candidate code."""

from collections.abc import Sequence
from contextlib import closing

from kernelwright.core.errors import JudgeError
from kernelwright.core.policy import Policy
from kernelwright.core.race import Entry, Heat
from kernelwright.core.record import Progress
from kernelwright.core.task import Candidate, Task
from kernelwright.core.verdict import Verdict
from kernelwright.referee.correctness.check import CorrectnessCheck
from kernelwright.referee.evaluation import Evaluation
from kernelwright.referee.isolation.machine import memory_errors
from kernelwright.referee.isolation.module_worker import Failure
from kernelwright.referee.stages import RUNNING_REFERENCE
from kernelwright.referee.timing.race import Disqualified, Entrant, RaceBenchmark
from kernelwright.toolchain import device

RIGHT = Verdict(verdict="accepted", reason="Right on its own inputs and in timed calls")


def race(task: Task, candidates: Sequence[Candidate], policy: Policy, progress: Progress) -> Heat:
    """One that fails is rejected, and the others start again without it."""
    rejected: dict[str, Entry] = {}
    heat = Heat(entries=())
    while left := [each for each in candidates if each.name not in rejected]:
        try:
            with memory_errors(), closing(Evaluation(task, policy, policy.seed or 0)) as evaluation:
                heat = _heat(evaluation, left, progress)
            break
        except Failure as failure:
            raise JudgeError(f"A process in the race {failure}", "Free some memory and try again.") from None
        except Disqualified as out:
            if out.failure.out_of_memory:
                raise JudgeError("There is too little memory to race them together", "Race fewer.") from None
            reason, fault = f"In the race, the candidate {out.failure}", out.failure.fault
            verdict = Verdict(verdict="rejected", reason=reason, fault=fault, seed=policy.seed)
            rejected[out.name] = Entry(name=out.name, verdict=verdict)
    entries = rejected | {each.name: each for each in heat.entries}
    return heat.with_(entries=[entries[each.name] for each in candidates])


def _heat(evaluation: Evaluation, candidates: list[Candidate], progress: Progress) -> Heat:
    workers, eager = [evaluation.spawn(confined=True) for _ in candidates], evaluation.spawn()
    progress(RUNNING_REFERENCE)
    evaluation.open()
    entrants = []
    for candidate, worker in zip(candidates, workers, strict=True):
        progress(f"Loading {candidate.name}")
        try:
            check = CorrectnessCheck(evaluation, evaluation.load_candidate(worker, candidate), frozenset(), progress)
            with evaluation.device_in_use():
                check.own_inputs()
        except Failure as failure:
            raise failure if failure.killed else Disqualified(candidate.name, failure) from None
        entrants.append(Entrant(candidate.name, check, evaluation.binding))
    evaluation.load_baseline(eager)
    progress("Racing")
    with evaluation.device_in_use(last=True):
        target = device.describe(evaluation.policy.device)
        evaluation.machine.stop_threads()
        benchmark = RaceBenchmark(entrants, eager)
        benchmark.prepare()
        with device.exclusive(evaluation.policy.device):
            benchmark.run()
    everyone = [benchmark.eager, *benchmark.sides]
    entries = [
        Entry(
            name=side.name,
            verdict=RIGHT,
            time_ms=benchmark.time_of(side) * 1e3,
            speedups={other.name: benchmark.speedup(side, other) for other in everyone if other is not side},
        )
        for side in benchmark.sides
    ]
    eager_ms, warnings = benchmark.time_of(benchmark.eager) * 1e3, benchmark.timing_warnings
    return Heat(entries=tuple(entries), eager_ms=eager_ms, target=target, warnings=tuple(warnings))
