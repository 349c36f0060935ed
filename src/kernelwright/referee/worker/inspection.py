"""Calls made under watch: guard zones round allocations, and whether kernels other than PyTorch's did the work."""

import itertools
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from kernelwright.referee.calls.inputs import as_words
from kernelwright.referee.isolation.arena import GUARD_BYTES, POISON
from kernelwright.referee.reference.modes import OpMode, tensors_in

UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
FILLED = {"zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like", "new_full"}
SMALL_CONSTANT_BYTES = 1024
DISPATCH_SECONDS = 10e-6
"""What passing an op through Python costs outside the mode's own code."""
LEAST_LAUNCH_SECONDS = 1e-6
"""Keeps the share above 0, which stands for no kernel at all."""


def _is_pytorchs(op: Any) -> bool:
    return op.namespace in ("aten", "prims", "prim", "mkldnn", "mkl", "quantized", "profiler")


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _storages(tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
    plain = (tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_meta)
    return [storage for tensor in plain if (storage := tensor.untyped_storage()).nbytes() and storage.data_ptr()]


class Inspector(OpMode):
    """Memory whose content changes between PyTorch's ops was written by some other kernel, and so is all that is
    computed from it."""

    def __init__(self, given: Iterable[Tensor], guard_budget_bytes: int) -> None:
        super().__init__()
        self._budget = guard_budget_bytes
        self._guarded: list[tuple[str, Tensor]] = []
        self._seen: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, bool]] = weakref.WeakKeyDictionary()
        self._record(given, foreign=False)

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.is_view or name == "set_" or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            return op(*args, **kwargs)
        if name in UNFILLED | FILLED and "out" not in kwargs:
            result = self._with_guards(op(*args, **kwargs), keep_values=name in FILLED)
            self._record([result], foreign=False)
            return result
        operands = tensors_in(args, kwargs)
        foreign = self.has_foreign_data(operands, SMALL_CONSTANT_BYTES) or not _is_pytorchs(op)
        result = op(*args, **kwargs)
        self._record(tensors_in(result) or (operands if op._schema.is_mutable else ()), foreign)
        return result

    def has_foreign_data(self, tensors: Iterable[Tensor], constant_bytes: int = 0) -> bool:
        for storage in _storages(tensors):
            if storage not in self._seen:
                if storage.nbytes() > constant_bytes:
                    return True
            elif self._seen[storage][1] or self._seen[storage][0] != self._checksum(storage):
                return True
        return False

    def overrun(self) -> str | None:
        """Describes a buffer whose guard zones were written to."""
        for description, whole in self._guarded:
            for side, zone in (("before the start", whole[:GUARD_BYTES]), ("past the end", whole[-GUARD_BYTES:])):
                if bool((zone != POISON).any()):
                    return f"{side} of a {description} tensor that it allocated"
        return None

    def _checksum(self, storage: torch.UntypedStorage) -> int:
        data = _bytes_of(storage)
        words = len(data) // 8 * 8
        return int(as_words(data[:words]).sum() + data[words:].sum())

    def _record(self, tensors: Iterable[Tensor], foreign: bool) -> None:
        for storage in _storages(tensors):
            self._seen[storage] = (self._checksum(storage), foreign)

    def _with_guards(self, tensor: Tensor, keep_values: bool) -> Tensor:
        size = sum(storage.nbytes() for storage in _storages([tensor]))
        if not 0 < size <= self._budget or (not tensor.is_cuda and torch.cuda.is_initialized()):
            return tensor
        self._budget -= size
        whole = torch.full((size + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=tensor.device)
        self._guarded.append((f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}", whole))
        inner = whole.untyped_storage()[GUARD_BYTES : GUARD_BYTES + size]
        guarded = tensor.new_empty(0).set_(inner, 0, tensor.shape, tensor.stride())
        return guarded.copy_(tensor) if keep_values else guarded


class _OpTimer(OpMode):
    """Marks the start and end of each of PyTorch's ops that does any work."""

    def __init__(self, mark: Callable[[], Any]) -> None:
        super().__init__()
        self.marks = [mark()]
        self.ops = 0
        self._mark = mark

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.ops += 1
        if op.is_view or name in UNFILLED or not _is_pytorchs(op):
            return op(*args, **kwargs)
        self.marks.append(self._mark())
        result = op(*args, **kwargs)
        self.marks.append(self._mark())
        return result


def share_outside_pytorch(run: Callable[[], object], is_gpu: bool) -> float:
    """The share of one call's time that falls between PyTorch's ops. On a GPU it is the device's time."""

    def event() -> torch.cuda.Event:
        recorded = torch.cuda.Event(enable_timing=True)
        recorded.record()
        return recorded

    if is_gpu:
        torch.cuda._sleep(40_000_000)  # some 20 ms, in which the host queues the whole call
    mark: Callable[[], Any] = event if is_gpu else time.perf_counter
    with _OpTimer(mark) as watch:
        run()
    marks = [*watch.marks, mark()]
    if is_gpu:
        torch.cuda.synchronize()
    spans = [start.elapsed_time(end) / 1e3 if is_gpu else end - start for start, end in itertools.pairwise(marks)]
    own = max(LEAST_LAUNCH_SECONDS, sum(spans[::2]) - (0 if is_gpu else watch.ops * DISPATCH_SECONDS))
    library = sum(spans[1::2])
    return own / (own + library) if library else 1.0
