"""A GEMV in C++. Each load of a weight serves every row, and the lanes run along the matrix's memory."""

import itertools
import math
from dataclasses import dataclass

import torch

from kernelwright.compiler.codegen.base import Function, Generator, Rendered, generates
from kernelwright.compiler.codegen.cpp.generator import rendered, reserved_names
from kernelwright.compiler.codegen.cpp.printer import CppPrinter
from kernelwright.compiler.codegen.cpp.schedule import Schedule
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.index import Axis, Digit, Expr, Within, atom_axes, expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.ir.tiling import Gemv
from kernelwright.compiler.ir.values import Buffer, Checked, Convert, Literal, Load, Op, Rewriter, Value
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.gemm.cpp_config import PARALLEL_MULTIPLICATIONS
from kernelwright.compiler.templates.gemv.operands import lies_by_columns, packing_of

MAX_BLOCK, STRETCH, DYNAMIC_ROWS = 8, 2048, 4
"""A running sum starts again after a stretch of K, so that its rounding error stays that of a library's."""


@dataclass(frozen=True)
class GemvConfig:
    block_n: int
    """Outputs whose weights are read together; vectors of them, where the lanes run along outputs."""


def _block_m(kernel: Kernel) -> int:
    rows = kernel.gemv_axes[1].extent
    return DYNAMIC_ROWS if varies(rows) or rows > MAX_BLOCK else rows


def _magnitude(value: Value) -> float:
    """A bound on an integer, such as a code that is masked out of a word."""
    if value.dtype.is_floating_point:
        return math.inf
    match value:
        case Literal():
            return abs(value.number)
        case Op(op="and", arguments=(_, Literal() as mask)) if mask.number >= 0:
            return mask.number
        case Op(op="add" | "sub"):
            return sum(map(_magnitude, value.arguments))
    return math.inf


