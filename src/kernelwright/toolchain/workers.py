"""Runs functions in fresh processes, forked from a server that has torch imported already."""

import atexit
import os
import pickle
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

from kernelwright.core.errors import JudgeError, KernelwrightError
from kernelwright.core.record import Progress, silent
from kernelwright.core.shortages import is_out_of_memory
from kernelwright.toolchain import forkserver, locks
from kernelwright.toolchain.channel import Channel
from kernelwright.toolchain.environment import read_at_import, with_native_allocator, without_secrets

_BOOT = "import sys; sys.path[:] = {!r}; from kernelwright.toolchain.forkserver import serve; serve()"


on_waiting: Callable[[bool], None] = lambda waiting: None  # noqa: E731
"""Under `sandboxed.call`: is told when a worker begins to wait for a device, and when it has it."""
while_idle = ContextVar[Callable[[], None] | None]("while_idle", default=None)
"""Is called every TICK_S while `call` waits. If it raises, the worker and all that it started are ended."""
TICK_S = 0.2
ends_unawaited = False
"""A worker that holds little memory may set this. `call` then returns without waiting for its process to go."""


class WorkerDied(JudgeError):
    """A worker crashed, ran out of time, or raised an exception that is not one of ours."""

    details = ""
    """The traceback, or the end of what it printed."""
    raised = False
    status: int | None = None
    """The exit status, or minus the signal, if it ended by itself."""


def _malloc_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """glibc's per-thread cache holds slivers that keep a freed tensor's memory from being used again. How many regions
    a CPU kernel then cycles through depends on the process's history, and moves its time by tens of percent."""
    tunables = [environment.get("GLIBC_TUNABLES"), "glibc.malloc.tcache_count=0"]
    return {"GLIBC_TUNABLES": ":".join(filter(None, tunables))}


