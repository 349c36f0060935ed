"""The judge's handle on a process that runs a candidate or a baseline."""

import os
import secrets
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from kernelwright.core.policy import Policy
from kernelwright.core.shortages import was_killed
from kernelwright.core.task import Task
from kernelwright.core.verdict import Fault
from kernelwright.referee.isolation.arena import Arena
from kernelwright.referee.isolation.jobs import MAX_REPLY_BYTES, Reply
from kernelwright.toolchain import processes, sandbox, workers
from kernelwright.toolchain.readable import Readable

RUNNER = "kernelwright.referee.worker.runner"
WATCH_INTERVAL_S = 0.1
TOTAL_TIMEOUTS = 10
"""All of a worker's steps together may take this many time-outs."""
START_TIMEOUT_S = 300.0
BAD_ACCESS = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)
"""The last is how malloc reports that its own records were overwritten."""


class Failure(Exception):
    """A worker did something wrong. The text follows its subject: "raised ...", "did not finish ..."."""

    def __init__(self, text: str, fault: Fault, raised: bool = False, out_of_memory: bool = False) -> None:
        super().__init__(text)
        self.fault, self.raised, self.out_of_memory = fault, raised, out_of_memory
        self.killed = False
        """Its process was ended by a signal that may have come from outside."""
        self.of_baseline = False


def confined_worker(entry: str) -> tuple[workers.Worker, str]:
    """A worker with no secrets, and the scratch folder that it is to confine itself to."""
    scratch = tempfile.mkdtemp(prefix="kernelwright-")
    return workers.Worker(entry, sandbox.environment(scratch), MAX_REPLY_BYTES, scratch), scratch


def memory_limit(policy: Policy) -> int:
    return int(policy.memory_limit_gb * 2**30) if policy.memory_limit_gb else sandbox.default_memory_limit()


