"""Builds a result's kernels ahead of time, so that the machine that serves it needs no compiler."""

import hashlib
import platform
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from kernelwright.api import live
from kernelwright.api.generate import generates
from kernelwright.compiler.api import run_source
from kernelwright.core.errors import UsageError
from kernelwright.core.files import write_atomically
from kernelwright.core.record import Progress
from kernelwright.core.report import UNCHANGED, Report
from kernelwright.toolchain import workers

BUILT_FOLDER = "built"
NATIVE = "native"
CPP, CUDA, TRITON = "_Library", "_CudaLibrary", "_TritonLibrary"


def use_built(namespace: dict[str, Any], folder: Path) -> None:
    """Has generated code look in a saved folder, as it does of itself when it is imported from there."""
    for _, library in _libraries(namespace):
        library.built = folder.absolute() / BUILT_FOLDER


def built_files(source: str, report: Report, targets: str | Sequence[str]) -> dict[Path, bytes]:
    """By their paths within a saved folder."""
    names = list(dict.fromkeys([targets] if isinstance(targets, str) else targets))
    if not names or report.method == UNCHANGED:
        return {}
    libraries = _libraries(namespace := run_source(source))
    is_compiled = "_USAGE" in namespace or generates(source)
    if not is_compiled or not all(hasattr(library, "built") for _, library in libraries):
        cause = "Only kernels that this release's compiler wrote can be built ahead of time"
        raise UsageError(cause, "Optimise it again, or leave out `targets`.")
    files: dict[Path, bytes] = {}
    for target in names:
        for kind, library in libraries:
            try:
                files |= _cpp(library, target) if kind == CPP else _for_gpu(kind, library, source, report, target)
            except (ImportError, OSError, RuntimeError) as error:
                cause = f"The kernels could not be built for {target}: {error}"
                raise UsageError(
                    cause, "Save it on a machine with the compiler. `kernelwright doctor` checks."
                ) from None
    return {BUILT_FOLDER / path: content for path, content in files.items()}


def write_built(files: dict[Path, bytes], folder: Path) -> None:
    """Each is named by a hash of its source, so those of other results and targets can stay."""
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / path, content)


def _libraries(namespace: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(type(each).__name__, each) for each in namespace.values() if type(each).__name__ in (CPP, CUDA, TRITON)]


def _with_checksum(binary: bytes) -> bytes:
    return binary + hashlib.sha256(binary).digest()


def _cpp(library: Any, target: str) -> dict[Path, bytes]:
    if target not in (known := [NATIVE, *library.TARGETS.get(platform.machine(), ())]):
        raise UsageError(f"C++ kernels cannot be built for {target!r} here", f"Choose from {', '.join(known)}.")
    with tempfile.TemporaryDirectory() as folder:
        library.compile(output := Path(folder, "kernels.so"), target)
        return {Path(library.file_name(target)): _with_checksum(output.read_bytes())}


def _for_gpu(kind: str, library: Any, source: str, report: Report, target: str) -> dict[Path, bytes]:
    """Triton's keys and launchers come from the driver, so its kernels are built on a GPU of their kind."""
    made_for = report.capability
    if target not in (NATIVE, made_for):
        raise UsageError(f"These kernels were made for {made_for}, not {target!r}", "Optimise on a GPU of each kind.")
    if kind == CUDA:
        return {Path(library.file_name()): _with_checksum(library.binary())}
    devices = (f"cuda:{index}" for index in range(torch.cuda.device_count()))
    if not (device := next((each for each in devices if live.capability(each) == made_for), None)):
        raise UsageError(f"There is no GPU of kind {made_for} here", "Save it on a machine that has one.")
    with tempfile.TemporaryDirectory() as cache:
        for linkage in ("ELF", ""):
            workers.call(f"{__name__}:_fill_triton_cache", source, device, cache, linkage)
        return triton_files(Path(cache))


def _fill_triton_cache(source: str, device: str, cache: str, linkage: str, progress: Progress) -> None:
    """A launcher's key holds the `linkage` that the program `file` reports, and a serving machine may lack that."""
    import triton
    from triton.runtime import build

    triton.knobs.cache.dir, bits = cache, platform.architecture()[0]
    vars(platform)["architecture"] = lambda: (bits, linkage)
    build.platform_key.cache_clear()
    torch.cuda.set_device(device)
    for kind, library in _libraries(run_source(source)):
        if kind == TRITON:
            library.load(torch.cuda.current_device())


def triton_files(cache: Path) -> dict[Path, bytes]:
    return {"triton" / each.relative_to(cache): each.read_bytes() for each in cache.glob("*/*") if each.is_file()}
