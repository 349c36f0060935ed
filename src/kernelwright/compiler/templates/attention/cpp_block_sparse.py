"""Prints attention that walks only the runs of keys that some query of the task may see."""

import contextlib
from collections.abc import Iterator

from kernelwright.compiler.codegen.base import generates
from kernelwright.compiler.templates.attention.block_sparse import ON_CPU
from kernelwright.compiler.templates.attention.cpp_kernel import AttentionPrinter, CppAttention
from kernelwright.compiler.templates.attention.payloads import BlockSparse


class BlockSparsePrinter(AttentionPrinter):
    LOCALS = f"{AttentionPrinter.LOCALS} group slot is_shown run run_end"

    @contextlib.contextmanager
    def each_stretch(self, first: str, end: str) -> Iterator[None]:
        rows, keys = self.tiling.rows.extent, self.tiling.k.extent
        slots = ON_CPU.axes(rows, keys)[1].extent
        end_of_task = f"minimum(first_lane + {self.panel.width * self.lanes}, {rows}L)"
        with self.block("const auto is_shown = [&](long slot) {", "};"):
            groups = f"long group = first_lane / {ON_CPU.rows}; group * {ON_CPU.rows} < {end_of_task}; ++group"
            with self.block(f"for ({groups}) {{", "}"):
                self.line(f"if (!{self.text(self.dot['skipped'][0], named=True)}) return true;")
            self.line("return false;")
        with self.block(f"for (long run = 0, run_end; run < {slots}; run = run_end + 1) {{", "}"):
            self.line(f"for (run_end = run; run_end < {slots} && is_shown(run_end);) ++run_end;")
            with super().each_stretch(f"run * {ON_CPU.keys}", f"minimum(run_end * {ON_CPU.keys}, {keys}L)"):
                yield


@generates(BlockSparse, "cpp")
class CppBlockSparse(CppAttention):
    printer = BlockSparsePrinter
