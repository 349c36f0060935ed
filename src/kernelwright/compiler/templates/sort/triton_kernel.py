"""Prints a kernel that sorts. Each row lies along the last dimension of one tile, for Triton's bitonic sort."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelwright.compiler.codegen.base import generates, next_power_of_two
from kernelwright.compiler.codegen.triton.generator import TritonGenerator
from kernelwright.compiler.codegen.triton.printer import TritonPrinter
from kernelwright.compiler.codegen.triton.schedule import Layout, Schedule
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.tiling import Sorting
from kernelwright.compiler.ir.values import ScanOp

LEAST_TILE, MOST_PER_THREAD = 256, 32
"""The network is written out for each of a thread's keys, so many of them take long to build."""


class SortPrinter(TritonPrinter):
    def __init__(self, kernels: Sequence[Kernel], layout: Layout, schedule: Schedule, checks: bool) -> None:
        super().__init__(kernels, replace(layout, by_columns=False, strided=False), schedule, checks)

    def scan(self, value: ScanOp) -> str:
        if value.kind != "sort":
            return super().scan(value)
        self.uses[value] += 1  # so that it gets a name
        return f"tl.sort({self.lanes(value.inputs[0], value.over, values.identity(value.kind, value.dtype))})"


@generates(Sorting, "triton")
class TritonSorts(TritonGenerator):
    printer = SortPrinter

    def is_valid(self, kernel: Kernel, schedule: Schedule) -> bool:
        is_whole = schedule.sweep == next_power_of_two(kernel.row_length) and not (schedule.chunk or schedule.width)
        is_light = schedule.block * schedule.sweep <= MOST_PER_THREAD * 32 * schedule.warps
        return is_whole and is_light and super().is_valid(kernel, schedule)

    def proposals(self, kernel: Kernel) -> Iterator[Schedule]:
        sweep = next_power_of_two(kernel.row_length)
        block = max(min(LEAST_TILE // sweep, next_power_of_two(kernel.rows)), 1)
        yield from (Schedule(block, sweep, max(block * sweep // (32 * each), 1)) for each in (8, 16))
