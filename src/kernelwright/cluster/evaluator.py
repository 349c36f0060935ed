"""The evaluator for one kind of device in a Ray cluster."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kernelwright import referee
from kernelwright.api.doctor import hardware_name
from kernelwright.cluster import calls, searches
from kernelwright.cluster.kinds import Kind
from kernelwright.core.errors import JudgeError
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress, silent
from kernelwright.core.report import Report
from kernelwright.core.task import Candidate, Task
from kernelwright.core.verdict import Verdict
from kernelwright.search.evaluator import LOCAL, Evaluator, Result
from kernelwright.search.job import Job, write_result
from kernelwright.store import STORE_FILE, Store


class RayEvaluator(Evaluator):
    """A verdict or a search is one Ray task, so its candidates and baselines all meet on one device.

    `jobs` tasks share a device. They build side by side, and take turns on it through the node's own lock.
    """

    def __init__(self, kind: Kind, jobs: int | None = None) -> None:
        self.kind, self.jobs = kind, jobs or kind.usual_jobs
        self.width = kind.count * self.jobs

    @functools.cached_property
    def hardware(self) -> str:
        return self.on_device(hardware_name, self.kind.device)

    def on_device(self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        sent = {name: None if name == "progress" else value for name, value in kwargs.items()}
        share = self.kind.share(self.jobs)
        return calls.call(self.kind, share, function, lambda: (args, sent), kwargs.get("progress", silent))

    def on_cpu(self, function: Callable[..., Result], *args: Any) -> Result:
        return calls.call(self.kind, {"num_cpus": 1}, function, lambda: (args, {}), silent)

    def judge(self, task: Task, candidate: Candidate, policy: Policy, progress: Progress) -> Verdict:
        try:
            return self.on_device(referee.judge, task, candidate, policy, progress=progress)
        except JudgeError as error:
            return verdict_after(error)

    def search(self, function: Callable[[Job, Progress], Report], job: Job, progress: Progress) -> Report:
        job = replace(job, evaluator=LOCAL, stage=f"{job.stage} on {self.hardware}")
        if finished := job.finished():
            progress("The compiler's search has been done already")
            write_result(*finished, job.out)
            return finished[1]

        def arguments() -> tuple[tuple[Any, ...], dict[str, Any]]:
            earlier = Store(job.out / STORE_FILE).trials(job.task.name)
            return (function, job, earlier), {"progress": None, "send": None}

        share, keep = self.kind.share(self.jobs), functools.partial(searches.keep, job)
        try:
            source, report = calls.call(self.kind, share, searches.search_on_node, arguments, progress, keep)
        except KeyboardInterrupt:
            if so_far := job.stored(final=False):
                write_result(so_far[0], so_far[1].with_(interrupted=True), job.out)
            raise
        job.publish(source, report, final=True)
        return report


def verdict_after(error: JudgeError) -> Verdict:
    """A lost node is never held against a candidate. A worker that dies under it every time is."""
    if isinstance(error, calls.KillsItsWorker):
        return Verdict(verdict="rejected", fault="runtime", reason=str(error), short_of_memory=True)
    return Verdict.unjudged(error)
