"""Functions that make graph nodes, with NumPy's broadcasting."""

import math
from collections.abc import Collection, Sequence

import torch

from kernelwright.compiler.ir.dtypes import HALVES, Number, coerce, compute_type
from kernelwright.compiler.ir.graph import (
    Assemble,
    Call,
    Constant,
    Input,
    Map,
    Node,
    Piece,
    Position,
    Reduce,
    Reindex,
    Scalar,
    Scan,
    Scatter,
    dim_axes,
    own_index,
)
from kernelwright.compiler.ir.index import Expr, Within, dense_strides, expr, ravel, unravel
from kernelwright.compiler.ir.ops import BIT_CASTS, OPS, REDUCTIONS
from kernelwright.compiler.ir.sizes import size_hint, varies

Operand = Node | Number


def full(shape: Sequence[int], number: Number, dtype: torch.dtype) -> Node:
    if varies(number):
        return cast(position(shape, expr(number)), dtype)  # type: ignore[arg-type]
    return Constant(tuple(shape), dtype, coerce(number, dtype))


def position(shape: Sequence[int], index: Expr) -> Node:
    return Position(
        tuple(shape), torch.int32 if max(size_hint(index.high), -size_hint(index.low)) < 2**31 else torch.int64, index
    )


def arange(size: int) -> Node:
    return position([size], own_index([size])[0])


def reindex(source: Node, shape: Sequence[int], index: Sequence[Expr]) -> Node:
    """`source[index]`, with `index` written in the axes of `shape`."""
    shape = tuple(shape)
    if shape == source.shape and list(index) == own_index(shape):
        return source
    mapping = dict(zip(dim_axes(source.shape), index, strict=True))
    match source:
        case Constant():
            return Constant(shape, source.dtype, source.number)
        case Scalar():
            return Scalar(shape, source.dtype, source.source)
        case Reindex():
            return reindex(source.source, shape, [old.substitute(mapping) for old in source.index])
    return Reindex(shape, source.dtype, source, tuple(index))


def expand(source: Node, shape: Sequence[int]) -> Node:
    if source.shape == tuple(shape):
        return source
    trailing = own_index(shape)[len(shape) - len(source.shape) :]
    return reindex(
        source, shape, [at if size != 1 else expr(0) for at, size in zip(trailing, source.shape, strict=True)]
    )


def reshape(source: Node, shape: Sequence[int]) -> Node:
    if source.shape == tuple(shape):
        return source
    return reindex(source, shape, unravel(ravel(own_index(shape), dense_strides(shape)), source.shape))


def permute(source: Node, dims: Sequence[int]) -> Node:
    shape = [source.shape[dim] for dim in dims]
    moved = dict(zip(dims, own_index(shape), strict=True))
    return reindex(source, shape, [moved[dim] for dim in range(len(dims))])


def narrow(source: Node, dim: int, start: int, length: int, step: int = 1) -> Node:
    shape = (*source.shape[:dim], length, *source.shape[dim + 1 :])
    index = own_index(shape)
    index[dim] = index[dim] * step + start
    return reindex(source, shape, index)


def along(source: Node, dim: int, rank: int) -> Node:
    """A vector laid along `dim` of a tensor with `rank` dimensions."""
    return reshape(source, [source.numel if each == dim else 1 for each in range(rank)])


def cast(source: Operand, dtype: torch.dtype) -> Node:
    """Convert to `dtype`, rounding or wrapping as a stored value would."""
    if not isinstance(source, Node):
        return full((), source, dtype)
    if source.dtype == dtype:
        return source
    if dtype == compute_type(dtype) and isinstance(source, Scalar):
        return Scalar(source.shape, dtype, source.source)
    return Map(source.shape, dtype, "cast", (source,))


def widen(source: Node) -> Node:
    return cast(source, compute_type(source.dtype))


def copy(source: Node, dtype: torch.dtype | None = None) -> Node:
    """A new tensor. With a half-precision `dtype` it is rounded only if it is stored."""
    return Map(source.shape, dtype or source.dtype, "copy", (source,))


def stored(source: Node) -> Node:
    return Map(source.shape, source.dtype, "stored", (source,))


def uncopied(node: Node) -> Node:
    """The earliest node that holds the same values in the same type."""
    while isinstance(node, Map) and node.op == "copy" and node.arguments[0].dtype == node.dtype:
        node = node.arguments[0]
    return node


def broadcast_shape(nodes: Collection[Node]) -> tuple[int, ...]:
    rank = max(len(node.shape) for node in nodes)
    dims = zip(*((1,) * (rank - len(node.shape)) + node.shape for node in nodes), strict=True)
    return tuple(max(sizes, key=size_hint) for sizes in dims)


def apply(op: str, *operands: Operand) -> Node:
    """A scalar op. Tensor operands share a compute type, which numbers take on."""
    values = operands[op == "where" :]
    dtype = compute_type(next(value.dtype for value in values if isinstance(value, Node)))
    nodes = [each if isinstance(each, Node) else full((), each, dtype) for each in operands]
    assert all(compute_type(node.dtype) == dtype for node in nodes[op == "where" :]), op
    shape = broadcast_shape(nodes)
    if dtype == torch.bool:
        op = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "ne": "xor"}.get(op, op)
    expanded = {node: expand(node, shape) for node in nodes}
    return Map(shape, OPS[op].result_type(dtype), op, tuple(expanded[node] for node in nodes))


