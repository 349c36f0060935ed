"""Matmuls whose rows are only reduced, or read at a few places, so that the whole result need never be stored.

Each tile of columns leaves partial results, and small kernels join those. A sum of exp(x - a) does not wait for `a`:
each tile uses its own maximum, and is corrected afterwards. An element that is looked up is computed afresh.

Rows that are reduced in runs, as for `topk`, get a tile for each run. They may be looked up at any number of places:
the tiles are then stored, but not read again whole.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import apply, mul, reduce, sub, where
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.graph import Gather, Graph, Map, Node, Reduce, Reindex, changed, own_index
from kernelwright.compiler.ir.index import Expr, dense_strides, expr, ravel
from kernelwright.compiler.ir.ops import REDUCTIONS
from kernelwright.compiler.ir.rebuild import Rebuilder, keeps_rows, marked
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.templates.base import AlgorithmOf, Expansion, before_expansion
from kernelwright.compiler.templates.gemm.algorithm import Tiled
from kernelwright.compiler.templates.gemm.dead_rows import dead_rows
from kernelwright.compiler.templates.gemm.payloads import Gemm
from kernelwright.compiler.templates.gemm.tiler import Tiler, padded_k

NOTE = "a matmul is reduced tile by tile, and never stored"
RUNS_NOTE = "a matmul reduces the runs of its rows in its own kernel"
RUNS = (16, 32, 64, 128)
LEAST_COLUMNS, LEAST_ROWS, MAX_STEPS = 257, 8, 32
"""Fewer columns fit in one tile."""
MAX_LOOKUPS = 4
"""For each row."""


@dataclass
class _Uses:
    """What follows from a matmul, element by element. `late` nodes need a whole row's reduction too."""

    matmul: Matmul
    early: set[Node]
    late: set[Node]
    ends: list[Node]
    run: int = 0
    """The length of the runs that are reduced, if rows are not reduced whole."""


def _rebased(node: Reduce, uses: _Uses) -> tuple[Node, Node] | None:
    """(x, a) if `node` sums exp(x - a), where only `a` comes late, and is the same all along a row."""
    match node.kind, node.source:
        case "sum", Map(op="exp", arguments=(Map(op="sub", arguments=(x, Reindex() as anchor)),)) if x in uses.early:
            along = own_index(x.shape)[-1].axes
            if anchor not in uses.early | uses.late and all(along.isdisjoint(at.axes) for at in anchor.index):
                return x, anchor
    return None


