"""Helpers that are copied into generated files with CUDA kernels. The package reads this file and never imports it."""

import contextlib
import ctypes
import functools
import hashlib
import os
import struct
import threading
import warnings
from pathlib import Path
from typing import Any

import torch


class _CudaLibrary:
    """CUDA C++ for Hopper, which NVRTC compiles on first use. It is then kept in the user's cache."""

    FLAGS = "-arch=sm_90a -std=c++17 -default-device -w --fmad=false --prec-div=false"
    SHARED_PERCENT = 25

    def __init__(self, source: str) -> None:
        self.source = source
        self.lock = threading.Lock()
        self.modules: dict[int, Any] = {}
        self.built = Path(globals().get("__file__", "")).parent / "built"  # ahead of time, beside a saved file

    def ready(self, device: int) -> bool:
        if device not in self.modules:
            with self.lock, torch.cuda.device(device):
                try:
                    self.modules[device] = self.modules.get(device) or self.load()
                except (ImportError, OSError, RuntimeError) as error:
                    self.modules[device] = None
                    warnings.warn(f"Running plain PyTorch, as the kernels could not be built: {error}", stacklevel=2)
        return self.modules[device] is not None

    ready._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def call(self, name: str, *args: Any) -> None:
        if (status := getattr(self.driver, name)(*args)) == 201:  # this thread has no context yet
            torch.cuda.synchronize()
            status = getattr(self.driver, name)(*args)
        if status:
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    def load(self) -> ctypes.c_void_p:
        """On the current device."""
        if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
            raise RuntimeError(f"they are for Hopper, and this GPU is {torch.cuda.get_device_name()}")
        self.driver, module = _driver(), ctypes.c_void_p()
        self.call("cuModuleLoadData", ctypes.byref(module), self.binary())
        return module

    def file_name(self) -> str:
        return hashlib.sha256(f"{self.source}{self.FLAGS}{torch.version.cuda}".encode()).hexdigest()[:24] + ".cubin"

    def binary(self) -> bytes:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelwright"
        path = Path(os.environ.get("KERNELWRIGHT_CACHE") or cache) / "cuda" / self.file_name()
        for each in (path, *[self.built / path.name] * self.built.is_absolute()):
            with contextlib.suppress(OSError):
                kept = each.read_bytes()
                if hashlib.sha256(kept[:-32]).digest() == kept[-32:]:
                    return kept[:-32]
        binary, scratch = self.compile(), path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch.write_bytes(binary + hashlib.sha256(binary).digest())
            scratch.replace(path)
        return binary

    def compile(self) -> bytes:
        from cuda.bindings import nvrtc

        _, program = nvrtc.nvrtcCreateProgram(self.source.encode(), b"kernels.cu", 0, [], [])
        flags = self.FLAGS.encode().split()
        failed = nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]
        wanted = "ProgramLog" if failed else "CUBIN"
        output = b" " * getattr(nvrtc, f"nvrtcGet{wanted}Size")(program)[1]
        getattr(nvrtc, f"nvrtcGet{wanted}")(program, output)
        nvrtc.nvrtcDestroyProgram(program)
        if failed:
            raise RuntimeError(f"NVRTC failed: {output.decode(errors='replace')[:2000]}")
        return output

    def function(
        self, name: str, blocks: Any, threads: int, shared_bytes: int, *types: Any, is_dependent: bool = False
    ) -> Any:
        """`blocks` is a number, or a function of the last arguments."""
        handles: dict[int, ctypes.c_void_p] = {}
        attribute = (ctypes.c_uint64 * 9)(6, 1)  # programmatic dependent launch

        def launch(*args: Any) -> None:
            if (device := torch.cuda.current_device()) not in handles:
                handle = ctypes.c_void_p()
                self.call("cuModuleGetFunction", ctypes.byref(handle), self.modules[device], name.encode())
                self.call("cuFuncSetAttribute", handle, 8, shared_bytes)  # the most dynamic shared memory
                if is_dependent and shared_bytes < 64 << 10:  # to share an SM, kernels must divide its memory alike
                    self.call("cuFuncSetAttribute", handle, 9, self.SHARED_PERCENT)
                handles[device] = handle
            pairs = zip(types, args, strict=True)
            held = [kind(arg.data_ptr() if isinstance(arg, torch.Tensor) else arg) for kind, arg in pairs]
            addresses = (ctypes.c_void_p * len(held))(*map(ctypes.addressof, held))
            grid = blocks(*args[-blocks.__code__.co_argcount :]) if callable(blocks) else blocks
            stream, first = torch._C._cuda_getCurrentRawStream(device), ctypes.addressof(attribute)
            config = struct.pack("7IPPI4x", grid, 1, 1, threads, 1, 1, shared_bytes, stream, first, is_dependent)
            self.call("cuLaunchKernelEx", config, handles[device], addresses, None)

        return launch


def _aligned(launch: Any, *read: int) -> Any:
    """For a kernel that reads 16 bytes at a time: an operand that starts elsewhere is copied first."""

    def call(*args: Any) -> None:
        for at in read:
            if (arg := args[at]).data_ptr() % 16:
                reach = 1 + sum((size - 1) * stride for size, stride in zip(arg.shape, arg.stride(), strict=True))
                args = (*args[:at], arg.as_strided([reach], [1]).clone(), *args[at + 1 :])
        launch(*args)

    return call


@functools.lru_cache(maxsize=4096)
def _tensor_map(form: tuple[Any, ...]) -> Any:
    """For TMA: 16-bit or TF32 elements, swizzled in 128 bytes, with zeros past the edges."""
    address, shape, strides, box, im2col, itemsize = form
    room, rank, long, short = (ctypes.c_char * 192)(), len(shape), ctypes.c_uint64, ctypes.c_int32
    made = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 64)
    sizes = (long * rank)(*shape), (long * rank)(*(itemsize * each for each in strides[1:]))
    encode, boxes = _driver().cuTensorMapEncodeTiled, [(short * rank)(*box), (short * rank)(*[1] * rank)]
    if im2col:
        encode, corners = _driver().cuTensorMapEncodeIm2col, [(short * 2)(*im2col[at : at + 2]) for at in (0, 2)]
        boxes = [*corners, *box, (short * 4)(1, *im2col[4:], 1)]
    uint16, tf32, plain, swizzle, promotion, zeros = 1, 11, 0, 3, 3, 0
    kind = uint16 if itemsize == 2 else tf32
    torch.cuda.set_device(torch.cuda.current_device())  # the driver needs a context, which a new thread lacks
    if status := encode(made, kind, rank, long(address), *sizes, *boxes, plain, swizzle, promotion, zeros):
        raise RuntimeError(f"{encode.__name__} failed with CUDA error {status}")
    return made


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _with_tensor_maps(launch: Any, forms: Any) -> Any:
    """`forms` takes the last arguments. For each map it gives an argument's place, an offset and the rest of a form."""
    sizes = forms.__code__.co_argcount

    def call(*args: Any) -> None:
        given = forms(*args[len(args) - sizes :])
        launch(*((args[at].data_ptr() + form[-1] * offset, *form) for at, offset, *form in given), *args)

    return call
