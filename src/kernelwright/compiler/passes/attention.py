"""Finds attention: a matmul, a function of each score with or without a softmax, and a second matmul."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Attention, Matmul, Scores, Softmax
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.folding import past_copies
from kernelwright.compiler.ir.graph import (
    Assemble,
    Call,
    Constant,
    Graph,
    Map,
    Node,
    Reduce,
    Reindex,
    Shape,
    changed,
    dim_axes,
    own_index,
)
from kernelwright.compiler.ir.index import Axis, Expr, dense_strides, expr, ravel
from kernelwright.compiler.ir.lookups import narrowest
from kernelwright.compiler.ir.rebuild import Rebuilder, viewed
from kernelwright.compiler.ir.sizes import divides, size_hint, varies
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.passes.masks import Hiding, hiding_of
from kernelwright.compiler.passes.rounding import is_rounded

NOTE = "attention runs as one kernel that never stores its scores"
FUSED_OP = "aten.scaled_dot_product_attention.default"
MAX_FEATURES, MAX_STEPS, MAX_GROUP = 256, 48, 128
LEAST_ROWS, LEAST_KEYS = 8, 16


@graph_pass("attention", measured=True, bounds_memory=True)
def fuse_attention(graph: Graph, context: Context) -> Graph:
    nodes = graph.nodes()
    has_fused_op = any(isinstance(node, Call) and node.function == FUSED_OP for node in nodes)
    may_chain = sum(isinstance(node, Matmul) for node in nodes) > 1
    return _Fuser(graph, nodes, context).run() if has_fused_op or may_chain else graph


def _suits(rows: int, keys: int, features: int, columns: int, generates: bool) -> bool:
    is_long = generates or (size_hint(rows) >= LEAST_ROWS and size_hint(keys) >= LEAST_KEYS)
    return is_long and not varies(features, columns) and 1 < features <= MAX_FEATURES and columns <= MAX_FEATURES


def _under_softmax(weights: Node) -> tuple[Node, Node | None] | None:
    """The logits and any sink, if `weights` is their softmax along its last dimension."""
    source, index = viewed(past_copies(weights, casts=True))
    match source:
        case Map(op="mul", arguments=(Map(op="exp", arguments=(Map(op="sub", arguments=(x, peak)),)) as top, factor)):
            (peak, peak_at), (factor, factor_at) = viewed(peak), viewed(factor)
        case _:
            return None
    match peak, factor:
        case Reduce(kind="max", dims=(dim,)), Map(op="div", arguments=(Constant(number=1), Reduce() as mass)):
            keys = dim_axes(weights.shape)[2]
            whole = (peak.source, mass.kind, mass.source, mass.dims) == (x, "sum", top, (dim,))
            by_row = list(peak_at) == list(factor_at) == own_index(peak.shape)
            along_keys = [at for at in index if keys in at.axes] == [index[dim]] == [expr(keys)]
            if whole and by_row and along_keys and x.shape[dim] == keys.extent:
                return build.reindex(x, weights.shape, index), None
            if whole and by_row and along_keys and x.shape[dim] == keys.extent + 1:
                return _beside_sink(x, dim, weights.shape, index)
    return None


def _beside_sink(x: Node, dim: int, shape: Shape, index: Sequence[Expr]) -> tuple[Node, Node] | None:
    x = past_copies(x, casts=True)
    if isinstance(x, Map) and x.op == "sub":
        peak, peak_at = viewed(past_copies(x.arguments[1], casts=True))
        x = past_copies(x.arguments[0], casts=True)
        is_peak = isinstance(peak, Reduce) and (peak.kind, peak.dims) == ("max", (dim,))
        if not is_peak or list(peak_at) != own_index(peak.shape) or past_copies(peak.operands[0], casts=True) is not x:
            return None
    if not isinstance(x, Assemble) or x.background or [each.node.shape[dim] for each in x.pieces] != [shape[2], 1]:
        return None
    logits, sink = (each.node for each in x.pieces)
    by_row = [at.substitute({dim_axes(shape)[2]: expr(0)}) for at in index]
    return build.reindex(logits, shape, index), build.reindex(sink, (*shape[:2], 1), by_row)


def _heads_per_key(node: Attention) -> int:
    def share(count: int) -> bool:
        head = Axis("head", count)
        first = expr(Axis("group", node.a.shape[0] // count)) * count
        places = {dim_axes(node.a.shape)[0]: first + expr(head)}
        return not any(head in at.substitute(places).axes for each in (node.b, node.values) for at in viewed(each)[1])

    return next(count for count in range(MAX_GROUP, 0, -1) if divides(count, node.a.shape[0]) and share(count))


class _NoMatch(Exception):
    pass


class _Fuser(Rebuilder):
    def __init__(self, old: Graph, nodes: list[Node], context: Context) -> None:
        super().__init__(old)
        self.generates, self.dtypes = context.generates, context.target.tiled_dtypes
        self.dtypes += HALVES if context.generates and context.target.is_cpu else ()
        self.has_tensor_cores = bool(context.target.mma)
        self.hidings: dict[object, Hiding] = {}
        self.readers = old.readers()
        self.latest: dict[Node, Matmul] = {}
        """The latest matmul from which a node follows by views, arithmetic and reductions."""
        for node in nodes:
            found = [self.latest[each] for each in node.operands if each in self.latest]
            if isinstance(node, Matmul):
                self.latest[node] = node
            elif found and isinstance(node, Map | Reindex | Reduce | Assemble):
                self.latest[node] = max(found, key=lambda each: each.serial)

    def replace(self, old: Node, copy: Node) -> Node:
        fused = None
        if old.dtype in self.dtypes and isinstance(old, Matmul) and not old.bias:
            fused = self.chain(old)
        elif old.dtype in self.dtypes and isinstance(copy, Call) and copy.function == FUSED_OP and copy.strides:
            fused = _from_fused_op(self.hidings, self.generates, copy, *copy.args, **copy.kwargs)
        if fused and self.generates and fused.a.shape[1] == 1:
            fused = changed(fused, heads_per_key=_heads_per_key(fused))
        if fused and self.has_tensor_cores and not fused.heads_per_key:
            fused = self.narrowed(old, fused)
        if fused:
            self.graph.layouts |= {fused: copy.strides} if isinstance(copy, Call) and copy.strides else {}
            self.note(NOTE)
        return fused or copy

    def narrowed(self, old: Node, node: Attention) -> Attention:
        """With the operands that its own were widened from, whose products are exact."""
        a, b, values = map(narrowest, (node.a, node.b, node.values))
        if node.softmax == "none" or not a.dtype == b.dtype == values.dtype != node.dtype:
            return node
        return changed(node, a=a, b=b, values=values, is_rounded=is_rounded(old, self.readers, a.dtype))

    def chain(self, second: Matmul) -> Attention | None:
        first, (_, rows, keys) = self.latest.get(second.a), second.a.shape
        if first is None or first.bias or first.dtype != second.dtype or first.flat_shape != second.a.shape:
            return None
        features, columns = first.a.shape[2], second.b.shape[1]
        if not _suits(rows, keys, features, columns, self.generates) or not self.is_private(first, second):
            return None
        under_softmax, sink = _under_softmax(second.a) or (None, None)
        if sink and self.latest.get(viewed(sink)[0]) is first:
            return None
        if under_softmax and under_softmax.dtype == torch.float64:  # the kernels' softmax is in fp32
            return None
        if not under_softmax and (self.generates or 2 * size_hint(keys) < features + columns):
            return None
        try:
            logits = self.pulled(under_softmax or second.a, first, {})
        except _NoMatch:
            return None
        query, key, value = (past_copies(self.new[each]) for each in (first.a, first.b, second.b))
        hiding = hiding_of(logits, bool(under_softmax), self.hidings, self.generates)
        softmax: Softmax = "safe" if hiding.is_finite else "plain" if under_softmax else "none"
        sink = sink and self.pulled(sink, first, {})
        skipped = hiding.ends, hiding.mask
        return Attention(
            second.shape,
            second.dtype,
            query,
            key,
            None,
            value,
            logits,
            softmax,
            *skipped,
            sink,
            unmasked=hiding.unmasked,
        )

    def is_private(self, first: Matmul, second: Matmul) -> bool:
        """Whether only the second product needs anything that follows from the first."""
        seen: set[Node | None] = {first}
        stack: list[Node | None] = [first]
        while stack and len(seen) < MAX_STEPS:
            if (node := stack.pop()) is None or node is second.b or self.latest.get(node) is not first:
                return False
            stack += (fresh := self.readers[node] - seen - {second})
            seen |= fresh
        return not stack

    def pulled(self, node: Node, first: Matmul, done: dict[tuple[Node, tuple[Expr, ...]], Node]) -> Node:
        """A view of an old node, as new arithmetic in the view's own shape."""
        source, index = viewed(node)
        if (key := (source, tuple(index))) in done:
            return done[key]
        if self.latest.get(source) is not first:
            done[key] = build.reindex(self.new.get(source, source), node.shape, index)
        elif isinstance(source, Map):
            views = (build.reindex(each, node.shape, index) for each in source.arguments)
            done[key] = Map(node.shape, source.dtype, source.op, tuple(self.pulled(v, first, done) for v in views))
        elif source is first and _flat(index, first.shape) == _flat(own_index(node.shape), node.shape):
            done[key] = Scores(node.shape, first.dtype)
        else:
            raise _NoMatch
        return done[key]