class _Server:
    """Started without the user's secrets, because every worker inherits its memory."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.owner = os.getpid()
        self.client_socket, requests = socket.socketpair(type=socket.SOCK_DGRAM)
        lifeline, self._lifeline = socket.socketpair()
        descriptors = (requests.fileno(), self.client_socket.fileno(), lifeline.fileno())
        # The script's own folder is left out: a file there may shadow a module that torch imports.
        script_folders = {"", os.getcwd(), os.path.dirname(os.path.realpath(sys.argv[0] if sys.argv else ""))}
        path = [entry for entry in sys.path if entry not in script_folders] + [str(Path(__file__).parents[2])]
        with requests, lifeline:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT.format(path), *map(str, (self.owner, *descriptors))],
                env={**without_secrets(environment), **_malloc_settings(environment)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self.has_forked = False
        atexit.register(self._stop)

    def _stop(self) -> None:
        if os.getpid() == self.owner:
            with suppress(OSError):
                self._lifeline.shutdown(socket.SHUT_RDWR)
            if not self.has_forked:
                self.process.kill()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
            self.client_socket.close()
            self._lifeline.close()


_servers: dict[tuple[int, frozenset[tuple[str, str]]], _Server] = {}
_starting = threading.Lock()


def _client_socket(environment: Mapping[str, str], forking: bool = False) -> socket.socket:
    if forkserver.server_socket is not None:
        return forkserver.server_socket
    environment = with_native_allocator(environment)
    key = (os.getpid(), frozenset(read_at_import(environment).items()))
    with _starting:
        if key not in _servers or _servers[key].process.poll() is not None:
            _servers[key] = _Server(environment)
        _servers[key].has_forked |= forking
        return _servers[key].client_socket


def preload(*modules: str, env: Mapping[str, str] | None = None) -> None:
    """Start the server and have it import `modules`, without waiting. Later workers then have them for nothing."""
    client_socket = _client_socket({**os.environ, **(env or {})})
    for module in modules:
        with suppress(OSError):
            client_socket.send(module.encode())


class Worker:
    """A forked process that runs `entry(channel)`. Stopping it ends all that it started, and removes `scratch`."""

    def __init__(
        self, entry: str, environment: Mapping[str, str], reply_limit: int | None = None, scratch: str = ""
    ) -> None:
        (channel, far_channel), (control, far_control) = socket.socketpair(), socket.socketpair()
        self.channel, self._control = Channel(channel, reply_limit), Channel(control)
        self.log = ""
        """The end of what it printed, once it has stopped."""
        self.status: int | None = None
        self.stopped = False
        try:
            with far_channel, far_control:
                descriptors = [far_channel.fileno(), far_control.fileno()]
                socket.send_fds(
                    _client_socket(environment, forking=True), [forkserver.FORK + os.fsencode(scratch)], descriptors
                )
            self.pid, self.supervisor = self._control.receive()
            self.channel.send((entry, with_native_allocator(environment), os.getcwd(), sys.path))
        except BaseException as error:
            self.stop(patience_s=0)
            if isinstance(error, OSError | EOFError):
                remedy = f"Check that `{sys.executable} -c 'import torch'` works and that memory is free."
                raise WorkerDied("Cannot start a worker process", remedy) from None
            raise

    def kill(self) -> None:
        """Begin to stop it, without waiting."""
        with suppress(OSError):
            self._control.connection.shutdown(socket.SHUT_WR)

    def stop(self, patience_s: float = 35.0) -> None:
        """Returns once its processes have gone and their memory is free."""
        if not self.stopped:
            self.stopped = True
            self.kill()
            with suppress(OSError, EOFError):
                if patience_s:
                    self.status, self.log = self._control.receive(patience_s)
            self._control.close()
            self.channel.close()

    @property
    def short_of_memory(self) -> bool:
        """It ended as the system's out-of-memory killer ends a process."""
        return self.status == -signal.SIGKILL

    @property
    def crashed(self) -> bool:
        """Any other signal ended it."""
        return (self.status or 0) < 0 and not self.short_of_memory

    def cause_of_death(self) -> str:
        """For a worker whose channel has closed: 'was killed by SIGSEGV', say."""
        if not self.stopped:
            with suppress(OSError, EOFError):
                self.status, self.log = self._control.receive(5.0)
            self.stop()
        if self.status is None:
            return "stopped answering"
        if self.status >= 0:
            return f"exited with status {self.status}"
        if self.short_of_memory:
            return "was killed (SIGKILL), most likely for lack of memory"
        return f"was killed by signal {-self.status} ({signal.strsignal(-self.status)})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def call(
    function: str,
    *args: Any,
    progress: Progress = silent,
    timeout_s: float | None = None,
    env: Mapping[str, str] | None = None,
) -> Any:
    """Run `function(*args, progress=...)`, named as "package.module:function", in a fresh worker. For trusted code.

    `env` adds to the caller's environment. Time spent waiting for a device does not count towards `timeout_s`.
    """
    if function.startswith("kernelwright."):
        preload(function.partition(":")[0], env=env)
    with Worker(f"{__name__}:_answer", {**os.environ, **(env or {})}) as worker:
        with suppress(OSError):  # a dead worker is reported below
            worker.channel.send((function, pickle.dumps(args), locks.held()))
        left, waiting = timeout_s, False
        while True:
            started = time.monotonic()
            try:
                if left is not None and left < 0:
                    raise TimeoutError
                kind, value = _receive(worker.channel, None if waiting else left)
            except TimeoutError:
                raise WorkerDied(f"The worker for {function} did not finish in {timeout_s:g} s") from None
            except EOFError:
                died = WorkerDied(f"The worker for {function} {worker.cause_of_death()}")
                died.details, died.status, died.short_of_memory = worker.log, worker.status, worker.short_of_memory
                raise died from None
            if left is not None and not waiting:
                left -= time.monotonic() - started
            if kind == "unawaited result":
                worker.stop(patience_s=0)
            if kind in ("result", "unawaited result"):
                return value
            if kind == "error":
                raise value
            if kind == "waiting":
                waiting = value
                on_waiting(value)
            else:
                progress(value)


def _receive(channel: Channel, timeout_s: float | None) -> Any:
    tick, deadline = while_idle.get(), None if timeout_s is None else time.monotonic() + timeout_s
    while tick and (deadline is None or deadline - time.monotonic() > TICK_S):
        with suppress(TimeoutError):
            return channel.receive(TICK_S)
        tick()
    return channel.receive(deadline and max(deadline - time.monotonic(), 0))


def _answer(channel: Channel) -> None:
    @contextmanager
    def clock_stopped() -> Iterator[None]:
        channel.send(("waiting", True))
        yield
        channel.send(("waiting", False))

    function, arguments, locks.held_by_owner = channel.receive()
    locks.while_waiting = clock_stopped
    try:
        run = pkgutil.resolve_name(function)
        result = run(*pickle.loads(arguments), progress=lambda line: channel.send(("line", line)))
        channel.send(("unawaited result" if ends_unawaited else "result", result))
    except KernelwrightError as error:
        channel.send(("error", error))
    except BaseException as error:
        died = WorkerDied(f"The worker for {function} failed with {type(error).__name__}: {error}")
        died.details, died.raised, died.short_of_memory = traceback.format_exc(), True, is_out_of_memory(error)
        died.add_note(died.details)
        channel.send(("error", died))