@generates(Gemv, "cpp")
class GemvGenerator(Generator):
    def is_valid(self, kernel: Kernel, config: GemvConfig) -> bool:
        registers = 12 if self.target.vector_lanes <= 8 else 24
        return 1 <= config.block_n <= min(MAX_BLOCK, max(registers // (_block_m(kernel) * len(kernel.dot_products)), 1))

    def seeds(self, kernel: Kernel) -> list[GemvConfig]:
        streams = (8 if lies_by_columns(kernel) else 4) // len(kernel.dot_products)
        return [each for each in map(GemvConfig, range(max(streams, 1), 0, -1)) if self.is_valid(kernel, each)][:1]

    def render(self, kernel: Kernel, config: GemvConfig, name: str, checks: bool) -> Rendered:
        printer = AlongColumns if lies_by_columns(kernel) else AlongK
        return rendered([printer(kernel, config, self.target)], name, checks)


class GemvPrinter(CppPrinter):
    """A last block that is short repeats the last row, or the last output."""

    LOCALS = "g m n k at first top start totals staged step run"
    width = 1
    """Outputs in a vector of sums."""

    def __init__(self, kernel: Kernel, config: GemvConfig, target: Target) -> None:
        reserved = {*reserved_names(), *self.LOCALS.split()}
        super().__init__(kernel, None, Schedule(), target.vector_lanes, target.threads, reserved)
        self.g, self.m, self.n, self.k = kernel.gemv_axes
        self.block_m, self.block_n, self.products = _block_m(kernel), config.block_n, kernel.dot_products
        top = expr(Axis("top", -(-self.m.extent // self.block_m))) * self.block_m
        self.rows = [(top + at).capped(self.m.extent - 1) for at in range(self.block_m)]
        self.terms = packing if self.k.extent % (packing := packing_of(kernel)) == 0 else 1

    def function(self, name: str) -> Function:
        fails = any(isinstance(each, Checked) for each in self.kernel.values)
        block = self.block_n * self.width
        count = -(-self.n.extent // block)
        is_parallel = self.threads > 1 and size_hint(self.kernel.rows) * self.k.extent >= PARALLEL_MULTIPLICATIONS // 8
        self.line("int failed = 0;")
        if is_parallel:
            self.line(f"#pragma omp parallel{' reduction(| : failed)' * fails}")
        with (
            self.loop(self.g),
            self.block(f"for (long top = 0; top * {self.block_m} < {self.m.extent}; ++top) {{", "}"),
        ):
            self.stage()
            if is_parallel:
                self.line("#pragma omp for schedule(static) nowait")
            with self.block(f"for (long first = 0; first < {count}; ++first) {{", "}"):
                self.line(f"float totals[{len(self.products)}][{self.block_m}][{block}] = {{}};")
                first = expr(Axis("first", count))
                first, gap = (first, count) if self.width == 1 else (first * block, 1)
                self.add_up(first, gap)
                self.finish(self.index(first), gap, block)
        self.line("return failed;")
        return self.wrapped(name)

    def stage(self) -> None:
        """Each thread's copy of the rows, as floats, with the terms that share an element of the matrix set apart."""
        self.runs = Axis("run", self.k.extent // self.terms)
        self.pitch = -(-self.runs.extent // self.lanes) * self.lanes
        vectors = dict.fromkeys((each.inputs[0], row) for each in self.products for row in self.rows)
        self.starts = {key: at * self.terms * self.pitch for at, key in enumerate(vectors)}
        self.staged = Buffer("staged", (len(vectors) * self.terms * self.pitch,), (1,), torch.float32)
        self.parameters[self.staged] = "staged"
        self.line(f"Scratch<{self.staged.numel}> staged;")
        self.vector = self.runs
        with self.loop(self.runs):
            for ((a, row), start), term in itertools.product(self.starts.items(), range(self.terms)):
                text = self.spread(Rewriter({self.m: row, self.k: expr(self.runs) * self.terms + term})(a))
                self.line(f"store(staged + {start + term * self.pitch} + run, {text});")

    def staged_term(self, product: Value, row: Expr, run: Expr, term: int) -> Value:
        return values.load(self.staged, run + self.starts[product.arguments[0], row] + term * self.pitch)

    def add_up(self, first: Expr, gap: int) -> None:
        """The block's outputs are `gap` apart."""
        raise NotImplementedError

    def declare_sums(self) -> dict[tuple[int, int, int], str]:
        """By product, row and output."""
        keys = itertools.product(range(len(self.products)), range(self.block_m), range(self.block_n))
        sums = {key: self.names.fresh("sum_" + "_".join(map(str, key))) for key in keys}
        self.line(f"floats {', '.join(f'{each} = {{}}' for each in sums.values())};")
        return sums

    def multiply(self, sums: dict[tuple[int, int, int], str], columns: list[Expr], run: Expr) -> None:
        for (n, column), term in itertools.product(enumerate(columns), range(self.terms)):
            rewriter = Rewriter({self.n: column, self.k: run * self.terms + term}, self.cheaper)
            for (at, product), (m, row) in itertools.product(enumerate(self.products), enumerate(self.rows)):
                self.text(b := rewriter(product.inputs[1]), named=True)
                weights = self.term(b, values.literal(0, b.dtype), self.width == 1)
                vector = self.spread(self.staged_term(product, row, run, term))
                self.line(f"{sums[at, m, n]} = fma({vector}, {weights}, {sums[at, m, n]});")

    def cheaper(self, old: Value, new: Value) -> Value:
        """Small codes need no rounding, and the few scales of a vector's groups need no gather."""
        if isinstance(new, Convert) and new.storage in HALVES and _magnitude(new.arguments[0]) <= 256:
            return values.convert(new.arguments[0], torch.float32)
        if not isinstance(new, Load) or new.conditions or self.tail or not (lane := self.vector):
            return new
        match [atom for atom, _ in new.offset.terms if lane in atom_axes(atom)]:
            case [Digit(inner=inner, divisor=size)] if inner == expr(lane) and 4 * size >= self.lanes:
                chosen = Rewriter({lane: Expr()})(new)
                for first in range(size, self.lanes, size):
                    is_before = values.inside([Within(expr(lane), first)])
                    chosen = values.apply("where", is_before, chosen, Rewriter({lane: expr(first)})(new))
                return chosen
        return new

    def finish(self, first: str, gap: int, count: int) -> None:
        top, self.vector = f"top * {self.block_m}", None
        with (
            self.block(
                f"for (long m = {top}; m < minimum({top} + {self.block_m}, long({self.m.extent})); ++m) {{", "}"
            ),
            self.block(
                f"for (long at = 0, n = {first}; at < {count} && n < {self.n.extent}; ++at, n += {gap}) {{", "}"
            ),
        ):
            self.known.update({x: f"totals[{at}][m - {top}][at]" for at, x in enumerate(self.products)})
            self.stores(self.kernel.stores)


class AlongK(GemvPrinter):
    """A block's outputs are far apart, so each stream of weights runs on into the next block's, for the prefetcher."""

    def add_up(self, first: Expr, gap: int) -> None:
        columns = [(first + at * gap).capped(self.n.extent - 1) for at in range(self.block_n)]
        (whole, rest), stretch = divmod(self.runs.extent, self.lanes), max(STRETCH // (self.lanes * self.terms), 1)
        self.vector = lane = Axis("0", self.lanes)
        with self.block(f"for (long start = 0; start < {whole + bool(rest)}; start += {stretch}) {{", "}"):
            sums = self.declare_sums()
            if whole:
                with self.block(
                    f"for (long step = start; step < minimum(start + {stretch}, {whole}L); ++step) {{", "}"
                ):
                    self.multiply(sums, columns, expr(Axis("step", whole)) * self.lanes + expr(lane))
            if rest:
                with self.block(f"if (start + {stretch} > {whole}) {{", "}"):
                    self.tail = f"first_lanes({rest})"
                    self.multiply(sums, columns, expr(lane) + whole * self.lanes)
                    self.tail = ""
            for (at, m, n), each in sums.items():
                self.line(f"totals[{at}][{m}][{n}] += across({each}, add_of);")


class AlongColumns(GemvPrinter):
    def __init__(self, kernel: Kernel, config: GemvConfig, target: Target) -> None:
        super().__init__(kernel, config, target)
        self.width = self.lanes

    def add_up(self, first: Expr, gap: int) -> None:
        self.vector = lane = Axis("0", self.lanes)
        columns = [first + at * self.lanes + expr(lane) for at in range(self.block_n)]
        columns = [each.capped(self.n.extent - 1) for each in columns]
        stretch, runs = max(STRETCH // (self.lanes * self.terms), 1), self.runs.extent
        with self.block(f"for (long start = 0; start < {runs}; start += {stretch}) {{", "}"):
            sums = self.declare_sums()
            with self.block(f"for (long run = start; run < minimum(start + {stretch}, {runs}L); ++run) {{", "}"):
                self.multiply(sums, columns, expr(self.runs))
            for (at, m, n), each in sums.items():
                place = f"totals[{at}][{m}] + {n * self.lanes}"
                self.line(f"store({place}, load({place}) + {each});")
