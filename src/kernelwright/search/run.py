"""One search, from the task to a verified result on disk. It runs in a worker."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from kernelwright import referee
from kernelwright.compiler.api import Backend, Plan, backend_for, dump
from kernelwright.core.errors import JudgeError, KernelwrightError, TaskError
from kernelwright.core.files import cache_folder, write_atomically
from kernelwright.core.record import Progress, digest_of
from kernelwright.core.report import LeftOp, PlanSummary, Report, Trial, standing
from kernelwright.core.shortages import is_out_of_memory
from kernelwright.core.task import Candidate
from kernelwright.core.verdict import Verdict
from kernelwright.reports import wording
from kernelwright.search.autotune import winners
from kernelwright.search.autotune.tuner import Tuner
from kernelwright.search.capturing import first_plan
from kernelwright.search.choosing import fastest, gain_from
from kernelwright.search.debugging import keep_crash, trials_text
from kernelwright.search.job import Job, OtherCall
from kernelwright.search.kinds import judge_others
from kernelwright.search.plan_summary import summary
from kernelwright.search.proposals import Proposal, propose, unchanged
from kernelwright.search.regions.splicing import spliced
from kernelwright.store import STORE_FILE, CacheStore, Store
from kernelwright.toolchain import device, malloc

Written = Mapping[tuple[str, ...], str]
WIN = 1.02
"""The referee's own spread is about 2%, so a smaller gain is not called one."""
TIE = 0.98
"""Our kernels are kept down to this ratio, and PyTorch's fastest is tried below it."""
FIND_DATA = "The referee runs it in another folder, so name data files by an absolute path, or from __file__."
WITHIN_NOISE = "Our kernels ran at {:.2f}x, but the interval reaches down to {:.2f}x, so that is not called a win."
NEVER_RAN = "The referee saw no time spent in these kernels. They may not build, or the guards may refuse the call."
UNSEEN = "The referee could not watch a call, so it has not seen that these kernels ran: {}"
REPEATS = "The script {} compiles it again, and the traceback is beside it."
EARLY_VERDICT_BYTES = 1 << 28
"""For more traffic than this, a verdict costs as much as the tuning that it would stand in for."""


def search(job: Job, progress: Progress, notes: Sequence[str] = ()) -> Report:
    """A kind of call whose kernels the referee rejects is left out, so that the others keep theirs."""
    while True:
        (run := _Search(job, progress)).notes += notes
        report = run.run()
        if not job.others or run.rejected is None:
            return report
        calls = [OtherCall(job.task, job.policy, job.frequency), *job.others]
        first, *others = (each for at, each in enumerate(calls) if at != run.rejected)
        job = replace(job, task=first.task, policy=first.policy, frequency=first.frequency, others=tuple(others))
        notes = run.notes


def without_tuner(job: Job, death: JudgeError, progress: Progress) -> Report:
    """After a search has died. One faulty trial on a GPU is enough for that, and the default schedules may be sound."""
    return search(replace(job, budget_s=0), progress, [f"Nothing was tuned. {death}"])


def without_compiler(job: Job, death: JudgeError, progress: Progress) -> Report:
    """The result when a search has died."""
    run = _Search(job, progress)
    run.notes += [str(death), REPEATS.format(keep_crash(job, str(death)))]
    run.build_failure, run.short_of_memory = str(death), death.short_of_memory
    return run.settle(iter(()), final=True)


def with_regions(job: Job, written: Written, progress: Progress) -> Report | None:
    """The result in which written code replaces some submodules; None if the referee rejects that."""
    try:
        return _Search(job, progress, written).run()
    except TaskError:
        return None


