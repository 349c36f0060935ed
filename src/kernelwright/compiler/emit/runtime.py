"""Helpers that are copied into every generated file. The package reads this file and never imports it."""

import contextlib
import copy
import functools
import linecache
import math  # noqa: F401
import operator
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


def _modules(*rows: Any) -> list[Any]:
    """Readies a table for `_unchanged`, so that one call reads all of a module's settings."""
    table: list[Any] = []
    for key, kind, children, hooks, settings in rows:
        parent, _, name = key.rpartition(".") if table else ("", "", "")
        read = operator.itemgetter(*settings) if settings else None
        table.append((key, parent, name, kind, children, hooks, read, read and read(settings), settings))
    return table


def _unchanged(module: Any, table: list[Any], state: dict[str, Any]) -> bool:
    """Whether a module and those in it are set up as when the kernels were made. Fills `state` with their dicts."""
    is_traced = torch.compiler.is_compiling()
    for key, parent, name, kind, children, hooks, read, values, settings in table:
        if parent:
            module = state[parent]["_modules"][name]
        own = state[key] = module.__dict__
        if is_traced and any(getattr(module, each) != value for each, value in settings.items()):
            return False
        if len(own["_modules"]) != children or (not is_traced and read and read(own) != values):
            return False
        if kind:
            if type(module).__name__ != kind:
                return False
            is_hooked = hooks or own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own
            if is_hooked and len(own["_forward_hooks"]) + len(own["_forward_pre_hooks"]) + ("forward" in own) != hooks:
                return False
    every_module = torch.nn.modules.module
    return not kind or not (every_module._global_forward_hooks or every_module._global_forward_pre_hooks)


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
        return torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
    is_transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    return not is_transformed and not torch._C._get_tracing_state()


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


def _twin(module: Any) -> Any:
    """A shallow copy, which PyTorch refuses for a module with parametrizations."""
    if not torch.nn.utils.parametrize.is_parametrized(module):
        return copy.copy(module)
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


def _install(root: Any, path: str, mixin: type, share: bool) -> None:
    """Gives the submodule at `path` the mixin's forward. With `share`, the modules on the way are copied first.

    It keeps the signature, which libraries read to choose what to pass.
    """
    module = root
    for name in filter(None, path.split(".")):
        if share:
            vars(module)["_modules"] = {**module._modules, name: _twin(module._modules[name])}
        module = module._modules[name]
    kind = type(module)
    if not hasattr(mixin.forward, "__wrapped__"):  # type: ignore[attr-defined]
        functools.update_wrapper(mixin.forward, kind.forward)  # type: ignore[attr-defined]
    module.__class__ = type(kind.__name__, (mixin, kind), {"__module__": kind.__module__})


def _rebind(model: Any) -> None:
    """Makes a bound method call the copy of its module that has the kernels."""
    if getattr(getattr(model, "function", None), "__self__", None) is not None:
        model.function = types.MethodType(model.function.__func__, model.owner)
