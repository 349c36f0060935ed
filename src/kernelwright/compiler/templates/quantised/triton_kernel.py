"""Prints a GEMM on 8-bit operands."""

from dataclasses import dataclass

import torch

from kernelwright.compiler.codegen.base import generates
from kernelwright.compiler.codegen.printer import infix
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.values import Load
from kernelwright.compiler.templates.gemm.payloads import Gemm
from kernelwright.compiler.templates.gemm.triton_config import Tile
from kernelwright.compiler.templates.gemm.triton_generator import TritonGemm
from kernelwright.compiler.templates.gemm.triton_kernel import GemmPrinter

LEAST_DEPTH, GROUP = 32, 128
"""Terms in one step of a tensor core; and those that share a scale, or a sum at its reduced precision."""
TYPES = {torch.float8_e4m3fn: "tl.float8e4nv", torch.float8_e5m2: "tl.float8e5"}


@dataclass(frozen=True)
class Quantised(Gemm):
    """Its scales, if it has any, change along K. Sums of int8 products are int32, given as the bits of a float32."""

    kinds: tuple[torch.dtype, ...]
    sums_fast: bool
    """The tensor cores may keep the whole sum, though Hopper's hold only 14 bits of it."""


class QuantisedPrinter(GemmPrinter):
    LOCALS = f"{GemmPrinter.LOCALS} a_codes b_codes"

    def operand(self, role: str, kind: torch.dtype, shape: list[int]) -> None:
        """Through a pointer of its own type, so that it goes straight to shared memory."""
        (load,), depth = self.dot[role], self.tiling.k
        assert isinstance(load, Load)
        axes, pointer = load.axes | {depth}, self.parameters[load.buffer]
        place = self.address(load, axes)
        place = f"{pointer}.to(tl.pointer_type({TYPES[kind]})){place.removeprefix(pointer)}" if kind in TYPES else place
        mask = self.mask(axes, load.conditions)
        text = f"tl.load({place}{f', mask={mask}, other={0.0 if kind in TYPES else 0}' if mask else ''})"
        is_whole = not axes.isdisjoint(self.blocks)
        self.line(f"{role} = {text if is_whole else f'tl.broadcast_to({text}, {shape})'}")

    def steps(self) -> None:
        payload, depth, size = self.tiling.payload_as(Quantised), self.tiling.k, self.sizes.block_k
        block_k, is_whole = self.block_size(depth, size), payload.kinds[0] == torch.int8
        if is_whole:
            self.line("total = total.to(tl.int32)")
        with self.block(f"for start in range(0, {self.extent(depth)}, {block_k}):"):
            self.define(depth, f"start + tl.arange(0, {block_k})[None, :]", size)
            self.operand("a", payload.kinds[0], [self.sizes.block_m, size])
            self.define(depth, f"start + tl.arange(0, {block_k})[:, None]", size)
            self.operand("b", payload.kinds[1], [size, self.width])
            if is_whole:
                self.line("total = tl.dot(a, b, total, out_dtype=tl.int32)")
            elif self.dot["a_scale"]:
                self.line(f"{depth.name} = start")
                scales = [self.text(self.dot[role][0]) for role in ("a_scale", "b_scale")]
                self.line(f"total = tl.fma(tl.dot(a, b), {infix(scales[0], '*', scales[1])}, total)")
            elif payload.sums_fast:
                self.line("total = tl.dot(a, b, total)")
            else:
                self.line(
                    "total = tl.fma(tl.dot(a, b), 1.0, total)  # added outside the tensor core, which would truncate"
                )
        if is_whole:
            self.line("total = total.to(tl.float32, bitcast=True)")
        self.masks.pop(depth, None)


@generates(Quantised, "triton")
class TritonQuantised(TritonGemm):
    printer = QuantisedPrinter

    def suits_tma(self, kernel: Kernel) -> bool:
        return False

    def fitted(self, kernel: Kernel, tile: Tile, spare: int = 0) -> Tile | None:
        found = super().fitted(kernel, tile, spare)
        return found if found and LEAST_DEPTH <= found.block_k <= GROUP else None

    def persistent(self, kernel: Kernel, tile: Tile) -> int:
        return 0

    def shapes(self, kernel: Kernel) -> list[Tile]:
        payload = kernel.tiling.payload_as(Quantised)
        sides = [(128, 128, 8), (64, 128, 4), (64, 64, 4), (16, 16, 2)]
        sides += [(128, 256, 8)] * (payload.kinds[0] == torch.int8 or payload.sums_fast)  # these have one set of sums
        tiles = (self.fitted(kernel, Tile(rows, columns, GROUP, warps, 4)) for rows, columns, warps in sides)
        return sorted(dict.fromkeys(filter(None, tiles)), key=lambda tile: self.cost(kernel, tile))[:3]
