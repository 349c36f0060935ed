"""Prints a GEMM whose partial sums leave the tensor cores at each step, to be scaled and added in fp32."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from kernelwright.compiler.codegen.base import generates
from kernelwright.compiler.codegen.printer import atomic
from kernelwright.compiler.codegen.triton.printer import type_name
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.tiling import Role
from kernelwright.compiler.ir.values import Load, Value
from kernelwright.compiler.templates.gemm.triton_config import Tile
from kernelwright.compiler.templates.grouped.kernels import TritonGemmPrinter, TritonGroupedGemm
from kernelwright.compiler.templates.grouped.payloads import GroupedGemm

SUFFIXES = ("", "_middle", "_low")


@dataclass(frozen=True)
class Narrow(GroupedGemm):
    """An operand is one part or three, which add up to it. B may be computed. Scales may change along K."""

    dtype: torch.dtype
    group: int
    """Terms that share their scales."""
    may_overflow: bool
    """A sum may fail to be finite where eager's is, or be NaN because a part that is 0 met an infinity."""

    @property
    def is_repaired(self) -> bool:
        return self.may_overflow


class NarrowPrinter(TritonGemmPrinter):
    LOCALS = f"{TritonGemmPrinter.LOCALS} a_middle b_middle"

    def load_parts(self, name: str, role: Role, spanned: Sequence[Axis], shape: list[int]) -> None:
        dtype = self.tiling.payload_as(Narrow).dtype
        for suffix, part in zip(SUFFIXES, self.dot[role], strict=False):
            if isinstance(part, Load) and part.buffer.dtype == dtype:
                self.line(f"{name}{suffix} = {self.loaded(part, spanned, shape)}")
                continue
            with self.scope():
                text, mask = self.text(part), self.mask(spanned)
            text = f"tl.broadcast_to({f'tl.where({mask}, {text}, 0)' if mask else text}, {shape})"
            self.line(f"{name}{suffix} = {text}.to({type_name(dtype)})")

    def steps(self) -> None:
        depth, size = self.tiling.k, self.sizes.block_k
        block_k = self.block_size(depth, size)
        with self.block(f"for start in range({self.visible(size)}, {block_k}):"):
            self.define(depth, f"start + tl.arange(0, {block_k})[None, :]", size)
            self.load_parts("a", "a", [self.tiling.rows, depth], [self.sizes.block_m, size])
            self.define(depth, f"start + tl.arange(0, {block_k})[:, None]", size)
            self.load_parts("b", "b", [depth, *self.across], [size, self.width])
            self.masks.pop(depth, None)
            pairs = [f"a{a}, b{b}" for a in self.suffixes("a") for b in self.suffixes("b")]
            for at, pair in enumerate(reversed(pairs)):
                self.line(f"part = tl.dot({pair}{', part' * bool(at)})")
            if self.dot["a_scale"] or self.dot["b_scale"]:
                self.line(f"{depth.name} = start")
            with self.scope():
                spreads = (("a_scale", ":, None"), ("b_scale", "None, :"))
                scales = [
                    self.scale(x, to) if isinstance(x, Load) else self.text(x)
                    for role, to in spreads
                    for x in self.dot[role]
                ]
                added = f"tl.fma(part, {' * '.join(map(atomic, scales)) or '1.0'}, total)"
                self.line(f"total = {added}  # added outside the tensor core, which would truncate")

    def suffixes(self, role: Role) -> Sequence[str]:
        return SUFFIXES[: len(self.dot[role])]

    def exact_steps(self) -> None:
        def whole(role: Role) -> str:
            parts: list[Value] = self.dot[role]
            scales = "".join(f" * ({self.text(each)})" for each in self.dot[f"{role}_scale"])
            return f"(({' + '.join(f'({self.text(each)})' for each in parts)}){scales})"

        with self.block(f"for k in range({self.tiling.k.extent}):"):
            self.line(f"total += {whole('a')} * {whole('b')}")


@generates(Narrow, "triton")
class TritonNarrow(TritonGroupedGemm):
    printer = NarrowPrinter

    def fitted(self, kernel: Kernel, tile: Tile, spare: int = 0) -> Tile | None:
        tile = replace(tile, block_k=min(tile.block_k, kernel.tiling.payload_as(Narrow).group))
        found = super().fitted(kernel, tile, spare)
        return found if found and found.block_m * found.block_n <= 64 * 32 * found.warps else None  # two sets of sums

    def shapes(self, kernel: Kernel) -> list[Tile]:
        assert kernel.dot
        depth = 128 if len(kernel.dot["a"]) == len(kernel.dot["b"]) and kernel.tiling.k.extent > 256 else 64
        sides = [(128, 128, 8), (64, 128, 4), (128, 64, 4), (64, 64, 4), (32, 64, 4), (16, 16, 2)]
        tiles = (self.fitted(kernel, Tile(rows, columns, depth, warps, 3)) for rows, columns, warps in sides)
        return sorted(dict.fromkeys(filter(None, tiles)), key=lambda tile: self.cost(kernel, tile))[:3]
