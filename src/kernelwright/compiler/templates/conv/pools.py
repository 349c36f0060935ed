"""Finds the convolutions whose results are only pooled, so that a kernel need never store them."""

from kernelwright.compiler.ir.contractions import Convolution
from kernelwright.compiler.ir.graph import Graph, Map, Node, Reduce, Reindex, own_index
from kernelwright.compiler.ir.rebuild import marked
from kernelwright.compiler.passes.base import Context, graph_pass

MAX_STEPS = 32


@graph_pass("mark pools", exact=True, needs=lambda target: target.cuda_cpp or target.is_cpu)
def mark_pools(graph: Graph, context: Context) -> Graph:
    return marked(graph, {node: {"pool": _window_of(pool)} for node, pool in find_pools(graph).items()})


def find_pools(graph: Graph) -> dict[Convolution, Reduce]:
    readers = graph.readers()
    found = ((node, _pool_after(node, readers)) for node in graph.nodes() if isinstance(node, Convolution))
    return {node: pool for node, pool in found if pool}


def _window_of(pool: Reduce) -> tuple[int, ...]:
    return tuple(pool.source.shape[dim] for dim in pool.dims)


def _pool_after(start: Convolution, readers: dict[Node, set[Node | None]]) -> Reduce | None:
    seen: set[Node] = {start}
    stack: list[Node] = [start]
    ends: set[Node | None] = set()
    while stack and len(seen) < MAX_STEPS:
        for reader in readers[stack.pop()] - seen:
            if isinstance(reader, Map):
                seen.add(reader)
                stack.append(reader)
            else:
                ends.add(reader)
    taps = ends.pop() if len(ends) == 1 and not stack else None
    if not isinstance(taps, Reindex) or len(readers[taps]) != 1:
        return None
    (pool,), rank = readers[taps], len(start.shape)
    if not isinstance(pool, Reduce) or pool.positions or pool.dims != tuple(range(rank, 2 * rank - 2)):
        return None
    index = own_index(taps.shape)
    places = [at * size + tap for at, size, tap in zip(index[2:rank], _window_of(pool), index[rank:], strict=False)]
    return pool if list(taps.index) == index[:2] + places and taps.shape[:2] == start.shape[:2] else None
