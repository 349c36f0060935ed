"""CUDA-graph replay, which is copied into generated files."""

import contextlib
import ctypes
import gc
import threading
import warnings
import weakref
from typing import Any

import torch


class _Replay:
    """Runs a function as a CUDA graph, which costs one launch. Its first operands are copied in; the rest, the
    weights, are read where they lie. A call that no graph suits runs the function itself."""

    def __init__(self, run: Any, arguments: int) -> None:
        self.run, self.arguments = run, arguments
        self.lock = threading.Lock()
        self.recordings: dict[int, _Recording] = {}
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
                    return recording.play(operands)
            finally:
                self.lock.release()
        return self.run(*operands)

    def recording_for(self, model: Any, operands: tuple[Any, ...], device: int) -> Any:
        """A graph serves one stream, which orders all use of its buffers."""
        if (recording := self.recordings.get(id(model))) is None:
            recording = self.recordings[id(model)] = _Recording()
            weakref.finalize(model, self.recordings.pop, id(model), None)
        key = (
            device,
            torch._C._cuda_getCurrentRawStream(device),
            torch._C._get_fp32_precision_getter("cuda", "matmul"),
            torch._C._get_fp32_precision_getter("cuda", "conv"),
            *map(torch.Tensor.data_ptr, operands[self.arguments :]),
        )
        if key == recording.key:
            recording.misses = 0
            return recording
        recording.misses += 1
        if recording.misses < 2 ** max(1, recording.captures - 2):  # ever slower to follow weights that keep moving
            return None
        try:
            recording.capture(self.run, operands, self.arguments)
        except (OSError, RuntimeError) as error:
            self.problem = error  # its traceback keeps the graph alive, to which the allocator may still point
            warnings.warn(f"Launching kernels one by one, as no CUDA graph could be made: {error}", stacklevel=2)
            return None
        recording.key = key
        return recording


class _Recording:
    """One model's graph, with the buffers that it reads and writes."""

    def __init__(self) -> None:
        self.key: Any = None
        self.graph: Any = None
        self.outputs: list[Any] = []
        self.misses = self.captures = 0

    def play(self, operands: tuple[Any, ...]) -> Any:
        self.copy(self.inputs, operands, self.input_groups)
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

    def capture(self, run: Any, operands: tuple[Any, ...], arguments: int) -> None:
        self.key = self.graph = None
        self.misses, self.captures = 0, self.captures + 1
        with _Capture.lock, torch.inference_mode(False), torch.no_grad():
            self.inputs: list[Any] = [x.new_empty_strided(x.shape, x.stride()).copy_(x) for x in operands[:arguments]]
            operands = (*self.inputs, *operands[arguments:])
            run(*operands)  # so that this thread has built, loaded and chosen all that these very tensors need
            graph, self.outputs = _Capture.of(lambda: run(*operands))
        storages = (output.untyped_storage() for output in self.outputs)
        self.storages: list[Any] = list({storage.data_ptr(): storage for storage in storages}.values())
        self.are_separate: bool = len(self.storages) == len(self.outputs) and all(
            output.nbytes == output.untyped_storage().nbytes() and 0 not in output.stride() for output in self.outputs
        )
        self.input_groups: list[list[int]] = self.by_type(self.inputs)
        self.output_groups: list[list[int]] = self.by_type(self.outputs)
        self.graph = graph


class _Capture:
    lock = threading.Lock()
    """Held for a capture, during which no other thread can draw random numbers on the GPU."""
    spare_streams: dict[int, list[Any]] = {}

    @classmethod
    def of(cls, work: Any) -> tuple[Any, Any]:
        """A graph of its launches, and what it returned."""
        graph, pool, device = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), torch.cuda.current_device()
        spare = cls.spare_streams.setdefault(device, [])
        with torch.cuda.stream(stream := spare.pop() if spare else cls.new_stream(device)):
            try:
                result = cls.record(graph, pool, work)
            except BaseException:
                cls.clean_up(device, pool)
                raise
        weakref.finalize(graph, spare.append, stream)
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
