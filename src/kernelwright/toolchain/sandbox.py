"""Confines the calling process, and all that it starts, with Landlock, seccomp and resource limits."""

import ctypes
import glob
import os
import platform
import resource
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kernelwright.core.errors import UsageError
from kernelwright.core.files import cache_folder
from kernelwright.toolchain import forkserver, limits, llvm_openmp, readable, unlisted_imports
from kernelwright.toolchain.environment import without_secrets
from kernelwright.toolchain.readable import Readable

WAIVER_VARIABLE = "KERNELWRIGHT_ALLOW_UNCONFINED"
MAX_PROCESSES = 256
MAX_FILE_BYTES = 4 << 30
GPU_FILES = ("/dev/nvidia*", "/dev/dxg", "/proc/self/task")
ALL_DRIVER_FILES = ("/dev", "/proc")
"""For drivers that do not start with GPU_FILES alone."""
_READ_IN_DEV = ("/dev/nvidia*", "/dev/dxg", "/dev/dri", "/dev/shm", "/dev/infiniband", "/dev/gdrdrv")
"""Of /dev, where all of it is a driver's. The rest has disks and terminals."""
_PRIVATE_IN_PROC = ("cmdline", "kcore", "keys", "kmsg")

_LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 444, 445, 446
_WRITE_FILE, _READ_FILE, _READ_DIR = 1 << 1, 1 << 2, 1 << 3
_CHANGE_TREE, _REFER, _TRUNCATE = 0x1FF0, 1 << 13, 1 << 14
_MAKE_DEVICES = 1 << 6 | 1 << 11
_TCP, _ABSTRACT_SOCKETS, _SIGNALS = 0b11, 0b01, 0b10
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 22, 38
_CAP_DAC_OVERRIDE, _CAP_SYS_ADMIN = 1 << 1, 1 << 21  # NVIDIA's counters ask for the second
# By machine: seccomp's name for it, then the numbers of socket, connect and capset.
_MACHINES = {"x86_64": (0xC000003E, 41, 42, 126), "aarch64": (0xC00000B7, 198, 203, 91)}
_IO_URING_SETUP = 425
# Calls that change a file's mode, owner, times or attributes by its path. Landlock does not cover them.
_METADATA_CALLS = {
    "x86_64": (90, 92, 94, 132, 188, 189, 197, 198, 235, 260, 261, 268, 280, 452, 463, 466),
    "aarch64": (5, 6, 14, 15, 53, 54, 88, 452, 463, 466),
}
_TRUNCATE_CALL = {"x86_64": 76, "aarch64": 45}

_libc = ctypes.CDLL(None, use_errno=True)


def _syscall(number: int, *args: int | bytes | None) -> int:
    result = _libc.syscall(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in (number, *args)))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def _landlock_version() -> int:
    try:
        return _syscall(_LANDLOCK_CREATE, None, 0, 1) if sys.platform == "linux" else 0
    except OSError:
        return 0


def isolation() -> str | None:
    """The name of what confines a candidate's reads and writes on this machine, if anything does."""
    return "Landlock" if _landlock_version() else None


def require_isolation(is_waived: bool | None) -> None:
    """Before running code from a model or a client, to whom its errors go back."""
    if not (isolation() or is_waived or os.environ.get(WAIVER_VARIABLE) == "1"):
        raise UsageError(
            f"{platform.node()} lacks Landlock, so code from a model or a client could read and write your files",
            "Use Linux 5.13 or later with Landlock. In a container or account that holds nothing private, "
            f"pass --allow-unconfined or set {WAIVER_VARIABLE}=1.",
        )


def default_memory_limit() -> int:
    """Half of what there is, or up to 8 GB while that leaves the judge a quarter."""
    total = limits.memory_bytes()
    return max(total // 2, min(8 << 30, total * 3 // 4))


def environment(scratch: str) -> dict[str, str]:
    """No secrets, and every tool's cache in `scratch`. Our own cache stays where it is, to be read."""
    return {
        "USER": str(os.getuid()),  # /etc/passwd cannot be read
        **without_secrets(os.environ),
        **dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "TRITON_HOME"), scratch),
        **{
            name: os.path.join(scratch, name.lower())
            for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")
        },
        "KERNELWRIGHT_CACHE": str(cache_folder()),
        "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]),
        "PYTHONDONTWRITEBYTECODE": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool of processes needs /dev/shm
    }


