"""Batches of small factorisations and solves, written out so that each matrix lies in one thread's or lane's registers.

They pivot as LAPACK does and give its `info`, from which PyTorch's own check raises for a singular matrix.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from kernelwright.compiler.frontend.aten.registry import Unsupported
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.graph import Call, Graph, Node, Shape, Unrolled
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.ir.values import Literal, Value, apply, convert, literal
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.passes.formulas import Formulas, Site

LARGEST, MOST_ENTRIES = 8, 64
FORMULAS = Formulas()
Matrix = list[list[Value]]
INFO = ((), torch.int32)


@graph_pass("small matrices", measured=True)
def write_out_small_matrices(graph: Graph, context: Context) -> Graph:
    return FORMULAS.written_out(graph, context.target, "is written out in registers")


# Arithmetic on one matrix


def _number(number: float, like: Value) -> Value:
    return literal(number, like.dtype)


def _count(number: int) -> Value:
    return literal(number, torch.int32)


def _less_products(start: Value, pairs: Iterable[tuple[Value, Value]]) -> Value:
    """A zero that is known adds nothing."""
    for pair in pairs:
        if not any(isinstance(each, Literal) and not each.number for each in pair):
            start = apply("sub", start, apply("mul", *pair))
    return start


def _transposed(rows: Matrix) -> Matrix:
    return [list(each) for each in zip(*rows, strict=True)]


def _flat(rows: Matrix) -> list[Value]:
    return [each for row in rows for each in row]


def _identity(like: Matrix) -> Matrix:
    return [[_number(row == column, like[0][0]) for column in range(len(like))] for row in range(len(like))]


def _first(failures: Sequence[Value]) -> Value:
    """Counted from 1; 0 if there is none."""
    info = _count(0)
    for at in reversed(range(len(failures))):
        info = apply("where", failures[at], _count(at + 1), info)
    return info


def _exchanged(rows: Matrix, step: int, pivot: Value, first: int) -> Matrix:
    """With the rows `step` and `pivot` in each other's places. The pivot is no less than `first`."""
    rows, top = list(rows), rows[step]
    for at in (each for each in range(first, len(rows)) if each != step):
        is_pivot, other = apply("eq", pivot, _count(at)), rows[at]
        rows[step] = [apply("where", is_pivot, *pair) for pair in zip(other, rows[step], strict=True)]
        rows[at] = [apply("where", is_pivot, *pair) for pair in zip(top, other, strict=True)]
    return rows


class _LU:
    """With partial pivoting. `rows` has U, and L below the diagonal."""

    def __init__(self, rows: Matrix) -> None:
        self.pivots: list[Value] = []
        for step in range(min(len(rows), len(rows[0]))):
            best, pivot = apply("abs", rows[step][step]), _count(step)
            for at in range(step + 1, len(rows)):
                wins = apply("lt", best, size := apply("abs", rows[at][step]))
                best, pivot = apply("where", wins, size, best), apply("where", wins, _count(at), pivot)
            self.pivots.append(pivot)
            top = (rows := _exchanged(rows, step, pivot, step))[step]
            divisor = apply("where", apply("eq", top[step], _number(0, best)), _number(1, best), top[step])
            for at, row in enumerate(rows[step + 1 :], step + 1):
                factor = apply("div", row[step], divisor)
                rest = (_less_products(x, [(factor, y)]) for x, y in zip(row[step + 1 :], top[step + 1 :], strict=True))
                rows[at] = [*row[:step], factor, *rest]
        self.rows, self.diagonal = rows, [rows[at][at] for at in range(len(self.pivots))]
        self.info = _first([apply("eq", each, _number(0, each)) for each in self.diagonal])

    def permuted(self, rows: Matrix) -> Matrix:
        for step, pivot in enumerate(self.pivots):
            rows = _exchanged(rows, step, pivot, step)
        return rows

    def solved(self, right: Matrix) -> Matrix:
        return _substituted(self.rows, _substituted(self.rows, self.permuted(right), False, True), True)

    def signed_product(self, factors: Sequence[Value]) -> Value:
        product = functools.reduce(functools.partial(apply, "mul"), factors)
        for step, pivot in enumerate(self.pivots[:-1]):
            product = apply(
                "where", apply("eq", pivot, _count(step)), product, apply("mul", product, _number(-1, product))
            )
        return product

    def results(self) -> list[list[Value]]:
        """As LAPACK gives them."""
        return [_flat(self.rows), [apply("add", each, _count(1)) for each in self.pivots], [self.info]]


def _substituted(triangle: Matrix, right: Matrix, upper: bool, has_unit_diagonal: bool = False) -> Matrix:
    found: dict[int, list[Value]] = {}
    for at in range(len(triangle))[:: -1 if upper else 1]:
        row = triangle[at]
        sums = [_less_products(x, ((row[k], found[k][j]) for k in found)) for j, x in enumerate(right[at])]
        found[at] = sums if has_unit_diagonal else [apply("div", each, row[at]) for each in sums]
    return [found[at] for at in range(len(triangle))]


