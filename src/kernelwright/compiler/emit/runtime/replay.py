"""CUDA-graph replay, which is copied into generated files."""

import contextlib
import ctypes
import gc
import math
import threading
import warnings
import weakref
from typing import Any

import torch


class _Replay:
    """Runs a function as a CUDA graph, which costs one launch. The operands at `arguments` are copied in; the other
    tensors, the weights, are read where they lie. The last operands are `sizes`, and each set of them gets a graph
    when it comes a second time. A call that no graph suits runs the function itself."""

    def __init__(self, run: Any, arguments: tuple[int, ...], sizes: int = 0, most_copied: float = math.inf) -> None:
        """A graph is not worth copying more than `most_copied` bytes in and out."""
        self.run, self.arguments, self.sizes, self.most_copied = run, arguments, sizes, most_copied
        self.lock = threading.Lock()
        self.recordings: dict[int, _Recordings] = {}
        self.problem: Exception | None = None

    def __call__(self, model: Any, operands: tuple[Any, ...]) -> Any:
        device = operands[0].get_device()
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self(model, operands)
        watched = torch._C._len_torch_dispatch_stack() or torch.cuda.is_current_stream_capturing()
        if not watched and self.problem is None and self.lock.acquire(blocking=False):
            try:
                if recording := self.recording_for(model, operands, device):
                    return recording.play([operands[at] for at in self.arguments])
            finally:
                self.lock.release()
        return self.run(*operands)

    def recording_for(self, model: Any, operands: tuple[Any, ...], device: int) -> Any:
        """A model's graphs serve one stream, which orders all use of their memory."""
        if (kept := self.recordings.get(id(model))) is None:
            kept = self.recordings[id(model)] = _Recordings()
            weakref.finalize(model, self.recordings.pop, id(model), None)
        weights, sizes = list(operands[: (count := len(operands) - self.sizes)]), tuple(operands[count:])
        for at in reversed(self.arguments):
            del weights[at]
        key = (
            device,
            torch._C._cuda_getCurrentRawStream(device),
            torch._C._get_fp32_precision_getter("cuda", "matmul"),
            torch._C._get_fp32_precision_getter("cuda", "conv"),
            *map(torch.Tensor.data_ptr, weights),
        )
        if not kept.wants(key, sizes):
            return None
        try:
            if not kept.by_sizes[sizes]:
                kept.add(sizes, self.run, operands, self.arguments, self.most_copied)
        except (OSError, RuntimeError) as error:
            self.problem = error  # its traceback keeps the graph alive, to which the allocator may still point
            warnings.warn(f"Launching kernels one by one, as no CUDA graph could be made: {error}", stacklevel=2)
        return kept.by_sizes[sizes]


class _Recordings:
    """One model's graphs. They run one at a time and keep nothing between calls, so they share their memory."""

    MOST, MOST_BYTES = 1024, 1 << 30

    def __init__(self) -> None:
        self.key: Any = None
        self.misses = self.moves = self.bytes = 0
        self.by_sizes: dict[tuple[int, ...], Any] = {}
        """The latest last. None after one call, and False if they are not to have a graph."""
        self.first: Any = None
        """The graph whose pool and stream the others use."""

    def wants(self, key: Any, sizes: tuple[int, ...]) -> bool:
        if key != self.key:
            self.misses += 1
            if self.misses < 2 ** max(1, self.moves - 2):  # ever slower to follow weights that keep moving
                return False
            self.key, self.by_sizes, self.first = key, {sizes: None}, None
            self.moves, self.bytes = self.moves + 1, 0
        self.misses, was_seen = 0, sizes in self.by_sizes
        self.by_sizes[sizes] = found = self.by_sizes.pop(sizes, None)
        if len(self.by_sizes) > self.MOST:
            del self.by_sizes[next(iter(self.by_sizes))]
        return was_seen and found is not False

    def add(self, sizes: Any, run: Any, operands: Any, arguments: tuple[int, ...], most_copied: float) -> None:
        self.by_sizes[sizes], operands = False, list(operands)

        def with_own_inputs() -> list[Any]:
            for at in arguments:
                operands[at] = operands[at].new_empty_strided(operands[at].shape, operands[at].stride())
            return [operands[at] for at in arguments]

        if self.bytes > self.MOST_BYTES or (copied := sum(operands[at].nbytes for at in arguments)) > most_copied:
            return
        with _Capture.lock, torch.inference_mode(False), torch.no_grad():
            for given, own in zip([operands[at] for at in arguments], with_own_inputs(), strict=True):
                own.copy_(given)
            # This run has the thread build, load and choose all that such tensors need.
            if copied + sum(each.nbytes for each in run(*operands)) > most_copied:
                return
            before = torch.cuda.memory_reserved()
            graph, (inputs, outputs) = _Capture.of(lambda: (with_own_inputs(), run(*operands)), self.first)
            self.by_sizes[sizes], self.first = _Recording(graph, inputs, outputs), self.first or graph
            self.bytes += torch.cuda.memory_reserved() - before


