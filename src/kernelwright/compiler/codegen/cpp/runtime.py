"""Helpers that are copied into generated C++ files. The package reads this file and never imports it."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
import warnings
from pathlib import Path
from typing import Any

import torch


class _IndexOutOfRange(IndexError, RuntimeError):
    """PyTorch raises the one or the other, depending on the op."""


class _Library:
    """C++ source that is compiled for this processor on first use, and then kept in the user's cache."""

    # g++ 12 gets `all` of a few scalars wrong in its SLP vectoriser, and -0 wrong under -fno-trapping-math.
    FLAGS = "-std=c++20 -O2 -fopenmp -shared -fPIC -fwrapv -ffp-contract=off -fno-math-errno -fno-tree-slp-vectorize -w"
    # What it can be built for ahead of time, best first, and the features that each needs.
    TARGETS = {
        "x86_64": {
            "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
            "x86-64-v3": "avx2 abm bmi1 bmi2 f16c fma movbe",
            "x86-64-v2": "cx16 popcnt sse4_2 ssse3",
        },
        "aarch64": {"armv8-a": "asimd"},
    }

    def __init__(self, source: str) -> None:
        self.source = source
        self.lock = threading.Lock()
        self.loaded: Any = None
        self.problem = ""
        self.built = Path(globals().get("__file__", "")).parent / "built"  # ahead of time, beside a saved file

    def ready(self) -> bool:
        if self.loaded is None and not self.problem:
            with self.lock:
                try:
                    self.loaded = self.loaded or self.load()
                except (OSError, RuntimeError) as error:
                    self.problem = str(error)
                    warnings.warn(f"Running plain PyTorch, as the kernels could not be built: {error}", stacklevel=2)
        return self.loaded is not None

    ready._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def features(self) -> str:
        with contextlib.suppress(OSError), open("/proc/cpuinfo") as facts:
            return next((line for line in facts if line.startswith(("flags", "Features"))), "")
        return ""

    def file_name(self, target: str = "native") -> str:
        processor = platform.machine() + (self.features() if target == "native" else target)
        return hashlib.sha256((self.source + self.FLAGS + processor).encode()).hexdigest()[:24] + ".so"

    def load(self) -> ctypes.CDLL:
        name, features = self.file_name(), set(self.features().split())
        fitting = [x for x, needs in self.TARGETS.get(platform.machine(), {}).items() if features >= set(needs.split())]
        shipped = [self.built / self.file_name(each) for each in ("native", *fitting) if self.built.is_absolute()]
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelwright"
        path = Path(os.environ.get("KERNELWRIGHT_CACHE") or cache).absolute() / "cpp" / name
        for each in (path, *shipped):
            with contextlib.suppress(OSError):
                kept = each.read_bytes()
                if hashlib.sha256(kept[:-32]).digest() == kept[-32:]:  # loading a damaged file can kill the process
                    return ctypes.CDLL(str(each))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(dir=path.parent)
        except OSError:
            scratch = tempfile.TemporaryDirectory()
        with scratch as folder:
            self.compile(built := Path(folder) / name)
            built.write_bytes((binary := built.read_bytes()) + hashlib.sha256(binary).digest())
            library = ctypes.CDLL(str(built))
            with contextlib.suppress(OSError):
                built.replace(path)
        return library

    def compile(self, output: Path, target: str = "native") -> None:
        compiler = os.environ.get("CXX") or next(filter(shutil.which, ("g++", "c++", "clang++")), "g++")
        arm = "-mcpu=native" if target == "native" else f"-march={target}"
        tuning = f"-march={target} -mprefer-vector-width=512" if platform.machine() == "x86_64" else arm
        command = [*shlex.split(compiler), *f"{self.FLAGS} {tuning}".split(), "-x", "c++", "-", "-o", str(output)]
        result = subprocess.run(command, input=self.source, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(f"{compiler} failed: {result.stderr[:2000]}")

    def function(self, name: str, *types: Any) -> Any:
        def launch(*args: Any) -> None:
            function = getattr(self.loaded, name)
            if function.argtypes is None:
                function.argtypes = types
            if function(*[arg.data_ptr() if isinstance(arg, torch.Tensor) else arg for arg in args]):
                raise _IndexOutOfRange("index out of range")

        return launch