def _cholesky(rows: Matrix) -> tuple[Matrix, Value]:
    """From the lower triangle."""
    lower, failures = [[_number(0, each) for each in row] for row in rows], []
    for step, top in enumerate(lower):
        square = _less_products(rows[step][step], zip(top[:step], top, strict=False))
        failures.append(apply("not", apply("lt", _number(0, square), square)))
        top[step] = apply("sqrt", square)
        for at, row in enumerate(lower[step + 1 :], step + 1):
            row[step] = apply("div", _less_products(rows[at][step], zip(row[:step], top, strict=False)), top[step])
    return lower, _first(failures)


def _solved_by_cholesky(factor: Matrix, right: Matrix, upper: bool) -> Matrix:
    lower = _transposed(factor) if upper else factor
    return _substituted(_transposed(lower), _substituted(lower, right, False), True)


# The ops


def _unrolled(routine: Callable[..., Any], matrices: Sequence[Node], *results: tuple[Shape, torch.dtype]) -> list[Node]:
    """`results` have the shapes that they have for one matrix."""
    for each in matrices:
        if matrices[0].dtype not in (torch.float32, torch.float64) or each.dtype not in (
            matrices[0].dtype,
            torch.int32,
        ):
            raise Unsupported("PyTorch refuses these types")
        if varies(*each.shape[-2:]) or matrices[0].shape[-1] > LARGEST or math.prod(each.shape[-2:]) > MOST_ENTRIES:
            raise Unsupported("its matrices are too large")
    batch = build.broadcast_shape([Node(each.shape[:-2], each.dtype) for each in matrices])
    spread = tuple(build.expand(each, (*batch, *each.shape[-2:])) for each in matrices)
    return [Unrolled((*batch, *shape), dtype, spread, routine, at) for at, (shape, dtype) in enumerate(results)]


def _like(x: Node) -> tuple[Shape, torch.dtype]:
    return x.shape[-2:], x.dtype


def _factors_of(a: Node) -> list[tuple[Shape, torch.dtype]]:
    return [_like(a), ((min(a.shape[-2:]),), torch.int32), INFO]


def _turned(x: Node, is_turned: bool = True) -> Node:
    rank = len(x.shape)
    return build.permute(x, [*range(rank - 2), rank - 1, rank - 2]) if is_turned else x


def _check(site: Site, info: Node, name: str, wanted: bool) -> None:
    if wanted:
        options = {"is_matrix": not info.shape}
        site.checks.append(Call((), torch.bool, "aten._linalg_check_errors.default", (info, name), options, None))


@FORMULAS.of("linalg_cholesky_ex")
def cholesky(site: Site, a: Node, upper: bool = False, check_errors: bool = False) -> list[Node]:
    def routine(rows: Matrix) -> Any:
        lower, info = _cholesky(_transposed(rows) if upper else rows)
        return _flat(_transposed(lower) if upper else lower), [info]

    factor, info = _unrolled(routine, [a], _like(a), INFO)
    _check(site, info, "linalg.cholesky_ex", check_errors)
    return [factor, info]


@FORMULAS.of("cholesky")
def checked_cholesky(site: Site, a: Node, upper: bool = False) -> Node:
    factor, info = cholesky(site, a, upper)
    _check(site, info, "cholesky", True)
    return factor


@FORMULAS.of("cholesky_solve")
def cholesky_solve(site: Site, b: Node, factor: Node, upper: bool = False) -> Node:
    return _unrolled(lambda x, y: [_flat(_solved_by_cholesky(x, y, upper))], [factor, b], _like(b))[0]


@FORMULAS.of("cholesky_inverse")
def cholesky_inverse(site: Site, factor: Node, upper: bool = False) -> Node:
    def routine(rows: Matrix) -> Any:
        info = _first([apply("eq", row[at], _number(0, row[at])) for at, row in enumerate(rows)])
        return _flat(_solved_by_cholesky(rows, _identity(rows), upper)), [info]

    inverse, info = _unrolled(routine, [factor], _like(factor), INFO)
    _check(site, info, "cholesky_inverse", True)
    return inverse


@FORMULAS.of("linalg_inv_ex")
def inverse(site: Site, a: Node, check_errors: bool = False) -> list[Node]:
    found, info = _unrolled(lambda x: (_flat((lu := _LU(x)).solved(_identity(x))), [lu.info]), [a], _like(a), INFO)
    _check(site, info, "linalg.inv_ex", check_errors)
    return [found, info]


@FORMULAS.of("linalg_lu_factor_ex")
def lu_factors(site: Site, a: Node, pivot: bool = True, check_errors: bool = False) -> list[Node]:
    if not pivot or check_errors:
        raise Unsupported("it does not pivot, or has a check of its own")
    return _unrolled(lambda rows: _LU(rows).results(), [a], *_factors_of(a))


