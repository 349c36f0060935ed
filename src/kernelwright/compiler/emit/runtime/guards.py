"""Helpers that are copied into every generated file."""

import contextlib
import copy  # noqa: F401
import functools  # noqa: F401
import linecache
import math  # noqa: F401
import operator  # noqa: F401
import os  # noqa: F401
import sys
import types
from importlib import import_module
from typing import Any

import torch


def _load_original(source: str) -> Any:
    """Runs the task in a module of its own, since its names clash with those in this file."""
    module = sys.modules[f"{__name__}_original"] = types.ModuleType(f"{__name__}_original")
    linecache.cache[module.__name__] = (len(source), None, source.splitlines(keepends=True), module.__name__)
    module.__file__ = globals().get("__file__")
    exec(compile(source, module.__name__, "exec"), vars(module))
    return module.Model


_PLAIN = (torch.Tensor, torch.nn.Parameter, "Tensor", "Parameter", "Buffer")  # by name, under torch.compile


def _fit(tensors: tuple[Any, ...], rows: Any) -> bool:
    """Whether all are plain tensors as described, on one GPU at most, and need a gradient only if they get one.

    A row has a shape, strides, a dtype, whether the tensor is on a GPU, and whether it gets a gradient.
    """
    gradients, gpus, is_traced = torch.is_grad_enabled(), set(), torch.compiler.is_compiling()
    for tensor, (shape, strides, dtype, on_gpu, is_trained) in zip(tensors, rows, strict=True):
        if (type(tensor).__name__ if is_traced else type(tensor)) not in _PLAIN:
            return False
        if tensor.shape != shape or tensor.dtype != dtype or tensor.device.type != ("cuda" if on_gpu else "cpu"):
            return False
        if (gradients and tensor.requires_grad and not is_trained) or tensor.layout != torch.strided:
            return False
        actual = tensor.stride()
        if actual != strides and any(n > 1 and a != b for n, a, b in zip(shape, actual, strides, strict=True)):
            return False
        if not is_traced and tensor.is_neg():
            return False
        if on_gpu:
            gpus.add(tensor.device.index)
    return len(gpus) <= 1


class _Specs:
    """`_fit` for tensors of fixed sizes, which is quicker when they are like the last."""

    def __init__(self, *rows: Any) -> None:
        self.rows = rows
        self.like_last: list[Any] = [None, None]  # without and with gradients

    def fit(self, tensors: tuple[Any, ...]) -> bool:
        if torch.compiler.is_compiling():
            return _fit(tensors, self.rows)
        gradients = torch.is_grad_enabled()
        if (like_last := self.like_last[gradients]) and like_last(*tensors):
            return True
        if not _fit(tensors, self.rows):
            return False
        with contextlib.suppress(AttributeError, TypeError):  # PyTorch's compiled comparison is much quicker
            guards = torch._C._dynamo.guards.TensorGuards
            self.like_last[gradients] = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return True


def _plain_call(device_type: str, autocast: Any = None) -> bool:
    """Whether no tracer or transform is waiting to see the ops, and autocast is as it was. torch.compile may be."""
    if (torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None) != autocast:
        return False
    if torch.compiler.is_compiling():
        # The flag itself, since torch 2.11 traces is_exporting() as True.
        return torch.compiler.is_dynamo_compiling() and not torch.compiler._is_exporting_flag
    is_transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    is_watched = torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()
    return not is_transformed and not torch._C._get_tracing_state() and not (is_watched and _has_foreign_mode())


def _has_foreign_mode() -> bool:
    """A mode may change or count each op. That of the default device does neither, nor do the referee's."""
    modes = torch.overrides._get_current_function_mode_stack()
    modes += torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return not all(type(each).__module__.startswith(("torch.utils._device", "kernelwright.")) for each in modes)


def _distinct(given: list[Any], state: tuple[Any, ...], count: int) -> bool:
    """For code that asks whether two tensors are one. `count` is how many objects `state` held."""
    if any(one is other for at, one in enumerate(given) for other in (*given[:at], *state)):
        return False
    return torch.compiler.is_compiling() or len(set(map(id, state))) == count


def _imported(module: str, name: str) -> Any:
    return getattr(sys.modules[module] if module in sys.modules else import_module(module), name)


def _with_state(kind: Any, state: dict[str, Any]) -> Any:
    made = object.__new__(kind) if kind is not types.SimpleNamespace else kind()
    for name, value in state.items():
        object.__setattr__(made, name, value)
    return made


def _apart(changed: tuple[Any, ...], tensors: tuple[Any, ...]) -> bool:
    """Whether no tensor that is changed in place overlaps another."""

    def span(tensor: Any) -> tuple[int, int]:
        reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + reach * tensor.element_size()

    written = set(map(id, changed))
    end_of_any = end_of_written = 0
    for (start, end), is_written in sorted((span(tensor), id(tensor) in written) for tensor in tensors):
        if start < (end_of_any if is_written else end_of_written):
            return False
        end_of_any, end_of_written = max(end_of_any, end), max(end_of_written, end * is_written)
    return True


def _laid_out(tensor: Any, strides: tuple[int, ...]) -> Any:
    """A library's result with the strides that the kernels expect, which it nearly always has."""
    actual = tensor.stride()
    fits = actual == strides or all(n == 1 or a == b for n, a, b in zip(tensor.shape, actual, strides, strict=True))
    if fits and not tensor.is_neg():  # a negated view's memory holds the other sign
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
