"""The process that workers are forked from. It imports torch, but never runs an op and never starts CUDA.

Each worker gets a supervisor process, which collects its output, and ends everything below it once the worker exits or
its owner closes the control socket.
"""

import ctypes
import faulthandler
import gc
import importlib
import os
import pkgutil
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from kernelwright.toolchain import malloc, processes
from kernelwright.toolchain.channel import Channel

FORK = b"fork "
LOG_TAIL_BYTES = 8192

server_socket: socket.socket | None = None
"""In a worker: the way to ask its own server for further workers."""


def serve() -> None:
    owner, requests_fd, client_fd, lifeline = map(int, sys.argv[1:5])
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # torch.cuda.is_available() then leaves the driver alone
    for module in ("torch", "triton", "triton.language", "kernelwright.toolchain.workers"):
        _preload(module)
    for module in sys.argv[6:]:  # those from before a restart
        _preload(module)
    _answer_requests(owner, socket.socket(fileno=requests_fd), client_fd, lifeline, "--bare" not in sys.argv)


def start_own_server(*not_shared: Channel) -> None:
    """Give this worker a server of its own, so that the workers which it starts inherit its confinement."""
    global server_socket
    server_socket, requests = socket.socketpair(type=socket.SOCK_DGRAM)
    owner, (lifeline, held_end) = os.getpid(), os.pipe()
    if os.fork() == 0:
        os.close(held_end)
        for channel in not_shared:
            channel.close()
        _exit_after(_answer_requests, owner, requests, server_socket.fileno(), lifeline, False)
    requests.close()
    os.close(lifeline)


def _answer_requests(owner: int, requests: socket.socket, client_fd: int, lifeline: int, may_preload: bool) -> None:
    processes.adopt_orphans()
    poller, preloaded = select.poll(), list[str]()
    poller.register(requests, select.POLLIN)
    poller.register(lifeline, select.POLLIN)
    while os.getppid() == owner and lifeline not in (ready := dict(poller.poll(250))):
        _reap()
        if requests.fileno() not in ready:
            continue
        message, descriptors, _, _ = socket.recv_fds(requests, 8192, 2)
        if message.startswith(FORK):
            with suppress(OSError):  # the owner sees its control socket close, and reports that
                if os.fork() == 0:
                    requests.close()
                    os.close(lifeline)
                    _exit_after(_supervise, os.fsdecode(message.removeprefix(FORK)), client_fd, *descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
        elif may_preload and _preload(message.decode()):
            if _cuda_started():  # which does not survive a fork
                os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], "--bare", *preloaded])
            preloaded.append(message.decode())
    deadline = time.monotonic() + 0.5  # supervisors see their control sockets close, and tidy up
    while processes.children(os.getpid()) and time.monotonic() < deadline:
        time.sleep(0.005)
        _reap()
    processes.end_descendants()
    os._exit(0)


def _preload(module: str) -> bool:
    """A module that fails here is imported again by the worker that needs it, which reports why."""
    if module in sys.modules:
        return False
    gc.disable()
    with suppress(Exception):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    return True


def _cuda_started() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def _reap() -> None:
    """Supervisors share our session. Any other child has lost its supervisor, and is ended."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            for child in processes.children(os.getpid()) if ended[1] else ():
                with suppress(ProcessLookupError):
                    if os.getsid(child) != os.getsid(0):
                        processes.send_signal([child, *processes.descendants(child)], signal.SIGKILL)


def _exit_after(function: Callable[..., None], *args: object) -> NoReturn:
    status = 1
    try:
        function(*args)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _supervise(scratch: str, client_fd: int, channel_fd: int, control_fd: int) -> None:
    processes.adopt_orphans()
    output, output_end = os.pipe()
    worker = os.fork()
    if worker == 0:
        os.setsid()
        os.dup2(output_end, 1)
        os.dup2(output_end, 2)
        for descriptor in (output, output_end, control_fd):
            os.close(descriptor)
        _exit_after(_work, client_fd, channel_fd)
    for descriptor in (output_end, channel_fd, client_fd):
        os.close(descriptor)
    control = Channel(socket.socket(fileno=control_fd))
    try:
        control.send((worker, os.getpid()))
        status, log = _watch(worker, output, control_fd)
    finally:
        processes.send_signal([-worker, worker] if _is_running(worker) else [], signal.SIGKILL)
        processes.end_descendants()
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
    os.set_blocking(output, False)
    with suppress(OSError):
        log += os.read(output, 1 << 20)
    with suppress(OSError):
        control.send((status, log[-LOG_TAIL_BYTES:].decode(errors="replace")))


def _is_running(child: int) -> bool:
    try:
        return os.waitpid(child, os.WNOHANG)[0] == 0
    except ChildProcessError:
        return False


def _watch(worker: int, output: int, control: int) -> tuple[int | None, bytes]:
    """Wait for the worker's exit status; None if the control socket was closed first."""
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    poller = select.poll()
    for descriptor in (woken, output, control):
        poller.register(descriptor, select.POLLIN)
    log = b""
    while not (ended := os.waitpid(worker, os.WNOHANG))[0]:
        ready = dict(poller.poll())
        if control in ready:
            return None, log
        if woken in ready:
            os.read(woken, 4096)
        if output in ready:
            if not (data := os.read(output, 1 << 16)):
                poller.unregister(output)
            log = (log + data)[-LOG_TAIL_BYTES:]
    return os.waitstatus_to_exitcode(ended[1]), log


def _work(client_fd: int, channel_fd: int) -> None:
    global server_socket
    if server_socket is not None:
        server_socket.detach()  # a nested server's copy, which would close the descriptor as it went
    server_socket = socket.socket(fileno=client_fd)
    for descriptor in (client_fd, channel_fd):
        os.set_inheritable(descriptor, False)
    channel = Channel(socket.socket(fileno=channel_fd))
    entry, environment, folder, sys.path[:] = channel.receive()
    os.environ.clear()
    os.environ.update(environment)
    with suppress(OSError):
        os.chdir(folder)
    tempfile.tempdir = None
    del sys.argv[1:]
    importlib.invalidate_caches()
    faulthandler.enable()
    sys.modules["torch"].default_generator.seed()
    malloc.settle()
    settle_vector_math()
    pkgutil.resolve_name(entry)(channel)


def settle_vector_math() -> None:
    """MKL 2024 chooses its kernels for exp, log and the like at the first call of any of them. A second thread that
    arrives meanwhile gets ones with half the digits (PyTorch issue 188792). So make that call on one thread."""
    import torch

    torch.ones(1).exp()
