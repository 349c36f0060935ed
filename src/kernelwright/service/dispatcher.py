"""The life of a job: accepted once, handed to the backend, and finished once."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from kernelwright.core.errors import KernelwrightError
from kernelwright.core.record import digest_of
from kernelwright.core.version import source_digest
from kernelwright.service.backends import Backend
from kernelwright.service.jobs import Job, Jobs
from kernelwright.service.sandboxed_evaluation import Access
from kernelwright.service.submission import Finding, Submission

MOST_STARTS = 3
"""A job that was running each time the server died may be why it did."""

log = logging.getLogger(__name__)


class QueueFull(Exception):
    pass


class Stopping(Exception):
    """The server is stopping. The job is kept for the next one."""


class _Abandoned(Exception):
    """Ends the work on a job."""


@dataclass(frozen=True)
class Order:
    id: str
    submission: Submission
    refresh: bool = False
    """Judge it again, even if this id has a finding for the same submission."""


@dataclass
class _Open:
    job: Job
    done: Future[Job] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self.done.set_running_or_notify_cancel()  # so that a client who hangs up cancels nothing


class Dispatcher:
    """Thread-safe."""

    def __init__(
        self, jobs: Jobs, backend: Backend, access: Access, limit: int, on_finish: Callable[[Job], None]
    ) -> None:
        self.backend, self.limit = backend, limit
        self._jobs, self._access, self._on_finish = jobs, access, on_finish
        self._open: dict[int, _Open] = {}
        self._lock = threading.RLock()
        self._stopping = False
        self._pool = ThreadPoolExecutor(backend.threads or limit, "job")

    def resume(self) -> int:
        """Take up what an earlier server left unfinished, and say how much that was."""
        with self._lock:
            for job in (left := self._jobs.unfinished()):
                self._begin(replace(job, started=None))
        return len(left)

    def submit(self, orders: Sequence[Order]) -> list[Future[Job]]:
        """Accepts all or none. Raises QueueFull or Stopping."""
        keys = [(order.id, digest_of(order.submission.digest, source_digest())) for order in orders]
        with self._lock:
            if self._stopping:
                raise Stopping
            futures: dict[tuple[str, str], Future[Job]] = {}
            new: dict[tuple[str, str], Submission] = {}
            for key, order in zip(keys, orders, strict=True):
                superseded = any(job_id == order.id for job_id, _ in new)
                if not superseded and (known := self._known(*key, order.refresh)):
                    futures[key] = known
                else:
                    new.pop(key, None)  # the last use of an id is the one that it names
                    new[key] = order.submission
            if new and len(self._open) + len(new) > self.limit:
                raise QueueFull
            for job in self._jobs.add([(*key, submission) for key, submission in new.items()]):
                futures[job.id, job.digest] = self._begin(job)
        return [futures[key] for key in keys]

    def _known(self, job_id: str, digest: str, refresh: bool) -> Future[Job] | None:
        job = self._jobs.latest(job_id)
        if job is None or job.digest != digest:
            return None
        if job.number in self._open:
            return self._open[job.number].done
        if refresh or job.finding is None or job.finding.verdict.verdict == "error":
            return None
        finished: Future[Job] = Future()
        finished.set_result(job)
        return finished

    def find(self, job_id: str) -> tuple[Job, int | None] | None:
        """The job, and if it waits, how many wait before it."""
        with self._lock:
            if (job := self._jobs.latest(job_id)) is None:
                return None
            if job.number not in self._open:
                return job, None
            job = self._open[job.number].job
            before = sum(number < job.number and not each.job.started for number, each in self._open.items())
            return job, None if job.started else before

    def cancel(self, job_id: str) -> bool:
        """Whether there was such a job to cancel."""
        with self._lock:
            job = self._jobs.latest(job_id)
            return job is not None and self._finish(job.number, Finding.unjudged("It was cancelled.", cancelled=True))

    def load(self) -> tuple[int, int]:
        """How many jobs wait, and how many run."""
        with self._lock:
            running = sum(each.job.started is not None for each in self._open.values())
            return len(self._open) - running, running

    def stop(self) -> None:
        """Release every waiting client, and begin to end the work. Unfinished jobs stay on disk."""
        with self._lock:
            self._stopping, left, self._open = True, list(self._open.values()), {}
            for each in left:
                each.done.set_exception(Stopping())
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._jobs.count_starts([each.job.number for each in left if each.job.started], -1)

    def join(self) -> None:
        self._pool.shutdown()

    def _begin(self, job: Job) -> Future[Job]:
        self._open[job.number] = entry = _Open(job)
        if job.starts >= MOST_STARTS:
            reason = f"The server died {job.starts} times while it judged this. Submit it again to try once more."
            self._finish(job.number, Finding.unjudged(reason))
        else:
            self._pool.submit(self._work, entry)
        return entry.done

    def _work(self, entry: _Open) -> None:
        number = entry.job.number

        def progress(line: str) -> None:
            if entry.done.done():
                raise _Abandoned
            if line and not entry.job.started:
                with self._lock:
                    if number in self._open:
                        entry.job = replace(entry.job, started=time.time())
                        self._jobs.count_starts([number], +1)

        try:
            if (submission := self._jobs.submission(number)) is None or entry.done.done():
                return
            finding = self.backend.judge(submission, self._access, progress)
        except _Abandoned:
            return
        except KernelwrightError as error:
            finding = Finding.unjudged(str(error))
        except Exception as error:  # a fault of ours costs one job, not the service
            log.exception("Job %r failed", entry.job.id)
            finding = Finding.unjudged(f"Internal error: {type(error).__name__}: {error}")
        self._finish(number, finding)

    def _finish(self, number: int, finding: Finding) -> bool:
        with self._lock:
            if (entry := self._open.pop(number, None)) is None:
                return False
            job = replace(entry.job, finished=time.time(), finding=finding)
            try:
                self._jobs.finish(job)
            except KernelwrightError as error:  # its client still gets it, and a restart judges it again
                log.error("%s", error)
            self._on_finish(job)
            entry.done.set_result(job)
        return True
