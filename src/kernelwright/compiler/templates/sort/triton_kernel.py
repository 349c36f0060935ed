"""Prints a kernel that sorts. Each row lies along the last dimension of one tile, for Triton's bitonic sort.

If only one element of a long row is wanted, that is found by bisection.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelwright.compiler.codegen.base import generates, next_power_of_two
from kernelwright.compiler.codegen.triton.generator import TritonGenerator
from kernelwright.compiler.codegen.triton.printer import TritonPrinter
from kernelwright.compiler.codegen.triton.schedule import Layout, Schedule
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.tiling import Sorting
from kernelwright.compiler.ir.values import Index, Literal, Op, ScanOp, Value

LEAST_TILE, MOST_PER_THREAD = 256, 32
"""The network is written out for each of a thread's keys, so many of them take long to build."""
LONGEST_SORTED = 128


def _wanted_rank(user: Value, sort: ScanOp) -> Value | None:
    """If it reads the sorted row at just one place."""
    match user:
        case Op(op="where", inputs=(Op(op="eq", inputs=(Index() as place, rank)), _, Literal())):
            return rank if place.index == expr(sort.over) and sort.over not in rank.axes else None
    return None


def _is_bisected(kernel: Kernel, sort: ScanOp) -> bool:
    if sort.kind != "sort" or sort.over.extent <= LONGEST_SORTED or any(sort in x.roots for x in kernel.stores):
        return False
    return all(_wanted_rank(each, sort) for each in kernel.values if sort in each.operands)


class SortPrinter(TritonPrinter):
    def __init__(self, kernels: Sequence[Kernel], layout: Layout, schedule: Schedule, checks: bool) -> None:
        super().__init__(kernels, replace(layout, by_columns=False, strided=False), schedule, checks)

    def scan(self, value: ScanOp) -> str:
        if value.kind != "sort":
            return super().scan(value)
        self.uses[value] += 1  # so that it gets a name
        keys = self.lanes(value.inputs[0], value.over, values.identity(value.kind, value.dtype))
        return keys if _is_bisected(self.kernel, value) else f"tl.sort({keys})"

    def op(self, value: Op) -> str:
        sort = value.inputs[value.op == "where"]
        if isinstance(sort, ScanOp) and (rank := _wanted_rank(value, sort)) and _is_bisected(self.kernel, sort):
            key = f"key_at({self.text(sort)}, {self.text(rank)}, {(2 * sort.over.extent - 1).bit_length()})"
            return f"tl.where({self.text(value.inputs[0])}, {key}, {self.text(value.inputs[2])})"
        return super().op(value)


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
        sorts = (each for each in kernel.values if isinstance(each, ScanOp) and each.kind == "sort")
        per_thread = (32, 16) if all(_is_bisected(kernel, each) for each in sorts) else (8, 16)
        yield from (Schedule(block, sweep, max(block * sweep // (32 * each), 1)) for each in per_thread)
