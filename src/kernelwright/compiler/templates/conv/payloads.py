"""The convolution kernels that are more than an implicit GEMM."""

from dataclasses import dataclass

from kernelwright.compiler.ir.tiling import Tiling
from kernelwright.compiler.templates.conv.smem_layout import SmemLayout
from kernelwright.compiler.templates.gemm.payloads import Gemm


@dataclass(frozen=True)
class SmemConv(Gemm):
    """A is the input as it lies, in the layout's own axes. Each tile's share of it is copied to shared memory."""

    layout: SmemLayout


@dataclass(frozen=True)
class Winograd(Gemm):
    """B holds transformed weights."""

    block: int
    """The side of a block of outputs."""
    window: tuple[int, ...]
    """Of a pool that follows. `planes` then runs over a block's windows, and `phases` over each."""
    is_prepacked: bool

    def multiplied_columns(self, tiling: Tiling) -> int:
        return tiling.columns.extent