def _flat(index: Sequence[Expr], shape: Sequence[int]) -> Expr:
    return ravel(index, dense_strides(shape))


def _from_fused_op(
    hidings: dict[object, Hiding],
    generates: bool,
    out: Node,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Attention | None:
    *outer, rows, columns = out.shape
    keys, features = key.shape[-2:] or (0, 0)
    tensors = (query, key, value, attn_mask or query)
    if (
        dropout_p != 0
        or isinstance(scale, Node)
        or varies(scale)
        or isinstance(is_causal, Node)
        or (is_causal and attn_mask)
    ):
        return None
    if not _suits(rows, keys, features, columns, generates) or not all(each.shape and each.numel for each in tensors):
        return None
    batch = math.prod(outer)

    def stacked(node: Node, last: Sequence[int], grouped: bool = False) -> Node:
        if grouped:
            index = own_index(shape := (*node.shape[:-3], outer[-1], *last))
            index[-3] //= outer[-1] // node.shape[-3]
            node = build.reindex(node, shape, index)
        return build.reshape(build.expand(node, (*outer, *last)), (batch, *last))

    space = (batch, rows, keys)
    logits = build.mul(Scores(space, out.dtype), features**-0.5 if scale is None else scale)
    mask = attn_mask and stacked(attn_mask, (rows, keys))
    if mask:
        is_boolean = mask.dtype == torch.bool
        logits = build.where(mask, logits, -math.inf) if is_boolean else build.add(logits, mask)
    hiding = hiding_of(logits, True, hidings, generates)
    if is_causal:
        _, row, column = own_index(space)
        none = build.full(ends := (batch, rows, 1), 0, torch.int32)
        hiding = Hiding((none, build.position(ends, keys - (row + 1).capped(keys))), holes=none, logits=logits)
        logits = build.where(build.less(build.position(space, column - row), 1), logits, -math.inf)
    key, value = (stacked(past_copies(each), each.shape[-2:], enable_gqa) for each in (key, value))
    query, value = stacked(past_copies(query), (rows, features)), build.permute(value, [0, 2, 1])
    node = Attention(out.shape, out.dtype, query, key, None, value, logits, "safe", hiding.ends, hiding.mask)
    return changed(node, unmasked=hiding.unmasked, adds_mask=bool(mask) and is_boolean)
