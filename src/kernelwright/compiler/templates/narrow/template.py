"""When tensor cores can take an fp32 matmul's operands as they were before they were widened."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul, Read
from kernelwright.compiler.ir.folding import past_copies
from kernelwright.compiler.ir.graph import Constant, Node, Scalar
from kernelwright.compiler.ir.index import dense_strides, ravel, unravel
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.passes.operands import MAX_PARTNER
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import FOR_ANY_SIZES, Algorithm, Candidate, Expansion, proposes, with_bias
from kernelwright.compiler.templates.gemm import formats
from kernelwright.compiler.templates.gemm.algorithm import TiledMatmul
from kernelwright.compiler.templates.gemm.tiler import K_MULTIPLE, Nest, Tiler, read_through_view, split_k_for, view_of
from kernelwright.compiler.templates.grouped import template as grouped
from kernelwright.compiler.templates.grouped.rows import gathered
from kernelwright.compiler.templates.narrow.operands import Operand, before_widening, bf16_parts, group_of, is_decoded
from kernelwright.compiler.templates.narrow.triton_kernel import Narrow
from kernelwright.compiler.templates.wgmma import template as wgmma
from kernelwright.compiler.templates.wgmma.cuda_config import BLOCK_K, PROMOTED_COLUMNS
from kernelwright.compiler.templates.wgmma.cuda_promoted import Promoted

NOTE = "operands that were widened to fp32 go to the tensor cores in 16 bits, which hold them exactly"
LONG = 512
"""Terms from which the warp-specialised GEMM is the default."""


@dataclass
class _Problem:
    nest: Nest
    a: Operand
    b: Operand
    order: int
    """-1 if A and B have changed places."""
    tables: list[Read]
    partners: int
    """The rows of A that each element of B meets, on average."""

    @classmethod
    def of(cls, node: Matmul, target: Target) -> "_Problem | None":
        if node.dtype != torch.float32 or not target.mma or node.hidden or node.decodes:
            return None
        if varies(node.a.shape[2], node.b.shape[1]) or node.a.shape[2] % K_MULTIPLE:
            return None
        batch, k = node.a.shape[0], node.a.shape[2]
        if sides := grouped.grouped_sides(node):
            plain, weights, order = sides
            nest = Nest(batch, plain.shape[1], 1, weights.operand.shape[1], 1, k)
            row, column = ((nest.batch, free, nest.k) for free in (nest.row, nest.column))
            left, tables = gathered("a", plain, row) or (Read("a", plain, row), [])
            if not Operand.of(left.node, left.index, nest.axes[-1]).halves:  # its parts are made after the lookup
                left, tables = Read("a", plain, row), []
            right, tables = Read("b", weights.source, weights.at(column)), [weights.table_read(nest.batch), *tables]
        else:
            rows, columns = node.a.shape[1], node.b.shape[1]
            parts = 1 if varies(*node.shape) else split_k_for(batch, rows, columns, k, target)
            nest, order, tables = Nest(*node.a.shape[:2], 1, node.b.shape[1], 1, k, split_k=parts), 1, []
            left, right = (
                Read("a", node.a, (nest.batch, nest.row, nest.k)),
                Read("b", node.b, (nest.batch, nest.column, nest.k)),
            )
        a, b = (Operand.of(each.node, each.index, nest.axes[-1]) for each in (left, right))
        found = cls(nest, a, b, order, tables, size_hint(node.multiplications) // size_hint(right.node.numel))
        return found if found.dtype else None

    @property
    def dtype(self) -> torch.dtype | None:
        """Only bf16 has the range for the parts of an operand that is not narrow."""
        sets = [each.halves or {torch.bfloat16} for each in (self.a, self.b)]
        common = sets[0] & sets[1] if self.a.halves or self.b.halves else set()
        return next((each for each in (torch.bfloat16, torch.float16) if each in common), None)

    @property
    def is_one_product(self) -> bool:
        return bool(self.a.halves and self.b.halves)

    @property
    def has_thin_parts(self) -> bool:
        """As in a float32 adapter of a 16-bit model, where widening the other operand would cost most of the time."""
        rows, columns = (size_hint(self.nest.axes[at].extent) for at in (1, 3))
        parted, narrow = (columns, rows) if self.a.halves else (rows, columns)
        return parted <= MAX_PARTNER and 8 * parted <= narrow

    @property
    def may_overflow(self) -> bool:
        is_small = torch.float16 in self.a.halves & self.b.halves
        return not self.is_one_product or (bool(self.a.scale or self.b.scale) and not is_small)

    @property
    def suits_wgmma(self) -> bool:
        is_large = size_hint(self.nest.axes[1].extent) > MAX_PARTNER and self.nest.split_k == 1
        scales = [read_through_view("", x.scale, x.index) if x.scale else None for x in (self.a, self.b)]
        is_shared = not scales[1] or group_of(scales[1].index, self.nest.axes[3]) == PROMOTED_COLUMNS
        is_loaded = not any(isinstance(each.node, Constant | Scalar) for each in scales if each)
        is_plain = not self.tables and not self.may_overflow and min(self.a.group, self.b.group) >= BLOCK_K
        return is_large and is_plain and is_shared and is_loaded


@proposes(Matmul)
def candidates(node: Matmul, target: Target) -> Iterator[Candidate]:
    """For fp32 on tensor cores, if an operand came from 16 bits or fewer, perhaps with a scale for groups of terms."""
    if not varies(*node.a.shape[1:], node.b.shape[1]) and node.is_thin:
        return
    if found := _Problem.of(node, target):
        sides = grouped.grouped_sides(node)
        priority = -6 if sides else -1 if found.is_one_product or found.has_thin_parts else 75
        yield Candidate("narrow", NarrowMatmul(), priority, is_only=bool(sides and sides[1].is_larger))
        if found.suits_wgmma and wgmma.suits(node, target):
            yield Candidate("narrow wgmma", NarrowMatmul(True), -2 if node.a.shape[2] >= LONG else 70)


FOR_ANY_SIZES.append((Matmul, candidates))


@dataclass(frozen=True)
class NarrowMatmul(Algorithm):
    is_warp_specialised: bool = False

    def __str__(self) -> str:
        return "warp-specialised " * self.is_warp_specialised + "GEMM on 16-bit operands, summed in fp32"

    def build(self, expansion: Expansion, old: Matmul, node: Matmul) -> Node:
        if not (found := _Problem.of(node, expansion.target)):  # another matmul of the same sizes
            other = grouped.GroupedMatmul if grouped.grouped_sides(node) else TiledMatmul
            return other(formats.tensor_core_formats(node)[-1]).build(expansion, old, node)
        roles = {each.role for each in found.tables}
        for note in (NOTE, *[grouped.NOTE] * ("group" in roles), *[grouped.GATHER_NOTE] * ("line" in roles)):
            expansion.note(note)
        nest, dtype, stored, inlined = found.nest, found.dtype, list(found.tables), []
        assert dtype
        by_tma = self.is_warp_specialised and found.suits_wgmma
        for role, operand in (("a", found.a), ("b", found.b)):
            if (
                role == "b"
                and not by_tma
                and operand.halves
                and found.partners <= MAX_PARTNER
                and is_decoded(operand.values)
            ):
                inlined.append(Read(role, operand.values, operand.index))
            else:
                parts = _parts(expansion, operand, dtype, is_matrix=not found.tables and not by_tma)
                parts = [wgmma.for_tma(expansion, each) for each in parts] if by_tma else parts
                stored += (read_through_view(role, each, operand.index) for each in parts)
            if operand.scale:
                read = read_through_view(f"{role}_scale", operand.scale, operand.index)
                (inlined if isinstance(read.node, Constant | Scalar) else stored).append(read)
        inlined += grouped.unwanted(expansion, old, nest) if found.tables else ()
        flat = (nest.batch, *(nest.row, nest.column)[:: found.order])
        at = unravel(ravel(flat, dense_strides(node.flat_shape)), node.shape)
        payload = Narrow(dtype, min(found.a.group, found.b.group), found.may_overflow)
        if by_tma:
            b = next(each for each in stored if each.role == "b")
            along_k = ravel(b.index, expansion.graph.strides(b.node)).stride(nest.axes[-1])
            return with_bias(nest.result(node.shape, at, Promoted(along_k != 1, kinds=(dtype, dtype)), stored), node)
        return with_bias(nest.result(node.shape, at, payload, stored, inlined, column_dim=nest.column_dim(at)), node)


def _parts(expansion: Expansion, operand: Operand, dtype: torch.dtype, is_matrix: bool) -> list[Node]:
    """Each has the shape of the operand's values."""
    values = past_copies(operand.values)
    if (narrow := before_widening(values)) and narrow.dtype == dtype:
        parts = [narrow]
    else:
        source, index = (
            viewed(values) if size_hint(viewed(values)[0].numel) <= size_hint(values.numel) else (values, ())
        )
        if (key := (view_of(source), dtype, "narrow")) not in expansion.shared:
            expansion.shared[key] = [build.copy(source, dtype)] if operand.halves else bf16_parts(source)
        parts = [
            each if source is values else build.reindex(each, values.shape, index) for each in expansion.shared[key]
        ]
    return [Tiler(expansion, "plain").matrix(each)[0][0] for each in parts] if is_matrix else parts
