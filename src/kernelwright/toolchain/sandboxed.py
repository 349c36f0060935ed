"""Runs a function, and every worker that it starts, under one confinement. Only text comes back from it."""

import json
import os
import pickle
import pkgutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from kernelwright.core.errors import JudgeError
from kernelwright.core.files import cache_folder
from kernelwright.core.record import Progress
from kernelwright.toolchain import device as devices
from kernelwright.toolchain import forkserver, locks, processes, readable, sandbox, workers
from kernelwright.toolchain.channel import Channel
from kernelwright.toolchain.environment import without_secrets

MAX_MESSAGE_BYTES = 4 << 20
TICK_S = 0.2
OVERHEAD_BYTES = 8 << 30
"""What its processes may hold together, beyond the limit of one."""

_MESSAGE = TypeAdapter[tuple[str, str]](tuple[Literal["line", "waiting", "result", "failure"], str])


class Violation(Exception):
    """What ran inside passed a limit or ended its process. The text follows its subject."""


@dataclass(frozen=True)
class Limits:
    device: str
    memory_bytes: int
    """For each process."""
    total_s: float
    """Like the next, it leaves out time spent waiting for the device."""
    stages_s: Mapping[str, float]
    """How long a line of progress may stay the last one."""
    hidden: Sequence[str] = ()
    """Folders whose files cannot be read, wherever they lie."""
    allow_read: Sequence[str] = ()


def call(function: str, *args: Any, limits: Limits, progress: Progress, env: Mapping[str, str] | None = None) -> str:
    """The text that `function(*args, progress=...)` returns. Raises Breach, or JudgeError if the function raises.

    `progress` is called several times a second. If it raises, everything inside is ended.
    """
    for module in (__name__, function.partition(":")[0]):
        workers.preload(module, env=env)
    lock = [str(path) for path in locks.files_of(devices.lock_name(limits.device))]
    for path in lock:
        Path(path).touch()
    triton_cache = readable.triton_cache_folder() if limits.device != "cpu" else ""
    reads = readable.software().with_([*limits.allow_read, str(cache_folder("devices"))]).without(limits.hidden)
    scratch = tempfile.mkdtemp(prefix="kernelwright-")
    environment = without_secrets({**os.environ, **(env or {})})
    with workers.Worker(f"{__name__}:_inside", environment, MAX_MESSAGE_BYTES, scratch) as worker:
        with suppress(OSError):  # a dead worker is reported below
            worker.channel.send((function, pickle.dumps(args), limits, scratch, lock, reads, triton_cache))
        return _supervise(worker, limits, progress)


def _supervise(worker: workers.Worker, limits: Limits, progress: Progress) -> str:
    line, waiting, total_s, stage_s = "Starting", False, 0.0, 0.0
    last = counted = time.monotonic()
    while True:
        try:
            kind, text = _MESSAGE.validate_json(worker.channel.receive_bytes(TICK_S))
        except TimeoutError:
            kind, text = "", ""
        except EOFError:
            raise Violation(f"ended the referee's process, which {worker.cause_of_death()}") from None
        except ValueError:
            raise Violation("wrote to the referee's channel") from None
        if kind == "result":
            return text
        if kind == "failure":
            raise JudgeError(text)
        spent, last = (now := time.monotonic()) - last, now
        if not waiting:
            total_s, stage_s = total_s + spent, stage_s + spent
        if kind == "waiting":
            waiting = bool(text)
        elif kind == "line":
            line, stage_s = text[:300], 0.0
        if total_s > limits.total_s or stage_s > limits.stages_s.get(line, limits.total_s):
            raise Violation(f"did not finish in {total_s:.0f} s")
        if now - counted > TICK_S:
            counted = now
            _count(processes.descendants(worker.supervisor), limits)
        progress(line)


def _count(pids: list[int], limits: Limits) -> None:
    if len(pids) > 2 * sandbox.MAX_PROCESSES:
        raise Violation(f"started more than the limit of {2 * sandbox.MAX_PROCESSES} processes")
    if sum(map(processes.private_bytes, pids)) > limits.memory_bytes + OVERHEAD_BYTES:
        raise Violation(f"used more than the memory limit of {limits.memory_bytes / 2**30:.3g} GB")


def _inside(channel: Channel) -> None:
    def tell(kind: str, text: str) -> None:
        channel.send_bytes(json.dumps([kind, text.encode(errors="replace").decode()]).encode())

    function, arguments, limits, scratch, lock, reads, triton_cache = channel.receive()
    os.environ.update(sandbox.environment(scratch))  # only now: other settings would call for a new fork server
    tempfile.tempdir = scratch
    # A rule for /proc/self would not reach the workers, which each narrow this further.
    driver_files = () if limits.device == "cpu" else sandbox.ALL_DRIVER_FILES
    try:
        run, args = pkgutil.resolve_name(function), pickle.loads(arguments)
        sandbox.confine(
            scratch, driver_files, limits.memory_bytes, reads.with_(["/proc"]), writable=lock, will_fork=True
        )
        readable.in_force = reads  # only a judge watches other processes
        if triton_cache:
            with suppress(ImportError):
                from kernelwright.toolchain.triton_cache import read_through

                read_through(triton_cache)
        forkserver.start_own_server(channel)
        workers.on_waiting = lambda waiting: tell("waiting", "yes" * waiting)
        tell("result", run(*args, progress=lambda line: tell("line", line)))
    except Exception as error:
        tell("failure", f"The referee failed with {type(error).__name__}: {error}"[:2000])
