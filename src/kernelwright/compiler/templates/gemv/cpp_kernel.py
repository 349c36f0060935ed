"""A GEMV in C++. The lanes run along K, and each load of a weight serves every row."""

import itertools
from dataclasses import dataclass

from kernelwright.compiler.codegen.base import Function, Generator, Rendered, generates
from kernelwright.compiler.codegen.cpp.generator import rendered, reserved_names
from kernelwright.compiler.codegen.cpp.printer import CppPrinter
from kernelwright.compiler.codegen.cpp.schedule import Schedule
from kernelwright.compiler.codegen.epilogue import epilogue
from kernelwright.compiler.ir.index import Axis, expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.tiling import Payload
from kernelwright.compiler.ir.values import Rewriter
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.gemm.cpp_config import PARALLEL_MULTIPLICATIONS

MAX_BLOCK, STRETCH = 8, 2048
"""A running sum starts again after a stretch of K, so that its rounding error stays that of a library's."""


class Gemv(Payload):
    roles = ("a", "b")


@dataclass(frozen=True)
class GemvConfig:
    block_n: int
    """Rows of the matrix that are read together."""


@generates(Gemv, "cpp")
class GemvGenerator(Generator):
    def is_valid(self, kernel: Kernel, config: GemvConfig) -> bool:
        registers = 12 if self.target.vector_lanes <= 8 else 24
        return 1 <= config.block_n <= min(MAX_BLOCK, registers // kernel.tiling.rows.extent)

    def seeds(self, kernel: Kernel) -> list[GemvConfig]:
        return [each for each in map(GemvConfig, (4, 3, 2, 1)) if self.is_valid(kernel, each)][:1]

    def render(self, kernel: Kernel, config: GemvConfig, name: str, checks: bool) -> Rendered:
        return rendered([GemvPrinter(kernel, config, self.target)], name, checks)


class GemvPrinter(CppPrinter):
    def __init__(self, kernel: Kernel, config: GemvConfig, target: Target) -> None:
        reserved = {*reserved_names(), "g", "m", "n", "k", "first", "start", "total", "totals"}
        super().__init__(kernel, kernel.tiling.k, Schedule(), target.vector_lanes, target.threads, reserved)
        self.tiling, self.block_n = kernel.tiling, config.block_n

    def function(self, name: str) -> Function:
        tiling, (stores, total) = self.tiling, epilogue(self.kernel)
        rows, columns = tiling.rows.extent, self.extent(tiling.columns)
        if self.threads > 1 and tiling.multiplications >= PARALLEL_MULTIPLICATIONS // 4:
            self.line("#pragma omp parallel for schedule(static) collapse(2)")
        with (
            self.loop(tiling.batch),
            self.block(f"for (long first = 0; first < {columns}; first += {self.block_n}) {{", "}"),
        ):
            self.line(f"float totals[{rows}][{self.block_n}] = {{}};")
            with self.block(f"for (long start = 0; start < {self.extent(tiling.k)}; start += {STRETCH}) {{", "}"):
                self.add_stretch()
            each_column = f"for (long n = first; n < minimum(first + {self.block_n}, long({columns})); ++n) {{"
            with self.loop(tiling.rows), self.block(each_column, "}"):
                self.line("const float total = totals[m][n - first];")
                self.begin(stores)
                self.known[total] = "total"
                self.stores(stores.stores)
        self.line("return 0;")
        return self.wrapped(name)

    def add_stretch(self) -> None:
        """A last block that is short repeats the last row of the matrix."""
        tiling, dot, k = self.tiling, self.kernel.dot, self.extent(self.tiling.k)
        assert dot
        first = expr(Axis("first", tiling.columns.extent))
        a = [Rewriter({tiling.rows: expr(m)})(*dot["a"]) for m in range(tiling.rows.extent)]
        places = ((first + n).capped(tiling.columns.extent - 1) for n in range(self.block_n))
        b = [Rewriter({tiling.columns: place})(*dot["b"]) for place in places]
        sums = {(m, n): self.names.fresh(f"sum_{m}_{n}") for n, m in itertools.product(range(len(b)), range(len(a)))}
        self.line(f"floats {', '.join(f'{each} = {{}}' for each in sums.values())};")
        with self.block(f"for (long k = start; k < minimum(start + {STRETCH}, long({k})); k += {self.lanes}) {{", "}"):
            if tiling.k.extent % self.lanes:
                self.tail = self.names.fresh("live")
                self.line(f"const Live {self.tail} = first_lanes({k} - k);")
            for (m, n), each in sums.items():
                self.line(f"{each} = fma({self.spread(a[m])}, {self.spread(b[n])}, {each});")
            self.tail = ""
        for (m, n), each in sums.items():
            self.line(f"totals[{m}][{n}] += across({each}, add_of);")
