"""What works on this machine. Each tool is tried, in a worker, rather than just looked for."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path

from kernelwright import languages
from kernelwright.core.errors import KernelwrightError, UsageError
from kernelwright.core.files import cache_folder, ensure_writable
from kernelwright.core.record import Progress, Record, silent
from kernelwright.core.verdict import Target
from kernelwright.languages import building
from kernelwright.toolchain import device as devices
from kernelwright.toolchain import sandbox, workers

TIMEOUT_S = 120

_TOOLS = {
    "nvcc": ("candidates that build CUDA through load_inline", "Install the CUDA toolkit."),
    "ninja": ("candidates that use load_inline", "Install the `formats` extra."),
    "ncu": ("hardware counters in `profile`", "Install Nsight Compute."),
    "compute-sanitizer": ("--sanitize", "Install the CUDA toolkit."),
}


class Check(Record):
    name: str
    works: bool
    detail: str
    remedy: str = ""


def hardware_name(device: str) -> str:
    """The device's model, and for a CPU its thread count. The first call on a machine measures its peaks."""
    return _target(device).hardware


def examine(progress: Progress = silent) -> list[Check]:
    checks = []
    for name, attempt in _attempts():
        progress(f"trying {name}")
        try:
            checks.append(Check(name=name, works=True, detail=attempt()))
        except KernelwrightError as error:
            checks.append(Check(name=name, works=False, detail=error.cause.rstrip(".") + ".", remedy=error.remedy))
    return checks


def _attempts() -> Iterator[tuple[str, Callable[[], str]]]:
    """Each returns what it found, or raises with the remedy."""
    yield "Python", lambda: f"{platform.python_version()}, kernelwright {metadata.version('kernelwright')}"
    yield "cache", lambda: str(ensure_writable(cache_folder()))
    yield "PyTorch", lambda: _in_worker(_torch_version)
    yield "CPU", lambda: _peaks("cpu")
    yield "C++ compiler", _compiler
    yield (
        "GPU",
        lambda: "; ".join(f"{gpu}: {_peaks(devices.resolve_device(gpu))}" for gpu in devices.local_gpus() or _no_gpu()),
    )
    yield "Triton", lambda: _in_worker(_triton_version)
    for name in languages.names():
        if name not in ("cpp", "triton"):
            yield f"--language {name}", partial(building.toolchain, name)
    yield "isolation", _isolation
    for tool in _TOOLS:
        yield tool, lambda tool=tool: _tool(tool)  # type: ignore[misc]


def _in_worker(function: Callable[[Progress], str]) -> str:
    return str(workers.call(f"{__name__}:{function.__name__}", timeout_s=TIMEOUT_S))


def _target(device: str) -> Target:
    return Target.model_validate(workers.call(f"{__name__}:_describe", device, timeout_s=TIMEOUT_S))


def _describe(device: str, progress: Progress) -> Target:
    return devices.describe(device)


def _peaks(device: str) -> str:
    target = _target(device)
    rates = ", ".join(f"{name} {rate:.3g}" for name, rate in target.flops_tf_s.items())
    return f"{target.hardware}; measured {target.bandwidth_gb_s or 0:.0f} GB/s and TFLOP/s: {rates}"


def _no_gpu() -> list[str]:
    raise UsageError("torch sees no NVIDIA GPU, so work runs on the CPU", devices.no_gpu_remedy())


def _torch_version(progress: Progress) -> str:
    import torch

    return f"{torch.__version__}" + (f", CUDA {torch.version.cuda}" if torch.version.cuda else "")


def _triton_version(progress: Progress) -> str:
    try:
        import triton
    except ImportError as error:
        raise UsageError(f"GPU kernels need Triton: {error}", "Install the `triton` extra.") from None
    return str(triton.__version__)


def _compiler() -> str:
    from kernelwright.toolchain.cxx import find_compiler

    compiler = find_compiler()
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cpp")
        source.write_text('#include <omp.h>\nextern "C" int threads() { return omp_get_max_threads(); }\n')
        built = _run(compiler, "-fopenmp", "-shared", "-fPIC", str(source), "-o", f"{folder}/probe.so")
    if built.returncode:
        raise UsageError(f"{compiler} cannot build OpenMP code", "Install g++, or set CXX to a compiler that can.")
    return _run(compiler, "--version").stdout.partition("\n")[0]


def _isolation() -> str:
    if name := sandbox.isolation():
        return name
    raise UsageError(
        "Candidates can read and write your files, so --llm, mcp, serve and training refuse to run them",
        "Use Linux 5.13 or later with Landlock, or --allow-unconfined in a container that holds nothing private.",
    )


def _tool(name: str) -> str:
    folders = (os.environ.get("PATH", ""), os.path.dirname(sys.executable), "/usr/local/cuda/bin")
    path = shutil.which(name, path=os.pathsep.join(folders))
    if path is None or _run(path, "--version").returncode:
        need, remedy = _TOOLS[name]
        raise UsageError(f"Optional: needed only for {need}", remedy)
    return path


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"Cannot run {command[0]}: {error}", "Install it again.") from None
