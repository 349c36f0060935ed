"""LLVM's OpenMP runtime registers itself in /dev/shm as it starts, and older releases abort if they cannot."""

import ctypes
import os
import shlex
import shutil
from contextlib import suppress
from pathlib import Path

from kernelwright.core.errors import UsageError
from kernelwright.toolchain.cxx import find_compiler


def start_if_used() -> None:
    """For a process that is about to be confined. It starts no thread."""
    with suppress(UsageError):
        if "clang" not in os.path.realpath(shutil.which(shlex.split(find_compiler())[0]) or ""):
            return
        for library in (None, "libomp.so.5", "libomp.so"):  # None: the one that torch has loaded
            with suppress(OSError, AttributeError):
                ctypes.CDLL(library)["__kmpc_global_thread_num"](None)
                break
        for file in Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_{os.getpid()}_*"):
            file.unlink()  # a killed process would leave it
