"""What the compiler knows of a device. Templates ask it for features, never for an architecture."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from kernelwright.compiler.ir.dtypes import HALVES


@dataclass(frozen=True)
class Target:
    name: str = ""
    device: str = "cpu"
    """Where kernels are built for. GPU kernels for "cpu" run in an interpreter."""
    threads: int = 0
    vector_lanes: int = 0
    """Floats in a CPU's vector register; 0 on a GPU."""
    half_products: bool = False
    """Whether a CPU's libraries multiply 16-bit matrices natively."""
    sm_count: int = 0
    shared_bytes: int = 0
    """That one block can have."""
    tensor_memory_columns: int = 0
    mma: Literal["mma.sync", "wgmma", "tcgen05"] | None = None
    """The tensor cores' instructions, from Ampere on: the templates count on their TF32 and fp16 subnormals."""
    fp8: bool = False
    """Whether they take fp8 operands."""
    tma: bool = False
    clusters: bool = False
    cuda_cpp: bool = False
    """Whether kernels may be in CUDA C++."""
    dependent_launch: bool = False
    """Whether those for decoding may start before the kernel before them ends. Nothing just before writes a weight."""

    @property
    def is_cpu(self) -> bool:
        return bool(self.vector_lanes)

    @property
    def tiled_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, *HALVES] if self.mma else [torch.float32] if self.is_cpu else []


def cpu_target(lanes: int | None = None) -> Target:
    native = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
    half_products = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return Target(threads=torch.get_num_threads(), vector_lanes=lanes or native, half_products=half_products)


def gpu_target(
    capability: tuple[int, int], sm_count: int, shared_bytes: int, name: str = "", device: str = "cpu"
) -> Target:
    """TMA and clusters are used only where they have been run."""
    plain = Target(name, device, sm_count=sm_count, shared_bytes=shared_bytes, fp8=capability >= (8, 9))
    match capability[0]:
        case 9:
            return replace(plain, mma="wgmma", tma=True, clusters=True)
        case 10 | 11:
            return replace(plain, mma="tcgen05", tensor_memory_columns=512)
        case major:
            return replace(plain, mma="mma.sync" if major >= 8 else None)


def target_of(device: str) -> Target:
    if device == "cpu":
        return cpu_target()
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target(gpu.name, device, sm_count=gpu.multi_processor_count)
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return gpu_target((gpu.major, gpu.minor), gpu.multi_processor_count, shared_bytes, gpu.name, device)
