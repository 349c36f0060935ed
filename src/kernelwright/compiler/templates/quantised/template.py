"""When an fp8 or int8 GEMM of ours applies, and the library's call that it is measured against."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch

from kernelwright.compiler.frontend.aten import fp8
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import QuantisedMatmul, Read
from kernelwright.compiler.ir.graph import Node
from kernelwright.compiler.ir.index import Expr
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import Algorithm, Candidate, Expansion, proposes
from kernelwright.compiler.templates.gemm.tiler import Nest, Tiler, padded_k, read_through_view, split_k_for
from kernelwright.compiler.templates.quantised.triton_kernel import GROUP, LEAST_DEPTH, Quantised
from kernelwright.compiler.templates.wgmma import template as wgmma
from kernelwright.compiler.templates.wgmma.cuda_promoted import Promoted


@proposes(QuantisedMatmul)
def in_the_library(node: QuantisedMatmul, target: Target) -> Iterator[Candidate]:
    """Always."""
    yield Candidate("library", Library(), 0)


@proposes(QuantisedMatmul)
def on_tensor_cores(node: QuantisedMatmul, target: Target) -> Iterator[Candidate]:
    """Where tensor cores take the type, with scales for the tensor, for each line or for groups of 128 terms."""
    (_, rows, depth), columns = node.a.shape, node.shape[1]
    if depth < LEAST_DEPTH or (node.scales and not target.fp8):
        return
    if not node.scales:
        yield Candidate("int8", QuantisedGemm("int8"), 80)
    elif node.is_scaled_after:
        yield Candidate("fp8", QuantisedGemm("fp8", split_k_for(1, rows, columns, padded_k(depth, target), target)), 80)
    elif _has_groups(node):
        yield Candidate("fp8", QuantisedGemm("fp8"), 80)


@proposes(QuantisedMatmul)
def warp_specialised(node: QuantisedMatmul, target: Target) -> Iterator[Candidate]:
    """For fp8 where the warp-specialised GEMM applies, unless B has a scale for each column and group."""
    if node.scales and wgmma.suits(node, target) and node.a.shape[2] % 16 == 0:
        by_blocks = not node.is_scaled_after and _has_groups(node) and node.scales[1].shape[1] != node.shape[1]
        if node.is_scaled_after or by_blocks:
            yield Candidate("wgmma", QuantisedGemm("fp8", is_warp_specialised=True), 70, replaces=("fp8",))


def _has_groups(node: QuantisedMatmul) -> bool:
    groups, rest = divmod(node.a.shape[2], GROUP)
    shapes = zip((node.scales[0].shape, node.scales[1].shape[::-1]), node.shape, strict=True)
    return not rest and all(own in ((lines, groups), (-(-lines // GROUP), groups)) for own, lines in shapes)


class Library(Algorithm):
    def __str__(self) -> str:
        return "library"

    def with_symbolic_sizes(self, node: QuantisedMatmul, target: Target) -> Self:
        return self

    def build(self, expansion: Expansion, old: QuantisedMatmul, node: QuantisedMatmul) -> Node:
        a, b = (build.reshape(each, each.shape[1:]) for each in (node.a, node.b))
        operands = a, build.permute(b, [1, 0])
        if not node.scales:
            return expansion.call("aten._int_mm.default", operands, node.shape, node)
        settings = (*node.scales, node.bias, None, node.dtype, node.sums_fast)
        return expansion.call(
            "aten._scaled_mm.default", (*map(fp8.viewed_as, operands, node.kinds), *settings), node.shape, node
        )


@dataclass(frozen=True)
class QuantisedGemm(Algorithm):
    format: str
    split_k: int = 1
    is_warp_specialised: bool = False

    def __str__(self) -> str:
        name = "warp-specialised " * self.is_warp_specialised + f"{self.format} GEMM"
        return name + f", split-K {self.split_k}" * (self.split_k > 1)

    def with_symbolic_sizes(self, node: QuantisedMatmul, target: Target) -> "QuantisedGemm | None":
        is_fixed = not self.is_warp_specialised or not varies(node.shape[1])
        return replace(self, split_k=1) if is_fixed and (not node.scales or node.is_scaled_after) else None

    def build(self, expansion: Expansion, old: QuantisedMatmul, node: QuantisedMatmul) -> Node:
        tiler, (rows, columns) = Tiler(expansion, "plain"), node.shape
        nest = Nest(1, rows, 1, columns, 1, padded_k(node.a.shape[2], tiler.target), split_k=self.split_k)
        at = (nest.row, nest.column)
        stored = []
        for role, operand, free in (("a", node.a, nest.row), ("b", node.b, nest.column)):
            usable = wgmma.for_tma(expansion, operand) if self.is_warp_specialised else tiler.matrix(operand)[0][0]
            stored.append(read_through_view(role, usable, (nest.batch, free, nest.k)))
        if node.scales and not node.is_scaled_after:
            by_lines = node.scales[0], build.permute(node.scales[1], [1, 0])
            stored += map(_of_groups, ("a_scale", "b_scale"), by_lines, node.shape, at, [nest.k] * 2)
        if self.is_warp_specialised:
            sums_fast = node.sums_fast and node.is_scaled_after
            total = nest.result(node.shape, at, Promoted(False, kinds=node.kinds, sums_fast=sums_fast), stored)
        else:
            total = nest.result(
                node.shape, at, Quantised(node.kinds, node.sums_fast), stored, column_dim=nest.column_dim(at)
            )
        if node.dtype == torch.int32:
            return build.bit_cast(total)
        total = node.scaled(total) if node.is_scaled_after else total
        return build.copy(build.add(total, node.bias) if node.bias else total, node.dtype)


def _of_groups(role: str, scale: Node, lines: int, line: Expr, k: Expr) -> Read:
    return read_through_view(role, scale, (line if scale.shape[0] == lines else line // GROUP, k // GROUP))
