"""Sums over segments of uneven length. A few lanes share each run, and all of a block's warps help with a long one."""

from dataclasses import dataclass

import torch

from kernelwright.compiler.codegen.base import Function, Rendered, generates
from kernelwright.compiler.codegen.cuda.generator import CudaGenerator
from kernelwright.compiler.codegen.cuda.vector_loads import VectorLoads, placed
from kernelwright.compiler.ir.index import Axis, Expr, expr
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.tiling import Segmented
from kernelwright.compiler.ir.values import Rewriter

PATIENCE = 16
"""Rounds of loads that a warp does alone."""


@dataclass(frozen=True)
class SegmentConfig:
    sharers: int
    """Of each sum."""
    outputs: int
    """Neighbours, with the same run, that one thread computes."""
    ahead: int
    """Terms that each thread loads at once."""


def _have_one_run(kernel: Kernel, outputs: int) -> bool:
    (row,), length = kernel.outer, kernel.sweeps[0].folds[0].inputs[0]
    first = expr(Axis("item", max(row.extent // outputs, 1))) * outputs
    return row.extent % outputs == 0 and placed(length, {row: first}) is placed(length, {row: first + outputs - 1})


@generates(Segmented, "cuda")
class SegmentGenerator(CudaGenerator):
    def suits(self, kernel: Kernel) -> bool:
        is_plain = not kernel.symbols and len(kernel.outer) == 1 and 32 * kernel.rows < 2**31 - 1024
        return is_plain and kernel.sweeps[0].folds[0].dtype == torch.float32

    def is_valid(self, kernel: Kernel, lanes: SegmentConfig) -> bool:
        sized = 1 <= lanes.sharers <= 32 and 1 <= lanes.outputs <= 8 and 1 <= lanes.ahead <= 16
        return sized and _have_one_run(kernel, lanes.outputs)

    def seeds(self, kernel: Kernel) -> list[SegmentConfig]:
        outputs, typical = next(each for each in (4, 2, 1) if _have_one_run(kernel, each)), kernel.row_length
        if outputs > 1:
            return [SegmentConfig(1, outputs, 8), SegmentConfig(1, outputs, 4)]
        return [SegmentConfig(typical // 4, 1, 4), SegmentConfig(typical // 2, 1, 4), SegmentConfig(typical // 8, 1, 8)]

    def render(self, kernel: Kernel, schedule: SegmentConfig, name: str, checks: bool) -> Rendered:
        return self.rendered(*SegmentPrinter(kernel, schedule, checks, self.reserved_names()).functions(name))


class SegmentPrinter(VectorLoads):
    LOCALS = "lane warp item item_of length_of add sums share start stride first length failed is_long"

    def __init__(self, kernel: Kernel, lanes: SegmentConfig, checks: bool, reserved: set[str]) -> None:
        super().__init__(kernel, [*reserved, *self.LOCALS.split(), *(f"entry{at}" for at in range(lanes.ahead))])
        self.lanes, self.fold, (self.row,) = lanes, kernel.sweeps[0].folds[0], kernel.outer
        self.checks, self.items = checks, kernel.rows // lanes.outputs
        self.warps = 16 if lanes.outputs == 1 else 8
        self.places = [expr(Axis("item", self.items)) * lanes.outputs + at for at in range(lanes.outputs)]

    def functions(self, name: str) -> tuple[Function, ...]:
        lanes, warps = self.lanes, self.warps
        blocks = -(-self.items * lanes.sharers // (32 * warps))
        # Neighbouring rows may gather the same lines, but wide ones are spread out, as long ones come together.
        turn = f"blockIdx.x * {warps} + warp" if lanes.outputs == 1 else f"warp * {blocks} + blockIdx.x"
        self.line("const int lane = threadIdx.x % 32;")
        self.line("bool failed = false;")
        self.line(f"const auto item_of = [&](int warp) {{ return int(({turn}) * 32 + lane) / {lanes.sharers}; }};")
        with self.block("const auto length_of = [&](int item) {", "};"):
            self.line(f"if (item >= {self.items}) return 0;")
            self.line(f"return {self.text(placed(self.fold.inputs[0], {self.row: self.places[0]}))};")
        with self.block("const auto add = [&](int item, int length, int start, int stride, float* sums) {", "};"):
            self.add_terms()
        self.line(f"float sums[{lanes.outputs}] = {{}};")
        sizes = f"{warps}, {lanes.sharers}, {PATIENCE * lanes.sharers * lanes.ahead}"
        self.line(f"sum_segments<{sizes}>(sums, item_of, length_of, add);")
        self.line("const int item = item_of(threadIdx.x / 32);")
        with self.block(f"if (item < {self.items} && lane % {lanes.sharers} == 0) {{", "}"):
            self.stores([store for at, place in enumerate(self.places) for store in self.stores_at(at, place)])
        if self.checks:
            self.line('assert(!failed && "index out of range");')
        launch = (blocks, 32 * warps, 4 * warps * (32 * lanes.outputs + 4))
        return (self.finished(name, self.buffers, launch, ", ".join(map(self.parameter, self.buffers))),)

    def add_terms(self) -> None:
        """A term past the end repeats the last, and is left out of the sum, so that no load waits behind a branch."""
        ahead, (entry,) = self.lanes.ahead, self.kernel.inner
        self.line("if (start >= length) return;")
        entries = [expr(Axis(f"entry{at}", entry.extent)) for at in range(ahead)]
        terms = [[placed(self.fold.inputs[1], {self.row: row, entry: at}) for at in entries] for row in self.places]
        self.hoist((each for line in terms for each in line), self.places[0].axes)
        self.line("#pragma unroll 1")
        with self.block(f"for (int first = start; first < length; first += {ahead} * stride) {{", "}"):
            for at in range(ahead):
                self.line(f"const int entry{at} = minimum(first + {at} * stride, length - 1);")
            self.fetch_gathered(each for line in terms for each in line)
            for output, line in enumerate(terms):
                texts = [f"where(first + {at} * stride < length, {self.text(x)}, 0.0f)" for at, x in enumerate(line)]
                self.line(f"sums[{output}] += {' + '.join(texts)};")
        self.words.clear()

    def stores_at(self, at: int, place: Expr) -> list[Store]:
        rewriter = Rewriter({self.row: place})
        rewriter.done[self.fold] = self.standing_for(f"sums[{at}]")
        return [each.rewritten(rewriter) for each in self.kernel.stores]
