"""What a consumer warpgroup does with its sums. A thread has two rows of each 64, and in each eight columns of 32.

Past the product's edges it computes the last row or run again and stores nothing, so no load waits behind a test.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce

import torch

from kernelwright.compiler.codegen.cuda.dependent import DependentPrinter
from kernelwright.compiler.codegen.cuda.vector_loads import placement
from kernelwright.compiler.codegen.epilogue import shared_epilogue
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import Axis, expr
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.ops import REDUCTIONS
from kernelwright.compiler.ir.sizes import divides
from kernelwright.compiler.ir.tiling import HELD, LEAST_RUN, held_columns
from kernelwright.compiler.ir.values import AlongRun, Buffer, Literal, Load, Op, OverPatch, Rewriter, Value, walk
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.wgmma.cuda_config import REGISTERS_FOR_DATA, WgmmaConfig


def _with_quick_activations(old: Value, new: Value) -> Value:
    """Exact enough for 16 bits, in half the instructions. With short sums, those decide the kernel's time."""
    match new:
        case Op(op="add", dtype=torch.float32, inputs=(Literal(number=1), Op(op="erf", inputs=(x,)))):
            return values.apply("one_plus_erf", x)
        case Op(op="div", dtype=torch.float32, inputs=(top, Op(op="add", inputs=(Literal(number=1), Op() as growth)))):
            if growth.op == "exp":
                return values.apply("mul", top, values.apply("over_one_plus_exp", *growth.inputs))
    return new


