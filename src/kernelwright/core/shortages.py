"""Failures of the machine, which are neither a task's fault nor a candidate's."""

import errno
import os
import shutil
import signal
import tempfile

from kernelwright.core.errors import JudgeError, KernelwrightError

KILL_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
"""These come from outside a process. A fault in its code raises others."""
ROOM_FOR_A_FILE, ROOM_FOR_A_BUILD = 1 << 20, 256 << 20
_NO_MEMORY = ("out of memory", "allocate memory", "alloc_failed")
_NO_SPACE = tuple(os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT))


def was_killed(status: int | None) -> bool:
    """`status` is an exit status, or minus a signal."""
    return status is not None and -status in KILL_SIGNALS


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's CPU allocator, the CUDA driver and its libraries raise no type of their own, so their text is read."""
    if isinstance(error, KernelwrightError):
        return error.short_of_memory
    is_torchs = type(error).__name__ == "OutOfMemoryError"  # by name, since the core imports no torch
    if is_torchs or isinstance(error, MemoryError):
        return True
    return any(sign in str(error).lower() for sign in _NO_MEMORY)


def tells_of_full_disk(message: str) -> bool:
    """A compiler's output says so too, so the text is all there is."""
    return any(sign in message for sign in _NO_SPACE)


def full_disk(message: str) -> JudgeError:
    return JudgeError(f"A disk is full: {message}", "Free some space and try again.")


def is_scratch_full(message: str) -> bool:
    """Whether the temporary folder is too full for a failure to count. Its message alone proves nothing."""
    try:
        with tempfile.TemporaryFile() as file:
            os.posix_fallocate(file.fileno(), 0, ROOM_FOR_A_FILE)
        return tells_of_full_disk(message) and shutil.disk_usage(tempfile.gettempdir()).free < ROOM_FOR_A_BUILD
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
