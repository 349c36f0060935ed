"""Choosing a device, taking turns on it, and measuring its peaks."""

import functools
import os
import platform
import re
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from kernelwright.core.errors import UsageError
from kernelwright.core.files import cache_folder, write_atomically
from kernelwright.core.record import Progress, digest_of
from kernelwright.core.verdict import Target
from kernelwright.toolchain import locks, processes, workers

DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def local_gpus() -> list[str]:
    """The GPUs that torch can use. Starts no CUDA in this process."""
    if not any(map(os.path.exists, DRIVER_FILES)):
        return []
    return [f"cuda:{index}" for index in range(_gpu_count(os.environ.get("CUDA_VISIBLE_DEVICES")))]


@functools.cache
def _gpu_count(visible: str | None) -> int:
    return int(workers.call(f"{__name__}:_count_gpus"))


def _count_gpus(progress: Progress) -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def resolve_device(device: str | None) -> str:
    """Gives "cpu" or "cuda:N". None means the first GPU if there is one."""
    if device is None:
        return next(iter(local_gpus()), "cpu")
    match = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(device).strip().lower())
    if not match:
        raise UsageError(f"Unknown device {device!r}", "Use cpu, cuda or cuda:N.")
    if match[1] == "cpu":
        return "cpu"
    name, gpus = f"cuda:{int(match[2] or 0)}", local_gpus()
    if not gpus:
        raise UsageError(
            f"No GPU is available for {device}", "Use --device cpu, or install a GPU driver and a CUDA build of torch."
        )
    if name not in gpus:
        raise UsageError(f"There is no GPU {name}", f"Use one of: {', '.join(gpus)}.")
    return name


def exclusive(device: str) -> AbstractContextManager[None]:
    """Hold this while using a GPU's memory or clock, or while timing on the CPU.

    Re-entrant within a thread, and lent to the workers that the thread calls.
    """
    return locks.lock(lock_name(device))


def shared(device: str) -> AbstractContextManager[None]:
    """For untimed work that needs little memory: it may overlap its like. `exclusive` can be taken within."""
    return locks.shared(lock_name(device))


def lock_name(device: str) -> str:
    if device == "cpu":
        return "cpu"
    index = int(device.partition(":")[2] or 0)
    visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return f"gpu-{visible[index] if index < len(visible) else index}"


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
    if known and (path.exists() or processes.is_crowded(threads or 1)):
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
