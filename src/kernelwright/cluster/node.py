"""The side of a call that runs in a Ray worker. The work itself is done in processes of our own, as it is locally."""

import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray

from kernelwright.core.errors import JudgeError, KernelwrightError, UsageError
from kernelwright.core.version import source_digest

LINE_INTERVAL_S = 1.0
"""Each message is a call across the network, so only the latest line of progress is sent, this often."""

Message = tuple[str, Any]
"""The id of the "node", any "line" of progress or "update" to keep, and at last the "result" or an "error"."""


def perform(
    version: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[Message]:
    """The keyword arguments `progress` and `send`, if they are there, are connected to the caller."""
    if version != source_digest():
        cause = f"The node {socket.gethostname()} has another version of kernelwright"
        yield "error", UsageError(cause, "Install the same one on every node.")
        return
    _undo_thread_limit()
    messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
    latest: dict[str, str] = {}
    links = {"progress": lambda line: latest.update(line=line), "send": lambda update: messages.put(("update", update))}

    def work() -> None:
        try:
            messages.put(("result", function(*args, **{name: links.get(name, kwargs[name]) for name in kwargs})))
        except KernelwrightError as error:
            messages.put(("error", error))
        except BaseException as error:
            cause = f"Internal error on {socket.gethostname()}: {type(error).__name__}: {error}"
            messages.put(("error", JudgeError(cause)))

    threading.Thread(target=work, daemon=True).start()
    yield (kind := "node"), ray.get_runtime_context().get_node_id()
    while kind not in ("result", "error"):
        try:
            kind, value = messages.get(timeout=LINE_INTERVAL_S)
        except queue.Empty:
            kind, value = "line", latest.pop("line", None)
        if kind != "line" or value is not None:
            yield kind, value


def _undo_thread_limit() -> None:
    """Ray gives a task as many threads as the CPUs it asked for. A local run times with all, and so must this."""
    at_start = Path("/proc/self/environ").read_bytes().split(b"\0")
    if not any(entry.startswith(b"OMP_NUM_THREADS=") for entry in at_start):
        os.environ.pop("OMP_NUM_THREADS", None)
