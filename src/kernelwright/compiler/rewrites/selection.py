"""The k best of a long row lie in the k runs whose own best are the best, so only those need be searched."""

import math
from typing import Any

import torch

from kernelwright.compiler import build
from kernelwright.compiler.build import apply, where
from kernelwright.compiler.graph import Call, Gather, Graph, Node, own_index
from kernelwright.compiler.index import dense_strides
from kernelwright.compiler.rewrites.rebuild import Rebuilder

NOTE = "topk searches only the runs with the best maxima"
TOP_K, ITEM = "aten.topk.default", "operator.getitem"
GAIN = 4
"""The two searches together must be this many times shorter than the row."""


def narrow_selections(graph: Graph) -> Graph:
    applies = any(isinstance(node, Call) and node.function == TOP_K for node in graph.nodes())
    return _Narrower(graph).run() if applies else graph


def _picked(source: Node, places: Node) -> Node:
    return Gather(places.shape, source.dtype, source, (*own_index(places.shape)[:-1], places))


class _Narrower(Rebuilder):
    def __init__(self, old: Graph) -> None:
        super().__init__(old)
        self.results: dict[Node, tuple[Node, Node] | None] = {}

    def replace(self, old: Node, copy: Node) -> Node:
        if isinstance(copy, Call) and copy.function == TOP_K:
            self.results[copy] = self.narrowed(copy, *copy.args, **copy.kwargs)
        elif (
            isinstance(copy, Call)
            and copy.function == ITEM
            and copy.strides
            and (pair := self.results.get(copy.args[0]))
        ):
            self.note(NOTE)
            return self.laid_out(pair[copy.args[1]], copy.strides)
        return copy

    def search(self, like: Call, x: Node, k: int, largest: bool, in_order: bool) -> tuple[Node, Node]:
        shape = (*x.shape[:-1], k)
        both = Call((), like.dtype, TOP_K, (x, k, -1, largest, in_order), {}, None, like.reason)
        kinds = enumerate((x.dtype, torch.int64))
        best, places = (Call(shape, dtype, ITEM, (both, at), {}, dense_strides(shape)) for at, dtype in kinds)
        return best, places

    def narrowed(
        self, call: Call, x: Node, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> tuple[Node, Node] | None:
        is_plain = x.shape and x.numel and x.dtype.is_floating_point and isinstance(k, int) and k > 0
        if not is_plain or dim % len(x.shape) != len(x.shape) - 1 or (x.dtype == torch.float64 and not largest):
            return None
        *outer, length = x.shape
        run = 2 ** max(round(math.log2(length / k) / 2), 0)
        count, rest = divmod(length, run)
        if GAIN * (count + k * run + rest) > length:
            return None
        keys = build.reshape(build.narrow(x, len(outer), 0, count * run), (*outer, count, run))
        if not largest:  # NaN counts as larger than infinity
            wide = build.cast(keys, torch.float64)
            keys = where(apply("eq", wide, wide), apply("minimum", wide, 1e300), math.inf)
        best = build.reduce("max" if largest else "min", keys, [len(x.shape)])
        runs = self.search(call, build.copy(build.reshape(best, (*outer, count))), k, largest, False)[1]
        shape = (*outer, k * run + rest)
        *row, at = own_index(shape)
        first = build.mul(build.reindex(runs, shape, [*row, (at // run).capped(k - 1)]), run)
        places = build.add(first, build.cast(build.position(shape, at % run), torch.int64))
        if rest:  # what fills no run is always searched
            last = build.cast(build.position(shape, at + (count - k) * run), torch.int64)
            places = where(build.less(last, count * run), places, last)
        found, among = self.search(call, build.copy(_picked(x, places)), k, largest, sorted)
        return found, _picked(places, among)
