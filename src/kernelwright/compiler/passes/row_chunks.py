"""In training, a matmul onto a vocabulary is done in chunks of rows, so that only one chunk of logits exists at a time.

All that reads the logits goes with it: arithmetic, reductions and lookups along a row, and the gradients' matmuls.
What is left for each row is concatenated, and what is summed over the rows is accumulated.
"""

from dataclasses import dataclass, field, replace

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul, gives_logits
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.folding import operands_of, past_copies
from kernelwright.compiler.ir.graph import (
    Call,
    Gather,
    Graph,
    Map,
    Node,
    Piece,
    Reduce,
    Reindex,
    dim_axes,
    own_index,
    reachable,
)
from kernelwright.compiler.ir.index import Expr, dense_strides, ravel, unravel
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.ir.sizes import divides, size_hint
from kernelwright.compiler.passes.base import Context, graph_pass

NOTE = "logits are computed in chunks of rows, and never stored whole"
MOST_CHUNKS = 8
LEAST_ROWS = 1024
"""With fewer in a chunk, the weight's gradient takes longer to read and write than to compute."""


class _MixesRows(Exception):
    """Something needs all the logits at once, or they are none."""


@graph_pass("row_chunks")
def chunk_logits(graph: Graph, context: Context) -> Graph:
    heads = [node for node in graph.nodes() if context.trains and _is_head(node)]
    while heads:
        try:
            rebuilder = _Chunking(graph, heads.pop(), context.target.is_cpu).rebuilder()
        except _MixesRows:
            continue
        graph, heads = rebuilder.run(), [rebuilder.new[each] for each in heads]
    return graph


def _is_head(node: Node) -> bool:
    if not isinstance(node, Matmul) or node.hidden or node.a.shape[0] != 1:
        return False
    return gives_logits(*map(size_hint, (node.a.shape[1], node.b.shape[1], node.a.shape[2])))


def _is_softmax(node: Node) -> bool:
    """Its exponential, that is. A low-rank adapter's product has the shape of a head, but none of these."""
    return any(operands_of(past_copies(each), "sub")[0] for each in operands_of(node, "exp")[1])


