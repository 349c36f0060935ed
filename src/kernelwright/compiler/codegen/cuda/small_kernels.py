"""Short rows and small pointwise work in CUDA C++, written out with no loop, so that all loads are in flight at once."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kernelwright.compiler.codegen.base import Function, Rendered, generates, next_power_of_two
from kernelwright.compiler.codegen.cpp.expressions import number
from kernelwright.compiler.codegen.cuda.dependent import DependentPrinter
from kernelwright.compiler.codegen.cuda.generator import CudaGenerator
from kernelwright.compiler.codegen.cuda.vector_loads import placement
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import Axis, Expr, expr, unravel
from kernelwright.compiler.ir.kernel import Group, Kernel, Store
from kernelwright.compiler.ir.ops import REDUCTIONS
from kernelwright.compiler.ir.tiling import SmallKernels
from kernelwright.compiler.ir.values import Load, ReduceOp, Value, walk


@dataclass(frozen=True)
class SmallConfig:
    threads: int


@generates(SmallKernels, "cuda")
class SmallGenerator(CudaGenerator):
    def seeds(self, kernel: Kernel) -> list[SmallConfig]:
        longest = max(each.row_length for each in kernel.members)
        return [SmallConfig(min(max(next_power_of_two(longest // 8), 128), 512))]

    def render(self, kernel: Kernel, config: SmallConfig, name: str, checks: bool) -> Rendered:
        assert isinstance(kernel, Group)
        return self.rendered(RowPrinter(kernel, self.target, checks, self.reserved_names()).small(name, config.threads))


@dataclass
class Row:
    """One thread's share of a row."""

    folds: list[tuple[ReduceOp, str, list[tuple[Value, str]]]]
    """Each with the name of its result, and its terms with the conditions under which they count."""
    stores: list[Store]

    @property
    def roots(self) -> list[Value]:
        terms = (term for _, _, each in self.folds for term, _ in each)
        return [*terms, *(root for store in self.stores for root in store.roots)]


class RowPrinter(DependentPrinter):
    slots = 0
    """Floats of shared memory that joins have taken, from its start."""

    def each_part(self, counts: Sequence[int]) -> Iterator[Expr]:
        """Opens a branch for each part's blocks, and gives the block's number within the part."""
        first = 0
        for at, count in enumerate(counts):
            test = "" if at == len(counts) - 1 else f"if (block < {first + count}) "
            with self.block(f"{'else ' * bool(at)}{test}{{", "}") if counts[1:] else contextlib.nullcontext():
                if at:
                    self.line(f"const int block = blockIdx.x - {first};")
                words = dict(self.words)
                yield expr(Axis("block", count))
                self.words = words
            first += count

    def small(self, name: str, threads: int) -> Function:
        parts = self.kernel.members
        counts = [each.rows if each.inner else -(-each.rows // threads) for each in parts]
        self.open()
        for block, part in zip(self.each_part(counts), parts, strict=True):
            place = block if part.inner else (block * threads + expr(Axis("thread", threads))).capped(part.rows - 1)
            place = self.variable(self.names.fresh("i"), place, part.rows) if part.outer else place
            outer = dict(zip(part.outer, unravel(place, [axis.extent for axis in part.outer]), strict=True))
            row = self.share(part, outer, part.inner[0] if part.inner else Axis("r", 1), threads)
            self.fetch_weights(row)
            self.wait()
            self.print_row(row, threads)
        return self.close(name, sum(counts), threads, -(-self.slots // 4) * 16)

    def share(self, kernel: Kernel, outer: dict[Axis, Expr], along: Axis, threads: int) -> Row:
        """Threads past the end of the row repeat its last elements."""
        width = next(
            each
            for each in (8, 4, 2, 1)
            if along.extent % each == 0 and (each == 1 or along.extent >= each * threads // 2)
        )
        runs, folds = along.extent // width, [each for each in kernel.values if isinstance(each, ReduceOp)]
        results = {fold: self.standing_for(self.names.fresh(self.noun(fold))) for fold in folds}
        row = Row([(fold, self.known[results[fold]], []) for fold in folds], [])
        for first in range(0, runs, threads):
            run, test = expr(Axis("thread", threads)) + first, ""
            if first + threads > runs:
                run, test = (
                    self.variable(self.names.fresh("last"), run.capped(runs - 1), runs),
                    f"thread < {runs - first}",
                )
            for at in range(width):
                rewriter = placement({**outer, along: run * width + at})
                rewriter.done.update(results)
                for fold, _, terms in row.folds:
                    terms.append((rewriter(fold.inputs[0]), test))
                row.stores += [each.rewritten(rewriter) for each in kernel.stores]
        return replace(row, stores=list(dict.fromkeys(row.stores)))

    def fetch_weights(self, row: Row) -> None:
        loads = walk(row.roots, self.known.__contains__)
        self.fetch(each for each in loads if isinstance(each, Load) and each.buffer.is_weight and not each.operands)

    def print_row(self, row: Row, threads: int) -> None:
        self.fetch(row.roots)
        self.inline_single_uses(row.roots)
        for fold, name, terms in row.folds:
            join, none = f"{REDUCTIONS[fold.kind].combine}_of{{}}", number(values.identity(fold.kind, fold.dtype))
            self.inlined.update(term for term, _ in terms)
            self.line(f"float {name} = {none};")
            for term, test in terms:
                text = self.text(term)
                update = f"{name} += {text};" if fold.kind == "sum" else f"{name} = {join}({name}, {text});"
                self.line(f"if ({test}) {update}" if test else update)
            self.line(
                f"{name} = join_row<1, {threads // 32}>({name}, (float*)shared_memory() + {self.slots}, {none}, {join});"
            )
            self.slots += threads // 32
        self.stores(row.stores)
