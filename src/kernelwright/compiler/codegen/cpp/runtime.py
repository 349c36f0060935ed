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

    def __init__(self, source: str) -> None:
        self.source = source
        self.lock = threading.Lock()
        self.loaded: Any = None
        self.problem = ""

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

    def load(self) -> ctypes.CDLL:
        processor = platform.machine()
        with contextlib.suppress(OSError), open("/proc/cpuinfo") as facts:
            processor += next((line for line in facts if line.startswith(("flags", "Features"))), "")
        name = hashlib.sha256((self.source + self.FLAGS + processor).encode()).hexdigest()[:24] + ".so"
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelwright"
        path = Path(os.environ.get("KERNELWRIGHT_CACHE") or cache).absolute() / "cpp" / name
        with contextlib.suppress(OSError):
            kept = path.read_bytes()
            if hashlib.sha256(kept[:-32]).digest() == kept[-32:]:  # loading a damaged file can kill the process
                return ctypes.CDLL(str(path))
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

    def compile(self, output: Path) -> None:
        compiler = os.environ.get("CXX") or next(filter(shutil.which, ("g++", "c++", "clang++")), "g++")
        native = "-march=native -mprefer-vector-width=512" if platform.machine() == "x86_64" else "-mcpu=native"
        command = [*shlex.split(compiler), *f"{self.FLAGS} {native}".split(), "-x", "c++", "-", "-o", str(output)]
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
