"""Library calls written out as nodes, so that what feeds them or follows them need not be stored."""

import itertools
import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, apply, clamp, mul, sub, where
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.folding import index_of, past_copies
from kernelwright.compiler.ir.graph import Call, Gather, Graph, Map, Node, Segments, nodes_in, own_index
from kernelwright.compiler.ir.index import Expr
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.ir.sizes import Undecided
from kernelwright.compiler.passes.attention import FUSED_OP, LEAST_ROWS
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.passes.decoding import one_query
from kernelwright.compiler.passes.operands import is_expanded

NOTE = "was written out, to fuse with its neighbours"
FEW_COORDINATES, FEW_POINTS = 8, 25
ALWAYS_MATMUL, NEVER_MATMUL = 1, 2
BILINEAR, ZEROS, BORDER, SUM, MEAN = 0, 0, 1, 0, 1
"""ATen's codes."""


@graph_pass("calls", algebraic=True, measured=True)
def write_out_calls(graph: Graph, context: Context) -> Graph:
    applies = any(isinstance(node, Call) and node.function in FORMULAS for node in graph.nodes())
    applies &= not context.generates  # this attention would read the whole cache
    return _Writer(graph).run() if applies else graph


class _Writer(Rebuilder):
    def __init__(self, old: Graph) -> None:
        super().__init__(old)
        self.squares: dict[Node, Node] = {}
        """Of distances, which are often squared again."""

    def replace(self, old: Node, copy: Node) -> Node:
        if isinstance(copy, Map) and copy.op == "mul":
            first, second = map(build.uncopied, copy.arguments)
            if first is second and first in self.squares:
                return build.copy(build.reshape(self.squares[first], copy.shape))
        if not isinstance(copy, Call) or not copy.strides or not copy.dtype.is_floating_point:
            return copy
        call = copy.args[0] if copy.function == "operator.getitem" and copy.args[1] == 0 else copy
        if not isinstance(call, Call) or call.function not in FORMULAS:
            return copy
        is_plain = all(getattr(each, "strides", ()) is not None and each.shape for each in nodes_in(call.operands))
        if not is_plain or not all(each.numel for each in call.operands):
            return copy
        try:
            written = FORMULAS[call.function](copy, self.graph.device, *call.args, **call.kwargs)
        except Undecided:
            return copy
        if not written:
            return copy
        self.note(f"{call.function.split('.')[1]} {NOTE}")
        result = build.copy(build.reshape(written, copy.shape), copy.dtype)
        self.graph.layouts[result] = copy.strides
        if isinstance(written, Map) and written.op == "sqrt":
            self.squares[build.uncopied(result)] = written.arguments[0]
        return result


def _stacked(node: Node, outer: tuple[int, ...]) -> Node:
    return build.reshape(build.expand(node, (*outer, *node.shape[-2:])), (math.prod(outer), *node.shape[-2:]))


def _matmul(left: Node, right: Node) -> Node:
    return Matmul((*left.shape[:2], right.shape[1]), right.dtype, left, right, None)


def distances(out: Node, device: torch.device, x: Node, y: Node, p: float = 2.0, compute_mode: Any = None) -> Any:
    """From differences, or for many coordinates from a matmul, where PyTorch would use one."""
    x, y = (_stacked(each, out.shape[:-2]) for each in (x, y))
    may_multiply = compute_mode == ALWAYS_MATMUL or (not compute_mode and max(out.shape[-2:]) > FEW_POINTS)
    if p == 2 and may_multiply and x.shape[2] > FEW_COORDINATES:
        first, second = (build.reduce("sum", mul(each, each), [2]) for each in (x, y))
        squares = sub(add(first, build.permute(second, [0, 2, 1])), mul(_matmul(x, y), 2))
        return apply("sqrt", clamp(squares, 0, None))
    if p not in (1, 2):
        return None
    gaps = sub(build.reshape(x, (*x.shape[:2], 1, x.shape[2])), build.reshape(y, (y.shape[0], 1, *y.shape[1:])))
    total = build.reduce("sum", mul(gaps, gaps) if p == 2 else apply("abs", gaps), [3], window=True)
    return apply("sqrt", total) if p == 2 else total


