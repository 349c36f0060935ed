"""Notices a candidate that replaces clocks or PyTorch's functions, or leaves global settings changed."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kernelwright.toolchain import cuda_driver

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_SETTINGS: dict[str, Callable[[], object]] = {
    "the number of threads": torch.get_num_threads,
    "the default dtype": torch.get_default_dtype,
    "deterministic mode": torch.are_deterministic_algorithms_enabled,
    "anomaly detection": torch.is_anomaly_enabled,
    "autocast": lambda: torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"),
    "the number of active tensor modes": lambda: (
        torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()
    ),
    "TF32 in matmuls": lambda: torch.backends.cuda.matmul.fp32_precision == "tf32",
    "TF32 in convolutions": lambda: torch.backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
    "bfloat16 in float32 matmuls": lambda: torch.backends.mkldnn.matmul.fp32_precision == "bf16",  # type: ignore[attr-defined]
    "torch.backends.cudnn.enabled": lambda: torch.backends.cudnn.enabled,
    "torch.backends.cudnn.deterministic": lambda: torch.backends.cudnn.deterministic,
    "torch.backends.mkldnn.enabled": lambda: torch.backends.mkldnn.enabled,
    "flash attention": torch.backends.cuda.flash_sdp_enabled,
    "memory-efficient attention": torch.backends.cuda.mem_efficient_sdp_enabled,
    "a trace or profile hook": lambda: bool(sys.gettrace() or sys.getprofile()),
}
_GPU_SETTINGS: dict[str, Callable[[], object]] = {
    "the L2 cache set aside for pinned data": cuda_driver.persisting_l2_bytes,
    "the current stream": lambda: torch.cuda.current_stream().cuda_stream,
}


class Integrity:
    """A snapshot from before the candidate's code ran."""

    def __init__(self, is_gpu: bool) -> None:
        self._readers = _SETTINGS | (_GPU_SETTINGS if is_gpu else {})
        self._settings = {name: read() for name, read in self._readers.items()}
        self._functions = [
            (label, vars(owner), {name: vars(owner).get(name) for name in _callable_names(owner)})
            for label, owner in _watched()
        ]
        layers = {name: kind for name, kind in vars(torch.nn).items() if isinstance(kind, type)}
        self._functions += [
            (f"torch.nn.{name}", vars(kind), {"forward": vars(kind).get("forward")}) for name, kind in layers.items()
        ]

    def violation(self) -> str | None:
        for label, namespace, originals in self._functions:
            for name, original in originals.items():
                if (current := namespace.get(name)) is not original and not _is_torchs_own_patch(current, name):
                    return f"it replaced {label}.{name}. Leave other modules as they are"
        for name, before in self._settings.items():
            if (now := self._readers[name]()) != before:
                return f"it changed {name} from {before} to {now}. Both sides must run under the same settings"
        return None


class StrayThreads:
    """A library may start a lasting thread or a pool now and then. One more at every call is work left running."""

    def __init__(self) -> None:
        self._calls_in_a_row = 0

    @property
    def pile_up(self) -> bool:
        return self._calls_in_a_row >= 4

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = set(threading.enumerate())
        yield
        left = any(not _is_pool_worker(thread) for thread in set(threading.enumerate()) - before)
        self._calls_in_a_row = self._calls_in_a_row + 1 if left else 0


def _is_pool_worker(thread: threading.Thread) -> bool:
    return getattr(getattr(thread, "_target", None), "__module__", "") == "concurrent.futures.thread"


def _watched() -> Iterator[tuple[str, Any]]:
    for module in (time, torch, torch.nn.functional, torch.cuda, torch.autograd, torch.testing, torch._C):
        yield module.__name__, module
    yield from {
        "torch.Tensor": torch.Tensor,
        "torch.cuda.Event": torch.cuda.Event,
        "torch.cuda.Stream": torch.cuda.Stream,
    }.items()
    for name, module in list(sys.modules.items()):
        if name.startswith("kernelwright.referee."):
            yield name, module
            for value in vars(module).values():
                if isinstance(value, type) and value.__module__ == name:
                    yield f"{name}.{value.__name__}", value


def _callable_names(owner: Any) -> list[str]:
    """A class's inherited methods are included, so that one that is overridden is noticed."""
    if isinstance(owner, type):
        return [name for name in dir(owner) if callable(getattr(owner, name, None))]
    return [name for name, value in vars(owner).items() if callable(value)]


def _is_torchs_own_patch(function: Any, name: str) -> bool:
    """Importing torch._dynamo wraps a few of PyTorch's functions."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(_TORCH_FOLDER) and function.__name__.endswith(name)