class _Chunking:
    """A node that has `width` elements for each row of the head is taken as a matrix, whatever its shape."""

    def __init__(self, graph: Graph, head: Node, is_cpu: bool) -> None:
        assert isinstance(head, Matmul)
        self.graph, self.head, self.is_cpu, self.rows = graph, head, is_cpu, head.a.shape[1]
        self.count = min(max(size_hint(self.rows) // LEAST_ROWS, 2), MOST_CHUNKS)
        self.length = (self.rows + self.count - 1) // self.count
        self.following, self.logits, last = set[Node]([head]), set[Node]([head]), set[Node]()
        for node in graph.nodes():
            if not self.following.isdisjoint(node.operands):
                self.following.add(node)
            if not self.logits.isdisjoint(node.operands):
                (self.logits if isinstance(node, Map | Reindex) else last).add(node)
        self.inside = self.following.intersection(reachable(last))
        readers = graph.readers()
        self.ends = sorted((x for x in self.inside if readers[x] - self.inside), key=lambda node: node.serial)
        if not any(map(_is_softmax, self.logits)) or any(None in readers[each] for each in self.logits):
            raise _MixesRows
        self.origins = dict(graph.origins)
        self.start, self.made, self.operands = 0, dict[Node, Node](), dict[Node, Node]()

    def rebuilder(self) -> Rebuilder:
        parts: dict[Node, list[Node]] = {end: [] for end in self.ends}
        for at in range(self.count):
            self.start, self.made, self.operands = at * self.length, {}, {}
            for end, earlier in parts.items():
                earlier.append(self.summed(end, earlier) or build.stored(self.chunk(end)))
                self.label(earlier[-1], end)
        wholes = {end: self.label(self.whole(end, each), end) for end, each in parts.items()}
        nodes, limit = self.graph.nodes(), self.ends[-1].serial
        early = [node for node in nodes if node.serial < limit and node not in self.following]
        late = [node for node in nodes if node.serial > limit or node in self.following]
        if any(isinstance(x, Call) and x.serial < limit and "assert" not in x.function for x in late):
            raise _MixesRows  # it would draw its random numbers out of turn
        order = [*early, *reachable(wholes.values(), set(early)), *late]
        return _Substitution(_Ordered(**vars(replace(self.graph, origins=self.origins)), order=order), wholes)

    def label(self, new: Node, old: Node) -> Node:
        if old in self.origins:
            self.origins.setdefault(new, self.origins[old])
        return new

    def width(self, node: Node) -> int:
        if not divides(self.rows, node.numel):
            raise _MixesRows
        return node.numel // self.rows

    def in_row(self, node: Node, source: Node, index: tuple[Expr, ...]) -> Expr:
        """Which column of `source` each column of `node` reads, if every row reads its own."""
        row, column = own_index((self.rows, width := self.width(node)))
        here = dict(zip(dim_axes(node.shape), unravel(row * width + column, node.shape), strict=True))
        at = ravel([each.substitute(here) for each in index], dense_strides(source.shape)) - row * self.width(source)
        if at.axes & row.axes or not (at.low >= 0 and at.high < self.width(source)):
            raise _MixesRows
        return at

    def chunk(self, node: Node, maps: dict[Node, Node] | None = None) -> Node:
        """This chunk's rows. Arithmetic is repeated for each reduction that reads it, so that none of it is stored."""
        is_repeated = maps is not None and isinstance(node, Map | Reindex)
        known = maps if maps is not None and is_repeated else self.made
        if node not in known:
            known[node] = self.label(self.computed(node, known if is_repeated else {}), node)
        return known[node]

    def computed(self, node: Node, maps: dict[Node, Node]) -> Node:
        shape = (self.length, self.width(node))
        if isinstance(node, Map) and (node in self.inside or node.numel == self.head.numel):
            return Map(shape, node.dtype, node.op, tuple(self.chunk(each, maps) for each in node.arguments))
        row, column = own_index(shape)
        if node not in self.inside:  # rows past the end repeat the last
            at = (row + self.start).capped(self.rows - 1) * shape[1] + column
            return build.reindex(node, shape, unravel(at, node.shape))
        match node:
            case Reindex():
                at = self.in_row(node, node.source, node.index)
                return build.reindex(self.chunk(node.source, maps), shape, [row, at])
            case Reduce() if shape[1] == 1 and node.dims == (len(node.shape) - 1,):
                positions = node.positions and self.chunk(node.positions, {})
                return build.reduce(node.kind, self.chunk(node.source, {}), [1], positions)
            case Gather(index=(*leading, Node() as place)) if node.source.shape[-1] == self.width(node.source):
                if all(isinstance(each, Expr) for each in leading):
                    self.in_row(node, node.source, (*leading, Expr((), 0)))  # type: ignore[arg-type]
                    return Gather(shape, node.dtype, self.chunk(node.source, {}), (row, self.chunk(place, {})))
            case Matmul(hidden=()) if node.a.shape[:2] == (1, self.rows):
                if self.inside.isdisjoint(node.operands[1:]):
                    return Matmul(shape, node.dtype, _batch_of(self.operand(node.a)), node.b, node.bias)
        raise _MixesRows

    def operand(self, node: Node) -> Node:
        """What matmuls read is made once, and is zero in rows past the end."""
        if isinstance(node, Reindex) and node.source in self.inside:
            at = self.in_row(node, node.source, node.index)
            shape = (self.length, self.width(node))
            return build.reindex(self.operand(node.source), shape, [own_index(shape)[0], at])
        if node not in self.inside:
            return self.chunk(node)
        if node not in self.operands:
            found = self.chunk(node, {})
            if self.count * self.length != self.rows:
                is_real = build.less(build.position(found.shape, own_index(found.shape)[0] + self.start), self.rows)
                found = build.copy(build.where(is_real, found, 0), found.dtype)
            self.operands[node] = self.label(found, node)
        return self.operands[node]

    def is_summed(self, node: Node) -> bool:
        if isinstance(node, Reduce):
            columns = node.source.shape[-1]
            return node.kind == "sum" and (node.shape[-1], node.numel, node.extent) == (columns, columns, self.rows)
        if not isinstance(node, Matmul) or node.bias or node.hidden:
            return False
        return node.a.shape[::2] == (1, self.rows) and node.a.shape[1] != self.rows

    def summed(self, node: Node, earlier: list[Node]) -> Node | None:
        """The sum over all rows so far, if `node` is such a sum."""
        if not self.is_summed(node):
            return None
        if isinstance(node, Matmul):
            a, b = (build.permute(self.operand(build.permute(x, [0, 2, 1])), [1, 0]) for x in (node.a, node.b))
            shape = node.flat_shape[1:]
            if earlier and node.dtype in HALVES and not self.is_cpu:
                operands = (earlier[-1], a, build.permute(b, [1, 0]))
                return Rebuilder.call("aten.addmm_.default", operands, shape, node)
            term: Node = self.label(Matmul(shape, node.dtype, _batch_of(a), _batch_of(b), None), node)
        else:
            term = build.reduce("sum", self.operand(node.operands[0]), [0])
        return build.stored(build.add(earlier[-1], term)) if earlier else term

    def whole(self, node: Node, parts: list[Node]) -> Node:
        if self.is_summed(node):
            return build.reshape(build.cast(parts[-1], node.dtype), node.shape)
        pieces = [Piece(each, (at * self.length, 0)) for at, each in enumerate(parts)]
        joined = build.assemble((self.count * self.length, self.width(node)), pieces)
        return build.copy(build.reshape(build.narrow(joined, 0, 0, self.rows), node.shape))


def _batch_of(matrix: Node) -> Node:
    return build.reshape(matrix, (1, *matrix.shape))


@dataclass
class _Ordered(Graph):
    order: list[Node] = field(default_factory=list)

    def nodes(self) -> list[Node]:
        return self.order


class _Substitution(Rebuilder):
    def __init__(self, old: Graph, wholes: dict[Node, Node]) -> None:
        super().__init__(old)
        self.wholes = wholes
        self.note(NOTE)

    def replace(self, old: Node, copy: Node) -> Node:
        return self.new[self.wholes[old]] if old in self.wholes else copy
