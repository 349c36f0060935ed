"""`topk`, with less work and without a library call.

The k best of a long row lie in the k runs whose own best are the best, so only those need be searched. In a short row,
an element's rank is the number that beat it, which is a plain sum. Results are stored, or each reader would follow the
whole chain of lookups again.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import apply, less, where
from kernelwright.compiler.ir.graph import Call, Gather, Graph, Node, own_index
from kernelwright.compiler.ir.index import dense_strides
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.passes.base import Context, graph_pass

NOTE = "topk searches only the runs with the best maxima"
RANKS_NOTE = "topk counts how many elements beat each one"
TOP_K, ITEM = "aten.topk.default", "operator.getitem"
GAIN, GAIN_FOR_RANKS = 4, 1.5
"""The two searches together must be this many times shorter than the row."""
MOST_RANKED = 512
"""The work grows with the square of a row's length, so a longer row is narrowed first."""
FEW_ROWS = 16
LONGEST_ON_CPU = 32
"""Past this, PyTorch's partial sort is as fast as ranks."""

Found = tuple[Node, Node]
"""Values and their places."""
Search = Callable[[Node, bool], Found | None]
"""Of a tensor, and whether that holds the best of each run."""


@graph_pass("narrow topk", algebraic=True, measured=True, fixed_sizes=True)
def narrow_topk(graph: Graph, context: Context) -> Graph:
    return _Narrower(graph).run() if _selects(graph) else graph


@graph_pass("topk by ranks", algebraic=True, measured=True, fixed_sizes=True, breaks_ties=True)
def topk_by_ranks(graph: Graph, context: Context) -> Graph:
    return _Ranker(graph).run() if _selects(graph) else graph


@graph_pass("routing", breaks_ties=True)
def route_by_ranks(graph: Graph, context: Context) -> Graph:
    """For a router in decoding, where PyTorch's `topk` takes as long as an expert."""
    return _Router(graph).run() if context.generates and context.target.cuda_cpp and _selects(graph) else graph


def _selects(graph: Graph) -> bool:
    return any(isinstance(node, Call) and node.function == TOP_K for node in graph.nodes())


def _picked(source: Node, places: Node) -> Node:
    return Gather(places.shape, source.dtype, source, (*own_index(places.shape)[:-1], places))


