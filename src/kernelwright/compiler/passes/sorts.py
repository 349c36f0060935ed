"""Sorts and selections inside a row's kernel.

Each element becomes one integer: its value's rank among all numbers, and then its place. Those are distinct, so the
sort is stable, and arithmetic gives back the value and the place. NaN is the largest number, and -0 equals 0.
"""

from collections.abc import Callable
from typing import Any

import torch

from kernelwright.compiler.frontend.aten.registry import Unsupported, known
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import apply, cast, less, where
from kernelwright.compiler.ir.graph import Gather, Graph, Node, Sort, own_index
from kernelwright.compiler.ir.index import Expr
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.passes import topk
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.passes.formulas import Formulas, Site

LONGEST_ON_GPU, LONGEST_ON_CPU = 4096, 1 << 30
LONGEST_WIDE, LONGEST_BISECTED = 1024, 8192
"""On a GPU: for keys of 64 bits, past which PyTorch's radix sort is faster; and where one element is wanted."""
LEAST_SHARE = 16
"""`topk` sorts its row only if it takes one element in this many, or more."""
MOST_PICKED, LONGEST_PICKED = 8, 512
"""`topk` picks this many in turn, each by a sweep of a row this long."""
KEY_BITS = {torch.bool: 2, torch.uint8: 9, torch.int8: 8, torch.int16: 16, torch.bfloat16: 16, torch.float16: 19}
NOTE = "sorts each row inside its kernel"
SORTS, TOP_K = Formulas(), Formulas()
Found = tuple[Node, Node]
"""Values and their places."""


@graph_pass("sorts", measured=True, breaks_ties=True)
def write_out_sorts(graph: Graph, context: Context) -> Graph:
    return graph if context.generates else SORTS.written_out(graph, context.target, NOTE)


@graph_pass("topk by sorting", measured=True, breaks_ties=True)
def topk_by_sorting(graph: Graph, context: Context) -> Graph:
    return graph if context.generates else TOP_K.written_out(graph, context.target, NOTE)


def _mirrored(bits: Node) -> Node:
    """Between a float's bits and an integer that compares as the float does, either way."""
    sign = apply("shift_right", bits, 8 * bits.dtype.itemsize - 1)
    return apply("xor", bits, apply("and", sign, torch.iinfo(bits.dtype).max))


def _key(x: Node) -> Node:
    """Its first KEY_BITS bits order the numbers."""
    if x.dtype.is_floating_point:
        key = _mirrored(build.bit_cast(build.add(x := build.rounded(x), 0)))
        return where(apply("eq", x, x), key, torch.iinfo(key.dtype).max)
    return apply("shift_left", cast(x, torch.int32), 32 - KEY_BITS[x.dtype]) if x.dtype in KEY_BITS else x


def _looked_up(source: Node, dim: int, places: Node) -> Node:
    index: list[Expr | Node] = [*own_index(places.shape)]
    index[dim] = places
    return Gather(places.shape, source.dtype, source, tuple(index))


