"""Prints a GEMM whose operands reach shared memory by TMA, which needs no addresses."""

from collections.abc import Sequence
from dataclasses import replace

from kernelwright.compiler.codegen.base import Function
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.tiling import Role
from kernelwright.compiler.ir.values import Buffer, Load
from kernelwright.compiler.templates.gemm.triton_config import Tile, axes_in_memory
from kernelwright.compiler.templates.gemm.triton_kernel import GemmPrinter


class TmaPrinter(GemmPrinter):
    LOCALS = f"{GemmPrinter.LOCALS} a_tiles a_low_tiles b_tiles b_low_tiles"

    def __init__(self, kernel: Kernel, tile: Tile, recompute: Buffer | None) -> None:
        super().__init__(kernel, tile, recompute)
        self.described: dict[str, tuple[Buffer, list[int], list[int], list[int]]] = {}
        """By parameter: the tensor, its shape and strides, and the shape of a tile."""

    def load_parts(self, name: str, role: Role, spanned: Sequence[Axis], shape: list[int]) -> None:
        """The hardware gives zeros past the edges."""
        batch, depth = self.tiling.batch, self.tiling.k
        free = self.tiling.rows if role == "a" else self.tiling.columns
        wanted = [free, depth] if role == "a" else [depth, free]
        corner = {batch: "g", depth: "start", free: self.origins.get(free, "0").removesuffix(" + ")}
        sizes = {batch: 1, **dict(zip(wanted, shape, strict=True))}
        for part_name, part in zip((name, f"{name}_low"), self.dot[role], strict=False):
            assert isinstance(part, Load)
            steps = axes_in_memory(part, batch, free, depth)
            block = [sizes[axis] for axis in steps]
            self.described[f"{part_name}_tiles"] = part.buffer, [x.extent for x in steps], [*steps.values()], block
            text = f"{part_name}_tiles.load([{', '.join(corner[axis] for axis in steps)}])"
            text += f".reshape({block[1]}, {block[2]})" if batch in steps else ""
            self.line(f"{part_name} = {text}{'.T' * ([*steps][-2:] != wanted)}  # of {self.parameters[part.buffer]}")

    def function(self, name: str, programs: int, options: str = "") -> Function:
        self.more_parameters = list(self.described)
        made = super().function(name, programs, options)
        forms = [str((made.buffers.index(buffer), *form)) for buffer, *form in self.described.values()]
        return replace(made, source=f"@_with_descriptors({', '.join(forms)})\n{made.source}") if forms else made