def bags(out: Node, device: torch.device, table: Node, ids: Node, starts: Node, *settings: Any) -> Any:
    _, mode, _, weights, has_end, padding = settings + (False, SUM, False, None, False, None)[len(settings) :]
    if mode not in (SUM, MEAN) or padding is not None or len(ids.shape) != 1:
        return None
    (count, width), entries = out.shape, ids.numel
    rows = build.expand(build.reshape(ids, (entries, 1)), (entries, width))
    terms: Node = Gather(rows.shape, table.dtype, table, (rows, own_index(rows.shape)[1]))
    terms = mul(terms, build.reshape(weights, (entries, 1)) if weights else 1)
    if (size := entries // count) * count == entries and index_of(starts) == own_index(starts.shape)[0] * size:
        total = build.reduce("sum", build.reshape(terms, (count, size, width)), [1], window=True)
        return build.div(total, size) if mode == MEAN else total
    starts = starts if has_end else build.pad(starts, [0], [1], entries)
    total = Segments(out.shape, terms.dtype, terms, starts)
    sizes = clamp(sub(*(build.narrow(starts, 0, first, count) for first in (1, 0))), 1, None)
    return build.div(total, build.cast(build.reshape(sizes, (count, 1)), total.dtype)) if mode == MEAN else total


def attention(out: Node, device: torch.device, query: Node, key: Node, value: Node, *rest: Any, **more: Any) -> Any:
    """For the few queries of decoding. A cache that has to be unpacked is read by matmuls."""
    if not any(is_expanded(past_copies(each)) for each in (key, value)):
        return one_query(out, query, key, value, *rest, **more)
    scale = more.pop("scale", None)
    if any(rest) or any(more.values()) or out.shape[-2] >= LEAST_ROWS:
        return None
    query, key, value = (_stacked(each, out.shape[:-2]) for each in (query, key, value))
    scores = mul(_matmul(query, key), query.shape[2] ** -0.5 if scale is None else scale)
    peak = build.reduce("max", scores, [2])
    weights = apply("exp", sub(scores, where(apply("eq", peak, -math.inf), 0, peak)))
    mass = build.reduce("sum", weights, [2])
    weights = build.copy(build.div(weights, where(apply("eq", mass, 0), 1, mass)), out.dtype)
    return _matmul(weights, build.permute(value, [0, 2, 1]))


def resampled(out: Node, device: torch.device, image: Node, grid: Node, mode: int, padding: int, aligned: bool) -> Any:
    """Linear along each dimension. Off the image, PyTorch's CPU and GPU kernels differ about NaN and infinities."""
    if mode != BILINEAR or padding not in (ZEROS, BORDER) or len(image.shape) != 4:
        return None
    taps = []
    for at, size in enumerate(image.shape[:1:-1]):
        place = build.reshape(build.narrow(grid, 3, at, 1), (grid.shape[0], 1, *grid.shape[1:3]))
        place = mul(add(place, 1), (size - aligned) / 2)
        place = place if aligned else sub(place, 0.5)
        if padding == BORDER:
            place = clamp(where(build.less(0, place), place, 0), None, size - 1)
        elif device.type != "cpu" and not aligned:  # with aligned corners it calls cuDNN, which does as a CPU does
            place = where(build.less(apply("abs", place), math.inf), place, -2)
        share = sub(place, first := apply("floor", place))
        whole = build.cast(clamp(where(build.less(-2, first), first, -2), None, size), torch.int32)
        taps.append([(whole, sub(1, share), size), (add(whole, 1), share, size)])
    terms = []
    for corner in itertools.product(*taps[::-1]):
        spots = [clamp(spot, 0, size - 1) for spot, _, size in corner]
        index: tuple[Expr | Node, ...] = (*own_index(out.shape)[:2], *(build.expand(spot, out.shape) for spot in spots))
        is_inside = apply(
            "and", *(apply("eq", spot, wanted) for spot, (wanted, _, _) in zip(spots, corner, strict=True))
        )
        pixel = where(is_inside, Gather(out.shape, image.dtype, image, index), 0)
        terms.append(mul(pixel, mul(*map(operator.itemgetter(1), corner))))
    return reduce(add, terms)


FORMULAS: dict[str, Callable[..., Node | None]] = {
    "aten.cdist.default": distances,
    "aten.embedding_bag.padding_idx": bags,
    "aten.grid_sampler.default": resampled,
    "aten.grid_sampler_2d.default": resampled,
    FUSED_OP: attention,
}
