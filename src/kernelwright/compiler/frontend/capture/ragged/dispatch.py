"""Sends each op to its rule, or to PyTorch, and keeps track of what it reads and writes."""

import contextlib
import functools
import operator
import re
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from kernelwright.compiler.frontend.capture.followers import may_stay_unwritten
from kernelwright.compiler.frontend.capture.ragged import matrices, ordering, products, reductions, sequences  # noqa: F401
from kernelwright.compiler.frontend.capture.ragged.batched import (
    RULES,
    Batched,
    as_number,
    lifted,
    materialised,
    needs_gradient,
    rule,
)
from kernelwright.compiler.frontend.capture.ragged.conditions import taken_in, under_predicate
from kernelwright.compiler.frontend.capture.ragged.context import Unsupported, refuse, storage_of, tracer
from kernelwright.compiler.frontend.capture.ragged.numbers import Array, Listed, Number, Symbolic
from kernelwright.compiler.frontend.capture.ragged.pointwise import DIVISIONS, is_pointwise, pointwise
from kernelwright.compiler.frontend.capture.ragged.repeats import CUTS, LEAST_STEPS
from kernelwright.compiler.frontend.capture.ragged.writes import may_write, overwrite
from kernelwright.compiler.ir.dtypes import HALVES

_READS_VALUES = ("item", "tolist", "numpy", "__bool__", "__int__", "__index__", "__float__")
_COMPARES = ("allclose", "equal")
_SELECTS = ("unique", "unique_consecutive", "nonzero", "argwhere", "masked_select", "masked_scatter_")
_MAY_FAIL = re.compile(
    "linalg(?!.*norm)|cholesky|inverse|solve|index|gather|scatter|embedding|take|one_hot|_loss|cross_entropy|assert"
    "|bincount|unique|repeat_interleave|instance_norm"
)
"""Ops that raise for some values, which they may not do on a path that is not taken."""
_IN_PLACE = re.compile(r"(__)?i(add|sub|mul|truediv|div|floordiv|mod|pow|and|or|xor|matmul)(__)?|__setitem__|\w*[^_]_")
_SHAPE_ONLY = re.compile(r"new_\w+|\w+_like|size|dim|numel|stride|__get__|__len__|type_as|is_\w+")


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif isinstance(value, slice):
        yield from (value.start, value.stop, value.step)
    else:
        yield value


