"""Queries, keys and values are read where they lie, through a table of rows if they are looked up."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import PackedAttention, Read, Scores
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Node, changed, dim_axes, own_index
from kernelwright.compiler.ir.index import Axis, Expr, dense_strides, expr
from kernelwright.compiler.ir.lookups import Rows, rows_at
from kernelwright.compiler.ir.rebuild import viewed, widened_view
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.ir.tiling import Role
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.attention.payloads import Decoding, Flash
from kernelwright.compiler.templates.attention.template import narrow_candidates
from kernelwright.compiler.templates.base import FOR_ANY_SIZES, Candidate, Expansion, proposes
from kernelwright.compiler.templates.gemm import formats
from kernelwright.compiler.templates.gemm.algorithm import Tiled
from kernelwright.compiler.templates.gemm.tiler import Tiler, read_through_view
from kernelwright.compiler.templates.packed import triton_kernel, triton_scaled, windows  # noqa: F401
from kernelwright.compiler.templates.packed.payloads import Packed, ScaledPacked

FEW_ROWS, LEAST_LANES = 128, 16
"""Of a sequence, that share a key. Up to the first, a copy of the keys would cost as much as the attention."""
ROWS = {"query": "query_rows", "keys": "key_rows", "b": "value_rows"}


@proposes(PackedAttention)
def candidates(node: PackedAttention, target: Target) -> Iterator[Candidate]:
    """Always."""
    if not target.is_cpu and node.is_worth_packing:
        format = formats.tensor_core_formats(changed(node, dtype=torch.float32))[0]
        yield Candidate(format, ScaledAlgorithm(format), 0)
        return
    if target.is_cpu or not node.widened_from or node.dtype in HALVES or node.softmax == "log":
        yield Candidate("packed", PackedAlgorithm(), 0)
    else:
        yield from narrow_candidates(PackedAlgorithm, node.widened_from, node.is_rounded)


FOR_ANY_SIZES.append((PackedAttention, candidates))


def _sharing(*views: Node) -> int:
    """How many neighbouring heads have the same keys and values."""
    heads = views[0].shape[1]

    def share(count: int) -> bool:
        head = Axis("head", count)
        places = {dim_axes(views[0].shape)[1]: expr(Axis("group", heads // count)) * count + expr(head)}
        return not any(head in at.substitute(places).axes for each in views for at in viewed(each)[1])

    return next(count for count in range(heads, 0, -1) if heads % count == 0 and share(count))


def _reads(role: Role, operand: Rows, row: Expr, *rest: Expr) -> list[Read]:
    if not operand.table:
        return [read_through_view(role, operand.view, (row, *rest))]
    axis = Axis(ROWS[role], operand.view.shape[0])
    return [Read(ROWS[role], operand.table, (row,), axis), read_through_view(role, operand.view, (expr(axis), *rest))]


@dataclass(frozen=True)
class PackedAlgorithm(Tiled):
    weight_parts: int = 1

    def __str__(self) -> str:
        return "packed attention" + f", weights in {self.weight_parts} parts" * (self.weight_parts > 1)

    def sums(self, expansion: Expansion, tiler: Tiler, node: PackedAttention) -> Node:
        query, keys, values = map(Rows.of, (node.a, node.b, node.values))
        (rows, heads, columns), sequences, is_cpu = node.shape, size_hint(node.first.numel), tiler.target.is_cpu
        run = node.run or (1 if size_hint(rows) <= 2 * sequences else rows)
        shared = 1 if node.softmax == "none" else _sharing(keys.view, values.view)
        keys, values = (
            replace(each, view=build.narrow(each.view, 1, 0, heads // shared, shared)) for each in (keys, values)
        )
        group = 1 if is_cpu and run != 1 else shared
        is_decoding = (
            size_hint(run) * group < LEAST_LANES if is_cpu else size_hint(rows) * group <= FEW_ROWS * sequences
        )
        is_decoding &= node.softmax in ("plain", "safe")

        def placed(operand: Rows, may_look_up: bool) -> Rows:
            if (is_cpu and not is_decoding) or not (is_cpu or node.widened_from):
                operand = replace(operand, view=widened_view(operand.view))
            if may_look_up or (not operand.table and (is_cpu or tiler.steps(operand.view)[2] == 1)):
                return operand
            return Rows(expansion.laid_out(copy := operand.gathered(), dense_strides(copy.shape)))

        nest = self.nest(rows // run * (heads // group), run * group, 1, columns, 1, node.b.shape[0])
        tile, head = nest.batch // (heads // group), nest.batch % (heads // group) * group + nest.row % group
        row, features = tile * run + nest.row // group, Axis("d", node.a.shape[2])
        stored = _reads("query", placed(query, is_decoding or not is_cpu), row, head, expr(features))
        stored += _reads("keys", placed(keys, is_decoding), nest.k, head // shared, expr(features))
        stored += _reads("b", placed(values, is_decoding), nest.k, head // shared, nest.column)
        for role, operand, at in zip(("second_query", "second_keys"), node.second, (row, nest.k), strict=False):
            stored += _reads(role, placed(Rows.of(operand), False), at, head, expr(Axis("e", operand.shape[2])))
        if is_cpu:
            payload, inlined = (
                (Decoding if is_decoding else Flash)(node.softmax),
                _masked(node, tile, row, head, nest.k),
            )
        else:
            is_mixed, sequence = not node.run and run != 1, Axis("sequence", node.first.numel)
            owner = (
                Read("owner", node.owner, (row,)) if is_mixed else Read("owner", node.owner, (tile * run,), sequence)
            )
            payload = Packed(node.softmax, self.weight_parts)
            inlined = [owner, Read("first", node.first, (expr(sequence),)), Read("seen", node.seen, (row,))]
            inlined.append(Read("scale", build.full((), node.scale * math.log2(math.e), torch.float32), ()))
            inlined += [Read("skipped", node.skipped, (row,))] if node.skipped else []
            inlined += _logit_reads(node, row, head)
        total = nest.result(node.shape, (row, head, nest.column), payload, stored, inlined, chained_k=features)
        expansion.graph.origins[total] = "attention"
        return total


class ScaledAlgorithm(Tiled):
    def __str__(self) -> str:
        return f"{self.format} packed attention"

    def sums(self, expansion: Expansion, tiler: Tiler, node: PackedAttention) -> Node:
        query, keys, values = (Rows.of(each) for each in (node.a, node.b, node.values))
        (rows, heads, columns), shared = node.shape, _sharing(keys.view, values.view)
        k, v = (
            widened_view(replace(each, view=build.narrow(each.view, 1, 0, heads // shared, shared)).gathered())
            for each in (keys, values)
        )
        k, v = build.permute(k, [1, 0, 2]), build.permute(v, [1, 2, 0])
        nest = self.nest(rows // node.run * heads, node.run, 1, columns, 1, node.b.shape[0])
        tile, head, features = nest.batch // heads, nest.batch % heads, Axis("d", node.a.shape[2])
        row, key, value = (
            tile * node.run + nest.row,
            (head // shared, nest.k, expr(features)),
            (head // shared, nest.column, nest.k),
        )
        stored = _reads("query", replace(query, view=widened_view(query.view)), row, head, expr(features))
        # A sequence starts at any key, so keys must not be the dimension that is loaded in vectors.
        for role, scale_role, operand, at, order in (
            ("keys", "key_scale", k, key, None),
            ("b", "b_scale", v, value, [0, 2, 1]),
        ):
            parts, scale = tiler.pack(operand, operand, [2], order)
            assert scale
            stored += [*(Read(role, each, at) for each in parts), Read(scale_role, scale, (*at[:2], expr(0)))]
        inlined = [*_masked(node, tile, row, head, nest.k), Read("exact_keys", k, key), Read("exact_b", v, value)]
        at = (row, head, nest.column)
        total = nest.result(node.shape, at, ScaledPacked(node.softmax), stored, inlined, chained_k=features)
        expansion.graph.origins[total] = "attention"
        return total


def _logit_reads(node: PackedAttention, row: Expr, head: Expr) -> list[Read]:
    if not node.logits:
        return []
    slot, key = (
        Axis("slot", node.logits.shape[0]),
        expr(Axis("column" if node.is_absolute else "j", node.logits.shape[2])),
    )
    slots = [Read("slots", node.slots, (row,), slot)] if node.slots else []
    return [*slots, Read("logit", node.logits, (expr(slot) if slots else row, head, key))]


def _masked(node: PackedAttention, tile: Expr, row: Expr, head: Expr, key: Expr) -> Sequence[Read]:
    """For the kernels of dense attention, where they read no key that all the rows of a tile skip."""
    (rows, heads, _), keys = node.shape, node.b.shape[0]
    first, origin = rows_at(node.first, node.owner), Axis("first", keys + 1)
    seen = build.stored(build.clamp(node.seen, None, build.sub(keys, first)))
    logits = node.logits or build.mul(Scores((rows, heads, keys), torch.float32), node.scale)
    place = build.position(logits.shape, own_index(logits.shape)[2])
    place = build.sub(place, build.along(first, 0, 3)) if node.is_absolute else place
    nothing = 0 if node.softmax == "none" else -math.inf
    logits = build.where(build.less(place, build.along(seen, 0, 3)), logits, nothing)
    before, leader = first, (tile * node.run,)
    if node.skipped:
        logits = build.where(build.less(place, build.along(build.stored(node.skipped), 0, 3)), nothing, logits)
        least = build.reduce("min", build.reshape(node.skipped, (rows // node.run, node.run)), [1])
        before = build.add(first, build.reindex(least, [rows], [own_index([rows])[0] // node.run, expr(0)]))
    hidden = Read("hidden", before, leader), Read("hidden", build.sub(keys, build.add(first, seen)), (row,))
    key = key if node.is_absolute else key - expr(origin)
    return Read("first", first, leader, origin), Read("logit", logits, (row, head, key)), *hidden
