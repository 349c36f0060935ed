"""An RMSNorm between two GEMMs needs no kernel of its own.

It gives `r * x * g`, where `r` belongs to a row and so can wait for the next product. The GEMM that makes x also
stores `x * g`, and sums of squares over runs of columns. The GEMMs after it add those up, and scale their own sums.

Only for bf16, in which `x * g` has the range of fp32. LayerNorm's mean and shift would cost more than its kernel.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.graph import Constant, Gather, Graph, Map, Node, Reduce, Reindex, changed, own_index
from kernelwright.compiler.ir.index import expr
from kernelwright.compiler.ir.rebuild import Rebuilder, keeps_rows, viewed
from kernelwright.compiler.ir.sizes import varies

NOTE = "norms are done by the GEMMs before and after them"
RUNS, FEW_RUNS, MOST_RUNS = (32, 64, 128, 256), 16, 32
MOST_STEPS, MOST_SCALES = 24, 3


@dataclass(eq=False)
class _Norm:
    x: Node
    squares: Reduce
    factor: Node
    """r, for each row."""
    scales: list[Node] = field(default_factory=list)

    @property
    def run(self) -> int:
        """Short runs leave more tiles to choose from, and long ones less to add up. 0 if none suits."""
        width = self.x.shape[-1]
        fitting = [each for each in RUNS if width % each == 0 and width <= MOST_RUNS * each]
        return next((each for each in fitting if width <= FEW_RUNS * each or each > 64), max(fitting, default=0))


def _plain(node: Node) -> Node:
    """Before any copies, and any casts between bf16 and fp32."""
    while isinstance(node, Map) and node.op in ("copy", "cast"):
        if not {node.dtype, node.arguments[0].dtype} <= {torch.bfloat16, torch.float32}:
            break
        node = node.arguments[0]
    return node


def _normalised(x: Node, spread: Node) -> _Norm | None:
    """If `spread` follows from the sum of each row's squares, with constants alone."""
    if not isinstance(spread, Reindex) or list(spread.index) != [*own_index(spread.shape)[:-1], expr(0)]:
        return None
    node = spread.source
    while (
        isinstance(node, Map)
        and len(others := {each for each in node.arguments if not isinstance(each, Constant)}) == 1
    ):
        (node,) = others
    match node:
        case Reduce(kind="sum", dtype=torch.float32) if node.dims == (len(x.shape) - 1,):
            square = _plain(node.source)
            if isinstance(square, Map) and square.op == "mul" and set(map(_plain, square.arguments)) == {_plain(x)}:
                return _Norm(x, node, spread.source)
    return None


def _norm_of(node: Node, depth: int = 0) -> _Norm | None:
    node = _plain(node)
    if not isinstance(node, Map) or node.op != "mul" or depth > MOST_SCALES:
        return None
    for ours, other in (node.arguments, node.arguments[::-1]):
        if norm := _normalised(ours, other):
            return norm
        if _is_scale(other) and (norm := _norm_of(ours, depth + 1)):
            norm.scales.append(other)
            return norm
    return None


def _is_scale(node: Node) -> bool:
    """Whether it is arithmetic on vectors that many rows share."""
    if isinstance(node, Map):
        return all(map(_is_scale, node.arguments))
    if not isinstance(node, Reindex):
        return isinstance(node, Constant)
    used, (*rows, column) = set().union(*(each.axes for each in node.index)), own_index(node.shape)
    return bool(used & column.axes) and any(each.axes and used.isdisjoint(each.axes) for each in rows)


def _terms(node: Node) -> list[Node]:
    """The nearest nodes from which it follows element by element."""
    found = [node]
    for each in itertools.islice(found, MOST_STEPS):
        found += each.operands if isinstance(each, Map) or keeps_rows(each) else ()
    return found


