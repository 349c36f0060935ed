"""Choosing a device, taking turns on it, and measuring its peaks."""

import functools
import os
import platform
import re
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

from kernelwright.core.errors import UsageError
from kernelwright.core.files import cache_folder, write_atomically
from kernelwright.core.record import Progress, digest_of, silent
from kernelwright.core.verdict import Target
from kernelwright.toolchain import cuda_driver, locks, processes, workers

DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")
AMD_DRIVER_FILE = "/dev/kfd"


class _Gpu(NamedTuple):
    uuid: str
    is_exclusive: bool
    """Only one process at a time can use it."""


def local_gpus() -> list[str]:
    """The NVIDIA GPUs that torch can use. Starts no CUDA in this process."""
    if not any(map(os.path.exists, DRIVER_FILES)):
        return []
    return [f"cuda:{index}" for index in range(len(_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))))]


def shareable_gpus() -> list[str]:
    """Those that a judge and a candidate can use at once."""
    return [gpu for gpu in local_gpus() if not _gpu(gpu).is_exclusive]


@functools.cache
def _gpus(visible: str | None) -> list[_Gpu]:
    has_started = getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)()
    return _ask_driver(silent) if has_started else workers.call(f"{__name__}:_ask_driver")


def _ask_driver(progress: Progress) -> list[_Gpu]:
    import torch

    if torch.version.hip or not torch.cuda.is_available():
        return []
    try:
        return [_Gpu(*cuda_driver.identify(index)) for index in range(torch.cuda.device_count())]
    except RuntimeError as error:
        raise UsageError(
            f"The GPU's driver does not start: {error}", "Check `nvidia-smi`, or use --device cpu."
        ) from None


def _gpu(device: str) -> _Gpu:
    return _gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))[int(device.partition(":")[2] or 0)]


def no_gpu_remedy() -> str:
    if os.path.exists(AMD_DRIVER_FILE):
        return "Use --device cpu: AMD GPUs are not supported."
    return "Use --device cpu, or install NVIDIA's driver and a CUDA build of torch, and check CUDA_VISIBLE_DEVICES."


def resolve_device(device: str | None) -> str:
    """Gives "cpu" or "cuda:N". None means the first GPU if there is one."""
    if device is None:
        device = next(iter(shareable_gpus() or local_gpus()), "cpu")
    match = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(device).strip().lower())
    if not match:
        raise UsageError(f"Unknown device {device!r}", "Use cpu, cuda or cuda:N.")
    if match[1] == "cpu":
        return "cpu"
    name, gpus = f"cuda:{int(match[2] or 0)}", local_gpus()
    if not gpus:
        raise UsageError(f"No GPU is available for {device}", no_gpu_remedy())
    if name not in gpus:
        raise UsageError(f"There is no GPU {name}", f"Use one of: {', '.join(gpus)}.")
    if _gpu(name).is_exclusive:
        raise UsageError(
            f"The GPU {name} is in exclusive-process mode, and a judge and its candidate need a process each",
            "Use `nvidia-smi -c DEFAULT`, start NVIDIA's MPS (`nvidia-cuda-mps-control -d`), or use --device cpu.",
        )
    return name


def interprets_triton(device: str, sources: Iterable[str]) -> bool:
    """On a CPU, Triton's kernels run in its interpreter."""
    return device == "cpu" and any("triton.jit" in text or "from triton" in text for text in sources)


def exclusive(device: str) -> AbstractContextManager[None]:
    """Hold this while using a GPU's memory or clock, or while timing on the CPU.

    Re-entrant within a thread, and lent to the workers that the thread calls.
    """
    return locks.lock(lock_name(device))


def shared(device: str) -> AbstractContextManager[None]:
    """For untimed work that needs little memory: it may overlap its like. `exclusive` can be taken within."""
    return locks.shared(lock_name(device))


def lock_name(device: str) -> str:
    """The same for a GPU however CUDA_VISIBLE_DEVICES names it."""
    return "cpu" if device == "cpu" else f"gpu-{_gpu(device).uuid}"


def describe(device: str) -> Target:
    """The device with its measured peaks, which are kept on disk. Uses the device, so call it inside a worker."""
    import torch

    from kernelwright.toolchain import peaks

    threads = torch.get_num_threads() if device == "cpu" else None
    name = _cpu_name() if device == "cpu" else torch.cuda.get_device_name(device)
    target = Target(device=device, name=name, threads=threads, torch_version=str(torch.__version__))
    path = cache_folder("devices") / f"{digest_of(name, threads, target.torch_version, peaks.VERSION)}.json"
    provisional = path.with_suffix(".busy.json")  # measured beside other work, and used only until that has stopped
    known = _read_target(path) or _read_target(provisional)
    if known and (_read_target(path) or processes.is_crowded(threads or 1)):
        return known.with_(device=device)
    with exclusive(device):
        if known := _read_target(path):
            return known.with_(device=device)
        load = processes.Load([])
        target = target.with_(bandwidth_gb_s=peaks.bandwidth_gb_s(device), flops_tf_s=peaks.flops_tf_s(device))
        busy = threads and load.of_others() > 0.25 + processes.spare_cores(threads)
        if device != "cpu":
            torch.cuda.empty_cache()
        with suppress(UsageError):
            write_atomically(provisional if busy else path, target.model_dump_json())
    return target


def _read_target(path: Path) -> Target | None:
    try:
        return Target.model_validate_json(path.read_bytes())
    except (OSError, ValueError):
        return None


def _cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1].strip()
    return platform.processor() or platform.machine()