class Order:
    """`x` sorted along `dim`. `found` reads any part of `packed`. With a `count`, that has only the first few."""

    def __init__(
        self, site: Site, x: Node, dim: int, descending: bool = False, count: int = 0, for_one: bool = False
    ) -> None:
        known(dim, descending)
        self.count = count
        self.x = x = x if x.shape else build.reshape(x, [1])
        self.dim, self.descending, self.length = dim % len(x.shape), descending, x.shape[dim]
        longest = LONGEST_ON_GPU if x.dtype in KEY_BITS else LONGEST_WIDE
        longest = LONGEST_BISECTED if for_one and x.dtype.itemsize < 8 else longest
        if varies(self.length) or self.length > (LONGEST_ON_CPU if site.target.is_cpu else longest):
            raise Unsupported("its rows are too long, or dynamic")
        self.place = build.position(x.shape, own_index(x.shape)[self.dim])
        self.spare = 32 - KEY_BITS.get(x.dtype, 32)
        self.is_narrow = not site.target.is_cpu and 2 * self.length <= 1 << self.spare
        key = apply("xor", _key(x), -1) if descending else _key(x)
        if key.dtype == torch.int64:  # by the low half, and then by the high half
            first = self.places(self.sorted(cast(apply("xor", key, 1 << 31), torch.int32)))
            high = _looked_up(cast(apply("shift_right", key, 32), torch.int32), self.dim, first)
            self.packed = _looked_up(first, self.dim, self.places(self.sorted(high)))
        else:
            self.packed = self.sorted(key, less(build.bit_cast(x), 0) if x.dtype.is_floating_point else None)

    def sorted(self, key: Node, is_negative: Node | None = None) -> Node:
        """The last bit keeps the sign of a zero."""
        tag = apply("shift_left", self.place, 1)
        tag = apply("or", tag, cast(is_negative, torch.int32)) if is_negative else tag
        key = apply("and", key, -1 << self.spare) if self.spare else key
        if not self.is_narrow:
            key, tag = apply("shift_left", cast(key, torch.int64), 32), cast(tag, torch.int64)
        packed = apply("or", key, tag)
        shape = (*packed.shape[: self.dim], self.count or self.length, *packed.shape[self.dim + 1 :])
        return Sort(shape, packed.dtype, packed, self.dim) if self.length > 1 else packed

    def places(self, packed: Node) -> Node:
        tag = apply("and", packed, (1 << self.spare) - 1) if self.is_narrow else cast(packed, torch.int32)
        return apply("shift_right", tag, 1)

    def found(self, packed: Node) -> Found:
        dtype = self.x.dtype
        if dtype.itemsize == 8:
            return _looked_up(self.x, self.dim, packed), packed
        key = packed if self.is_narrow else cast(apply("shift_right", packed, 32), torch.int32)
        key = apply("xor", key, -1) if self.descending else key
        if not dtype.is_floating_point:
            return apply("shift_right", key, self.spare), self.places(packed)
        size = apply("and", _mirrored(key), (1 << 31) - (1 << self.spare))
        sign = apply("shift_left", cast(packed, torch.int32), 31)
        return build.bit_cast(apply("or", size, sign)), self.places(packed)

    def at(self, rank: Node | int) -> Found:
        """One element of each row. A reduction picks it, so that the sorted row is never stored."""
        wanted = where(apply("eq", self.place, rank), self.packed, torch.iinfo(self.packed.dtype).min)
        return self.found(build.reduce("max", wanted, [self.dim]))


@SORTS.of("sort")
def sort(site: Site, x: Node, dim: int = -1, descending: bool = False, stable: Any = None) -> Found:
    order = Order(site, x, dim, descending)
    return order.found(order.packed)


@SORTS.of("kthvalue")
def kth_value(site: Site, x: Node, k: int, dim: int = -1, keepdim: bool = False) -> Found:
    known(k)
    if not x.dtype.is_floating_point:
        raise Unsupported("integers often tie, and PyTorch picks among them in its own way")
    return Order(site, x, dim, for_one=True).at(k - 1)


def _median(skips_nan: bool) -> Callable[..., Node | Found]:
    def median(site: Site, x: Node, dim: int | None = None, keepdim: bool = False) -> Node | Found:
        order = Order(site, build.reshape(x, [x.numel]) if dim is None else x, dim or 0, for_one=True)
        rank: Any = (order.length - 1) // 2
        if x.dtype.is_floating_point:
            numbers = build.reduce("sum", cast(apply("eq", order.x, order.x), torch.int32), [order.dim])
            if skips_nan:
                rank = where(less(0, numbers), apply("shift_right", build.sub(numbers, 1), 1), rank)
            else:
                rank = where(less(numbers, order.length), numbers, rank)  # the first NaN
        return order.at(rank)[0] if dim is None else order.at(rank)

    return median


SORTS.of("median")(_median(skips_nan=False))
SORTS.of("nanmedian")(_median(skips_nan=True))


@TOP_K.of("topk")
def top_k(site: Site, x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Found:
    """A few of a short row, or so many that the passes of topk.py would do little or nothing."""
    known(k)
    if x.shape and x.dtype.is_floating_point and x.dtype.itemsize < 8 and 0 < k <= MOST_PICKED:
        shortest = topk.LONGEST_ON_CPU if site.target.is_cpu else k
        if not varies(*x.shape) and shortest < x.shape[dim] <= LONGEST_PICKED:
            order = Order(site, x, dim, largest, k)
            return order.found(order.packed)
    if not x.shape or not x.dtype.is_floating_point or LEAST_SHARE * k < x.shape[dim] or not sorted:
        raise Unsupported("it needs less than a sort")
    is_short = x.shape[dim] <= (topk.LONGEST_ON_CPU if site.target.is_cpu else topk.MOST_RANKED)
    if is_short and dim % len(x.shape) == len(x.shape) - 1:
        raise Unsupported("ranks serve")
    order = Order(site, x, dim, largest)
    return order.found(build.narrow(order.packed, order.dim, 0, k))
