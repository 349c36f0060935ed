"""Locks that hold across threads and processes, and that a killed holder gives up."""

import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from kernelwright.core.files import cache_folder

COURTESY_S = 10.0
"""How long one who wants a share lets others go first."""

_thread = threading.local()

held_by_owner: frozenset[str] = frozenset()
"""In a worker: the locks that the thread which waits for it holds, and lends to it."""

while_waiting: Callable[[], AbstractContextManager[None]] = nullcontext
"""In a worker: stops the clock of its time-out."""


def held() -> frozenset[str]:
    return getattr(_thread, "held", held_by_owner)


def folder() -> Path:
    """The same for all of a user's runs, whatever their cache and temporary folders."""
    shared = Path(f"/tmp/kernelwright-locks-{os.getuid()}")
    with suppress(OSError):
        shared.mkdir(mode=0o700, exist_ok=True)
        if shared.lstat().st_uid == os.getuid() and os.access(shared, os.W_OK):
            return shared
    return cache_folder("locks")


def path_of(name: str) -> Path:
    return folder() / name.replace("/", "_")


def files_of(name: str) -> tuple[Path, Path]:
    """The lock itself, and one that all who wait to have it alone share meanwhile."""
    return path_of(name), path_of(f"{name}.queue")


@contextmanager
def lock(name: str) -> Iterator[None]:
    """Re-entrant within a thread. Within `shared`, the share is given up first and taken again afterwards."""
    before = held()
    if name in before:
        yield
        return
    share = _shares().get(name)
    with _opened(name) as (file, queue):
        if share:
            fcntl.flock(share[0], fcntl.LOCK_UN)
        if not _try(file, fcntl.LOCK_EX):
            with while_waiting():
                fcntl.flock(queue, fcntl.LOCK_SH)
                fcntl.flock(file, fcntl.LOCK_EX)
                fcntl.flock(queue, fcntl.LOCK_UN)
        _thread.held = before | {name}
        try:
            yield
        finally:
            _thread.held = before
            fcntl.flock(file, fcntl.LOCK_UN)
            if share:
                _take_share(*share)


@contextmanager
def shared(name: str) -> Iterator[None]:
    """Held by any number at once, but never beside `lock`. It is not lent, so call no worker that locks from within."""
    if name in held() or name in _shares():
        yield
        return
    with _opened(name) as files:
        _take_share(*files)
        _shares()[name] = files
        try:
            yield
        finally:
            del _shares()[name]


def _shares() -> dict[str, tuple[BinaryIO, BinaryIO]]:
    return vars(_thread).setdefault("shares", {})


@contextmanager
def _opened(name: str) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    path, queue_path = files_of(name)
    with open(path, "ab") as file, open(queue_path, "ab") as queue:
        try:
            yield file, queue
        finally:
            for each in (file, queue):
                fcntl.flock(each, fcntl.LOCK_UN)  # closing is not enough if a fork has copied the descriptor


def _take_share(file: BinaryIO, queue: BinaryIO) -> None:
    """Those who wait to be alone go first. Sharers gather meanwhile, and then overlap."""

    def nobody_waits() -> bool:
        found = _try(queue, fcntl.LOCK_EX)
        fcntl.flock(queue, fcntl.LOCK_UN)
        return found

    if not (nobody_waits() and _try(file, fcntl.LOCK_SH)):
        with while_waiting():
            deadline = time.monotonic() + COURTESY_S
            while not nobody_waits() and time.monotonic() < deadline:
                time.sleep(0.01)
            fcntl.flock(file, fcntl.LOCK_SH)


def _try(file: BinaryIO, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