class _Recording:
    """A graph, and where it reads and writes. It holds none of that memory, so that the next capture may have it."""

    def __init__(self, graph: Any, inputs: list[Any], outputs: list[Any]) -> None:
        self.graph = graph
        self.inputs, self.outputs = ([self.borrowed(each) for each in group] for group in (inputs, outputs))
        storages = (output.untyped_storage() for output in self.outputs)
        self.storages: list[Any] = list({storage.data_ptr(): storage for storage in storages}.values())
        self.are_separate = len(self.storages) == len(self.outputs) and all(
            output.nbytes == output.untyped_storage().nbytes() and 0 not in output.stride() for output in self.outputs
        )
        self.input_groups, self.output_groups = self.by_type(self.inputs), self.by_type(self.outputs)

    @staticmethod
    def borrowed(tensor: torch.Tensor) -> Any:
        owned = tensor.untyped_storage()
        memory = torch._C._construct_storage_from_data_pointer(owned.data_ptr(), tensor.device, owned.nbytes())
        return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())

    def play(self, arguments: list[Any]) -> Any:
        self.copy(self.inputs, arguments, self.input_groups)
        self.graph.replay()
        if self.are_separate and len(self.outputs) < 4:
            return [output.clone() for output in self.outputs]
        if self.are_separate:
            self.copy(clones := list(map(torch.empty_like, self.outputs)), self.outputs, self.output_groups)
            return clones
        copies = {storage.data_ptr(): storage.clone() for storage in self.storages}
        return [
            each.new_empty(0).set_(
                copies[each.untyped_storage().data_ptr()], each.storage_offset(), each.shape, each.stride()
            )
            for each in self.outputs
        ]

    @staticmethod
    def copy(targets: Any, sources: Any, groups: list[list[int]]) -> None:
        for group in groups:
            if len(group) > 1:
                torch._foreach_copy_([targets[at] for at in group], [sources[at] for at in group])
            else:
                targets[group[0]].copy_(sources[group[0]])

    @staticmethod
    def by_type(tensors: Any) -> list[list[int]]:
        """The places of those that one launch can copy."""
        return [[at for at, x in enumerate(tensors) if x.dtype == dtype] for dtype in {x.dtype for x in tensors}]


class _Capture:
    lock = threading.Lock()
    """Held for a capture, during which no other thread can draw random numbers on the GPU."""
    spare_streams: dict[int, list[Any]] = {}

    @classmethod
    def of(cls, work: Any, beside: Any = None) -> tuple[Any, Any]:
        """A graph of its launches, and what it returned. It shares the memory of `beside`, which must outlive it."""
        graph: Any = torch.cuda.CUDAGraph()
        device = torch.cuda.current_device()
        spare, pool = (
            cls.spare_streams.setdefault(device, []),
            beside.pool() if beside else torch.cuda.graph_pool_handle(),
        )
        graph.stream = beside.stream if beside else spare.pop() if spare else cls.new_stream(device)
        with torch.cuda.stream(graph.stream):
            try:
                result = cls.record(graph, pool, work)
            except BaseException:
                cls.clean_up(device, pool)
                raise
        if not beside:
            weakref.finalize(graph, spare.append, graph.stream)
        return graph, result

    @staticmethod
    def new_stream(device: int) -> Any:
        """cuBLAS keeps a workspace for each stream, so a graph must not share one from PyTorch's pool of streams."""
        handle, non_blocking = ctypes.c_void_p(), 1
        if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), non_blocking):
            raise RuntimeError(f"cuStreamCreate gave error {status}")
        return torch.cuda.ExternalStream(handle.value, device)

    @staticmethod
    def record(graph: Any, pool: Any, work: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # a collection could destroy another graph, which would spoil this one
                gc.disable()
                stack.callback(gc.enable)
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            stack.callback(graph.capture_end)
            return work()

    @classmethod
    def clean_up(cls, device: int, pool: Any) -> None:
        """A failed capture leaves the allocator and the random generator thinking that it is still going on."""
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device, pool)
            torch._C._cuda_releasePool(device, pool)
        with contextlib.suppress(RuntimeError):
            cls.record(torch.cuda.CUDAGraph(), None, lambda: torch.ones(1, device="cuda"))
