"""Prints a kernel that sums runs of uneven length."""

from kernelwright.compiler import values
from kernelwright.compiler.backends.triton.printer import TritonPrinter
from kernelwright.compiler.kernel import Sweep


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