def _statistics(node: Node) -> list[Reduce]:
    """The sums of whole rows that it needs, as `x - mean` does. No epilogue has those, so it has a kernel anyway."""
    spread = (each.source for each in _terms(node) if isinstance(each, Reindex) and not keeps_rows(each))
    return [x for each in spread for x in _terms(each) if isinstance(x, Reduce) and x.extent == node.shape[-1]]


def fold_norms(graph: Graph, suits: Callable[[Matmul], bool]) -> Graph:
    """Each norm that follows a GEMM that `suits`, and that only others read."""
    matmuls = {each: None for each in graph.nodes() if isinstance(each, Matmul) and suits(each)}
    readers, after = graph.readers() if matmuls else {}, dict[Node, _Norm]()

    def consumers(node: Node) -> list[Node | None]:
        """Beyond reshapes. None stands for any other reader."""
        found: list[Node | None] = []
        for each in readers[node]:
            is_own = isinstance(each, Matmul) and each in matmuls and node not in each.operands[1:]
            found += consumers(each) if each and keeps_rows(each) else [each if is_own else None]
        return found

    def follows_gemm(node: Node) -> bool:
        return any(isinstance(x, Matmul) and x in matmuls and x.b.shape[1] == node.shape[-1] for x in _terms(node))

    for result in dict.fromkeys(viewed(each.a)[0] if keeps_rows(each.a) else each.a for each in matmuls):
        norm, width = _norm_of(result), result.shape[-1]
        if not norm or varies(width) or width <= RUNS[-1] or not norm.run or None in consumers(result):
            continue
        if follows_gemm(norm.x) and not any(follows_gemm(each.source) for each in _statistics(norm.x)):
            after |= dict.fromkeys(filter(None, consumers(result)), norm)
    return _Folder(graph, after).run() if after else graph


class _Folder(Rebuilder):
    def __init__(self, old: Graph, after: dict[Node, _Norm]) -> None:
        super().__init__(old)
        self.after, self.stored = after, dict[_Norm, tuple[Node, Node]]()
        self.lookups = {each for norm in after.values() for each in _terms(norm.x) if isinstance(each, Gather)}
        """Such as embeddings. An epilogue cannot check an index, so they are stored."""
        self.note(NOTE)

    def replace(self, old: Node, copy: Node) -> Node:
        if not (isinstance(copy, Matmul) and (norm := self.after.get(old))):
            return build.stored(copy) if old in self.lookups else copy
        if norm not in self.stored:
            self.stored[norm] = self.begun(norm)
        (scaled, partials), shape = self.stored[norm], copy.flat_shape
        total = build.reshape(changed(copy, a=build.reshape(scaled, copy.a.shape), bias=None), shape)
        total = build.mul(total, _factor(norm, partials, shape))
        total = build.add(total, copy.bias) if copy.bias else total
        return build.copy(build.reshape(total, copy.shape), copy.dtype)

    def begun(self, norm: _Norm) -> tuple[Node, Node]:
        """What the earlier GEMM stores."""
        x = self.new[norm.x]
        scaled = build.copy(reduce(build.mul, (self.new[each] for each in norm.scales), x), torch.bfloat16)
        cut = build.reshape(x, (x.numel // x.shape[-1], x.shape[-1] // norm.run, norm.run))
        partials = build.reduce("sum", build.mul(cut, cut), [2])
        self.graph.origins |= {scaled: "scaled", partials: "squares"}
        return scaled, partials


def _factor(norm: _Norm, partials: Node, shape: tuple[int, ...]) -> Node:
    """At every element of a row, so that it gets no kernel. An epilogue finds it once."""
    _, row, _, run = own_index(space := (*shape, partials.shape[1]))
    squares = build.reduce("sum", build.reindex(partials, space, [row, run, expr(0)]), [3], window=True)

    def rebuilt(node: Node) -> Node:
        if isinstance(node, Map):
            return Map(shape, node.dtype, node.op, tuple(map(rebuilt, node.arguments)))
        return build.reshape(squares, shape) if node is norm.squares else changed(node, shape=shape)

    return rebuilt(norm.factor)