class EpiloguePrinter(DependentPrinter):
    is_fp32 = False
    """Whether the product stands for one in fp32."""

    def __init__(self, kernel: Kernel, config: WgmmaConfig, target: Target, reserved: Iterable[str]) -> None:
        super().__init__(kernel, target, False, reserved)
        self.config, self.tiling, self.target = config, kernel.tiling, target
        self.parts, self.length = config.rows // 32, max(kernel.run, LEAST_RUN)
        self.chunks = config.columns // self.length
        if kernel.run > 1:
            self.columns = held_columns(self.tiling.columns.extent, self.length)
        else:  # the columns need be only a multiple of eight
            self.columns = [expr(Axis("run", self.tiling.columns.extent // HELD)) * HELD + at for at in range(HELD)]
        self.run, self.of_row = Axis("run", self.tiling.columns.extent // self.run_columns), {self.tiling.rows}
        self.folds: list[tuple[str, str, str, Value]] = []
        """For each reduction: its name, what joins the threads, the scalar op and the thread's own share."""
        self.results: list[Store] = []
        self.early: list[str] = []
        """Lines that name what was loaded before the products."""

    @property
    def run_columns(self) -> int:
        return self.length if self.kernel.run > 1 else HELD

    def each(self, name: str, count: int, unrolled: bool = True) -> AbstractContextManager[None]:
        self.line("#pragma unroll" + " 1" * (not unrolled))
        return self.block(f"for (int {name} = 0; {name} < {count}; ++{name}) {{", "}")

    def held(self, text: str, *axes: Axis) -> Value:
        """A value that prints as `text`, and varies along the rows and these."""
        place = sum(map(expr, axes), expr(self.tiling.rows))
        self.known[value := values.load(Buffer("sum", (), (), torch.float32), place)] = text
        return value

    def write_out_columns(self) -> None:
        """Finds the stores of one row and one chunk."""
        (kernel, totals), quick = shared_epilogue(self.kernel), Rewriter(replace=_with_quick_activations)
        kernel = kernel if self.is_fp32 else kernel.rewritten(quick, kernel.outer, kernel.inner)
        places = [placement({self.tiling.columns: each}) for each in self.columns]
        across = [*self.columns[0].axes]
        for at, place in enumerate(places):
            for product, total in enumerate(totals):
                first = product * self.config.columns // 2 + at // HELD * 16 + at % HELD // 2 * 4 + at % 2
                text = f"sums[part / 2][chunk * {self.length // 2} + part % 2 * 2 + {first}]"
                place.done[total] = self.held(text, *across)
        for value in (each for each in kernel.values if isinstance(each, AlongRun | OverPatch)):
            count = value.columns if isinstance(value, OverPatch) else value.length * HELD // LEAST_RUN
            for first in range(0, len(places), count):
                terms = [place(value.inputs[0]) for place in places[first : first + count]]
                if isinstance(value, AlongRun) and not value.kind:
                    found = [terms[at] for at in value.partners]
                else:
                    found = [self.fold(value, terms)] * count
                for place, each in zip(places[first : first + count], found, strict=True):
                    place.done[value] = each
        self.results = list(dict.fromkeys(store.rewritten(place) for place in places for store in kernel.stores))

    def fold(self, value: AlongRun | OverPatch, terms: Sequence[Value]) -> Value:
        combine = REDUCTIONS[value.kind].combine
        noun, joining = ("run", "join_quad") if isinstance(value, AlongRun) else ("patch", "join_rows")

        def join(so_far: Value, term: Value) -> Value:
            if combine == "add" and isinstance(term, Op) and term.op == "mul":
                return values.apply("fma", *term.inputs, so_far)
            return values.apply(combine, so_far, term)

        self.folds.append((name := self.names.fresh(f"{noun}_{value.kind}"), joining, combine, reduce(join, terms)))
        return self.held(name, *self.columns[0].axes)

    @property
    def roots(self) -> list[Value]:
        return [*(share for *_, share in self.folds), *(root for each in self.results for root in each.roots)]

    def steady(self, axes: Iterable[Axis]) -> list[Value]:
        """The last values on the way to the stores that vary only along these axes."""
        allowed = {self.tiling.batch, *axes}
        found = walk(self.roots, lambda each: each.axes <= allowed or each in self.known)
        return [x for x in found if x.axes <= allowed and x not in self.known and not isinstance(x, Literal)]

    @contextmanager
    def each_row(self) -> Iterator[None]:
        config, rows = self.config, self.tiling.rows.extent
        own = "" if config.pingpong else f" + consumer * {config.rows}"
        with self.each("part", self.parts):
            self.line(f"const int row = top{own} + part / 2 * 64 + warp * 16 + part % 2 * 8 + lane / 4;")
            self.line(f"const int m = {f'minimum<int>(row, {rows} - 1)' if self.row_edge else 'row'};")
            yield

    @contextmanager
    def each_chunk(self) -> Iterator[None]:
        within = "chunk" if self.kernel.run > 1 else "chunk * 4 + quad"
        with self.each("chunk", self.chunks):
            self.line(f"const int along = left / {self.run_columns} + {within};")
            self.line(f"const int run = {f'minimum(along, {self.run.extent - 1})' if self.column_edge else 'along'};")
            yield

    @property
    def row_edge(self) -> list[str]:
        rows = self.tiling.rows.extent
        return [] if divides(self.config.block_m * self.config.cluster, rows) else [f"row < {rows}"]

    @property
    def column_edge(self) -> list[str]:
        return [f"along < {self.run.extent}"] * bool(self.tiling.columns.extent % self.config.columns)

    def load_early(self) -> None:
        """A residual and its like arrive while the tile is multiplied, as far as registers are free for them."""
        steady, free = set(self.steady(self.of_row)), REGISTERS_FOR_DATA - self.config.sums(self.kernel)
        groups: dict[tuple[bool, Buffer], list[Load]] = defaultdict(list)
        for each in walk(self.roots, lambda value: value in self.known or value in steady):
            is_plain = not each.operands and each not in self.known and each not in steady
            if isinstance(each, Load) and is_plain and self.tiling.rows in each.axes:
                groups[self.run in each.axes, each.buffer].append(each)
        for (by_chunk, buffer), loads in groups.items() if self.config.loads_early else ():
            counts = {"part": self.parts} | ({"chunk": self.chunks} if by_chunk else {})
            if (words := len(loads) * math.prod(counts.values()) * buffer.dtype.itemsize // 4) > free:
                continue
            fetches, free = self.fetches(loads), free - words
            kept = [self.names.fresh(f"early_{name}") for _, name, _ in fetches]
            for (kind, _, _), name in zip(fetches, kept, strict=True):
                self.line(f"{kind} {name}{''.join(f'[{count}]' for count in counts.values())};")
            with self.each_row(), self.each_chunk() if by_chunk else nullcontext():
                for (kind, name, text), array in zip(fetches, kept, strict=True):
                    self.line(f"{(place := array + ''.join(f'[{each}]' for each in counts))} = {text};")
                    self.early.append(f"const {kind} {name} = {place};")

    def compute_for_rows(self) -> None:
        """What a whole row shares, such as its norm, is found once."""
        names = {value: self.names.fresh(f"row_{self.noun(value)}") for value in self.steady(self.of_row)}
        if not names:
            return
        for value, name in names.items():
            self.line(f"{self.type_of(value)} {name}[{self.parts}];")
        with self.each_row():
            self.prepare(list(names))
            for value, name in names.items():
                self.line(f"{name}[part] = {self.text(value)};")
        self.known.update({value: f"{name}[part]" for value, name in names.items()})

    def prepare(self, roots: Sequence[Value]) -> None:
        self.fetch(roots)
        self.inline_single_uses(roots)

    def finish(self) -> None:
        with self.each_chunk():
            self.prepare(shared := self.steady(self.columns[0].axes))
            for value in (each for each in shared if each.operands):
                self.text(value, named=True)
            with self.each_row():
                for line in self.early:
                    self.line(line)
                self.prepare(self.roots)
                for name, joining, combine, share in self.folds:
                    self.line(f"const float {name} = {joining}({self.text(share)}, {combine}_of{{}});")
                for store in self.results:
                    self.text(store.value)
                edges = " && ".join(self.row_edge + self.column_edge)
                with self.block(f"if ({edges}) {{", "}") if edges else nullcontext():
                    self.stores(self.results)
