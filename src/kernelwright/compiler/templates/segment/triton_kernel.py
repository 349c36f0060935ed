"""Prints a kernel that sums segments of uneven length."""

from collections.abc import Iterator

from kernelwright.compiler.codegen.base import generates, next_power_of_two
from kernelwright.compiler.codegen.triton.generator import TritonGenerator
from kernelwright.compiler.codegen.triton.printer import TritonPrinter
from kernelwright.compiler.codegen.triton.schedule import Schedule, fastest_first, shaped
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.kernel import Kernel, Sweep
from kernelwright.compiler.ir.tiling import Segmented

LEAST_TERMS = 512
"""In a program. The tuner's random indices hide that starting so many programs can be the limit."""


class SegmentPrinter(TritonPrinter):
    def sweep(self, sweep: Sweep) -> None:
        (axis,), (fold,) = sweep.axes, sweep.folds
        (length, term), block = fold.inputs, self.sweep_block(axis)
        self.hoist(sweep.roots, self.kernel.outer)
        end = self.text(length)
        self.line("# Sum each run, to the end of the longest.")
        self.line(f"{(total := self.names.fresh('lane_sum'))} = {self.tile(values.literal(0, fold.dtype), block)}")
        is_tile = not length.axes.isdisjoint(self.blocks)
        with self.block(f"for start in range(0, {f'tl.max({end})' if is_tile else end}, {block}):"):
            self.line(f"{axis.name} = start + {self.arange(block, None)}")
            self.masks[axis] = self.names.fresh("in_run")  # what lies past a run is not even fetched
            self.line(f"{self.masks[axis]} = {axis.name} < {end}")
            self.line(f"{total} += {self.text(term)}")
        del self.masks[axis]
        self.known[fold] = self.collapse("sum", [total])
        self.bind(fold)


@generates(Segmented, "triton")
class TritonSegments(TritonGenerator):
    printer = SegmentPrinter

    def is_valid(self, kernel: Kernel, schedule: Schedule) -> bool:
        has_work = schedule.block * kernel.row_length >= min(LEAST_TERMS, kernel.rows)
        return has_work and not schedule.chunk and super().is_valid(kernel, schedule)

    def proposals(self, kernel: Kernel) -> Iterator[Schedule]:
        """Small programs, since each waits for its longest segment."""
        tiled, sweep = shaped(kernel, False), kernel.row_length
        if len(tiled.outer) > 1:
            width = min(next_power_of_two(fastest_first(tiled)[0].extent), 128)
            yield from (Schedule(width, min(sweep, 8 * warps), warps, width) for warps in (2, 1))
        else:
            yield from (Schedule(max(size // sweep, 1), sweep, warps) for size, warps in ((512, 4), (1024, 8)))
        yield from super().proposals(kernel)
