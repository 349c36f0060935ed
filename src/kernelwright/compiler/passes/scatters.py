"""Scatters as kernels of ours, which compute their values and positions as they go.

A CPU takes the values of each position in order. A GPU uses atomics, whose order is open, so there PyTorch keeps what
depends on the order while deterministic algorithms are on.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from kernelwright.compiler.frontend.aten.registry import Unsupported, known
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, apply, cast, less, mul, reshape, sub, where
from kernelwright.compiler.ir.dtypes import HALVES, compute_type
from kernelwright.compiler.ir.folding import number_in
from kernelwright.compiler.ir.graph import Graph, Node, Piece, Scan, changed, own_index
from kernelwright.compiler.ir.index import Expr, unravel
from kernelwright.compiler.ir.ops import Reduction
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.passes.formulas import Formulas, Site
from kernelwright.compiler.target import Target

COMBINES = {None: "", "amax": "maximum", "amin": "minimum", "prod": "mul", "multiply": "mul"}
COMBINES |= dict.fromkeys(["sum", "add", "mean"], "add")
PARTS, LEAST_PER_BIN = 64, 16
"""A long histogram is counted in parts, which do not contend."""
FEW_ELEMENTS = 1 << 20
FORMULAS = Formulas()
Index = Sequence[Expr | Node]


@graph_pass("scatters", measured=True)
def write_out_scatters(graph: Graph, context: Context) -> Graph:
    if context.generates:  # a step writes its caches with plain stores
        return graph
    return FORMULAS.written_out(graph, context.target, "stores its values as they are computed")


def scattered(target: Target, x: Node, values: Node, index: Index, combine: str = "", mask: Node | None = None) -> Node:
    """`build.scatter`, unless the target cannot do it as it must be done."""
    if any(isinstance(at, Node) and at.dtype not in (torch.int32, torch.int64) for at in index):
        raise Unsupported("it indexes with a mask")
    if combine and x.dtype in HALVES and size_hint(x.numel) > max(2 * size_hint(values.numel), FEW_ELEMENTS):
        raise Unsupported("a float32 copy of its base would cost more than the scatter")
    is_racy = combine == "add" and x.dtype.is_floating_point if combine else number_in(values) is None
    if not target.is_cpu and (combine == "mul" or (is_racy and torch.are_deterministic_algorithms_enabled())):
        raise Unsupported("no atomic does this")
    return changed(build.scatter(x, values, index, combine, mask), is_racy=is_racy and not target.is_cpu)


def _reduced(site: Site, x: Node, values: Node, index: Index, kind: str | None, include_self: bool = True) -> Node:
    combine = COMBINES[kind]
    if not include_self:
        identity = Reduction(combine).identity(x.dtype)
        start = scattered(site.target, x, build.full(values.shape, identity, x.dtype), index)
    total = scattered(site.target, x if include_self else start, values, index, combine)
    if kind != "mean":
        return total
    if not x.dtype.is_floating_point and total.dtype != x.dtype:
        raise Unsupported("its sums and counts wrap")
    ones = build.full(values.shape, 1, torch.int32)
    count = scattered(site.target, build.full(x.shape, include_self, torch.int32), ones, index, "add")
    count = cast(build.clamp(count, 1, None), total.dtype)
    if x.dtype.is_floating_point:
        return build.div(total, count)
    rest = apply("remainder", total, count)
    return sub(apply("quotient", total, count), cast(less(rest, 0), total.dtype))


def _with_a_dimension(x: Node) -> Node:
    return x if x.shape else reshape(x, [1])


def _filling(number: Any, dtype: torch.dtype, shape: Sequence[int]) -> Node:
    return build.expand(cast(cast(number, compute_type(dtype)), dtype), shape)


def _wrapped(at: Node, size: int) -> Node:
    return where(less(at, 0), add(at, size), at) if at.dtype in (torch.int32, torch.int64) else at


def _along(shape: Sequence[int], dim: int, positions: Node) -> Index:
    index: list[Expr | Node] = [*own_index(shape)]
    index[dim] = positions
    return index


@FORMULAS.of("scatter scatter_reduce")
def scatter(site: Site, x: Node, dim: int, at: Node, source: Any, reduce: str | None = None, **options: bool) -> Node:
    x, at = _with_a_dimension(x), _with_a_dimension(at)
    if isinstance(source, Node) and source.shape:
        values = build.reindex(source, at.shape, own_index(at.shape))
    else:
        values = _filling(source, x.dtype, at.shape)
    return _reduced(site, x, values, _along(at.shape, dim, at), reduce, **options)


FORMULAS.of("scatter_add")(functools.partial(scatter, reduce="sum"))


@FORMULAS.of("index_copy index_reduce")
def index_reduce(site: Site, x: Node, dim: int, at: Node, source: Node, kind: Any = None, **options: bool) -> Node:
    x = _with_a_dimension(x)
    dim %= len(x.shape)
    values = reshape(source, (*x.shape[:dim], at.numel, *x.shape[dim + 1 :]))
    return _reduced(site, x, values, _along(values.shape, dim, build.along(at, dim, len(x.shape))), kind, **options)


@FORMULAS.of("index_add")
def index_add(site: Site, x: Node, dim: int, at: Node, source: Node, alpha: Any = 1) -> Node:
    return index_reduce(site, x, dim, at, source if alpha == 1 else mul(source, _filling(alpha, x.dtype, ())), "sum")


@FORMULAS.of("index_fill")
def index_fill(site: Site, x: Node, dim: int, at: Node, value: Any) -> Node:
    if isinstance(value, Node) and value.dtype != x.dtype:
        raise Unsupported("its value must be checked as it is converted")
    shape = list(_with_a_dimension(x).shape)
    size, shape[dim] = shape[dim], at.numel
    return index_reduce(site, x, dim, _wrapped(at, size), _filling(value, x.dtype, shape))


@FORMULAS.of("index_put _unsafe_index_put")
def index_put(site: Site, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False) -> Node:
    given = {dim: node for dim, node in enumerate(indices) if node is not None}
    if not given or any(node.dtype not in (torch.int32, torch.int64) for node in given.values()):
        raise Unsupported("it indexes with a mask")
    common = build.broadcast_shape(given.values())
    # The indexed dimensions stay in place when they are adjacent, and go first when they are not.
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    kept = [size for dim, size in enumerate(x.shape) if dim not in given]
    shape = (*kept[:first], *common, *kept[first:])
    free = own_index(shape)
    del free[first : first + len(common)]
    index = [
        reshape(_wrapped(given[dim], size), given[dim].shape + (1,) * (len(kept) - first))
        if dim in given
        else free.pop(0)
        for dim, size in enumerate(x.shape)
    ]
    values = build.expand(reshape(values, values.shape[max(len(values.shape) - len(shape), 0) :]), shape)
    return scattered(site.target, x, values, index, "add" if accumulate else "")


@FORMULAS.of("_unsafe_masked_index_put_accumulate")
def accumulate_where(site: Site, x: Node, mask: Node, indices: Sequence[Node | None], values: Node) -> Node:
    inside = [at and build.clamp(at, -size, size - 1) for at, size in zip(indices, x.shape, strict=False)]
    return index_put(site, x, inside, where(mask, values, 0), True)


@FORMULAS.of("nonzero_static")
def first_places(site: Site, x: Node, size: int, fill_value: int = -1) -> Node:
    known(size, fill_value)
    if x.numel == 1 or varies(*x.shape):
        raise Unsupported("it has one element, or a dynamic number")
    is_set = reshape(cast(x, torch.bool), [x.numel])
    ranks = sub(Scan(is_set.shape, torch.int64, "sum", cast(is_set, torch.int64), 0), 1)
    digits = unravel(own_index(is_set.shape)[0], x.shape)
    places = [
        Piece(reshape(cast(build.position([x.numel], at), torch.int64), (x.numel, 1)), (0, dim))
        for dim, at in enumerate(digits)
    ]
    values, ranks = build.assemble((x.numel, len(digits)), places), reshape(ranks, (x.numel, 1))
    is_kept = apply("and", reshape(is_set, ranks.shape), less(ranks, size))
    return build.scatter(
        build.full(site.shape, fill_value, torch.int64), values, _along(values.shape, 0, ranks), mask=is_kept
    )


@FORMULAS.of("put")
def put(site: Site, x: Node, at: Node, source: Node, accumulate: bool = False) -> Node:
    flat, at, source = (reshape(each, [each.numel]) for each in (x, at, source))
    return index_put(site, flat, [at], source, accumulate)


@FORMULAS.of("embedding_dense_backward")
def embedding_gradient(site: Site, gradient: Node, ids: Node, rows: int, padding: int, by_frequency: bool) -> Node:
    known(padding)
    ids, values = reshape(ids, (ids.numel, 1)), reshape(gradient, (ids.numel, site.shape[1]))
    counted = apply("ne", ids, padding) if padding >= 0 else None
    zeros = build.full(site.shape, 0, site.dtype)
    total = scattered(site.target, zeros, values, _along(values.shape, 0, ids), "add", counted)
    if not by_frequency:
        return total
    return build.div(total, cast(build.clamp(reshape(counts(site.target, ids, rows), (rows, 1)), 1, None), total.dtype))


def counts(target: Target, bins: Node, size: int, mask: Node | None = None) -> Node:
    """How often each of `size` numbers occurs."""
    length, dtype = bins.numel, torch.int32 if varies(bins.numel) or bins.numel < 2**31 else torch.int64
    parts = 1 if varies(length, size) or length < PARTS * LEAST_PER_BIN * size else PARTS
    shape = (parts, -(-length // parts))

    def in_parts(node: Node) -> Node:
        return reshape(build.pad(reshape(node, [length]), [0], [math.prod(shape) - length], 0), shape)

    if math.prod(shape) != length:
        mask = mask or build.full(bins.shape, True, torch.bool)
    zeros, index = build.full((parts, size), 0, dtype), _along(shape, 1, in_parts(bins))
    each = scattered(target, zeros, build.full(shape, 1, dtype), index, "add", mask and in_parts(mask))
    return reshape(build.reduce("sum", each, [0]), [size])


@FORMULAS.of("histc")
def histogram(site: Site, x: Node, bins: int = 100, min: Any = 0, max: Any = 0) -> Node:
    known(bins, min, max)
    if x.dtype in (torch.int32, torch.int64) and max == int(min) + bins - 1 > min == int(min):  # a bin for each number
        is_inside = apply("and", apply("le", int(min), x), apply("le", x, int(max)))
        return counts(site.target, sub(x, int(min)), bins, is_inside)
    if x.dtype in HALVES or not x.dtype.is_floating_point or not (math.isfinite(min) and math.isfinite(max)):
        raise Unsupported("a CPU and a GPU bin such numbers differently")
    low, high = (build.full((), each, x.dtype) for each in (min, max))
    if min == max:
        low, high = (reshape(build.reduce(kind, x, range(len(x.shape))), ()) for kind in ("min", "max"))
        is_finite = [less(apply("abs", each), math.inf) for each in (low, high)]
        site.require(apply("and", *is_finite), "torch.histc: the range is not finite")
        margin = cast(apply("eq", low, high), x.dtype)
        low, high = sub(low, margin), add(high, margin)
    is_inside = apply("and", apply("le", low, x), apply("le", x, high))
    place = build.div(mul(sub(x, low), bins), sub(high, low))
    place = cast(where(less(place, bins), place, bins - 1), torch.int32)
    return counts(site.target, place, bins, is_inside)
