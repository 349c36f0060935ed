"""x W' + s (x A') B' is one sum over a longer K: [x, x A'] by [W, s B]. So are the gradients that meet in x."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Contraction, Matmul
from kernelwright.compiler.ir.folding import number_in, operands_of, past_copies
from kernelwright.compiler.ir.graph import Graph, Map, Node, Piece, Reindex
from kernelwright.compiler.ir.rebuild import Rebuilder, is_reshape
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.narrow.operands import bf16_parts
from kernelwright.compiler.templates.wgmma.template import suits

NOTE = "thin products are folded into the matmul that they are added to"
MOST_RANK, LEAST_ROWS, MOST_WIDE = 128, 256, 3


@dataclass(frozen=True, eq=False, repr=False)
class MatmulSum(Contraction):
    """Of matmuls with one shape. A and B are those of the longest, and `more` has the others' in turn."""

    more: tuple[Node, ...] = ()

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.a, self.b, *self.more)

    @property
    def pairs(self) -> list[tuple[Node, Node]]:
        return list(zip(self.operands[::2], self.operands[1::2], strict=True))

    @property
    def multiplications(self) -> int:
        return self.numel * sum(a.shape[2] for a, _ in self.pairs)

    @property
    def signature(self) -> str:
        return f"{super().signature}, plus {' and '.join(str(a.shape[2]) for a in self.more[::2])} terms"


class _Term(NamedTuple):
    node: Node
    scale: float


def _joined(parts: list[Node], dim: int, multiple: int = 1) -> Node:
    """Side by side, and then zeros up to a multiple."""
    pieces, length = [], 0
    for each in parts:
        pieces.append(Piece(each, tuple(length * (at == dim) for at in range(3))))
        length += each.shape[dim]
    shape = [length + -length % multiple if at == dim else size for at, size in enumerate(parts[0].shape)]
    return build.assemble(shape, pieces, build.full(shape, 0, parts[0].dtype))


@graph_pass("low_rank", measured=True)
def fold_thin_products(graph: Graph, context: Context) -> Graph:
    matmuls = [node for node in graph.nodes() if isinstance(node, Matmul)]
    is_worthwhile = any(map(_is_thin, matmuls)) and any(_is_wide(each, context.target) for each in matmuls)
    return _Folding(graph, context.target).run() if is_worthwhile and not context.generates else graph


def _is_plain(node: Node) -> bool:
    if not isinstance(node, Matmul) or node.hidden or node.a.shape[0] != 1 or varies(*node.b.shape):
        return False
    return size_hint(node.a.shape[1]) >= LEAST_ROWS


