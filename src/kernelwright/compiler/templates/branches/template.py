"""Prints each part as a Triton function of a program's number, and a kernel that gives each a run of programs."""

from collections.abc import Iterator
from dataclasses import replace

from kernelwright.compiler.codegen.base import Generator, Rendered, generates
from kernelwright.compiler.codegen.layout import with_constants
from kernelwright.compiler.codegen.triton.generator import TritonGenerator
from kernelwright.compiler.codegen.triton.printer import TritonPrinter
from kernelwright.compiler.codegen.triton.schedule import MAX_PER_THREAD, Layout, Schedule
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.tiling import Branches
from kernelwright.compiler.templates.scatter.triton_kernel import TritonScatters


def _largest(kernel: Kernel) -> Kernel:
    return max(kernel.members, key=lambda each: (each.rows * each.row_length, each.bytes_moved))


@generates(Branches, "triton")
class TritonBranches(Generator):
    """A schedule is the largest part's. The others keep their defaults, but for the number of warps."""

    def of(self, part: Kernel) -> TritonGenerator:
        return (TritonScatters if part.scatter else TritonGenerator)(self.target)

    def whole_rows(self, part: Kernel) -> list[Schedule]:
        return [each for each in self.of(part).seeds(part) if not each.chunk] or [Schedule(sweep=64)]

    def is_valid(self, kernel: Kernel, schedule: Schedule) -> bool:
        others = (self.whole_rows(each)[0] for each in kernel.members if each is not _largest(kernel))
        fit = all(x.block * x.sweep * x.unroll <= MAX_PER_THREAD * 16 * schedule.warps for x in others)
        return fit and not schedule.chunk and self.of(_largest(kernel)).is_valid(_largest(kernel), schedule)

    def seeds(self, kernel: Kernel) -> list[Schedule]:
        warps = max(self.whole_rows(each)[0].warps for each in kernel.members)
        return [replace(each, warps=max(each.warps, warps)) for each in self.whole_rows(_largest(kernel))]

    def neighbours(self, kernel: Kernel, now: Schedule) -> Iterator[Schedule]:
        proposed = self.of(_largest(kernel)).neighbours(_largest(kernel), now)
        return (each for each in proposed if self.is_valid(kernel, each))

    def render(self, kernel: Kernel, schedule: Schedule, name: str, checks: bool) -> Rendered:
        entry = TritonPrinter([kernel], Layout([], {}, False, False), schedule, checks)
        entry.line("program = tl.program_id(0)")
        texts, used, first = [], set(), 0
        for at, part in enumerate(kernel.members):
            own = schedule if part is _largest(kernel) else self.whole_rows(part)[0]
            printer = self.of(part).printed(part, own, checks)
            head = f"def {name}_part{at}(program, {', '.join(printer.parameters[x] for x in printer.buffers)}):"
            texts.append(with_constants("\n".join(["@triton.jit", head, *printer.lines]), is_python=True))
            test = f"{'elif' if at else 'if'} program < {first + printer.programs()}:"
            with entry.block("else:" if part is kernel.members[-1] else test):
                given = ", ".join(entry.parameters[each] for each in printer.buffers)
                entry.line(f"{name}_part{at}(program{f' - {first}' * bool(first)}, {given})")
            first += printer.programs()
            entry.asserts |= printer.asserts
            used.update(printer.buffers)
        entry.buffers = [each for each in entry.buffers if each in used]
        function = entry.function(name, first)
        return Rendered((replace(function, source="\n\n\n".join([*texts, function.source])),))
