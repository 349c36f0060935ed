"""`_grouped_mm` on rows that are sorted by group, as a batch of tiles that each look up one group's matrix.

The GEMM then gathers its rows as it loads them, and what lies between two such products stays in tiles.
"""

from collections.abc import Sequence
from typing import Any

import torch

from kernelwright.compiler.frontend.aten.gathers import gather_at
from kernelwright.compiler.frontend.aten.registry import Unsupported
from kernelwright.compiler.frontend.capture.ragged.dims import tile_rows
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, apply, cast, less, mul, reshape, sub, where
from kernelwright.compiler.ir.contractions import THIN, Matmul
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Gather, Graph, Map, Node, Reduce, Reindex, changed, dim_axes, own_index
from kernelwright.compiler.ir.index import Expr
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.passes.formulas import Formulas, Site

NOTE = "runs on tiles of one group each"
ALIGNMENT = 16
"""In elements of K for tensor cores, and in bytes of a row for the result's strides."""


@graph_pass("grouped_mm", measured=True, needs=lambda target: target.tiled_dtypes)
def tile_grouped_matmuls(graph: Graph, context: Context) -> Graph:
    layouts: dict[tuple[Node, int], Tiles] = {}

    def product(site: Site, a: Node, b: Node, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Node:
        if (len(a.shape), len(b.shape)) != (2, 3) or not offs or bias or not a.dtype == b.dtype == site.dtype:
            raise Unsupported("its rows are not in groups")
        if a.dtype not in (torch.float32, *HALVES) or varies(*b.shape) or min(b.shape[1:]) <= THIN:
            raise Unsupported("no grouped GEMM takes it")
        if b.shape[2] * b.dtype.itemsize % ALIGNMENT or (b.shape[1] % ALIGNMENT and not site.target.is_cpu):
            raise Unsupported("its rows are not aligned")
        if (key := (build.uncopied(offs), a.shape[0])) not in layouts:
            layouts[key] = Tiles(site, *key)
        return layouts[key].product(a, b)

    formulas = Formulas(dict.fromkeys(["_grouped_mm", "grouped_mm_fallback"], product))
    return graph if context.generates else formulas.written_out(graph, context.target, NOTE)


def _count(size: int) -> Node:
    return cast(build.arange(size), torch.int32)


def _sum_of_earlier(values: Node, ends: Node, places: Node) -> Node:
    """For each place, the sum of the values of the groups that end at or before it."""
    is_over = apply("le", ends, reshape(places, (places.numel, 1)))
    return reshape(build.reduce("sum", where(is_over, values, 0), [1]), places.shape)


class Tiles:
    """Each group is padded to whole tiles. A row of padding repeats some other row, and nothing reads its product."""

    def __init__(self, site: Site, offsets: Node, rows: int) -> None:
        (groups,), self.rows = offsets.shape, rows
        height = tile_rows(size_hint(rows), groups, site.target.is_cpu)
        self.shape = ((rows + (groups + 1) * (height - 1)) // height, height)
        ends = cast(apply("minimum", offsets, build.full((), rows, offsets.dtype)), torch.int32)
        counts = sub(ends, build.pad(ends, [1], [-1], 0))
        site.require(apply("le", 0, counts), "grouped_mm: the offsets must not be negative, or fall")
        needed = apply("quotient", add(build.clamp(counts, 0, None), height - 1), height)
        padding = build.stored(sub(mul(needed, height), counts))
        last, tiles = build.running_count(needed, 0), _count(self.shape[0])
        passed = _sum_of_earlier(build.full((groups,), 1, torch.int32), last, tiles)
        self.group, self.is_used = apply("minimum", passed, groups - 1), less(passed, groups)
        first = reshape(sub(mul(tiles, height), _sum_of_earlier(padding, last, tiles)), (self.shape[0], 1))
        self.row = _below(add(first, _count(height)), rows)
        """What each slot of a tile holds."""
        slot = _below(add(_count(rows), _sum_of_earlier(padding, ends, _count(rows))), self.shape[0] * height)
        self.slot = build.stored(slot)
        """Where each row lies among all slots."""
        self.tiled: dict[Node, Node] = {}
        self.follows: dict[Node, bool] = {}

    def product(self, a: Node, b: Node) -> Node:
        (_, depth, columns), count = b.shape, self.shape[0]
        _, column, term = own_index(shape := (count, columns, depth))
        weights = gather_at(b, shape, [reshape(self.group, (count, 1, 1)), term, column])
        every = Matmul((*self.shape, columns), a.dtype, self.in_tiles(a), weights, None)
        sums = build.copy(where(reshape(self.is_used, (count, 1, 1)), every, 0), a.dtype)  # skips the empty tiles
        flat, shape_of_result = reshape(sums, (count * self.shape[1], columns)), (self.rows, columns)
        result = gather_at(flat, shape_of_result, [reshape(self.slot, (self.rows, 1)), own_index(shape_of_result)[1]])
        self.tiled[result], self.follows[result] = sums, True
        return result

    def in_tiles(self, node: Node) -> Node:
        """With its first dimension, the rows, as two: the tile and the slot."""
        if node not in self.tiled:
            self.tiled[node] = self._moved(node) or self._looked_up(node)
        return self.tiled[node]

    def _moved(self, node: Node) -> Node | None:
        """The same op on tiles, if that spares a tensor in the rows' own order."""
        shape = (*self.shape, *node.shape[1:])
        row, *others = dim_axes(node.shape)

        def shifted(index: Sequence[Expr]) -> list[Expr]:
            return [at.substitute(dict(zip(others, own_index(shape)[2:], strict=True))) for at in index]

        def is_free(index: Sequence[Expr | Node]) -> bool:
            return not any(isinstance(at, Expr) and row in at.axes for at in index)

        match node:
            case Reindex() if is_free(node.index):
                return build.reindex(node.source, shape, shifted(node.index))
            case Reindex() if node.source.shape[0] == self.rows and node.index[0] == own_index(node.shape)[0]:
                if is_free(node.index[1:]):
                    index = [*own_index(shape)[:2], *shifted(node.index[1:])]
                    return build.reindex(self.in_tiles(node.source), shape, index)
            case Gather() if is_free(node.index):
                places = (self.in_tiles(at) if isinstance(at, Node) else shifted([at])[0] for at in node.index)
                return Gather(shape, node.dtype, node.source, tuple(places))
            case Map() if self._follows(node) or build.uncopied(node) is not node:
                return Map(shape, node.dtype, node.op, tuple(map(self.in_tiles, node.arguments)))
            case Reduce(positions=None, window=False) if self._follows(node) and 0 not in node.dims:
                dims = tuple(dim + 1 for dim in node.dims)
                return changed(node, shape=shape, source=self.in_tiles(node.source), dims=dims)
        return None

    def _looked_up(self, node: Node) -> Node:
        shape = (*self.shape, *node.shape[1:])
        rows = reshape(self.row, (*self.shape, *[1] * len(node.shape[1:])))
        return gather_at(node, shape, [rows, *own_index(shape)[2:]])

    def _follows(self, node: Node) -> bool:
        """From one of these products."""
        if node not in self.follows:
            self.follows[node] = node.serial > self.slot.serial and any(map(self._follows, node.operands))
        return self.follows[node]


def _below(places: Node, size: int) -> Node:
    return build.clamp(places, 0, build.full((), size - 1, torch.int32))
