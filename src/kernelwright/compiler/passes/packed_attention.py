"""Attention within sequences, moved from the tiles of the trace to where its keys and its result lie."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from kernelwright.compiler.frontend.capture.ragged.packed_ops import NAMESPACE
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import PackedAttention, Scores
from kernelwright.compiler.ir.folding import number_in, operands_of
from kernelwright.compiler.ir.graph import Call, Gather, Graph, Map, Node, Reindex, changed, dim_axes, own_index
from kernelwright.compiler.ir.index import Axis, expr
from kernelwright.compiler.ir.lookups import At, Rows, moved, narrowest, origin_of, rows_at
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.ir.sizes import Undecided, size_hint
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.passes.logits import Logits
from kernelwright.compiler.passes.rounding import is_rounded

NOTE = "attention within sequences runs as one kernel that never stores its scores"


@graph_pass("packed attention", exact=True)
def place_packed_attention(graph: Graph, context: Context) -> Graph:
    return _Placer(graph, context).run() if any(map(_is_packed, graph.nodes())) else graph


def _is_packed(node: Node) -> bool:
    return isinstance(node, Call) and node.function.startswith(f"torch.ops.{NAMESPACE}.")


class _Placer(Rebuilder):
    def __init__(self, old: Graph, context: Context) -> None:
        super().__init__(old)
        self.readers, self.is_cpu = old.readers(), context.target.is_cpu
        self.made: dict[Node, PackedAttention] = {}

    def replace(self, old: Node, copy: Node) -> Node:
        if _is_packed(old) and isinstance(copy, Call):
            self.note(NOTE)
            node = FORMS[copy.function.split(".")[3]](*copy.args)
            narrow = Rows.of(node.values).view.dtype
            self.made[old] = changed(node, is_rounded=is_rounded(old, self.readers, narrow))
            return build.reshape(self.made[old], old.shape)
        try:
            return (isinstance(old, Gather) and not self.is_cpu and self.of_queries(old)) or copy
        except Undecided:
            return copy

    def of_queries(self, lookup: Gather) -> Node | None:
        """A lookup of the result's rows, as one of the queries. The kernel then writes them where they belong."""
        tables = [each for each in lookup.index if isinstance(each, Node)]
        table, place = origin_of(tables[0], own_index(lookup.shape))
        along = {axis for each in place for axis in each.axes}
        if len(tables) > 1 or len(along) != 1:
            return None
        (row,), slot = along, Axis("slot", lookup.source.shape[lookup.index.index(tables[0])])
        source, at = lookup.source, tuple(expr(slot) if isinstance(each, Node) else each for each in lookup.index)
        conversions: list[Map] = []
        while len(self.readers[source]) == 1 and source not in self.made:
            if isinstance(source, Reindex):
                at, source = moved(source.index, source.shape, at), source.source
            elif isinstance(source, Map) and source.op in ("copy", "cast"):
                conversions, source = [source, *conversions], source.arguments[0]
            else:
                return None
        if source not in self.made or len(self.readers[source]) > 1:
            return None
        node, (tile, within, *rest) = self.made[source], at
        is_by_rows = tile * source.shape[1] + within == expr(slot) and all(slot not in each.axes for each in rest)
        if (
            not is_by_rows
            or node.is_absolute
            or node.is_worth_packing
            or size_hint(row.extent) > size_hint(node.shape[0])
        ):
            return None
        rows = build.reindex(
            self.new[table], [row.extent], [x.substitute({row: own_index([row.extent])[0]}) for x in place]
        )
        result: Node = changed(
            node,
            shape=(row.extent, *node.shape[1:]),
            run=row.extent if node.first.shape == (1,) else 0,
            **{name: rows_at(getattr(node, name), rows) for name in ("a", "seen", "skipped") if getattr(node, name)},
            slots=node.logits and build.cast(build.clamp(rows, 0, node.shape[0] - 1), torch.int32),
            owner=build.full([row.extent], 0, torch.int32) if node.first.shape == (1,) else rows_at(node.owner, rows),
        )
        for each in conversions:
            result = Map(result.shape, each.dtype, each.op, (result,))
        return build.copy(build.reindex(result, lookup.shape, [expr(row), *rest]))