class _Search:
    def __init__(self, job: Job, progress: Progress, written: Written | None = None) -> None:
        self.written = written or {}
        self.job, self.task, self.progress = job, job.task, progress
        self.policy = job.policy.with_(trusted=not written)
        self.others = list(job.others)
        self.rejected: int | None = None
        """The kind of call on which the referee rejected our last proposal."""
        self.store = Store(job.out / STORE_FILE)
        self.started = time.monotonic()
        self.notes: list[str] = []
        self.build_failure = ""
        self.short_of_memory = False
        self.left: list[LeftOp] = []
        self.plan: Plan | None = None
        self.summary: PlanSummary | None = None
        """Of the last plan that was judged. If PyTorch is faster, a patch still starts from it."""
        self.early_judge: Callable[[Candidate], Verdict] | None = None
        """Gives the first final verdict, which was begun before its candidate was ready."""

    def run(self) -> Report:
        with ExitStack() as judging:
            return self._run(judging)

    def begin_verdict(self, judging: ExitStack) -> None:
        """On a CPU, that would disturb the tuner's times."""
        if self.policy.device != "cpu" and not self.early_judge:
            self.early_judge = judging.enter_context(referee.early_judging(self.task, self.policy, self.progress))

    def has_room_for_a_spare_verdict(self) -> bool:
        """One that is begun before the capture is called off if that changes the task, but lasts for a while."""
        path, gpu = self.task.pickle_path, self.policy.device
        return bool(path and gpu != "cpu" and 8 * os.path.getsize(path) < torch.cuda.mem_get_info(gpu)[0])

    def _run(self, judging: ExitStack) -> Report:
        policy = self.policy
        if policy.device != "cpu":
            torch.cuda.set_device(policy.device)
        torch.backends.cuda.matmul.allow_tf32 = policy.allow_tf32
        backend = backend_for(policy.device, self.job.language)
        self.progress("Capturing the module")
        if not self.job.early_result and self.has_room_for_a_spare_verdict():
            self.begin_verdict(judging)
        try:
            holes = [path for each in self.written for path in each]
            self.plan = plan = self.capture(backend, holes)
            if self.task != self.job.task:
                judging.close()
                self.early_judge = None
            self.dump(plan)
            for name, at in {name: at for region in plan.regions for name, at in region.fixed_numbers.items()}.items():
                where = f", at {at}" if at else ""
                cause = (
                    "The backward pass is made for the value of"
                    if policy.backward
                    else "Control flow or a size depends on"
                )
                self.notes.append(f"{cause} `{name}`{where}. Other values run the original.")
            untuned = (
                [propose(self.task, plan, plan.defaults(), {}, "untuned")] if self.wants_early_verdict(plan) else []
            )
        except KernelwrightError:
            raise
        except Exception as error:
            self.note_failure("The compiler", error)
            return self.settle(iter(()), final=True)
        if untuned:
            self.settle(iter(untuned), final=False)
        if self.job.budget_s > 0 or self.task.pickle_path:
            self.begin_verdict(judging)
        return self.settle(self.proposals(plan), final=True)

    def capture(self, backend: Backend, holes: list[str]) -> Plan:
        """One plan for every kind of call, so that they share kernels and the budget."""
        calls, regions = [OtherCall(self.task, self.job.policy, self.job.frequency), *self.others], []
        for at, call in enumerate(calls):
            task, plan, left = first_plan(call.task, call.policy, backend, holes)
            calls[at] = replace(call, task=task)
            self.left += [each for each in left if each not in self.left]
            regions += [replace(each, frequency=call.frequency) for each in plan.regions]
        self.task, self.others = calls[0].task, calls[1:]
        return Plan.initial(regions, backend)

    def wants_early_verdict(self, plan: Plan) -> bool:
        """So that an interrupted run has a result."""
        quick = self.job.policy.baselines == ("eager",) and self.job.budget_s < 5
        traffic = sum(each.nbytes for step in plan.steps.values() for each in (*step.reads, *step.writes))
        return self.job.early_result and bool(plan.kernels) and not quick and traffic < EARLY_VERDICT_BYTES

    def proposals(self, plan: Plan) -> Iterator[Proposal]:
        """Each is a fallback for the one before it."""
        try:
            stores = [self.store, CacheStore(cache_folder() / "timings.sqlite")]
            if not self.job.budget_s and self.task.pickle_path and (known := winners.recall(stores[1], plan)):
                self.plan = known[0]
                self.dump(self.plan)
                yield propose(self.task, *known, "remembered")
            if plan.regions and self.job.budget_s > 0:
                target = device.describe(self.job.policy.device)
                tuner = Tuner(plan, target, stores, self.job, self.started, self.progress)
                tuner.run()
                if unbuilt := tuner.unbuilt():
                    self.note_failure(f"Building {unbuilt[0]}", unbuilt[1])
                for self.plan in (tuner.plan, *tuner.plan.fallbacks(plan)):
                    tuned = self.plan, self.plan.defaults() | tuner.schedules(), tuner.times()
                    winners.keep(stores[1], plan, *tuned)
                    self.dump(self.plan)
                    if self.plan.changes_anything:
                        yield propose(self.task, *tuned, "tuned")
        except KernelwrightError:
            raise
        except Exception as error:
            self.note_failure("The tuner", error)
        self.plan = plan
        try:
            self.dump(plan)
            if plan.changes_anything:
                yield propose(self.task, plan, plan.defaults(), {}, "untuned")
            self.plan = plain = plan.exact()
            if plain.counts != plan.counts and plain.changes_anything:
                self.dump(plain)
                yield propose(self.task, plain, plain.defaults(), {}, "unrewritten")
        except Exception as error:
            self.note_failure("The compiler", error)

    def note_failure(self, stage: str, error: Exception) -> None:
        self.notes.append(f"{stage} failed with {type(error).__name__}: {str(error).strip()[:600]}")
        self.build_failure = self.notes[-1]
        self.short_of_memory |= is_out_of_memory(error)
        self.notes.append(REPEATS.format(keep_crash(self.job, error)))

    def dump(self, plan: Plan) -> None:
        if self.job.debug:
            dump(plan, self.job.debug)

    def judge(self, proposal: Proposal, final: bool) -> Verdict:
        policy = self.policy if final else self.policy.with_(baselines=("eager",))
        self.progress(f"Judging the {proposal.name} result")
        candidate = Candidate(
            name="model_new", source=proposal.source, path=self.task.path and str(self.job.out / "model_new.py")
        )
        if policy.device == "cpu":
            malloc.release_freed_memory()  # the captured module's weights, and the tuner's buffers
        else:
            torch.cuda.empty_cache()
        early_judge, self.early_judge = self.early_judge, None
        verdict = early_judge(candidate) if early_judge else referee.judge(self.task, candidate, policy, self.progress)
        if proposal.ours:
            self.summary = proposal.story.get("plan")
            verdict, place = judge_others(verdict, candidate, self.others, self.progress, policy.trusted)
            self.rejected = None if verdict.accepted else place
        trial = Trial(
            key=digest_of(self.task.digest, candidate.digest, policy.digest),
            task=self.task.name,
            kind="verdict",
            subject=proposal.name,
            detail=proposal.method,
            time_ms=verdict.time_ms,
            failure=None if verdict.accepted else verdict.reason,
            elapsed_s=time.monotonic() - self.started,
            verdict=verdict,
        )
        self.store.append(trial)
        if verdict.verdict in ("unusable_task", "error"):
            error = TaskError if verdict.verdict == "unusable_task" else JudgeError
            raise error(verdict.reason, short_of_memory=verdict.short_of_memory)
        if not verdict.accepted and final:
            self.notes.append(f"The referee rejected the {proposal.name} result: {verdict.reason}")
            self.short_of_memory |= verdict.short_of_memory
        return verdict

    def settle(self, proposals: Iterator[Proposal], final: bool) -> Report:
        """Write the first proposal that is accepted, unless PyTorch itself is faster."""
        accepted: list[tuple[Proposal, Verdict]] = []
        judged: set[str] = set()

        def consider(proposal: Proposal) -> None:
            if self.written:
                source = spliced(proposal.source, self.written, live=not self.task.source)
                proposal = replace(
                    proposal, source=source, method=f"{proposal.method}, with written regions", ours=True
                )
            if proposal.source not in judged:
                judged.add(proposal.source)
                if (verdict := self.judge(proposal, final)).accepted:
                    accepted.append((proposal, verdict))

        def best() -> tuple[Proposal, Verdict]:
            return accepted[fastest([verdict for _, verdict in accepted])]

        while not accepted and (proposal := next(proposals, None)):
            consider(proposal)
        if accepted and ((ours := best()[1]).speedup or 1) < TIE and final:
            self.notes.append(f"Our kernels ran at {ours.speedup:.2f}x of PyTorch's best.")
        if not accepted or TIE * gain_from("eager", best()[1]) > 1:
            accepted.clear()
            consider(unchanged(self.task))
        if not accepted:
            cause = " ".join(self.notes[-1:])
            remedy = FIND_DATA if "FileNotFoundError" in cause else ""
            raise TaskError(
                f"The reference does not pass against itself. {cause}", remedy, short_of_memory=self.short_of_memory
            )
        if TIE * gain_from("compile", best()[1]) > WIN:
            consider(unchanged(self.task, compiled=True))
        return self.publish(*best(), final)

    def untuned_summary(self) -> PlanSummary:
        is_sound = self.plan and self.plan.regions and not self.build_failure
        return summary(self.plan, self.plan.defaults(), {}) if self.plan and is_sound else PlanSummary()

    def publish(self, proposal: Proposal, verdict: Verdict, final: bool) -> Report:
        notes = [*self.notes] + ["Not tuned yet, and timed against eager PyTorch only."] * (not final)
        won = standing(verdict, WIN if proposal.ours else math.inf)
        failure = "" if won["improved"] else self.build_failure
        if proposal.story.get("kernels") and verdict.kernel_share == 0:
            unwatched = [x.detail for x in verdict.probes if x.name == "guard zones" and x.outcome != "passed"]
            notes.append(UNSEEN.format(unwatched[0]) if unwatched else (failure := NEVER_RAN))
        if final and verdict.speedup_interval and not (won["improved"] or verdict.lost_baselines or failure):
            in_noise = WITHIN_NOISE.format(verdict.speedup, verdict.speedup_interval[0])
            notes.append(in_noise if won["within_noise"] else "Nothing beat PyTorch.")
        target = verdict.target
        report = Report(
            **dict(verdict.with_(short_of_memory=verdict.short_of_memory or self.short_of_memory)),
            **(dict[str, Any](plan=self.summary or self.untuned_summary()) | proposal.story),
            name=self.task.name,
            **won,
            build_failure=failure,
            method=proposal.method,
            hardware=target.hardware if target else "",
            policy=self.job.policy,
            left_to_pytorch=(*self.left, *(self.plan.left_to_pytorch() if self.plan else ())),
            notes=tuple(notes),
            trials=tuple(self.store.trials(self.task.name)),
            search_s=time.monotonic() - self.started,
        )
        self.job.publish(proposal.source, report, final)
        if self.job.debug and final:
            write_atomically(self.job.debug / "trials.txt", trials_text(report.trials))
        if verdict.speedup:
            gain = f"{verdict.speedup:.2f}x over {' and '.join(verdict.baselines_ms)}"
            self.progress(f"Verified and written: {', '.join([gain, *wording.caveats(verdict)])}")
        return report
