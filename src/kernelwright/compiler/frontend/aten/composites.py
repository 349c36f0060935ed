"""Ops that PyTorch has kernels for, and that are a few others put together."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from kernelwright.compiler.frontend.aten.contractions import add_matmul, matmul
from kernelwright.compiler.frontend.aten.gathers import gather_at
from kernelwright.compiler.frontend.aten.pointwise import is_infinite, negative, pointwise, scaled
from kernelwright.compiler.frontend.aten.reductions import norm
from kernelwright.compiler.frontend.aten.registry import LOWERINGS, Result, Unsupported, known, lowers, optional
from kernelwright.compiler.frontend.aten.views import diagonal
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.build import add, apply, cast, div, less, mul, reshape, sub, where
from kernelwright.compiler.ir.dtypes import compute_type
from kernelwright.compiler.ir.graph import Node, Piece, own_index
from kernelwright.compiler.ir.sizes import varies

MOST_CANDIDATES, MOST_PAIRS = 128, 1 << 26

for _view in "alias diagonal expand permute split_with_sizes squeeze t transpose unfold unsqueeze".split():  # noqa: SIM905
    lowers(f"{_view}_copy")(LOWERINGS[_view])
for _view in ("select.int", "slice.Tensor", "split.Tensor", "unbind.int", "view.default"):
    lowers(_view.replace(".", "_copy."))(LOWERINGS[_view])
lowers("narrow_copy")(lambda out, x, dim, start, length: LOWERINGS["slice.Tensor"](out, x, dim, start))
lowers("vdot")(matmul)
lowers("dist")(lambda out, x, y, p=2: norm(out, sub(*(cast(each, compute_type(out.dtype)) for each in (x, y))), p))


@lowers("trace")
def trace(out: Result, x: Node) -> Node:
    return build.reduce("sum", cast(diagonal(Result((min(x.shape),), x.dtype), x), out.dtype), [0])


@lowers("addr")
def add_outer_product(out: Result, x: Node, column: Node, row: Node, beta: Any = 1, alpha: Any = 1) -> Node:
    known(beta, alpha)
    x, column, row = (cast(each, out.dtype) for each in (x, reshape(column, (column.numel, 1)), row))
    product = mul(scaled(column, alpha), row)
    return add(scaled(x, beta), product) if beta else product


@lowers("addbmm")
def add_summed_matmuls(out: Result, x: Node, left: Node, right: Node, **factors: Any) -> Node:
    """One matmul, over the batch and the depth together."""
    left = reshape(build.permute(left, [1, 0, 2]), (out.shape[0], left.shape[0] * left.shape[2]))
    return add_matmul(out, x, left, reshape(right, (left.shape[1], out.shape[1])), **factors)


@lowers("block_diag")
def block_diagonal(out: Result, blocks: Sequence[Node]) -> Node:
    blocks = [reshape(cast(each, out.dtype), (1, 1, *each.shape)[-2:]) for each in blocks]
    tops, lefts = (itertools.accumulate([x.shape[dim] for x in blocks], initial=0) for dim in (0, 1))
    pieces = [Piece(block, (top, left)) for block, top, left in zip(blocks, tops, lefts, strict=False)]
    return build.assemble(out.shape, pieces, build.full(out.shape, 0, out.dtype))


@lowers("_chunk_cat")
def chunks_side_by_side(out: Result, parts: Sequence[Node], dim: int, count: int) -> Node:
    dim %= len(parts[0].shape)

    def chunks(x: Node) -> Node:
        x = build.pad(x, [0] * len(x.shape), [-size % count * (at == dim) for at, size in enumerate(x.shape)], 0)
        return reshape(x, (*out.shape[:-1], x.numel // math.prod(out.shape[:-1])))

    return LOWERINGS["cat"](out, list(map(chunks, parts)), -1)


@lowers("renorm")
def renorm(out: Result, x: Node, p: Any, dim: int, most: Any) -> Node:
    known(most)
    dim %= len(x.shape)
    sizes = Result(tuple(size if at == dim else 1 for at, size in enumerate(x.shape)), out.dtype)
    lengths = norm(sizes, x, p, [at for at in range(len(x.shape)) if at != dim])
    return mul(x, where(less(most, lengths), div(most, add(lengths, 1e-7)), 1))


@lowers("_pdist_forward")
def distances_of_pairs(out: Result, x: Node, p: Any = 2) -> Node:
    first, second = (reshape(each, (*out.shape, 1)) for each in _upper_pairs(x.shape[0] - 1))
    shape = (*out.shape, x.shape[1])
    rows = [gather_at(x, shape, [at, own_index(shape)[1]]) for at in (first, add(second, 1))]
    return norm(out, sub(*rows), p, [1])


def _upper_pairs(size: int) -> tuple[Node, Node]:
    """The rows and the columns of a square's upper triangle, row by row."""
    if varies(size) or size * size > MOST_PAIRS:
        raise Unsupported("it has too many pairs, or a dynamic number")
    shape = (size * (size + 1) // 2,)
    back = build.position(shape, shape[0] - 1 - own_index(shape)[0])
    root = apply("sqrt", cast(add(mul(back, 8), 1), torch.float64))
    row = cast(mul(sub(root, 1), 0.5), torch.int32)
    return sub(size - 1, row), sub(size - 1, sub(back, apply("shift_right", mul(row, add(row, 1)), 1)))


@pointwise("logaddexp2")
def log2_of_sum(a: Node, b: Node) -> Node:
    rest = mul(apply("log1p", apply("exp2", negative(apply("abs", sub(a, b))))), 1 / math.log(2))
    return where(apply("and", is_infinite(a), apply("eq", a, b)), a, add(apply("maximum", a, b), rest))


@lowers("logspace.default")
def log_spaced(out: Result, start: Any, end: Any, steps: Any, base: Any = 10.0, **options: Any) -> Node:
    known(start, end, steps, base)
    if not out.dtype.is_floating_point or base <= 0:
        raise Unsupported("its powers are cut to whole numbers, or have no positive base")
    count, step = (
        cast(build.position(out.shape, own_index(out.shape)[0]), torch.float64),
        (end - start) / max(steps - 1, 1),
    )
    exponent = where(
        less(count, max(steps // 2, 1)), add(mul(count, step), start), sub(end, mul(sub(steps - 1, count), step))
    )
    return apply("pow", base, exponent)


@lowers("_softmax_backward_data")
def softmax_gradient(out: Result, gradient: Node, chances: Node, dim: int, dtype: Any) -> Node:
    gradient, chances = (cast(each, compute_type(out.dtype)) for each in (gradient, chances))
    total = build.reduce("sum", mul(gradient, chances), [dim % len(out.shape)] if out.shape else [])
    return mul(sub(gradient, total), chances)


@lowers("_safe_softmax")
def softmax_or_zeros(out: Result, x: Node, dim: int, dtype: Any = None) -> Node:
    x = cast(x, out.dtype)
    peak = build.reduce("max", x, [dim % len(x.shape)] if x.shape else [])
    return where(apply("eq", peak, -math.inf), 0, LOWERINGS["_softmax"](out, x, dim))


pointwise("native_dropout_backward")(lambda gradient, mask, scale: mul(mul(gradient, mask), scale))


@lowers("isin.Tensor_Tensor")
def is_among(out: Result, x: Node, candidates: Node, assume_unique: bool = False, invert: bool = False) -> Node:
    if varies(candidates.numel) or candidates.numel > MOST_CANDIDATES or x.dtype != candidates.dtype:
        raise Unsupported("its candidates are too many, dynamic or of another type")
    x, candidates = reshape(build.rounded(x), (*x.shape, 1)), reshape(build.rounded(candidates), [candidates.numel])
    found = build.reduce("max", apply("eq", x, candidates), [len(out.shape)], window=True)
    return apply("not", found) if invert else found


@lowers("take")
def take(out: Result, x: Node, at: Node) -> Node:
    return gather_at(reshape(x, [x.numel]), out.shape, [where(less(at, 0), add(at, x.numel), at)])


@lowers("masked_scatter")
def fill_in_order(out: Result, x: Node, mask: Node, source: Node) -> Node:
    """A source with too few elements is looked up out of range."""
    mask = reshape(build.expand(mask, out.shape), [math.prod(out.shape)])
    ones = cast(mask, build.position(mask.shape, own_index(mask.shape)[0] + 1).dtype)
    counts = build.running_count(ones, 0)
    taken = gather_at(reshape(source, [source.numel]), mask.shape, [where(mask, sub(counts, 1), 0)])
    return where(reshape(mask, out.shape), reshape(taken, out.shape), x)


@lowers("_unsafe_masked_index")
def index_where(out: Result, x: Node, mask: Node, indices: Sequence[Node | None], fill: Any) -> Node:
    known(fill)
    inside = [at and build.clamp(at, -size, size - 1) for at, size in zip(indices, x.shape, strict=False)]
    return where(mask, LOWERINGS["index.Tensor"](out, x, inside), fill)


lowers("cholesky cholesky_inverse cholesky_solve linalg_cholesky_ex linalg_inv_ex _linalg_det _linalg_slogdet")(
    optional
)
lowers("_linalg_solve_ex linalg_solve_triangular triangular_solve linalg_lu linalg_lu_factor_ex linalg_lu_solve")(
    optional
)