def mapped(change: Any, value: Any) -> Any:
    """Containers with nothing symbolic in them stay the very same."""
    if not any(isinstance(each, Symbolic) for each in leaves(value)):
        return value
    if isinstance(value, slice):
        return slice(*map(change, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return type(value)({key: mapped(change, item) for key, item in value.items()})
    if isinstance(value, tuple | list):
        items = [mapped(change, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return change(value)


def name_of(func: Any) -> str:
    return (
        "" if isinstance(func, torch._ops.OperatorBase | torch._ops.OpOverloadPacket) else getattr(func, "__name__", "")
    )


def reads_data(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether an op on ordinary tensors takes a size or a Python value from their elements."""
    name = name_of(func)
    if name in ("__getitem__", "__setitem__"):
        if name == "__setitem__" and not (isinstance(args[2], Tensor) and args[2].dim()):
            items = args[1] if isinstance(args[1], tuple) else [args[1]]
            return any(isinstance(each, Tensor) for x in items if isinstance(x, slice) for each in leaves(x))
        return any(isinstance(x, Tensor) and (x.dtype == torch.bool or not x.dim()) for x in leaves(args[1]))
    if name == "repeat_interleave":
        return all(isinstance(each, Tensor) for each in (*args[1:2], kwargs.get("repeats", args[0])))
    if name in ("narrow", "arange"):
        return any(isinstance(each, Tensor) for each in args[2 * (name == "narrow") :])
    if name == "_pack_padded_sequence":
        return True
    return name in (*_READS_VALUES, *_SELECTS, *_COMPARES) or (name == "where" and len(args) + len(kwargs) == 1)


@rule("item tolist numpy")
def item(func: Any, x: Any) -> Any:
    if is_array := func.__name__ == "numpy":
        if x.dtype not in (torch.int32, torch.int64) or not x.ndim or not isinstance(x, Tensor):
            raise Unsupported("it gives NumPy other than indices")
        tracer().frozen.add(storage_of(x))  # the array would show a write
    if func.__name__ == "item" or not x.ndim:
        return as_number(x)
    source = lifted(x)
    copy = Batched(source.data.detach().to(tracer().device, copy=True), source.sizes)
    copy.coordinate, copy.origin = source.coordinate, source.origin
    return (Array if is_array else Listed)(simplified(copy))


@rule("allclose equal")
def are_alike(func: Any, first: Any, second: Any, *args: Any, **kwargs: Any) -> Any:
    if func.__name__ == "equal" and (first.ndim != second.ndim or lifted(first).sizes != lifted(second).sizes):
        raise Unsupported("it compares tensors of two shapes")
    flags = pointwise(torch.eq if func.__name__ == "equal" else torch.isclose, first, second, *args, **kwargs)
    return as_number(reductions.logical(torch.all, flags))


def simplified(value: Any) -> Any:
    """An ordinary tensor, if it is the same in every iteration."""
    if not isinstance(value, Batched) or value.ragged or value.data.shape[0] != 1:
        return value
    trace, result = tracer(), value.data[0].clone()
    storage = storage_of(result)
    trace.made[storage] = trace.scope.fresh[storage] = result
    if value.memory.storage is not None:
        trace.frozen |= {storage, value.memory.storage}
        trace.merged[storage] = [(None, value.memory.storage)]
    return result


def real(value: Any) -> Any:
    """What PyTorch or the caller gets. The host must wait for it."""
    if isinstance(value, Batched):
        return materialised(value) if value.ragged else simplified(value)
    if isinstance(value, Number):
        return value.data[0].item()
    if type(value) is Listed and isinstance(value.tensor, Tensor):
        return value.tensor.tolist()
    return refuse("it hands on a list that a loop has made") if isinstance(value, Symbolic) else value


def is_in_place(name: str, kwargs: Any) -> bool:
    return bool(kwargs.get("inplace") or _IN_PLACE.fullmatch(name)) and name not in ("and_", "or_")


def _by_rule(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    if kwargs.get("out") is not None:
        raise Unsupported("it has an `out`")
    if name in RULES:
        is_half = any(getattr(each, "dtype", None) in HALVES for each in args if isinstance(each, Tensor | Batched))
        if (
            is_half
            and RULES[name].__module__ == reductions.__name__
            and torch.is_autocast_enabled(tracer().device.type)
        ):
            raise Unsupported("autocast may widen it")
        return RULES[name](func, *args, **kwargs)
    if not is_in_place(name, kwargs):
        if name == "__rmatmul__":
            return products.matmul(func, *args[::-1])
        if not is_pointwise(name.strip("_")):
            raise Unsupported(f"no rule covers {name or func} on a ragged tensor")
        return pointwise(func, *args, **kwargs)
    if name in ("copy_", "fill_", "zero_"):
        return overwrite(args[0], args[1] if args[1:] else 0)
    if kwargs.get("inplace"):
        plain, kwargs = func, kwargs | {"inplace": False}
    elif name.startswith(("__i", "i")) and hasattr(operator, f"__{name.strip('_')[1:]}__"):
        plain = getattr(operator, f"__{name.strip('_')[1:]}__")
    elif (plain := getattr(Tensor, name[:-1], None)) is None or not (
        is_pointwise(name[:-1]) or name[:-1] in ("masked_fill", "tril", "triu")
    ):
        raise Unsupported(f"no rule covers {name} on a ragged tensor")
    new = _by_rule(plain, name_of(plain), args, kwargs)
    if not torch.can_cast(new.dtype, args[0].dtype):
        refuse("an op in place needs another type")
    return overwrite(args[0], new)


def _current(value: Any) -> Any:
    """An operand as the present scope sees it."""
    if not isinstance(value, Batched) or value.real is not None:
        return getattr(value, "real", value) if isinstance(value, Batched) else value
    if value.version != value.memory.version:
        refuse("it reads a view that depends on data after a write to the same memory")
    if value.scope.loop is (loop := tracer().scope.loop):
        return value
    if value.ragged or not (loop and loop.outer):
        refuse("a ragged tensor crosses into a loop or out of one")
    repeated = Batched(tracer().by_iteration(value.data))
    repeated.memory.storage = -1  # nothing may write to it
    return repeated


def dispatch(func: Any, args: Any, kwargs: Any) -> Any:
    trace, name = tracer(), name_of(func)
    if isinstance(func, types.FunctionType) and "inplace" in (names := func.__code__.co_varnames[: len(args)]):
        args, kwargs = args[:1], dict(zip(names[1:], args[1:], strict=True)) | kwargs
    if trace.rolled and (result := trace.intercept(func, args, kwargs)) is not NotImplemented:
        return result
    with trace.inside(), contextlib.ExitStack() as stack:
        args, kwargs = mapped(_current, (args, kwargs))
        given = list(leaves((args, kwargs)))
        tensors = [each for each in given if isinstance(each, Tensor)]
        is_symbolic = any(isinstance(each, Symbolic) for each in given)
        is_write = is_in_place(name, kwargs) and bool(args)
        masked: list[Tensor] = []
        if trace.is_conditional and not _SHAPE_ONLY.fullmatch(name):
            has_gradient = needs_gradient(*given) and (is_write or not trace.scope.is_test)
            if has_gradient and trace.scope.active is not None and not trace.scope.loop:
                has_gradient = False
                if is_write and isinstance(args[0], Tensor) and storage_of(args[0]) not in trace.scope.fresh:
                    rest, kwargs = tree_map(functools.partial(taken_in, trace.scope), (args[1:], kwargs))
                    args = (args[0], *rest)
                else:
                    masked = stack.enter_context(under_predicate())
            _note_reads(tensors[is_write and isinstance(args[0], Tensor) and name in RULES :], has_gradient)
        if name in ("topk", "one_hot") and not is_symbolic and not trace.scope.loop:
            is_plain = trace.scope.active is None or name == "topk"
            result = (
                plainly(func, args, kwargs, tensors) if is_plain else simplified(RULES[name](func, *args, **kwargs))
            )
            trace.routes = (result[1] if name == "topk" else tensors[0]).numel()
            return result
        if is_symbolic or reads_data(func, args, kwargs) or _needs_predicate(name, args, kwargs, is_write):
            trace.has_data = True
            if is_write and trace.scope.active is not None and isinstance(args[0], Tensor):
                stack.enter_context(may_stay_unwritten(args[0]))
            try:
                return mapped(simplified, _by_rule(func, name, args, kwargs))
            except Unsupported:
                if trace.is_conditional or name in _READS_VALUES:
                    raise
                args, kwargs = mapped(real, (args, kwargs))
        for target in [*args[: bool(is_write)], *leaves(kwargs.get("out"))]:
            if isinstance(target, Tensor) and storage_of(target) in trace.scope.fresh.keys() - trace.frozen:
                trace.versions[storage_of(target)] += 1
            elif isinstance(target, Tensor):
                may_write(target)
        result = plainly(func, args, kwargs, tensors)
        masked += (each for each in leaves((result, args[: bool(is_write)])) if isinstance(each, Tensor))
        return result


def _note_reads(tensors: list[Tensor], has_gradient: bool) -> None:
    scope = tracer().scope
    if scope.loop:
        scope.loop.read.update(map(storage_of, tensors))
        tracer().kept += tensors
    if scope.active is not None and has_gradient and "reached" not in scope.dims:
        scope.dims["reached"] = True  # else eager would give no gradient, where this gives zeros
        tracer().assume(scope.active.any(), is_masked=True)


def _needs_predicate(name: str, args: Any, kwargs: Any, is_write: bool) -> bool:
    """Whether an op on ordinary tensors would do harm where the code round it does not run, or runs many times."""
    trace = tracer()
    if not trace.is_conditional:
        return False
    if not name or kwargs.get("out") is not None or (name == "batch_norm" and kwargs.get("training", True)):
        return True
    if trace.scope.serial is not None:  # only a write that `dispatch` would not see does harm there
        is_hidden = name == "instance_norm" or kwargs.get("max_norm") is not None
        return is_hidden or (is_write and not isinstance(args[0], Tensor))
    if is_write and storage_of(next(leaves(args))) not in trace.scope.fresh:
        return True
    if name == "repeat_interleave":
        return not any(type(each) is int for each in (*args[1:2], kwargs.get("repeats")))
    if name in ("__getitem__", "__setitem__"):
        return trace.scope.active is not None and any(isinstance(each, Tensor) for each in leaves(args[1]))
    divisors = (each for each in args[1:2] if isinstance(each, Tensor) and not each.is_floating_point())
    return bool(_MAY_FAIL.search(name)) or (name.strip("_") in DIVISIONS and next(divisors, None) is not None)


def plainly(func: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
    trace = tracer()
    trace.is_users_op = True
    try:
        result = func(*args, **kwargs)
    finally:
        trace.is_users_op = False
    if name_of(func) in CUTS and type(result) is tuple and len(result) >= LEAST_STEPS:
        dim = kwargs.get("dim", (*args[1 + (func.__name__ != "unbind") :], 0)[0])
        if type(dim) is int and not any(isinstance(each, list | tuple) for each in (*args, *kwargs.values())):
            dim, length = dim % operands[0].dim(), None if func.__name__ == "unbind" else result[0].shape[dim]
            trace.pieces[tuple(map(id, result))] = result, operands[0], dim, length
    for each in (each for each in leaves(result) if isinstance(each, Tensor) and each.layout == torch.strided):
        if (storage := storage_of(each)) not in {storage_of(x) for x in operands if x.layout == torch.strided}:
            trace.made[storage] = trace.scope.fresh[storage] = each
    return result


class Dispatching(TorchFunctionMode):
    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if tracer().is_inside:
            return func(*args, **(kwargs or {}))
        if name_of(func) in _READS_VALUES[3:]:
            refuse("Python needs a value that is in a tensor")
        return dispatch(func, args, kwargs or {})
