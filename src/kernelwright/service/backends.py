"""Where the service's jobs are judged: on this machine's devices, or on a cluster's."""

import queue
import time
from typing import Protocol

from kernelwright.cluster import kinds
from kernelwright.cluster.devices import Devices, cluster_kinds
from kernelwright.core.errors import JudgeError, UsageError
from kernelwright.core.record import Progress, silent
from kernelwright.service.sandboxed_evaluation import Access, evaluate
from kernelwright.service.submission import Finding, Submission

CENSUS_INTERVAL_S = 30.0


class Backend(Protocol):
    threads: int | None
    """How many jobs it takes at once. None if it has a queue of its own."""

    def kind_for(self, asked: str | None) -> str:
        """Raises UsageError if there is no such kind."""

    def counts(self) -> dict[str, int]:
        """The devices of each kind."""

    def judge(self, submission: Submission, access: Access, progress: Progress) -> Finding:
        """`progress` gets an empty line while the job waits its turn."""


class Embedded:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self.threads: int | None = len(devices.names) * devices.jobs
        self._free: queue.SimpleQueue[str] = queue.SimpleQueue()
        for name in list(devices.names) * devices.jobs:
            self._free.put(name)

    def kind_for(self, asked: str | None) -> str:
        if asked is not None and asked.strip().lower() != self._devices.kind:
            raise UsageError(f"This server has no device of the kind {asked!r}", f"Its kind is {self._devices.kind}.")
        return self._devices.kind

    def counts(self) -> dict[str, int]:
        return {self._devices.kind: len(self._devices.names)}

    def judge(self, submission: Submission, access: Access, progress: Progress) -> Finding:
        self.kind_for(submission.kind)  # the server may have been restarted on another
        name = self._free.get()
        try:
            return evaluate(submission, name, access, progress)
        finally:
            self._free.put(name)


class OnRay:
    threads: int | None = None

    def __init__(self, usual_kind: str, jobs: int | None) -> None:
        self._usual_kind, self._jobs = usual_kind, jobs
        self._seen: dict[str, kinds.Kind] = {}
        """A kind whose nodes have all gone stays here, and its work waits for new ones."""
        self.counts()

    def kind_for(self, asked: str | None) -> str:
        asked = self._usual_kind if asked is None else asked
        if time.monotonic() > self._counted + (CENSUS_INTERVAL_S if asked in self._seen else 1):
            self.counts()
        return kinds.choose(list(self._seen.values()), asked).name

    def counts(self) -> dict[str, int]:
        alive = {kind.name: kind for kind in cluster_kinds()}
        self._seen, self._counted = self._seen | alive, time.monotonic()
        return {name: alive[name].count if name in alive else 0 for name in self._seen}

    def judge(self, submission: Submission, access: Access, progress: Progress) -> Finding:
        from kernelwright.cluster.calls import call, waiting_for
        from kernelwright.cluster.evaluator import verdict_after

        name = self.kind_for(submission.kind)
        kind = self._seen[name]
        arguments = (submission, kind.device, access, silent)  # nobody reads its progress, so none is sent

        def relay(line: str) -> None:
            progress("" if line == waiting_for(kind) else line)

        try:
            return call(kind, kind.share(self._jobs or kind.usual_jobs), evaluate, lambda: (arguments, {}), relay)
        except JudgeError as error:
            return Finding(verdict=verdict_after(error))