def _is_thin(node: Node) -> bool:
    return isinstance(node, Matmul) and _is_plain(node) and node.a.shape[2] <= min(MOST_RANK, node.b.shape[1] // 4)


def _is_wide(node: Node, target: Target) -> bool:
    is_half = isinstance(node, Matmul) and node.dtype in (torch.bfloat16, torch.float16)
    return is_half and _is_plain(node) and not _is_thin(node) and suits(node, target)  # type: ignore[arg-type]


def _past_round_trip(node: Node) -> Node:
    """A gradient that was widened for a float32 adapter, and rounded again, is still the same tensor."""
    widened = (past_copies(each) for each in operands_of(node, "cast")[1] if each.dtype == torch.float32)
    return next((x for each in widened for x in operands_of(each, "cast")[1] if x.dtype == node.dtype), node)


class _Folding(Rebuilder):
    def __init__(self, old: Graph, target: Target) -> None:
        super().__init__(old)
        self.target, self.readers = target, old.readers()
        self.sums: dict[Node, tuple[list[Matmul], list[_Term], list[_Term]]] = {}
        inner: set[Node] = set()
        for node in reversed(old.nodes()):
            if isinstance(node, Map) and node.op == "add" and node.dtype == torch.float32 and node not in inner:
                passed: set[Node] = set()
                if found := self.grouped([term for x in node.arguments for term in self.terms(x, 1, passed)], passed):
                    self.sums[node] = found
                    inner |= passed

    def terms(self, node: Node, scale: float, passed: set[Node]) -> list[_Term]:
        """Through what nothing else reads, as far as that leads to a matmul. `passed` gets the nodes on the way."""
        inner: list[tuple[Node, float]] = []
        match node:
            case _ if len(self.readers[node]) > 1 or not node.dtype.is_floating_point:
                return [_Term(node, scale)]
            case Matmul():
                passed.add(node)
            case Reindex() if is_reshape(node):
                inner = [(node.source, scale)]
            case Map(op="copy" | "cast" | "add") if all(x.dtype.itemsize <= 4 for x in node.arguments):
                inner = [(each, scale) for each in node.arguments if each.dtype.is_floating_point]
                inner *= len(set(inner)) == len(node.arguments)
            case Map(op="mul", arguments=(x, y)):
                inner = [(a, scale * by) for a, b in ((x, y), (y, x)) if (by := number_in(b)) is not None][:1]
        found = [term for each in inner for term in self.terms(*each, passed)]
        if not any(isinstance(term.node, Matmul) and term.node in passed for term in found):
            return [_Term(node, scale)]
        passed.add(node)
        return found

    def grouped(self, terms: list[_Term], passed: set[Node]) -> tuple[list[Matmul], list[_Term], list[_Term]] | None:
        """The wide matmuls, the thin ones and the rest, if there are some of both."""
        own = [(x.node, x) for x in terms if isinstance(x.node, Matmul) and x.node in passed]
        wide = [node for node, term in own if term.scale == 1 and _is_wide(node, self.target)]
        wide.sort(key=lambda node: -node.a.shape[2])
        wide = [x for x in wide if (x.dtype, x.flat_shape) == (wide[0].dtype, wide[0].flat_shape)][:MOST_WIDE]
        if not wide or any(each.dtype not in (wide[0].dtype, torch.float32) for each in passed):
            return None
        is_bf16 = wide[0].dtype == torch.bfloat16  # which has the range for a scale, and for float32's parts
        thin = [
            term
            for node, term in own
            if _is_thin(node) and node.flat_shape == wide[0].flat_shape
            if is_bf16 or (node.dtype == torch.float16 and abs(term.scale) == 1)
        ]
        return (wide, thin, [x for x in terms if x.node not in wide and x not in thin]) if thin else None

    def replace(self, old: Node, copy: Node) -> Node:
        if old not in self.sums:
            return copy
        self.note(NOTE)
        wide, thin, rest = self.sums[old]
        products: list[Matmul] = [self.new[x] for x in (*wide, *(term.node for term in thin))]  # type: ignore[misc]
        lefts, rights, scales = list[Node](), list[Node](), [1.0] * len(wide) + [term.scale for term in thin]
        for product, scale in list(zip(products, scales, strict=True))[len(wide) :]:
            a, b = product.a, product.b if scale == 1 else build.mul(product.b, scale)
            if product.dtype == torch.float32:  # to about 16 bits, of a sum that is rounded to 8
                (a, a_low, _), (b, b_low, _) = bf16_parts(a), bf16_parts(b)
                lefts, rights = [*lefts, a, a_low], [*rights, b_low, b]
            lefts, rights = [*lefts, a], [*rights, build.cast(b, wide[0].dtype)]
        a, b, *more = (x for each in products[: len(wide)] for x in (_past_round_trip(each.a), each.b))
        total: Node = MatmulSum(old.shape, a.dtype, a, b, None, (*more, _joined(lefts, 2, 8), _joined(rights, 2, 8)))
        biases = [(build.expand(x.bias, x.flat_shape), by) for x, by in zip(products, scales, strict=True) if x.bias]
        for each, scale in (*biases, *((self.new[x.node], x.scale) for x in rest)):
            each = build.reshape(each, old.shape)
            total = build.add(total, each if scale == 1 else build.mul(each, scale))
        return build.widen(total)
