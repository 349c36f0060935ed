"""Prints a loop over time: each task packs the matrix, and takes some rows through every step with no barrier."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelwright.compiler.codegen.base import Function, Generator, Rendered, generates
from kernelwright.compiler.codegen.cpp.generator import rendered, reserved_names
from kernelwright.compiler.codegen.cpp.printer import CppPrinter
from kernelwright.compiler.codegen.cpp.schedule import Schedule
from kernelwright.compiler.codegen.epilogue import epilogue
from kernelwright.compiler.ir.index import expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.values import Rewriter, Score, walk
from kernelwright.compiler.templates.recurrent.rolling import Recurrence

MOST_ROWS, MOST_IN_BLOCK = 64, 8


@dataclass(frozen=True)
class Rows:
    task: int
    block: int
    """Whose sums for all gates are in registers at once."""


@generates(Recurrence, "cpp")
class CppRecurrence(Generator):
    def seeds(self, kernel: Kernel) -> list[Rows]:
        assert kernel.dot
        tiling, sums = kernel.tiling, 24 if self.target.vector_lanes == 16 else 12
        tasks = -(-self.target.threads // tiling.batch.extent)
        task = min(-(-tiling.rows.extent // tasks), MOST_ROWS)
        blocks = -(-task // min(max(sums // len(kernel.dot["b"]), 1), MOST_IN_BLOCK))
        return [Rows(task, -(-task // blocks))]

    def neighbours(self, kernel: Kernel, now: Rows) -> Iterator[Rows]:
        moves = [replace(now, task=now.task * by // 2) for by in (4, 1)]
        moves += [replace(now, block=now.block + by) for by in (1, -1)]
        most = min(kernel.tiling.rows.extent, MOST_ROWS)
        yield from (each for each in moves if 1 <= each.block <= min(each.task, MOST_IN_BLOCK) and each.task <= most)

    def render(self, kernel: Kernel, rows: Rows, name: str, checks: bool) -> Rendered:
        return rendered([RecurrencePrinter(kernel, rows, self.target.vector_lanes, self.target.threads)], name, checks)


class RecurrencePrinter(CppPrinter):
    LOCALS = "g m h n k at first_row end_row block rows row sums panels states before after"

    def __init__(self, kernel: Kernel, rows: Rows, lanes: int, threads: int) -> None:
        assert kernel.dot
        self.dot, self.tiling, self.rows = kernel.dot, kernel.tiling, rows
        super().__init__(
            kernel, self.tiling.columns, Schedule(), lanes, threads, {*reserved_names(), *self.LOCALS.split()}
        )

    def state(self, which: str, slot: int) -> str:
        return f"{which}[m - first_row][{slot}][n / {self.lanes}]"

    def function(self, name: str) -> Function:
        tiling, task = self.tiling, self.rows.task
        vectors, depth, slots = self.steps(tiling.columns), self.extent(tiling.k), len(self.dot["first"])
        if tiling.batch.extent > 1 or tiling.rows.extent > task:
            self.line("#pragma omp parallel for schedule(static) collapse(2)")
        rows = f"for (long first_row = 0; first_row < {self.extent(tiling.rows)}; first_row += {task}) {{"
        with self.loop(tiling.batch), self.block(rows, "}"):
            self.line(f"const long end_row = minimum(first_row + {task}, long({self.extent(tiling.rows)}));")
            self.line(f"const auto panels = new floats[{vectors}][{depth}][{len(self.dot['b'])}];")
            self.line(f"const auto states = new floats[2][{task}][{slots}][{vectors}];")
            self.line("// Pack the matrix, and set the first states.")
            with self.loop(tiling.columns):
                with self.loop(tiling.k):
                    for gate, load in enumerate(self.dot["b"]):
                        self.line(f"panels[n / {self.lanes}][k][{gate}] = {self.spread(load)};")
                with self.block("for (long m = first_row; m < end_row; ++m) {", "}"):
                    for slot, first in enumerate(self.dot["first"]):
                        self.line(f"{self.state('states[0]', slot)} = {self.spread(first)};")
            with self.loop(tiling.planes):
                self.line("const auto before = states[h % 2], after = states[1 - h % 2];")
                blocks = f"for (long block = first_row; block < end_row; block += {self.rows.block}) {{"
                with self.loop(tiling.columns), self.block(blocks, "}"):
                    self.step()
            self.line("delete[] panels, delete[] states;")
        self.line("return 0;")
        return self.wrapped(name)

    def step(self) -> None:
        """For a block of rows and a vector of columns."""
        tiling, count, gates, slots = self.tiling, self.rows.block, len(self.dot["b"]), len(self.dot["first"])
        self.line(f"const float* rows[{count}];")
        with self.block(f"for (long row = 0; row < {count}; ++row) {{", "}"):
            self.line("rows[row] = (const float*)before[minimum(block + row, end_row - 1) - first_row][0];")
        self.line(f"floats sums[{count}][{gates}];")
        panel, depth = f"panels[n / {self.lanes}]", self.extent(tiling.k)
        self.line(f"multiply<{gates}>(sums, 0, rows, [](long at) {{ return at; }}, {panel}, {depth}, false);")
        with self.block(f"for (long m = block; m < minimum(block + {count}, end_row); ++m) {{", "}"):
            held = [self.state("before", slot) for slot in range(slots)] + [
                f"sums[m - block][{x}]" for x in range(gates)
            ]
            for score in (each for each in walk(self.dot["next"]) if isinstance(each, Score)):
                self.known[score] = held[score.at[0].constant]
            for slot, new in enumerate(self.dot["next"]):
                self.line(f"{self.state('after', slot)} = {self.spread(new)};")
            kernel, total = epilogue(self.kernel)
            for place, slot in enumerate(tiling.payload_as(Recurrence).kept):
                with self.scope():
                    rewriter = Rewriter({tiling.phases: expr(place)})
                    self.known[rewriter(total)] = self.state("after", slot)
                    self.stores([store.rewritten(rewriter) for store in kernel.stores])
