"""How many of an SM's warps a kernel can keep resident, by the rules of CUDA's occupancy calculator."""

from typing import Any

from kernelwright.core.profile import Resources
from kernelwright.referee.isolation.jobs import Launch

WARP, REGISTERS, REGISTER_UNIT, PARTITIONS = 32, 65536, 256, 4
"""Registers are given to a warp in units, from one of an SM's partitions."""
_MOST_BLOCKS = {(7, 5): 16, (8, 6): 16, (8, 7): 16, (8, 9): 24, (11, 0): 24, (12, 0): 24, (12, 1): 24}
"""On an SM, where that is not 32."""


def resources(launch: Launch, local_bytes: int | None, gpu: Any) -> Resources:
    """`gpu` is PyTorch's record of the device's properties."""
    warps, most_warps = _up(launch.threads, WARP) // WARP, gpu.max_threads_per_multi_processor // WARP
    reserved, unit = (1024, 128) if gpu.major >= 8 else (0, 256)
    shared, registers = _up(launch.shared_bytes + reserved, unit), _up(max(1, launch.registers) * WARP, REGISTER_UNIT)
    limits = {
        "threads": most_warps // warps,
        "registers": REGISTERS // PARTITIONS // registers * PARTITIONS // warps,
        "shared memory": gpu.shared_memory_per_multiprocessor // max(1, shared),
        "blocks": _MOST_BLOCKS.get((gpu.major, gpu.minor), 32),
    }
    limit = min(limits, key=limits.__getitem__)
    blocks = max(1, limits[limit])
    return Resources(
        **launch.model_dump(exclude={"name"}),
        local_bytes=local_bytes,
        occupancy=blocks * warps / most_warps,
        limited_by=limit,
        waves=launch.blocks / (blocks * gpu.multi_processor_count),
    )


def _up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
