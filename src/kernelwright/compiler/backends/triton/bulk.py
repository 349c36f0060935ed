"""Prints a product whose operands reach shared memory by Hopper's bulk copies (TMA), which need no addresses."""

from collections.abc import Sequence
from dataclasses import replace

from kernelwright.compiler.backends.base import Function
from kernelwright.compiler.backends.triton.products import ProductPrinter
from kernelwright.compiler.backends.triton.tiles import Tile, axes_in_memory
from kernelwright.compiler.index import Axis
from kernelwright.compiler.kernel import Kernel
from kernelwright.compiler.tiling import Role
from kernelwright.compiler.values import Buffer, Load


class BulkPrinter(ProductPrinter):
    LOCALS = f"{ProductPrinter.LOCALS} left_tiles left_low_tiles right_tiles right_low_tiles"

    def __init__(self, kernel: Kernel, tile: Tile, doubts: Buffer | None) -> None:
        super().__init__(kernel, tile, doubts)
        self.described: dict[str, tuple[Buffer, list[int], list[int], list[int]]] = {}
        """By parameter: the tensor, its shape and strides, and the shape of a tile."""

    def load_parts(self, name: str, role: Role, spanned: Sequence[Axis], shape: list[int]) -> None:
        """The hardware gives zeros past the edges."""
        batch, depth = self.tiling.batch, self.tiling.depth
        free = self.tiling.rows if role == "left" else self.tiling.columns
        wanted = [free, depth] if role == "left" else [depth, free]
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