def _in_ranges(
    query: Node, key: Node, value: Node, owner: Node | None, first: Node, seen: Node, skipped: Node | None, scale: float
) -> PackedAttention:
    tiles, run, heads, features = query.shape
    rows = tiles * run

    def by_row(counts: Node) -> Node:
        return build.reshape(build.cast(build.clamp(counts, 0, key.shape[0]), torch.int32), [rows])

    owner = owner or build.position([tiles], own_index([tiles])[0])
    owner = build.reindex(build.cast(owner, torch.int32), [rows], [own_index([rows])[0] // run])
    first = build.cast(build.clamp(first, 0, key.shape[0]), torch.int32)
    query, shape = build.reshape(query, (rows, heads, features)), (rows, heads, value.shape[2])
    tables = owner, first, by_row(seen)
    return PackedAttention(
        shape, value.dtype, query, key, None, value, *tables, scale, run, skipped=skipped and by_row(skipped)
    )


def _attention(query: Node, key: Node, value: Node, owner: Node | None, first: Node, *rest: Any) -> PackedAttention:
    """Any `logits` come with their scores. Each of `places` counts up from its `starts` within a sequence."""
    *ranges, is_safe, logits, places, starts = rest
    dtype, found = value.dtype, [_range_of(each, places, starts) for each in (key, value)]
    if found[0] and found[1] and (found[0][0].shape[0], found[0][1]) == (found[1][0].shape[0], found[1][1]):
        key, value, first = found[0][0], found[1][0], build.expand(found[0][1], first.shape)
    node = changed(
        _in_ranges(query, key, value, owner, first, *ranges), dtype=dtype, softmax="safe" if is_safe else "plain"
    )
    if (node := _with_logits(node, *logits) if logits else node).logits:
        return node
    query, factor = _unscaled(node.a)
    return changed(node, a=query, scale=node.scale * factor)


def _logsumexp(query: Node, key: Node, *ranges: Any) -> PackedAttention:
    return changed(_in_ranges(query, key, build.narrow(key, 2, 0, 1), *ranges), dtype=torch.float32, softmax="log")


def _gradient(*args: Any) -> PackedAttention:
    """Sums under the weights; with a `second` product, under the gradients of the scores."""
    *operands, statistics, second, are_by_key = args
    node = _in_ranges(*operands)
    row, head, key = own_index(space := (*node.shape[:2], node.b.shape[0]))

    def spread(statistic: Node) -> Node:
        by_head = build.permute(build.reshape(statistic, (statistic.numel // space[1], space[1])), [1, 0])
        return build.reindex(build.stored(by_head), space, [head, key if are_by_key else row])

    both, to_base_2 = Scores((2, *space), torch.float32), math.log2(math.e)
    scores, products = (build.reindex(both, space, [expr(at), row, head, key]) for at in (0, 1))
    logarithm = spread(build.mul(statistics[0], to_base_2))
    weights = build.apply("exp2", build.sub(build.mul(scores, node.scale * to_base_2), logarithm))
    if second:
        weights = build.mul(build.mul(weights, build.sub(products, spread(statistics[1]))), node.scale)
        second = build.reshape(second[0], (*space[:2], second[0].shape[3])), second[1]
    return changed(node, softmax="none", logits=weights, is_absolute=True, second=tuple(second))


FORMS: dict[str, Callable[..., PackedAttention]] = {
    "attention": _attention,
    "logsumexp": _logsumexp,
    "gradient": _gradient,
}


def _unscaled(query: Node) -> tuple[Node, float]:
    """An fp32 multiple of 16-bit queries, as those and the factor, which can as well go to the scores."""
    for inner, other in itertools.permutations(operands_of(narrowest(query), "mul")[1], 2):
        factor = number_in(other) or 0
        if narrowest(query).dtype == torch.float32 != narrowest(inner).dtype and 0 < factor < math.inf:
            return inner, factor
    return query, 1.0


def _with_logits(node: PackedAttention, given: Node, scores: Node) -> PackedAttention:
    logits = Logits.of(*(build.reshape(each, (*node.shape[:2], given.shape[3])) for each in (given, scores)))

    def count(bounds: Sequence[Node], op: str) -> Node:
        return build.cast(build.clamp(reduce(partial(build.apply, op), bounds), 0, given.shape[3]), torch.int32)

    seen = count([build.cast(node.seen, torch.int64), *logits.ends], "minimum") if logits.ends else node.seen
    node = changed(node, seen=seen, skipped=count(logits.starts, "maximum") if logits.starts else None)
    return changed(node, scale=scale) if (scale := logits.scale) else changed(node, logits=logits.node)


def _range_of(operand: Node, places: Sequence[Node], starts: Sequence[Node]) -> tuple[Node, Node] | None:
    """If each sequence is a range of another tensor's rows: that tensor, and where the ranges start."""
    lookup, at = origin_of(operand, own_index(operand.shape))
    if not isinstance(lookup, Gather) or len(lookup.operands) > 2:
        return None
    table, dim, slot = lookup.operands[1], lookup.index.index(lookup.operands[1]), dim_axes(operand.shape)[0]
    shape = (lookup.source.shape[dim], *operand.shape[1:])
    index = [expr(0) if isinstance(each, Node) else moved([each], lookup.shape, at)[0] for each in lookup.index]
    if any(slot in each.axes for each in index):
        return None
    index[dim] = own_index(shape)[0]
    for each, start in zip(places, starts, strict=True):
        if _unwrapped(table, at) == origin_of(build.reshape(each, [slot.extent]), [expr(slot)]):
            return build.reindex(lookup.source, shape, index), start
    return None


def _unwrapped(positions: Node, at: At) -> tuple[Node, At]:
    """Before indexing has counted the negative ones from the end."""
    node, at = origin_of(positions, at)
    match node:
        case Map(op="where", arguments=(Map(op="lt", arguments=(tested, _)), Map(op="add"), given)) if tested is given:
            return origin_of(given, at)
    return node, at