def _reduction_of_runs(node: Node, readers: set[Node | None]) -> Reduce | None:
    """If `node` cuts each row into as many runs as fit, only for them to be reduced."""
    if not isinstance(node, Reindex) or len(node.shape) < 2 or (run := node.shape[-1]) not in RUNS:
        return None
    *outer, which, within = own_index(node.shape)
    cuts = node.shape[:-1] == (*node.source.shape[:-1], node.source.shape[-1] // run)
    match list(readers):
        case [Reduce(positions=None) as end] if cuts and list(node.index) == [*outer, which * run + within]:
            return end if end.dims == (len(outer) + 1,) else None
    return None


def _is_end(node: Node, uses: _Uses) -> bool:
    inside, columns = uses.early | uses.late, uses.matmul.shape[-1]
    if uses.run:
        return isinstance(node, Gather) and node.source in uses.early and inside.isdisjoint(node.operands[1:])
    if isinstance(node, Gather) and node.source in inside and inside.isdisjoint(node.operands[1:]):
        by_row = not any(isinstance(at, Node) for at in node.index[:-1])
        return by_row and node.numel * columns <= MAX_LOOKUPS * uses.matmul.numel
    if not isinstance(node, Reduce) or node.swept or node.extent != columns or node.shape[-1] != 1:
        return False
    return node.positions not in inside and (node.source in uses.early or bool(_rebased(node, uses)))


def _uses_of(matmul: Matmul, nodes: Sequence[Node], readers: dict[Node, set[Node | None]]) -> _Uses | None:
    """None if anything else needs the result. `nodes` are those that run after it."""
    _, rows, columns = matmul.flat_shape
    if rows < LEAST_ROWS or columns < LEAST_COLUMNS or matmul.shape[-1:] != (columns,) or matmul.hidden:
        return None
    uses, waiting, after = _Uses(matmul, {matmul}, set(), []), set(readers[matmul]), set[Node]()
    for node in nodes:
        is_late = not after.isdisjoint(node.operands)
        if node in waiting:
            waiting.remove(node)
            if isinstance(node, Map) or keeps_rows(node):
                (uses.late if is_late else uses.early).add(node)
                waiting |= readers[node]
            elif _is_end(node, uses):
                uses.ends.append(node)
                is_late = True
            elif not (uses.ends or is_late) and (end := _reduction_of_runs(node, readers[node])):
                uses.ends, uses.run, is_late = [end], end.extent, True
            else:
                return None
        after |= {node} if is_late else set()
        if not waiting or None in waiting or len(uses.early) + len(uses.late) > MAX_STEPS:
            break
    return uses if not waiting and any(isinstance(each, Reduce) for each in uses.ends) else None


def _find(graph: Graph, wanted: Callable[[Matmul], bool]) -> dict[Node, _Uses]:
    nodes = graph.nodes()
    matmuls = [(at, node) for at, node in enumerate(nodes) if isinstance(node, Matmul) and wanted(node)]
    readers, found, taken = graph.readers() if matmuls else {}, {}, set[Node]()
    for at, node in reversed(matmuls):  # where two meet, the later takes the other as a plain operand
        if (uses := _uses_of(node, nodes[at + 1 :], readers)) and taken.isdisjoint(uses.early | uses.late):
            found[node] = uses
            taken |= uses.early | uses.late
    return found  # type: ignore[return-value]


@graph_pass("mark reduced", exact=True)
def mark_reduced(graph: Graph, context: Context) -> Graph:
    found = _find(graph, lambda node: True)
    return marked(graph, {node: {"reduced": True, "run": uses.run} for node, uses in found.items()})


def _column(tile: Expr, within: Expr, size: int, columns: int) -> Expr:
    """The last tile moves back to end at the edge, so that no load needs a mask."""
    return (tile * size).capped(columns - size) + within


@dataclass(frozen=True)
class WithReductionEpilogue(Tiled):
    tile: int = 0
    """The columns that are reduced together."""

    def details(self) -> list[str]:
        return ["reduction epilogue"]

    def sums(self, expansion: Expansion, tiler: Tiler, node: Matmul) -> Node:
        """`reduce_by_tiles` has given the matmul the shape (batch, tiles, rows, columns of a tile)."""
        nest = self.nest(*node.a.shape[:2], node.shape[1], self.tile, 1, padded_k(node.a.shape[2], tiler.target))
        row = (nest.batch, nest.row, nest.k)
        column = (nest.batch, _column(nest.plane, nest.column, self.tile, node.b.shape[1]), nest.k)
        stored = tiler.reads("a", "a_scale", node.a, row) + tiler.reads("b", "b_scale", node.b, column)
        stored += dead_rows(expansion, node, nest)
        at, exact = (nest.batch, nest.plane, nest.row, nest.column), tiler.exact(node.a, row, node.b, column)
        return nest.result(node.shape, at, Gemm(), stored, exact, column_dim=nest.column_dim(at))


@before_expansion
def reduce_by_tiles(graph: Graph, algorithm_of: AlgorithmOf) -> Graph:
    def tile_of(node: Matmul) -> int:
        return chosen.tile if isinstance(chosen := algorithm_of(node), WithReductionEpilogue) else 0

    found = _find(graph, lambda node: node.reduced and bool(tile_of(node)))
    return _Reducer(graph, found, tile_of).run() if found else graph


class _Reducer(Rebuilder):
    def __init__(self, old: Graph, found: dict[Node, _Uses], tile_of: Callable[[Matmul], int]) -> None:
        super().__init__(old)
        for uses in found.values():
            self.note(RUNS_NOTE if uses.run else NOTE)
        self.ends = {end: uses for uses in found.values() for end in uses.ends}
        self.sizes = {uses.matmul: tile_of(uses.matmul) for uses in found.values()}
        self.tiles: dict[Node, _Tiles] = {}

    def replace(self, old: Node, copy: Node) -> Node:
        if old not in self.ends:
            return copy
        uses = self.ends[old]
        if isinstance(copy, Gather) and isinstance(old, Gather):
            if uses.run:
                return changed(copy, source=self.tiles[uses.matmul].kept(old.source))
            return build.copy(self.looked_up(old.source, copy, uses), old.dtype)
        assert isinstance(old, Reduce)
        if uses.matmul not in self.tiles:
            self.tiles[uses.matmul] = _Tiles(uses, self, self.sizes[uses.matmul])
        tiles = self.tiles[uses.matmul]
        return build.copy(build.reshape(tiles.of_runs(old) if uses.run else tiles.reduced(old), old.shape))

    def looked_up(self, source: Node, lookup: Gather, uses: _Uses) -> Node:
        *outer, column = lookup.index
        matmul = self.new[uses.matmul]
        assert isinstance(matmul, Matmul)
        (batches, rows, columns), depth = matmul.flat_shape, matmul.a.shape[2]
        row = ravel(outer, dense_strides(source.shape[:-1]))  # type: ignore[arg-type]

        def at_column(node: Node, shape: tuple[int, ...], *index: Expr | None) -> Node:
            """None stands for the column."""
            if isinstance(column, Expr):
                return build.reindex(node, shape, [column if at is None else at for at in index])
            spread = build.reindex(column, shape, own_index(shape)[: len(column.shape)])
            return Gather(shape, node.dtype, node, tuple(spread if at is None else at for at in index))

        def leaf(node: Node) -> Node:
            if node is not uses.matmul:
                return at_column(build.reshape(self.new[node], (batches * rows, columns)), lookup.shape, row, None)
            space = (*lookup.shape, depth)
            deep = own_index(space)[-1]
            left = build.reindex(matmul.a, space, [row // rows, row % rows, deep])
            terms = mul(left, at_column(matmul.b, space, row // rows, None, deep))
            total = build.reshape(reduce("sum", terms, [len(space) - 1], window=True), lookup.shape)
            return build.add(total, at_column(matmul.bias, lookup.shape, None)) if matmul.bias else total

        return _pulled(source, uses, leaf, {})


def _pulled(node: Node, uses: _Uses, leaf: Callable[[Node], Node], done: dict[Node, Node]) -> Node:
    """The arithmetic that leads to an old node, done on what `leaf` gives for the matmul and for other operands."""
    if node not in done:
        if node is uses.matmul or node not in uses.early | uses.late:
            done[node] = leaf(node)
        elif isinstance(node, Map):
            operands = tuple(_pulled(each, uses, leaf, done) for each in node.arguments)
            done[node] = Map(operands[0].shape, node.dtype, node.op, operands)
        else:
            done[node] = _pulled(node.operands[0], uses, leaf, done)
    return done[node]


class _Tiles:
    """One matmul's reductions, in the shape (batch, tiles, rows, columns of a tile)."""

    def __init__(self, uses: _Uses, rebuilder: Rebuilder, size: int) -> None:
        self.uses, self.new, self.origins = uses, rebuilder.new, rebuilder.graph.origins
        self.flat = batch, rows, columns = uses.matmul.flat_shape
        self.shape = (batch, math.ceil(columns / size), rows, size)
        outer, tile, row, within = own_index(self.shape)
        self.at = (outer, row, _column(tile, within, size, columns))
        self.repeats = build.less(build.position(self.shape, self.at[2] - tile * size), 0) if columns % size else None
        self.done: dict[Node, Node] = {}
        self.stored: dict[Node, Node] = {}
        self.partials: dict[tuple[str, Node], Node] = {}

    def leaf(self, node: Node) -> Node:
        new = self.new[node]
        if node is not self.uses.matmul:
            return build.reindex(build.reshape(new, self.flat), self.shape, self.at)
        assert isinstance(new, Matmul)
        total = changed(new, shape=self.shape, bias=None)
        self.origins[total] = self.origins.get(new, "matmul")
        return build.add(total, build.reindex(new.bias, self.shape, self.at[2:])) if new.bias else total

    def tiled(self, node: Node) -> Node:
        return _pulled(node, self.uses, self.leaf, self.done)

    def partial(self, kind: str, terms: Node) -> Node:
        if (kind, terms) not in self.partials:
            counted = terms
            if self.repeats and kind in ("sum", "prod"):
                counted = where(self.repeats, int(kind == "prod"), terms)
            self.partials[kind, terms] = reduce(kind, counted, [3])
            self.origins[self.partials[kind, terms]] = f"tile_{kind}"
        return self.partials[kind, terms]

    def of_runs(self, node: Reduce) -> Node:
        """As (batch, rows, runs). The last tile is left out if it moved back."""
        (batch, rows, columns), size = self.flat, self.shape[3]
        each_tile = reduce(node.kind, self.tiled(node.source.operands[0]), [3])
        self.origins[each_tile] = f"tile_{node.kind}"
        outer, row, tile = own_index(shape := (batch, rows, columns // size))
        return build.reindex(each_tile, shape, [outer, tile, row, expr(0)])

    def kept(self, node: Node) -> Node:
        """An old node, as a view of its stored tiles."""
        size, (outer, row, column) = self.shape[3], own_index(self.flat)
        within = column - _column(column // size, expr(0), size, self.flat[2])
        if node not in self.stored:
            self.stored[node] = build.stored(build.copy(self.tiled(node), node.dtype))
        return build.reshape(
            build.reindex(self.stored[node], self.flat, [outer, column // size, row, within]), node.shape
        )

    def reduced(self, node: Reduce) -> Node:
        if node.source in self.uses.late and (found := _rebased(node, self.uses)):
            x, anchor = self.tiled(found[0]), build.narrow(self.tiled(found[1]), 3, 0, 1)
            peak = self.partial("max", x)
            sums = self.partial("sum", apply("exp", sub(x, where(apply("eq", apply("abs", peak), math.inf), 0, peak))))
            return reduce("sum", mul(sums, apply("exp", sub(peak, anchor))), [1])
        terms = self.tiled(node.source)
        if not node.positions:
            return reduce(node.kind, self.partial(node.kind, terms), [1])
        assert REDUCTIONS[node.kind].positional
        places = reduce(node.kind, terms, [3], self.tiled(node.positions))
        return reduce(node.kind, self.partial(node.kind.removeprefix("arg"), terms), [1], places)
