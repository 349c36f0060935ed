"""The steps that differ between a CPU and a GPU, for the judge and the workers alike."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from kernelwright.core.errors import JudgeError, KernelwrightError
from kernelwright.core.policy import Policy
from kernelwright.core.shortages import is_out_of_memory
from kernelwright.core.task import Candidate
from kernelwright.referee.isolation.arena import POISON
from kernelwright.toolchain import cuda_driver, limits

M_PERTURB = -6
OMP_PAUSE_SOFT = 1


class Machine:
    def __init__(self, policy: Policy) -> None:
        self.device = policy.device
        self.is_gpu = policy.device != "cpu"
        self.timing_threads = 1 if self.is_gpu else torch.get_num_threads()
        self._flush_buffer: torch.Tensor | None = None
        torch.set_grad_enabled(False)
        if self.is_gpu:
            if policy.allow_tf32:
                torch.backends.cuda.matmul.allow_tf32 = True
            torch.cuda.set_device(self.device)
            torch.zeros(1, device=self.device)  # makes the context current, for calls to the driver
            torch.cuda.synchronize()
        self.wait: Callable[[], None] = torch._C._cuda_synchronize if self.is_gpu else lambda: None
        """Waits for all streams. Bound now, before a candidate can replace it."""

    @property
    def memory_bytes(self) -> int:
        if self.is_gpu:
            return torch.cuda.get_device_properties(self.device).total_memory
        return limits.memory_bytes()

    def start_triton(self, candidate: Candidate) -> None:
        """Triton builds a C module at its first use. Once the judge has, candidates find it in the user's cache."""
        if self.is_gpu and "triton" in candidate.source:
            with suppress(Exception):
                from triton.runtime import driver

                driver.active.get_current_target()

    def is_broken(self) -> bool:
        """A fault in a kernel spoils a CUDA context for good."""
        try:
            self.wait()
        except RuntimeError:
            return True
        return False

    def release(self, unless_free: float = math.inf) -> None:
        """Give cached GPU memory back, for the other processes. The driver then wipes it, which slows other work."""
        if self.is_gpu:
            self.wait()
            if torch.cuda.mem_get_info()[0] < unless_free:
                torch.cuda.empty_cache()

    def stop_threads(self) -> None:
        """End this process's OpenMP threads, which would spin for a while on cores that are being timed."""
        self.wait()
        if not self.is_gpu:
            with suppress(AttributeError):
                ctypes.CDLL(None).omp_pause_resource_all(OMP_PAUSE_SOFT)

    def flush_cache(self, unpin: bool = True) -> None:
        """`unpin` also frees pinned lines, and may wait for the device."""
        if self.is_gpu:
            if self._flush_buffer is None:
                size = max(2 * torch.cuda.get_device_properties(self.device).L2_cache_size, 32 << 20)
                self._flush_buffer = torch.zeros(size // 4, dtype=torch.int32, device=self.device)
            if unpin:
                cuda_driver.unpin_l2()
            self._flush_buffer.zero_()

    @contextmanager
    def free_memory_poisoned(self) -> Iterator[None]:
        """Memory allocated within holds no earlier answer."""
        if self.is_gpu:
            self.wait()
            for segment in torch.cuda.memory_snapshot():
                address = segment["address"]
                for block in segment["blocks"] if tuple(segment["segment_pool_id"]) == (0, 0) else ():
                    if block["state"] == "inactive":
                        cuda_driver.fill(address, block["size"], POISON)
                    address += block["size"]
            self.wait()
            yield
            return
        _perturb_malloc(1)
        try:
            yield
        finally:
            _perturb_malloc(0)

    def peak_memory(self, work: Callable[[], object]) -> int:
        """The most that PyTorch's allocator held during `work`, over what it held before."""
        if self.is_gpu:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            work()
            return torch.cuda.max_memory_allocated() - before
        from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

        config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
        torch.autograd._enable_profiler_legacy(config)  # torch.profiler takes two seconds to start
        try:
            work()
        finally:
            threads = torch.autograd._disable_profiler_legacy()
        held = peak = 0
        for event in (event for thread in threads for event in thread if event.kind() == "memory_alloc"):
            held += event.cpu_memory_usage()
            peak = max(peak, held)
        return peak


def _perturb_malloc(byte: int) -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(M_PERTURB, byte)


@contextmanager
def memory_errors() -> Iterator[None]:
    """Turns a lack of memory into a JudgeError."""
    try:
        yield
    except Exception as error:
        if isinstance(error, KernelwrightError) or not is_out_of_memory(error):
            raise
        remedy = "Free the device, or choose smaller sizes with --set."
        raise JudgeError("The referee ran out of memory", remedy, short_of_memory=True) from None
