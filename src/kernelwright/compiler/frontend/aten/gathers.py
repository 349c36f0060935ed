"""Reading at positions that come from data or from arithmetic."""

from collections.abc import Sequence
from typing import Any

import torch

from kernelwright.compiler.frontend.aten.registry import Result, Unsupported, lowers, optional
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.graph import Constant, Gather, Node, own_index
from kernelwright.compiler.ir.index import Expr, expr
from kernelwright.compiler.ir.sizes import varies

MAX_EDGES = 1 << 16


def gather_at(source: Node, shape: Sequence[int], index: Sequence[Expr | Node]) -> Node:
    spread = tuple(build.expand(at, shape) if isinstance(at, Node) else at for at in index)
    return Gather(tuple(shape), source.dtype, source, spread)


@lowers("gather")
def gather(out: Result, x: Node, dim: int, positions: Node, sparse_grad: bool = False) -> Node:
    x = x if x.shape else build.reshape(x, [1])
    index: list[Expr | Node] = [*own_index(out.shape)] or [expr(0)]
    index[dim] = positions
    return gather_at(x, out.shape, index)


@lowers("index_select")
def index_select(out: Result, x: Node, dim: int, positions: Node) -> Node:
    return gather(out, x, dim, build.along(positions, dim % max(len(out.shape), 1), len(out.shape)))


@lowers("embedding")
def embedding(out: Result, table: Node, ids: Node, *_: Any) -> Node:
    return gather_at(table, out.shape, [build.reshape(ids, (*ids.shape, 1)), own_index(out.shape)[-1]])


@lowers("index.Tensor _unsafe_index.Tensor")
def advanced_index(out: Result, x: Node, indices: Sequence[Node | None]) -> Node:
    given = {dim: node for dim, node in enumerate(indices) if node is not None}
    if any(node.dtype not in (torch.int32, torch.int64) for node in given.values()):
        raise Unsupported("it indexes with a mask")
    rank = max(len(node.shape) for node in given.values())
    # The indexed dimensions stay in place when they are adjacent, and go first when they are not.
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    free = own_index(out.shape)
    del free[first : first + rank]
    index: list[Expr | Node] = []
    for dim, size in enumerate(x.shape):
        if dim in given:
            at = build.reshape(given[dim], given[dim].shape + (1,) * (len(out.shape) - first - rank))
            index.append(build.where(build.less(at, 0), build.add(at, size), at))
        else:
            index.append(free.pop(0))
    return gather_at(x, out.shape, index)


lowers("scatter scatter_reduce index_add index_copy index_fill index_reduce _unsafe_index_put")(optional)
lowers("put histc embedding_dense_backward nonzero_static _unsafe_masked_index_put_accumulate")(optional)


@lowers("index_put")
def assign_where(out: Result, x: Node, indices: Sequence[Node | None], new: Node, accumulate: bool = False) -> Node:
    """`x[mask] = number`, which unlike other scatters has one writer for each element."""
    *skipped, mask = indices
    if accumulate or any(skipped) or mask is None or mask.dtype != torch.bool or new.numel != 1:
        optional()
    mask = build.reshape(mask, mask.shape + (1,) * (len(x.shape) - len(skipped) - len(mask.shape)))
    return build.where(mask, build.cast(build.reshape(new, ()), x.dtype), x)


@lowers("scatter.value")
def assign_one_in_each_row(out: Result, x: Node, dim: int, positions: Node, number: Any) -> Node:
    """As in a one-hot code, and in the gradient of a loss over classes."""
    return build.where(_is_hit(x, dim, positions), build.cast(number, x.dtype), x)


@lowers("scatter_add")
def add_one_in_each_row(out: Result, x: Node, dim: int, positions: Node, terms: Node) -> Node:
    """To a constant, as in the gradient of a `gather`."""
    if not isinstance(x, Constant) or terms.shape != positions.shape or not x.dtype.is_floating_point:
        optional()
    return build.where(_is_hit(x, dim, positions), build.add(x, terms), x)


def _is_hit(x: Node, dim: int, positions: Node) -> Node:
    if not x.shape or positions.shape != tuple(
        1 if each == dim % len(x.shape) else n for each, n in enumerate(x.shape)
    ):
        optional()
    places = build.cast(build.position([x.shape[dim]], own_index([x.shape[dim]])[0]), positions.dtype)
    wanted = gather_at(places, positions.shape, [positions])  # which fails on one that is out of range
    return build.apply("eq", build.along(places, dim % len(x.shape), len(x.shape)), wanted)


@lowers("searchsorted.Tensor")
def search(out: Result, edges: Node, x: Node, right: bool = False, side: Any = None, **options: Any) -> Node:
    """The very steps of PyTorch's bisection, so that edges that are not sorted give its answer too."""
    count = edges.shape[-1]
    if sorter := options.get("sorter"):
        edges = gather(Result(edges.shape, edges.dtype), edges, -1, sorter)
    if edges.dtype != x.dtype or x.dtype == torch.bool or varies(count) or count > MAX_EDGES:
        raise Unsupported("its edges are too many, dynamic or of another type")
    low, high = (build.full(out.shape, bound, torch.int32) for bound in (0, count))
    for _ in range(count.bit_length()):
        middle = build.apply("shift_right", build.add(low, high), 1)
        row = own_index(out.shape)[: len(edges.shape) - 1]
        edge = gather_at(edges, out.shape, [*row, build.clamp(middle, None, count - 1)])
        stays = build.apply(
            "or", build.apply("lt" if right or side == "right" else "le", x, edge), build.less(high, build.add(low, 1))
        )
        low, high = build.where(stays, low, build.add(middle, 1)), build.where(stays, middle, high)
    return low


lowers("bucketize.Tensor")(lambda out, x, edges, **options: search(out, edges, x, **options))


def _edge_pad(out: Result, x: Node, amounts: Sequence[int], reflect: bool) -> Node:
    index = own_index(out.shape)
    for dim, before in zip(range(-1, -len(x.shape) - 1, -1), amounts[::2], strict=False):
        last = x.shape[dim] - 1
        at = index[dim] - before
        clamped = (0 - (0 - at).capped(0)).capped(last)
        # Reflection goes back from the edge by as much as clamping cut off.
        index[dim] = clamped * 2 - at if reflect else clamped
    return build.reindex(x, out.shape, index)


lowers("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda out, x, amounts: _edge_pad(out, x, amounts, True))
lowers("replication_pad1d replication_pad2d replication_pad3d")(
    lambda out, x, amounts: _edge_pad(out, x, amounts, False)
)
