"""Prints attention that walks a list of the blocks of keys that some query of the tile may see."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from kernelwright.compiler.codegen.base import generates
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.templates.attention.block_sparse import ON_GPU
from kernelwright.compiler.templates.attention.payloads import BlockSparse
from kernelwright.compiler.templates.attention.triton_kernel import AttentionPrinter
from kernelwright.compiler.templates.gemm.triton_config import Tile
from kernelwright.compiler.templates.gemm.triton_generator import TritonGemm


class BlockSparsePrinter(AttentionPrinter):
    LOCALS = f"{AttentionPrinter.LOCALS} group slot step"

    @contextlib.contextmanager
    def each_step(self, size: int) -> Iterator[None]:
        tiling, steps = self.tiling, ON_GPU.keys // size
        slots = ON_GPU.axes(tiling.rows.extent, tiling.k.extent)[1].extent
        self.line(f"group = {self.origins.get(tiling.rows, '0').removesuffix(' + ')} // {ON_GPU.rows}")
        with self.scope():
            count = f"{slots} - {self.text(self.dot['skipped'][0])}"
            count = f"({count}) * {steps}" if steps > 1 else count
        with self.block(f"for {'step' if steps > 1 else 'slot'} in range(0, {count}):"):
            if steps > 1:
                self.line(f"slot = step // {steps}")
            start = f"(slot + {self.text(self.dot['gap'][0])}) * {ON_GPU.keys}"
            self.line(f"start = {start}" + f" + step % {steps} * {size}" * (steps > 1))
            yield

    def define(self, axis: Axis, text: str, block: int) -> None:
        """The last block may end some steps past the last key."""
        super().define(axis, text, ON_GPU.keys if axis == self.tiling.k else block)


@generates(BlockSparse, "triton")
class TritonBlockSparse(TritonGemm):
    printer = BlockSparsePrinter

    def fitted(self, kernel: Kernel, tile: Tile, spare: int = 0) -> Tile | None:
        """A tile lies within one block of the tables."""
        inside = replace(tile, block_m=min(tile.block_m, ON_GPU.rows), block_k=min(tile.block_k, ON_GPU.keys))
        return super().fitted(kernel, inside, spare)
