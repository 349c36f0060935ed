"""A search on a node, whose trials and results are kept in the caller's folder as they come."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from kernelwright.core.record import Progress
from kernelwright.core.report import Report, Trial
from kernelwright.search.job import Job
from kernelwright.store import STORE_FILE, Store

SEND_INTERVAL_S = 2.0


@dataclass(frozen=True)
class Update:
    """What a search has stored since its last news."""

    trials: list[Trial]
    early: tuple[str, Report] | None


def search_on_node(
    function: Callable[[Job, Progress], Report],
    job: Job,
    earlier: list[Trial],
    progress: Progress,
    send: Callable[[Update], None],
) -> tuple[str, Report]:
    """Works in a folder of its own, which starts with the `earlier` trials, so that nothing is measured twice."""
    with tempfile.TemporaryDirectory(prefix="kernelwright-") as folder:
        job = replace(job, out=Path(folder))
        store = Store(job.out / STORE_FILE)
        for trial in earlier:
            store.append(trial)
        sent, has_sent_early, due = len(earlier), False, 0.0

        def send_update() -> None:
            nonlocal sent, has_sent_early
            update = Update(store.trials(job.task.name)[sent:], None if has_sent_early else job.stored(final=False))
            if update.trials or update.early:
                sent, has_sent_early = sent + len(update.trials), has_sent_early or bool(update.early)
                send(update)

        def step(line: str) -> None:
            nonlocal due
            progress(line)
            if (now := time.monotonic()) > due or line.startswith("Verified"):
                due = now + SEND_INTERVAL_S
                send_update()

        try:
            function(job, step)
        finally:
            send_update()
        result = job.stored(final=True)
        assert result is not None
        return result


def keep(job: Job, update: Update) -> None:
    store = Store(job.out / STORE_FILE)
    for trial in update.trials:
        store.append(trial)
    if update.early:
        job.publish(*update.early, final=False)
