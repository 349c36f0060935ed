"""The sort that groups tokens by expert, and what puts them back.

Keys with few values take a counting sort, which is two scans. A scatter by a sort's indices is a gather by their
inverse, which joins whatever reads it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from kernelwright.compiler.frontend.aten.gathers import gather_at
from kernelwright.compiler.frontend.aten.registry import Unsupported, known
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, apply, cast, reshape, sub
from kernelwright.compiler.ir.graph import Call, Graph, Map, Node, Reindex, own_index
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.passes.formulas import Formulas, Site
from kernelwright.compiler.passes.sorts import LONGEST_WIDE

NOTE = "uses what is known of its indices"
MOST_KINDS, MOST_COUNTERS = 1024, 1 << 24
INDICES = (torch.int32, torch.int64)


@graph_pass("permutations", measured=True)
def use_permutations(graph: Graph, context: Context) -> Graph:
    seen = _Permutations()
    formulas = Formulas(sort=seen.sort, histc=seen.histogram, index_copy=seen.unsorted, index_put=seen.assigned)
    return graph if context.generates else formulas.written_out(graph, context.target, NOTE)


def _uncast(node: Node) -> Node:
    while isinstance(node, Map) and node.op in ("cast", "copy") and {node.dtype, node.arguments[0].dtype} <= {*INDICES}:
        node = node.arguments[0]
    return node


def _ranking(node: Node) -> tuple[str, int] | None:
    """If these are the indices of a `sort` or a `topk`: which it is, and the length of its rows."""
    if not isinstance(node, Call) or node.function != "operator.getitem" or node.args[1] != 1:
        return None
    call = node.args[0]
    if not isinstance(call, Call) or not call.function.startswith(("aten.sort.", "aten.topk.")):
        return None
    op, x = call.function.split(".")[1], call.args[0]
    dim = call.kwargs.get("dim", (*call.args[1 + (op == "topk") :], -1)[0])
    return (op, x.shape[dim]) if x.shape and isinstance(dim, int) else None


def _bound(keys: Node) -> int | None:
    """A fixed number that all of them are below. None is negative."""
    while isinstance(keys := _uncast(keys), Reindex):
        keys = keys.source
    return found[1] if (found := _ranking(keys)) and not varies(found[1]) else None


def _inverted(permutation: Node) -> Node:
    places = build.arange(permutation.numel)
    return build.scatter(build.full(places.shape, 0, places.dtype), places, [permutation])


class _Permutations:
    def __init__(self) -> None:
        self.inverses: dict[Node, Node] = {}
        self.counts: dict[Node, Node] = {}
        """For keys that a counting sort has sorted, how many there are of each."""

    def inverse(self, node: Node) -> Node:
        """Raises Unsupported unless it is a vector that holds each of its own places once."""
        if (source := _uncast(node)) not in self.inverses:
            if len(node.shape) != 1 or not (found := _ranking(source)) or found[0] != "sort":
                raise Unsupported("its indices may repeat")
            self.inverses[source] = _inverted(source)
            self.inverses[self.inverses[source]] = source
        return self.inverses[source]

    def sort(self, site: Site, x: Node, dim: int = -1, descending: bool = False, stable: Any = None) -> Sequence[Node]:
        known(dim, descending)
        if len(x.shape) != 1 or x.dtype not in INDICES or descending:
            raise Unsupported("it is no list of keys in rising order")
        length, kinds = x.numel, _bound(x)
        if not kinds or kinds > MOST_KINDS or not LONGEST_WIDE < size_hint(length) <= MOST_COUNTERS // kinds:
            return build.arange(length), self.inverse(x)
        keys = cast(x, torch.int32)
        matches = cast(apply("eq", keys, reshape(build.arange(kinds), (kinds, 1))), torch.int32)
        running = build.running_count(matches, 1)
        counts = reshape(build.narrow(running, 1, length - 1, 1), [kinds])
        before = sub(build.running_count(counts, 0), counts)
        rank = gather_at(running, x.shape, [keys, own_index(x.shape)[0]])
        places = build.stored(add(gather_at(before, x.shape, [keys]), sub(rank, 1)))
        in_order = gather_at(x, x.shape, [order := _inverted(places)])
        self.inverses |= {order: places, places: order}
        self.counts[in_order] = counts
        return in_order, order

    def histogram(self, site: Site, x: Node, bins: int = 100, min: Any = 0, max: Any = 0) -> Node:
        known(bins, min, max)
        is_widened = isinstance(x, Map) and x.op == "cast" and x.dtype == torch.float32
        counts = self.counts.get(_uncast(x.operands[0] if is_widened else x))
        if not counts or (min, max, bins) != (0, counts.numel - 1, counts.numel) or bins == 1:
            raise Unsupported("its bins are not the keys of a counting sort")
        return counts

    def unsorted(self, site: Site, x: Node, dim: int, order: Node, source: Node) -> Node:
        if not x.shape or source.shape != x.shape or order.shape != (x.shape[dim],):
            raise Unsupported("it leaves a part of its base")
        index: list[Any] = own_index(x.shape)
        index[dim] = build.along(self.inverse(order), dim % len(x.shape), len(x.shape))
        return gather_at(source, x.shape, index)

    def assigned(self, site: Site, x: Node, at: Sequence[Node | None], values: Node, accumulate: bool = False) -> Node:
        if accumulate or at[-1] is None or any(at[:-1]):
            raise Unsupported("it has other indices")
        return self.unsorted(site, x, len(at) - 1, at[-1], values)