def rounded(source: Node) -> Node:
    """Widened, with the value that it would have in memory. A kernel may hold a half-precision result unrounded."""
    origin = source.source if isinstance(source, Reindex) else source
    is_exact = source.dtype not in HALVES or isinstance(origin, Input | Call)
    return widen(source if is_exact else cast(widen(source), source.dtype))


def bit_cast(source: Node) -> Node:
    """A float's bits as an integer of its compute type's size, or the other way round."""
    return apply(BIT_CASTS[compute_type(source.dtype)][0], rounded(source))


def add(left: Operand, right: Operand) -> Node:
    return apply("add", left, right)


def sub(left: Operand, right: Operand) -> Node:
    return apply("sub", left, right)


def mul(left: Operand, right: Operand) -> Node:
    return apply("mul", left, right)


def div(left: Operand, right: Operand) -> Node:
    return apply("div", left, right)


def less(left: Operand, right: Operand) -> Node:
    return apply("lt", left, right)


def where(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    return apply("where", condition, chosen, otherwise)


def masked(source: Node, conditions: Sequence[Within]) -> Node:
    """Zero wherever a condition on the position fails."""
    values = source
    for each in conditions:
        place = position(source.shape, each.index)
        values = where(less(-1, place), values, 0) if each.may_be_under else values
        values = where(less(place, each.size), values, 0) if each.may_be_over else values
    return values if values.dtype == source.dtype else copy(values, source.dtype)


def clamp(source: Node, least: Operand | None, most: Operand | None) -> Node:
    source = source if least is None else apply("maximum", source, least)
    return source if most is None else apply("minimum", source, most)


def reduce(kind: str, source: Node, dims: Sequence[int], positions: Node | None = None, window: bool = False) -> Node:
    """Reduce over `dims`, which stay with size 1."""
    if source.dtype == torch.bool:
        counted = reduce(kind, cast(source, torch.int32), dims, positions, window)
        return counted if REDUCTIONS[kind].positional else cast(counted, torch.bool)
    dims = tuple(sorted(dims))
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(source.shape))
    if REDUCTIONS[kind].positional and positions is None:
        index = own_index(source.shape)
        flat = ravel([index[dim] for dim in dims], dense_strides([source.shape[dim] for dim in dims]))
        positions = position(source.shape, flat)
    if shape == source.shape:
        return positions or widen(source)
    return Reduce(shape, (positions or widen(source)).dtype, kind, source, dims, positions, window)


def mean(source: Node, dims: Sequence[int]) -> Node:
    return div(reduce("sum", source, dims), math.prod(source.shape[dim] for dim in dims))


def scatter(
    base: Node, values: Node, index: Sequence[Expr | Node], combine: str = "", mask: Node | None = None
) -> Node:
    """A copy of `base` with `values` stored at `index`. To be combined, they are widened, and bools too."""
    dtype = base.dtype if not combine else torch.int32 if base.dtype == torch.bool else compute_type(base.dtype)
    spread = tuple(expand(at, values.shape) if isinstance(at, Node) else at for at in index)
    start, values = stored(cast(base, dtype)), cast(values, dtype)
    return Scatter(base.shape, dtype, start, values, spread, combine, mask and expand(mask, values.shape))


def running_count(counts: Node, dim: int) -> Node:
    """A `Scan` needs more than one element."""
    return counts if counts.shape[dim] == 1 else Scan(counts.shape, counts.dtype, "sum", counts, dim)


def assemble(shape: Sequence[int], pieces: Sequence[Piece], background: Node | None = None) -> Node:
    shape = tuple(shape)
    if sum(piece.node.numel for piece in pieces) == math.prod(shape):
        background = None
        if len(pieces) == 1:
            return pieces[0].node
    whole = Assemble(shape, pieces[0].node.dtype, tuple(pieces), background)
    return _delayed_scan(whole) or whole


def _delayed_scan(whole: Assemble) -> Node | None:
    """A scan that starts late is a scan of input padded with the identity, which needs no second pass."""
    *earlier, last = whole.pieces
    scan = last.node.arguments[0] if isinstance(last.node, Map) and last.node.op == "copy" else last.node
    if not isinstance(scan, Scan) or len(earlier) > 1:
        return None
    delay = last.start[scan.dim]
    if not delay or whole.shape != tuple(size + delay * (dim == scan.dim) for dim, size in enumerate(scan.shape)):
        return None
    identity = full(whole.shape, REDUCTIONS[scan.kind].identity(scan.dtype), scan.source.dtype)
    padded = Assemble(whole.shape, scan.source.dtype, (Piece(scan.source, last.start),), identity)
    rest = whole.background or full(whole.shape, 0, whole.dtype)
    head = Assemble(whole.shape, whole.dtype, tuple(earlier), rest) if earlier else rest
    early = less(position(whole.shape, own_index(whole.shape)[scan.dim]), delay)
    return where(early, head, Scan(whole.shape, scan.dtype, scan.kind, padded, scan.dim))


def pad(source: Node, before: Sequence[int], after: Sequence[int], fill: Number) -> Node:
    """Add `fill` round the edges; negative amounts crop."""
    for dim, (first, last) in enumerate(zip(before, after, strict=True)):
        source = narrow(source, dim, max(-first, 0), source.shape[dim] + min(first, 0) + min(last, 0))
    start = tuple(max(first, 0) for first in before)
    shape = [first + size + max(last, 0) for first, size, last in zip(start, source.shape, after, strict=True)]
    return assemble(shape, [Piece(source, start)], full(shape, fill, source.dtype))
