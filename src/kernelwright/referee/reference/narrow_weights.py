"""A float64 run with no float64 copy of the large weights: each is widened for the one call that uses it.

Widening is exact, so that gives the same truth as long as the reference only reads them. This watches that it does.
"""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from kernelwright.referee.reference.float64 import WIDER
from kernelwright.referee.reference.modes import OpMode, tensors_in

GIVE_MEMORY = {"data_ptr", "untyped_storage", "storage", "is_set_to", "numpy", "__array__", "__dlpack__"}


class NeedsWideWeights(Exception):
    """The reference does more with a weight than give it to PyTorch's functions to read."""


def _storages(*values: Any) -> set[StorageWeakRef]:
    with torch._C.DisableTorchFunction():
        plain = (each for each in tensors_in(*values) if each.layout == torch.strided)
        return {StorageWeakRef(each.untyped_storage()) for each in plain}


class _WatchOps(OpMode):
    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.narrow, self.widened = _storages(*weights), set[StorageWeakRef]()
        self.is_misused = False
        self._buffers: dict[StorageWeakRef, mmap.mmap] = {}
        """By the last tensor that each has held."""

    def refuse_if(self, is_misused: object) -> None:
        self.is_misused |= bool(is_misused)
        if self.is_misused:
            raise NeedsWideWeights

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op._schema.is_mutable:
            given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
            written = (each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write)
            self.refuse_if(_storages([given.get(each) for each in written]) & self.widened)
        if not _storages(args, kwargs) & self.narrow:
            return op(*args, **kwargs)
        widens = name == "_to_copy" and kwargs.get("dtype") in WIDER.values()
        reads = widens or (op.is_view and op._overloadname != "dtype")
        self.refuse_if(not reads or torch.is_grad_enabled())
        if not widens:
            return op(*args, **kwargs)
        is_plain = kwargs.keys() == {"dtype"} and args[0].is_cpu and args[0].is_contiguous() and args[0].numel()
        result = self._into_buffer(args[0], kwargs["dtype"]) if is_plain else op(*args, **kwargs)
        self.widened |= _storages(result)
        return result

    def _into_buffer(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """One that is no longer in use, if it fits: the page faults of new memory cost more than the copy."""
        size, free = weight.numel() * dtype.itemsize, [user for user in self._buffers if user.expired()]
        fitting = [buffer for buffer in map(self._buffers.pop, free) if len(buffer) >= size]
        buffer = fitting[0] if fitting else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with torch._C.DisableTorchFunction():
            result = torch.frombuffer(buffer, dtype=dtype, count=weight.numel()).resize_(weight.shape).copy_(weight)
        self._buffers[_storages(result).pop()] = buffer
        return result


class _WatchAddresses(TorchFunctionMode):
    def __init__(self, ops: _WatchOps) -> None:
        super().__init__()
        self._ops = ops

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in GIVE_MEMORY:
            self._ops.refuse_if(_storages(args) & (self._ops.narrow | self._ops.widened))
        return func(*args, **(kwargs or {}))


@contextmanager
def only_read(weights: Iterable[Tensor]) -> Iterator[None]:
    """Raises NeedsWideWeights, even if the reference catches it."""
    with _WatchOps(weights) as ops, _WatchAddresses(ops):
        yield
    ops.refuse_if(not all(each.expired() for each in ops.widened))  # one that is kept would miss later weights