def confine(
    scratch: str,
    driver_files: tuple[str, ...],
    memory_bytes: int,
    reads: Readable,
    keep_profiling_rights: bool = False,
    writable: Sequence[str] = (),
    will_fork: bool = False,
) -> None:
    """Cannot be undone. Call it before any thread starts. `driver_files` is empty unless a GPU is to be used.

    `writable` adds to the scratch folder. Beside these, only `reads` can be read.
    """
    if forkserver.server_socket is not None:
        forkserver.server_socket.close()
    sys.path[:] = map(os.path.abspath, sys.path)
    os.chdir(scratch)
    sys.dont_write_bytecode = True
    if inductor := sys.modules.get("torch._inductor.codecache"):  # it chose these as the fork server imported it
        vars(inductor).update(_HEADER_DIR=f"{scratch}/headers", _HEADER_LOCK_DIR=f"{scratch}/headers/locks")
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_FSIZE, MAX_FILE_BYTES)
    with suppress(OSError, ValueError, IndexError):  # this limit counts every thread of the user's
        threads = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
        _limit(resource.RLIMIT_NPROC, threads + 32 * MAX_PROCESSES)
    if not driver_files:  # CUDA reserves far more address space than it uses
        _limit(resource.RLIMIT_DATA, memory_bytes + (2 << 30))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    if version := _landlock_version():
        if readable.in_force is None and not will_fork:  # the runtime registers again in each fork
            llvm_openmp.start_if_used()
        _restrict_files(version, [scratch, *writable], driver_files, reads)
        unlisted_imports.install()
    readable.in_force = reads
    if machine := _MACHINES.get(platform.machine()):
        architecture, socket, connect, capset = machine
        with suppress(OSError):  # root keeps only its right to read other users' files
            kept = _CAP_DAC_OVERRIDE | _CAP_SYS_ADMIN * keep_profiling_rights if os.geteuid() == 0 else 0
            _syscall(capset, struct.pack("Ii", 0x20080522, 0), struct.pack("6I", kept, kept, 0, 0, 0, 0))
        # The CUDA driver talks to its own processes over Unix sockets.
        forbidden = [_IO_URING_SETUP] if driver_files else [_IO_URING_SETUP, connect]
        forbidden += [_TRUNCATE_CALL[platform.machine()]] * (0 < version < 3)  # later versions confine it
        _filter_calls(architecture, socket, forbidden, _METADATA_CALLS[platform.machine()] if version else ())


def _prctl(*args: int) -> None:
    _libc.prctl(*map(ctypes.c_ulong, (*args, 0, 0, 0, 0)[:5]))


def _limit(kind: int, value: int) -> None:
    _, ceiling = resource.getrlimit(kind)
    value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
    resource.setrlimit(kind, (value, value))


def _restrict_files(version: int, writable: Sequence[str], driver_files: tuple[str, ...], reads: Readable) -> None:
    on_files = _READ_FILE | _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    everything = on_files | _READ_DIR | _CHANGE_TREE | (_REFER if version >= 2 else 0)
    scope = _SIGNALS | (0 if driver_files else _ABSTRACT_SOCKETS)
    fields = [everything, _TCP, scope][: 1 + (version >= 4) + (version >= 6)]
    ruleset = _syscall(_LANDLOCK_CREATE, struct.pack(f"{len(fields)}Q", *fields), 8 * len(fields), 0)
    drivers = [path for name in driver_files for path in glob.glob(name)]
    devices = [path for name in _READ_IN_DEV for path in glob.glob(name)] if "/dev" in drivers else []
    system = [path for path in glob.glob("/proc/[!0-9]*") if os.path.basename(path) not in _PRIVATE_IN_PROC]
    rules = [
        ([*writable, "/dev/null", "/dev/zero"], everything & ~_MAKE_DEVICES),
        (drivers, everything & ~_MAKE_DEVICES & ~_READ_FILE),
        ([*reads.trees, *system, *devices, *(path for path in drivers if path != "/dev")], _READ_FILE | _READ_DIR),
        (reads.caches, _READ_FILE),
        ([*reads.listed, *["/dev"] * bool(drivers)], _READ_DIR),
    ]
    for paths, allowed in rules:
        for path in paths:
            with suppress(OSError):  # what is not there needs no rule
                place = os.open(path, os.O_PATH)
                try:
                    rights = allowed if os.path.isdir(path) else allowed & on_files
                    _syscall(_LANDLOCK_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, place), 0)
                finally:
                    if not path.startswith("/proc/"):  # a rule lasts as long as its inode, and /proc makes new ones
                        os.close(place)
    _syscall(_LANDLOCK_RESTRICT, ruleset, 0)
    os.close(ruleset)


def _filter_calls(architecture: int, socket: int, forbidden: list[int], ignored: Sequence[int]) -> None:
    """A seccomp filter: no socket outside the Unix family, and none of the `forbidden` system calls.

    The `ignored` ones succeed and do nothing, since compilers and `shutil.copy` make them in passing.
    """
    load, if_equal, if_at_least, give = 0x20, 0x15, 0x35, 0x06
    allow, pretend, refuse, unix_family, x32_calls = 0x7FFF0000, 0x00050000, 0x00050000 | 13, 1, 0x40000000
    program = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), (give, 0, 0, refuse)]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, x32_calls), (give, 0, 0, refuse)]
    for number in forbidden:
        program += [(if_equal, 0, 1, number), (give, 0, 0, refuse)]
    for number in ignored:
        program += [(if_equal, 0, 1, number), (give, 0, 0, pretend)]
    program += [(if_equal, 0, 3, socket), (load, 0, 0, 16), (if_equal, 1, 0, unix_family), (give, 0, 0, refuse)]
    program += [(give, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    _prctl(_PR_SET_SECCOMP, 2, ctypes.addressof(header))