class ModuleWorker:
    """Its processes are frozen except while it works on a request, so it cannot disturb the judge or other workers."""

    def __init__(
        self, task: Task, policy: Policy, reads: Readable | None = None, driver_files: tuple[str, ...] = ()
    ) -> None:
        """Returns at once. It is confined unless `reads` is None."""
        self._policy = policy
        self._is_baseline = reads is None
        self._pending: list[int] = []
        self._attached: set[bytes] = set()
        self._frozen: list[int] = []
        self._in_turn = False
        self._spent_s = 0.0
        self.round_trip_s = 0.0
        """Of the last request, by the judge's clock."""
        self.short_of_memory = False
        """It has run out of memory, or was killed as the system kills a process for that."""
        self.weights: Callable[[], object] = lambda: None
        """A weak reference to those that it was last given."""
        if reads is None:
            self._process = workers.Worker(f"{RUNNER}:serve", os.environ, MAX_REPLY_BYTES)
        else:
            self._process, scratch = confined_worker(f"{RUNNER}:serve")
            triton_cache = triton_cache_folder() if driver_files else ""
            self.send("confine", scratch, driver_files, memory_limit(policy), reads, triton_cache)
        self.send("start", task, policy)

    def send(self, operation: str, *args: Any, descriptor: int | None = None) -> None:
        self._thaw()
        self._pending.append(secrets.randbits(52))
        self._process.channel.connection.settimeout(START_TIMEOUT_S)
        with suppress(OSError):  # `receive` says how it died
            self._process.channel.send((self._pending[-1], operation, args), [] if descriptor is None else [descriptor])

    def receive(self, timeout_s: float | None = None) -> Reply:
        """The reply to the last request sent. Raises Failure."""
        try:
            while True:
                reply = self._next_reply(timeout_s or self._policy.timeout_s)
                if not self._pending:
                    return reply
        except Failure as failure:
            self.short_of_memory |= failure.out_of_memory or self._process.short_of_memory
            failure.of_baseline = self._is_baseline
            raise
        finally:
            if not self._in_turn:
                self._freeze()

    def ask(self, operation: str, *args: Any, timeout_s: float | None = None, descriptor: int | None = None) -> Reply:
        started = time.perf_counter()
        self.send(operation, *args, descriptor=descriptor)
        reply = self.receive(timeout_s)
        self.round_trip_s = time.perf_counter() - started
        return reply

    @contextmanager
    def asking(self, operation: str, *args: Any) -> Iterator[Future[Reply]]:
        """`ask`, while the judge does other work. Another thread watches the worker's limits meanwhile."""
        with ThreadPoolExecutor(1) as pool:
            try:
                yield pool.submit(self.ask, operation, *args)
            except BaseException:
                self.kill()
                raise

    def attach(self, *arenas: Arena) -> None:
        """Lets it map each arena, if it has not yet. The replies are read with the next request's."""
        for arena in arenas:
            if arena.size and arena.handle not in self._attached:
                self._attached.add(arena.handle)
                self.send("attach", arena.handle, arena.size, descriptor=arena.descriptor)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Several requests with no freezing between them."""
        self._in_turn = True
        try:
            yield
        finally:
            self._in_turn = False
            self._freeze()

    @property
    def pid(self) -> int:
        return self._process.pid

    def kill(self) -> None:
        self._process.kill()

    def stop(self) -> None:
        self._frozen = []
        self._process.stop()

    def _next_reply(self, timeout_s: float) -> Reply:
        started = time.monotonic()
        try:
            reply = Reply.model_validate_json(self._watch_until_message(started, timeout_s))
            if reply.request_id != self._pending.pop(0):
                raise ValueError
        except EOFError:
            cause = self._process.cause_of_death()
            places = [line.strip() for line in self._process.log.splitlines() if line.startswith("  File ")]
            crashed_at = f" in {places[0][:200]}" if places and self._process.crashed else ""
            hint = ". A load or a store out of bounds can do that" * (self._process.status in BAD_ACCESS)
            failure = Failure(f"ended its process, which {cause}{crashed_at}{hint}", "runtime")
            failure.killed = was_killed(self._process.status)
            raise failure from None
        except ValueError:
            raise Failure("wrote to the referee's channel", "conduct") from None
        finally:
            self._spent_s += time.monotonic() - started
        if reply.problem in ("tampered", "misbehaved"):
            raise Failure(f"broke a rule: {reply.message[:2000]}", "conduct")
        if reply.problem:
            verb = "raised" if reply.problem == "raised" else f"failed ({reply.problem}) with"
            text = f"{verb} {reply.message[:2000]}"
            raise Failure(text, "runtime", reply.problem == "raised", reply.problem == "out of memory")
        return reply

    def _watch_until_message(self, started: float, timeout_s: float) -> bytes:
        while True:
            with suppress(TimeoutError):
                return self._process.channel.receive_bytes(WATCH_INTERVAL_S)
            waited = time.monotonic() - started
            if waited > timeout_s or self._spent_s + waited > TOTAL_TIMEOUTS * max(timeout_s, 10):
                limit = f"{timeout_s:g} s" if waited > timeout_s else f"{self._spent_s + waited:.0f} s in all"
                self.kill()
                raise Failure(
                    f"timed out: it did not finish in {limit}. If it is only slow, raise --timeout", "timeout"
                )
            self._enforce_limits(processes.descendants(self._process.supervisor))

    def _enforce_limits(self, pids: list[int]) -> None:
        if len(pids) > sandbox.MAX_PROCESSES:
            self.kill()
            raise Failure(f"started more than the limit of {sandbox.MAX_PROCESSES} processes", "conduct")
        if sum(map(processes.private_bytes, pids)) > (limit := memory_limit(self._policy)):
            self.kill()
            raise Failure(f"used more than the memory limit of {limit / 2**30:.3g} GB", "runtime")

    def _freeze(self) -> None:
        if not self._process.stopped:
            self._frozen = processes.descendants(self._process.supervisor)
            processes.send_signal(self._frozen, signal.SIGSTOP)

    def _thaw(self) -> None:
        processes.send_signal(self._frozen, signal.SIGCONT)
        self._frozen = []


def triton_cache_folder() -> str:
    try:
        from triton import knobs
    except ImportError:
        return ""
    return os.path.abspath(knobs.cache.dir)