@FORMULAS.of("linalg_lu")
def lu_matrices(site: Site, a: Node, pivot: bool = True) -> list[Node]:
    if not pivot:
        raise Unsupported("it does not pivot")
    height, width = a.shape[-2:]
    rank = min(height, width)

    def routine(rows: Matrix) -> Any:
        lu, like = _LU(rows), rows[0][0]
        lower = [lu.rows[i][j] if j < i else _number(i == j, like) for i in range(height) for j in range(rank)]
        upper = [lu.rows[i][j] if i <= j else _number(0, like) for i in range(rank) for j in range(width)]
        return _flat(_transposed(lu.permuted(_identity(rows)))), lower, upper

    return _unrolled(routine, [a], *((each, a.dtype) for each in ((height, height), (height, rank), (rank, width))))


@functools.cache
def _solve_factors_as_given() -> bool:
    """Some versions of PyTorch factor the transpose of a contiguous matrix, and their gradients count on that."""
    a = torch.tensor([[1.0, 2.0], [0.0, 1.0]], device="cpu")
    return torch.equal(torch.ops.aten._linalg_solve_ex(a, a)[1], a)


@FORMULAS.of("_linalg_solve_ex")
def solve(site: Site, a: Node, b: Node, left: bool = True, check_errors: bool = False) -> list[Node | None]:
    is_vector = len(b.shape) == 1 or b.shape == a.shape[:-1]
    b = build.reshape(b, (*b.shape, 1)) if is_vector else b

    def routine(rows: Matrix, right: Matrix) -> Any:
        lu = _LU(rows if left else _transposed(rows))
        found = lu.solved(right if left else _transposed(right))
        return _flat(found if left else _transposed(found)), *(lu if left else _LU(rows)).results()

    found, *factors = _unrolled(routine, [a, b], _like(b), *_factors_of(a))
    lu, pivots, info = factors if factors[0].shape == a.shape else lu_factors(site, a)
    _check(site, info, "torch.linalg.solve_ex", check_errors)
    return [found, lu, pivots, info] if _solve_factors_as_given() else [found, None, None, info]


@FORMULAS.of("linalg_lu_solve")
def solve_by_factors(site: Site, lu: Node, pivots: Node, b: Node, left: bool = True, adjoint: bool = False) -> Node:
    def routine(rows: Matrix, places: Matrix, right: Matrix) -> Any:
        found = right if left else _transposed(right)
        steps = [(step, apply("sub", each, _count(1))) for step, each in enumerate(places[0])]
        if is_transposed := left == adjoint:
            found = _substituted(rows := _transposed(rows), _substituted(rows, found, False), True, True)
        for step, pivot in reversed(steps) if is_transposed else steps:
            found = _exchanged(found, step, pivot, 0)
        if not is_transposed:
            found = _substituted(rows, _substituted(rows, found, False, True), True)
        return [_flat(found if left else _transposed(found))]

    size = lu.shape[-1]
    (solution,) = _unrolled(routine, [lu, build.reshape(pivots, (*pivots.shape[:-1], 1, size)), b], _like(b))
    is_row = build.apply("and", build.less(0, pivots), build.apply("le", pivots, size))
    site.require(is_row, "Pivots given to lu_solve must all be between 1 and the size of the matrix")
    return solution


@FORMULAS.of("linalg_solve_triangular")
def solve_triangular(site: Site, a: Node, b: Node, upper: bool, left: bool = True, unitriangular: bool = False) -> Node:
    def routine(rows: Matrix, right: Matrix) -> Any:
        if left:
            return [_flat(_substituted(rows, right, upper, unitriangular))]
        return [_flat(_transposed(_substituted(_transposed(rows), _transposed(right), not upper, unitriangular)))]

    return _unrolled(routine, [a, b], _like(b))[0]


@FORMULAS.of("triangular_solve")
def solve_triangular_and_copy(
    site: Site, b: Node, a: Node, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> list[Node]:
    found = solve_triangular(site, _turned(a, transpose), b, upper != transpose, True, unitriangular)
    return [found, build.expand(a, (*found.shape[:-2], *a.shape[-2:]))]


@FORMULAS.of("_linalg_det")
def determinant(site: Site, a: Node) -> list[Node | None]:
    """Whether PyTorch's factors are those of the transpose depends on strides, so it gives them if they are read."""
    return [*_unrolled(lambda rows: [[(lu := _LU(rows)).signed_product(lu.diagonal)]], [a], ((), a.dtype)), None, None]


@FORMULAS.of("_linalg_slogdet")
def log_determinant(site: Site, a: Node) -> list[Node | None]:
    def sign(x: Value) -> Value:
        above, below = (convert(apply("lt", *pair), x.dtype) for pair in ((_number(0, x), x), (x, _number(0, x))))
        return apply("sub", above, below)

    def routine(rows: Matrix) -> Any:
        lu = _LU(rows)
        logarithms = (apply("log", apply("abs", each)) for each in lu.diagonal)
        return [lu.signed_product(list(map(sign, lu.diagonal)))], [
            functools.reduce(functools.partial(apply, "add"), logarithms)
        ]

    return [*_unrolled(routine, [a], ((), a.dtype), ((), a.dtype)), None, None]
