"""Keys and values that are `source[table[batch]]` are read where they lie."""

from collections.abc import Iterator

from kernelwright.compiler.codegen.base import generates
from kernelwright.compiler.ir.contractions import Attention, Read
from kernelwright.compiler.ir.folding import past_copies
from kernelwright.compiler.ir.graph import Gather, Node
from kernelwright.compiler.ir.index import Axis, dense_strides, expr, ravel, unravel
from kernelwright.compiler.ir.rebuild import viewed, widened_view
from kernelwright.compiler.ir.tiling import is_scaled
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.attention import cpp_kernel as cpp_attention
from kernelwright.compiler.templates.attention import triton_kernel as triton_attention
from kernelwright.compiler.templates.attention.payloads import Flash
from kernelwright.compiler.templates.attention.template import FlashAttention
from kernelwright.compiler.templates.base import Candidate, Expansion, proposes
from kernelwright.compiler.templates.gemm import formats
from kernelwright.compiler.templates.gemm.tiler import Tiler, read_through_view
from kernelwright.compiler.templates.grouped.kernels import CppGemmPrinter, TritonGemmPrinter, TritonGroupedGemm
from kernelwright.compiler.templates.grouped.template import Grouped


class GroupedFlash(Flash):
    roles = (*Flash.roles, "group")


class CppAttentionPrinter(CppGemmPrinter, cpp_attention.AttentionPrinter):
    LOCALS = f"{cpp_attention.AttentionPrinter.LOCALS} group"


class TritonAttentionPrinter(TritonGemmPrinter, triton_attention.AttentionPrinter):
    LOCALS = f"{triton_attention.AttentionPrinter.LOCALS} group"


@generates(GroupedFlash, "cpp")
class CppGroupedAttention(cpp_attention.CppAttention):
    printer = CppAttentionPrinter


@generates(GroupedFlash, "triton")
class TritonGroupedAttention(TritonGroupedGemm):
    printer = TritonAttentionPrinter


def _windows(node: Attention) -> tuple[Grouped, Grouped] | None:
    keys, values = Grouped.of(node.b), Grouped.of(node.values)
    if node.heads_per_key or node.sink or not (keys and values) or keys.group != values.group:
        return None
    return (keys, values) if _is_same(keys.table, values.table) else None


def _is_same(first: Node, second: Node) -> bool:
    """Two lookups may each have looked their table up."""
    (a, a_at), (b, b_at) = viewed(past_copies(first)), viewed(past_copies(second))
    if list(a_at) != list(b_at) or a.shape != b.shape:
        return False
    if a is b or not (isinstance(a, Gather) and isinstance(b, Gather)):
        return a is b
    pairs = zip((a.source, *a.index), (b.source, *b.index), strict=True)
    return all(_is_same(x, y) if isinstance(x, Node) and isinstance(y, Node) else x == y for x, y in pairs)


@proposes(Attention)
def for_attention(node: Attention, target: Target) -> Iterator[Candidate]:
    """For keys and values that each batch looks up, as tiles of queries look up their sequences."""
    if found := _windows(node):
        format = "plain" if target.is_cpu else formats.tensor_core_formats(node)[0]
        yield Candidate("grouped", GroupedAttention(format), -5, is_only=found[0].is_larger)


class GroupedAttention(FlashAttention):
    def __str__(self) -> str:
        return f"{super().__str__()}, grouped"

    def sums(self, expansion: Expansion, tiler: Tiler, node: Attention) -> Node:
        if not (found := _windows(node)):
            return super().sums(expansion, tiler, node)
        (batch, rows, length), columns, (keys, values) = node.logits.shape, node.values.shape[1], found
        nest, features = self.nest(batch, rows, 1, columns, 1, length), Axis("d", node.a.shape[2])
        key, value = (nest.batch, nest.k, expr(features)), (nest.batch, nest.column, nest.k)
        query, by_row = widened_view(node.a) if tiler.target.is_cpu else node.a, (nest.batch, nest.row, expr(0))
        stored = [read_through_view("query", query, (nest.batch, nest.row, expr(features)))]
        stored += keys.reads(tiler, "keys", "key_scale", key) + values.reads(tiler, "b", "b_scale", value)
        stored += [keys.table_read(nest.batch), *(read_through_view("hidden", x, by_row) for x in node.hidden)]
        inlined = [Read("logit", node.logits, (nest.batch, nest.row, nest.k))]
        if is_scaled(self.format):
            inlined += [Read("exact_keys", keys.source, keys.at(key)), Read("exact_b", values.source, values.at(value))]
        at = unravel(ravel([nest.batch, nest.row, nest.column], dense_strides((batch, rows, columns))), node.shape)
        total = nest.result(node.shape, at, GroupedFlash(node.softmax), stored, inlined, chained_k=features)
        expansion.graph.origins[total] = "attention"
        return total
