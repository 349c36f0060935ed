"""Reductions that share their terms but differ a little in size, as counts of n-grams do, padded to one size.

They can then share a kernel, and so compute those terms once.
"""

from collections import defaultdict

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.graph import Constant, Graph, Map, Node, Position, Reduce, Reindex, Shape, own_index
from kernelwright.compiler.ir.ops import REDUCTIONS
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.passes.base import Context, graph_pass

LEAST_TERMS, LEAST_SHARE, GROWTH = 1 << 14, 0.9, 8


@graph_pass("padded sums", measured=True, fixed_sizes=True)
def pad_reductions(graph: Graph, context: Context) -> Graph:
    folds = [x for x in graph.nodes() if isinstance(x, Reduce) and not (x.window or x.positions or x.swept)]
    folds = [x for x in folds if not varies(*x.source.shape) and x.source.numel >= LEAST_TERMS]
    alike: dict[object, set[Shape]] = defaultdict(set)
    for each in folds:
        alike[each.dims, len(each.shape)].add(each.source.shape)
    sharers: dict[Node, list[Reduce]] = defaultdict(list)
    for each in (x for x in folds if len(alike[x.dims, len(x.shape)]) > 1):
        for term in _terms(each.source):
            sharers[term].append(each)
    shapes: dict[Node, Shape] = {}
    pairs = [(max(group, key=lambda each: each.source.numel), group) for group in sharers.values()]
    for largest, group in sorted(pairs, key=lambda pair: (pair[0].source.numel, pair[0].serial)):
        shapes |= {each: largest.source.shape for each in group if _is_just_below(each, largest)}
    return _Padder(graph, shapes).run() if shapes else graph


def _terms(source: Node) -> set[Node]:
    """The arithmetic of about its size that it is made of, if that starts from far smaller tensors."""
    seen, stack = set[Node](), [source]
    while stack:
        if (node := stack.pop()) not in seen and GROWTH * node.numel >= source.numel:
            if not isinstance(node, Map | Reindex | Constant | Position):
                return set()
            seen.add(node)
            stack += node.operands
    return {each for each in seen if isinstance(each, Map) and each.op not in ("cast", "copy", "stored")}


def _is_just_below(fold: Reduce, largest: Reduce) -> bool:
    ours, theirs = fold.source.shape, largest.source.shape
    if fold.dims != largest.dims or len(ours) != len(theirs) or any(map(int.__gt__, ours, theirs)):
        return False
    return LEAST_SHARE * largest.source.numel <= fold.source.numel < largest.source.numel


class _Padder(Rebuilder):
    def __init__(self, old: Graph, shapes: dict[Node, Shape]) -> None:
        super().__init__(old)
        self.shapes = shapes
        self.note("reductions that share their terms are padded to one size")

    def replace(self, old: Node, copy: Node) -> Node:
        """Beyond its shape a node is arbitrary, but safe to compute."""
        if not isinstance(copy, Reduce) or not (shape := self.shapes.get(old)):
            return copy
        index = own_index(shape)
        terms = build.widen(Reindex(shape, copy.source.dtype, build.copy(copy.source), tuple(index)))
        for dim in (each for each in copy.dims if shape[each] > copy.source.shape[each]):
            is_real = build.less(build.position(shape, index[dim]), copy.source.shape[dim])
            terms = build.where(is_real, terms, REDUCTIONS[copy.kind].identity(terms.dtype))
        return build.copy(build.reindex(build.reduce(copy.kind, terms, copy.dims), copy.shape, own_index(copy.shape)))