def _narrowed(x: Node, k: int, largest: bool, gain: float, search: Search, of_runs: bool = False) -> Found | None:
    *outer, length = x.shape
    run = 2 ** max(round(math.log2(length / k) / 2), 0)
    count, rest = divmod(length, run)
    if gain * (count + k * run + rest) > length:
        return None
    keys = build.reshape(build.narrow(x, len(outer), 0, count * run), (*outer, count, run))
    if not largest and not of_runs:  # NaN counts as larger than infinity, which takes a wider type to say
        if x.dtype == torch.float64:
            return None
        wide = build.cast(keys, torch.float64)
        keys = where(apply("eq", wide, wide), apply("minimum", wide, 1e300), math.inf)
    best = build.reduce("max" if largest else "min", keys, [len(x.shape)])
    if not (runs := search(build.copy(build.reshape(best, (*outer, count))), True)):
        return None
    shape = (*outer, k * run + rest)
    *row, at = own_index(shape)
    first = build.mul(build.reindex(runs[1], shape, [*row, (at // run).capped(k - 1)]), run)
    places = build.add(first, build.cast(build.position(shape, at % run), torch.int64))
    if rest:  # what fills no run is always searched
        last = build.cast(build.position(shape, at + (count - k) * run), torch.int64)
        places = where(less(last, count * run), places, last)
    found = search(build.copy(_picked(x, places)), False)
    return found and (found[0], build.stored(_picked(places, found[1])))


def _ranked(x: Node, k: int, largest: bool, counter: torch.dtype = torch.int32) -> Found:
    """NaN counts as larger than infinity, and the earlier place wins a tie."""
    *outer, length = x.shape
    is_number, place = apply("eq", x, x), build.position(x.shape, own_index(x.shape)[-1])
    key, turn = where(is_number, x, math.inf), where(is_number, place, build.add(place, -length if largest else length))
    key, turn = build.stored(key), build.stored(turn)
    mine, my_turn = (build.reshape(each, (*outer, length, 1)) for each in (key, turn))
    theirs, their_turn = (build.reshape(each, (*outer, 1, length)) for each in (key, turn))
    wins_tie = apply("and", apply("eq", mine, theirs), less(their_turn, my_turn))
    is_beaten = apply("or", less(mine, theirs) if largest else less(theirs, mine), wins_tie)
    ranks = build.reduce("sum", build.cast(is_beaten, counter), [len(x.shape)])
    shape = (*outer, k, length)
    wanted, each = (build.cast(build.position(shape, at), counter) for at in own_index(shape)[-2:])
    has_it = apply("eq", build.reshape(ranks, (*outer, 1, length)), wanted)
    places = build.reshape(build.reduce("sum", where(has_it, each, 0), [len(x.shape)]), (*outer, k))
    places = build.cast(places, torch.int64)
    return build.stored(_picked(x, places)), places


class _Selector(Rebuilder):
    """Rewrites each `topk` along a last dimension."""

    title = ""

    def __init__(self, old: Graph) -> None:
        super().__init__(old)
        self.results: dict[Node, Found | None] = {}

    def select(self, call: Call, x: Node, k: int, largest: bool, in_order: bool) -> Found | None:
        raise NotImplementedError

    def replace(self, old: Node, copy: Node) -> Node:
        if isinstance(copy, Call) and copy.function == TOP_K:
            self.results[copy] = self.rewritten(copy, *copy.args, **copy.kwargs)
        elif (
            isinstance(copy, Call)
            and copy.function == ITEM
            and copy.strides
            and (pair := self.results.get(copy.args[0]))
        ):
            self.note(self.title)
            return self.laid_out(pair[copy.args[1]], copy.strides)
        return copy

    def rewritten(
        self, call: Call, x: Node, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> Found | None:
        is_plain = x.shape and x.numel and x.dtype.is_floating_point and isinstance(k, int) and k > 0
        if not is_plain or dim % len(x.shape) != len(x.shape) - 1:
            return None
        return self.select(call, x, k, largest, sorted)


class _Narrower(_Selector):
    title = NOTE

    def select(self, call: Call, x: Node, k: int, largest: bool, in_order: bool) -> Found | None:
        def search(among: Node, of_runs: bool) -> Found:
            shape = (*among.shape[:-1], k)
            both = Call((), call.dtype, TOP_K, (among, k, -1, largest, in_order and not of_runs), {}, None, call.reason)
            kinds = enumerate((among.dtype, torch.int64))
            best, places = (Call(shape, dtype, ITEM, (both, at), {}, dense_strides(shape)) for at, dtype in kinds)
            return best, places

        return _narrowed(x, k, largest, GAIN, search)


class _Ranker(_Selector):
    title = RANKS_NOTE

    def select(self, call: Call, x: Node, k: int, largest: bool, in_order: bool) -> Found | None:
        def search(among: Node, of_runs: bool) -> Found | None:
            if among.shape[-1] <= MOST_RANKED:
                return _ranked(among, k, largest)
            return _narrowed(among, k, largest, GAIN_FOR_RANKS, lambda x, more: search(x, of_runs or more), of_runs)

        return None if self.graph.device.type == "cpu" and x.shape[-1] > LONGEST_ON_CPU else search(x, False)


class _Router(_Selector):
    title = RANKS_NOTE

    def select(self, call: Call, x: Node, k: int, largest: bool, in_order: bool) -> Found | None:
        if varies(x.shape[-1]) or x.shape[-1] > MOST_RANKED or size_hint(x.numel) > FEW_ROWS * x.shape[-1]:
            return None
        best, places = _ranked(x, k, largest, torch.float32)
        return build.copy(best.operands[0]), build.stored(places)
