"""Finding, measuring and ending the processes below one of ours."""

import ctypes
import itertools
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

PR_SET_CHILD_SUBREAPER = 36
LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


def adopt_orphans() -> None:
    """Keep daemons that our descendants start below this process, where they can be found."""
    with suppress(AttributeError):
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def yield_to_others() -> None:
    """Lower the priority of this thread and of what it starts, so that builds do not slow another run's timing."""
    if sys.platform == "linux":  # elsewhere a priority belongs to the whole process
        os.nice(10)


def _numbered(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


def children(pid: int) -> list[int]:
    """This follows every request to a worker, and psutil would read the status of each process on the machine."""
    if LISTS_CHILDREN:
        threads = _numbered(f"/proc/{pid}/task")
        return [int(child) for thread in threads for child in _read(f"/proc/{pid}/task/{thread}/children").split()]
    with suppress(psutil.Error, OSError):
        return [child.pid for child in psutil.Process(pid).children()]
    return []


def descendants(pid: int) -> list[int]:
    found = children(pid)
    for child in found:
        found += children(child)
    return found


def private_bytes(pid: int) -> int:
    """Resident memory that is backed by no file."""
    with suppress(psutil.Error, OSError):
        memory = psutil.Process(pid).memory_info()
        return memory.rss - memory.shared
    return 0


def cpu_seconds(pid: int) -> float:
    """Processor time of all its threads and of the children that it has waited for."""
    with suppress(psutil.Error, OSError):
        times = psutil.Process(pid).cpu_times()
        return times.user + times.system + times.children_user + times.children_system
    return 0.0


def send_signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def end_descendants(patience_s: float = 30.0) -> None:
    """Kill and reap everything below this process."""
    deadline = time.monotonic() + patience_s
    while time.monotonic() < deadline:
        send_signal(descendants(os.getpid()), signal.SIGKILL)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        time.sleep(0.002)


@contextmanager
def threads_pinned() -> Iterator[None]:
    """On a busy machine two OpenMP threads can land on one core, and then wait a time slice at every barrier."""
    allowed = os.sched_getaffinity(0)
    first, *others = sorted(allowed)
    helpers = [thread for thread in _numbered("/proc/self/task") if thread != os.getpid()]
    for thread, core in [(os.getpid(), first), *zip(helpers, itertools.cycle(others))]:
        with suppress(OSError):
            os.sched_setaffinity(thread, {core})
    try:
        yield
    finally:
        for thread in _numbered("/proc/self/task"):
            with suppress(OSError):
                os.sched_setaffinity(thread, allowed)


def running_now() -> float:
    """How many threads on the machine want a core, this one included, over a few milliseconds."""
    counts = []
    for _ in range(3):
        counts.append(int((_read("/proc/loadavg").split() or [b"1"] * 4)[3].partition(b"/")[0]))
        time.sleep(0.002)
    return min(counts) * len(os.sched_getaffinity(0)) / (os.cpu_count() or 1)


def spare_cores(threads: int) -> int:
    """The cores that a program with this many threads leaves free."""
    return max(0, len(os.sched_getaffinity(0)) - threads)


def is_crowded(threads: int) -> bool:
    """Whether other work now wants more cores than a program with this many threads leaves free."""
    return running_now() > 1.5 + spare_cores(threads)


class Load:
    """Measures, from its creation, how many of our cores are kept busy by processes other than this one and `ours`."""

    def __init__(self, ours: list[int]) -> None:
        self._ours = {os.getpid(), *ours}
        self._started, self._before = time.monotonic(), self._seconds_of_others()

    def of_others(self) -> float:
        clock_ticks = 4 / os.sysconf("SC_CLK_TCK")  # the counters are no finer than this
        return max(0.0, self._seconds_of_others() - self._before - clock_ticks) / (time.monotonic() - self._started)

    def _seconds_of_others(self) -> float:
        names = {f"cpu{core}".encode() for core in os.sched_getaffinity(0)}
        rows = [row for line in _read("/proc/stat").splitlines() if (row := line.split()) and row[0] in names]
        busy = sum(int(row[column]) for row in rows for column in (1, 2, 3, 8))  # user, nice, system, stolen
        return busy / os.sysconf("SC_CLK_TCK") - sum(map(cpu_seconds, self._ours))
