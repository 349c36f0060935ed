"""A module's forward and backward passes as two CUDA graphs, which share their memory.

That memory holds what is saved for the backward pass, and then the gradients, which are lent to the caller. So a
graph is replayed only when autograd has let go of the first, and everyone of the second.
"""

import threading
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelwright.compiler.api import Capture, Recording

Tensors = Sequence[torch.Tensor]
MOST, MOST_BYTES = 64, 1 << 30
"""Sets of sizes that get graphs, and the memory that all but the first may add."""


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _copy(targets: Tensors, sources: Tensors) -> Tensors:
    Recording.copy(targets, sources, Recording.by_type(targets))
    return targets


class _Graphs:
    """For one set of sizes. The backward pass is captured when it first runs, on autograd's thread."""

    def __init__(self, passes: Any, operands: Sequence[Any], beside: Any) -> None:
        self.passes, operands = passes, list(operands)
        for at in passes.arguments:
            operands[at] = _like(operands[at])
        self.arguments = [operands[at] for at in passes.arguments]
        self.forward, outputs = Capture.of(lambda: passes.forward(*operands), beside)
        self.first = beside or self.forward
        self.results, self.saved = outputs[: passes.results], list(outputs[passes.results :])
        read = {each.untyped_storage().data_ptr() for each in self.saved}
        weights = (at for at in range(len(operands) - passes.sizes) if at not in passes.arguments)
        self.watched = [at for at in weights if operands[at].untyped_storage().data_ptr() in read]
        """The weights that autograd must find unchanged."""
        self.backward: Any = None
        self.upstream: Tensors = ()
        self.gradients: Tensors = ()

    def capture_backward(self, upstream: Tensors, sizes: Sequence[int]) -> None:
        """Each saved tensor's memory is free for others once it has been read."""
        self.upstream = list(map(_like, upstream))
        operands = [*self.saved, *self.upstream]
        self.saved = [Recording.borrowed(each) if each.is_cuda and each.numel() else each for each in self.saved]
        self.backward, self.gradients = Capture.of(lambda: self.passes.backward(operands, *sizes), self.first)


class Replay:
    """Chooses the passes for each call of one region: those that were generated, or a stand-in for them."""

    def __init__(self, passes: Any) -> None:
        self.passes, self.count, self.thread = passes, 0, 0
        self.problem: Exception | None = None
        self.gradients_outlive = self.copies_always = False
        """The caller has them at the next forward pass, as when it accumulates. It then gets copies, unless autograd
        will only add them to others; and always, if it has kept one even then."""
        self.start(None, ())

    def start(self, key: Any, weights: Tensors) -> None:
        self.key, self.bytes = key, 0
        self.weights = [each.detach() for each in weights]
        self.warm: set[tuple[int, ...]] = set()
        self.graphs: dict[tuple[int, ...], _Graphs] = {}
        self.ticket: StorageWeakRef | None = None
        self.lent: list[torch.UntypedStorage] = []
        self.holders = 0

    def __call__(self, operands: Sequence[Any]) -> Any:
        passes, device = self.passes, operands[0].get_device()
        is_watched = torch._C._len_torch_dispatch_stack() or torch._C._autograd._top_saved_tensors_default_hooks(True)
        if self.problem or is_watched or not torch.is_grad_enabled() or torch.cuda.is_current_stream_capturing():
            return passes
        if device != torch.cuda.current_device() or threading.get_ident() != self.thread:
            return passes
        if self.ticket and not self.ticket.expired():
            return passes
        weights, sizes = list(operands[: (count := len(operands) - passes.sizes)]), tuple(operands[count:])
        for at in reversed(passes.arguments):
            del weights[at]
        precisions = [torch._C._get_fp32_precision_getter("cuda", each) for each in ("matmul", "conv")]
        key = [torch._C._cuda_getCurrentRawStream(device), precisions, *map(torch.Tensor.data_ptr, weights)]
        key += [torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic]
        if is_held := self.count_holders() > self.holders:
            self.gradients_outlive, self.copies_always = True, self.gradients_outlive
        if is_held or key != self.key:
            self.start(key, weights)
        if sizes not in self.graphs and sizes in self.warm and len(self.graphs) < MOST and self.bytes < MOST_BYTES:
            self.gradients_outlive |= any(each.is_leaf and each.grad is not None for each in weights)
            self.capturing(lambda: self.add(operands, sizes))
        if sizes in self.graphs and not self.problem:
            return self.stand_in(self.graphs[sizes], operands)

        def warming(*given: Any) -> Any:
            self.warm.add(sizes)
            return passes.backward(*given)

        return types.SimpleNamespace(**vars(passes), last_backward=warming)

    def count_holders(self) -> int:
        return sum([torch._C._storage_Use_Count(each._cdata) for each in self.lent])

    def add(self, operands: Sequence[Any], sizes: tuple[int, ...]) -> None:
        beside = next((each.first for each in self.graphs.values()), None)
        if beside is None:
            torch.cuda.empty_cache()  # a capture cannot take over what the earlier calls left cached
        self.graphs[sizes] = _Graphs(self.passes, operands, beside)

    def capturing(self, work: Callable[[], None]) -> None:
        before, is_first = torch.cuda.memory_reserved(), not any(each.backward for each in self.graphs.values())
        try:
            with Capture.lock, torch.no_grad():
                work()
        except (OSError, RuntimeError) as error:
            self.problem = error  # its traceback keeps the graph alive, to which the allocator may still point
            warnings.warn(f"Launching kernels one by one, as no CUDA graph could be made: {error}", stacklevel=2)
        self.bytes += 0 if is_first else torch.cuda.memory_reserved() - before

    def stand_in(self, graphs: _Graphs, operands: Sequence[Any]) -> Any:
        """Autograd saves a ticket in place of the activations, which shows when it has done with them."""
        passes, watched = self.passes, [operands[at] for at in graphs.watched]
        trained, count = [operands[at] for at in passes.trained], 1 + len(watched)

        def forward(*operands: Any) -> Any:
            _copy(graphs.arguments, [operands[at] for at in passes.arguments])
            graphs.forward.replay()
            ticket = torch.empty(1, device="cpu")
            self.ticket, self.count = StorageWeakRef(ticket.untyped_storage()), self.count + 1
            return *_copy(list(map(_like, graphs.results)), graphs.results), ticket, *watched

        def backward(given: list[Any], *sizes: int) -> Any:
            return passes.backward([*graphs.saved, *given[count:]], *sizes)

        def last_backward(given: list[Any], *sizes: int) -> Any:
            if graphs.backward is None and not self.problem:
                self.capturing(lambda: graphs.capture_backward(given[count:], sizes))
            if graphs.backward is None:
                return backward(given, *sizes)
            _copy(graphs.upstream, given[count:])
            graphs.backward.replay()
            are_new = self.gradients_outlive and not all(each.is_leaf and each.grad is not None for each in trained)
            if are_new or self.copies_always:
                return _copy(list(map(_like, graphs.gradients)), graphs.gradients)
            self.lent = [each.untyped_storage() for each in graphs.gradients]
            self.holders = self.count_holders()
            return [each.detach() for each in graphs.gradients]

        def strides(*sizes: int) -> list[tuple[int, ...]]:
            return [(1,), *(each.stride() for each in watched), *passes.strides(*sizes)[len(graphs.saved) :]]

        changed = {"forward": forward, "backward": backward, "last_backward": last_backward, "strides": strides}
        return types.SimpleNamespace(**vars(passes) | changed)
