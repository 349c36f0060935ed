"""A GEMV in CUDA C++. Weights go from memory straight into the tensor cores' registers, unpacked on the way.

A sum may take its terms in any order, so each thread takes runs of neighbours. For one row, the eight rows and columns
of a product can hold eight stretches of K, whose sums lie on its diagonal; a warp then reads whole lines of memory.
The first weights are on their way before the kernel before this one has ended.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace

from kernelwright.compiler.codegen.base import Function, Rendered, generates
from kernelwright.compiler.codegen.cuda.generator import CudaGenerator
from kernelwright.compiler.codegen.cuda.half2 import gap_of_pairs, term_at
from kernelwright.compiler.codegen.cuda.small_kernels import RowPrinter
from kernelwright.compiler.codegen.cuda.vector_loads import placement
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.dtypes import short_name
from kernelwright.compiler.ir.index import Axis, Expr, Lookup, Within, expr, open_conditions, unravel
from kernelwright.compiler.ir.kernel import Group, Kernel
from kernelwright.compiler.ir.tiling import Gemv
from kernelwright.compiler.ir.values import Buffer, Load, Rewriter, Value, walk
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.gemv import cuda_config
from kernelwright.compiler.templates.gemv.cuda_config import GemvConfig, block_m, parts_of

WIDE_LOAD, READ_ONCE = re.compile(r"\*(\(const Words<4>\*\)\(.*\))"), r"read_once(\1)"
Column = tuple[int, int]
"""A product, and one of the thread's outputs."""


@generates(Gemv, "cuda")
class GemvGenerator(CudaGenerator):
    def is_valid(self, kernel: Kernel, config: GemvConfig) -> bool:
        return cuda_config.is_valid(kernel, config)

    def seeds(self, kernel: Kernel) -> list[GemvConfig]:
        return cuda_config.seeds(kernel, self.target)

    def neighbours(self, kernel: Kernel, now: GemvConfig) -> Iterable[GemvConfig]:
        return cuda_config.neighbours(kernel, now)

    def adapted(self, kernel: Kernel, config: GemvConfig) -> GemvConfig | None:
        return config if cuda_config.is_valid(kernel, config) and cuda_config.fills_turns(kernel, config) else None

    def render(self, kernel: Kernel, config: GemvConfig, name: str, checks: bool) -> Rendered:
        return self.rendered(GemvPrinter(kernel, config, self.target, checks, self.reserved_names()).function(name))


class GemvPrinter(RowPrinter):
    LOCALS = "g m n k tile turn first_tile top group run step load prologue sums partial partials staged at"

    def __init__(self, kernel: Kernel, config: GemvConfig, target: Target, checks: bool, reserved: set[str]) -> None:
        super().__init__(kernel, target, checks, [*reserved, *self.LOCALS.split()])
        self.config, self.threads = config, 32 * config.warps
        self.lane, self.warp = expr(Axis("lane", 32)), expr(Axis("warp", config.warps))
        self.staged: dict[Buffer, Buffer] = {}

    def function(self, name: str) -> Function:
        parts, config = parts_of(self.kernel), self.config
        self.open()
        start = self.define_prologue(self.kernel) if isinstance(self.kernel, Group) and self.kernel.prologue else 0
        self.line(f"float* const partials = (float*)(shared_memory() + {start // 16});")
        counts = [math.prod(config.blocks(part)) for part in parts]
        for block, part in zip(self.each_part(counts), parts, strict=True):
            self.print_part(part, block)
        partial_bytes = 4 * min(config.tiles, 2) * max(map(config.partial_sums, parts))
        return self.close(name, sum(counts), self.threads, start + -(-partial_bytes // 16) * 16)

    def define_prologue(self, group: Group) -> int:
        """Gives the bytes of shared memory that it takes."""
        kernel = group.members[0]
        (vector,) = {buffer for part in group.parts for buffer in part.reads}.intersection(kernel.writes)
        self.staged[vector] = staged = replace(vector, name="staged")
        self.parameters[staged] = "staged"
        first_block = (Within(expr(Axis("int(blockIdx.x)", 1 << 30)), 1),)
        stores = [replace(each, buffer=staged) for each in kernel.stores if each.buffer is vector]
        stores += [replace(each, conditions=first_block) for each in kernel.stores if each in group.stores]
        row = self.share(replace(kernel, stores=tuple(stores)), {}, (*kernel.outer, *kernel.inner)[0], self.threads)
        start = -(-len(row.folds) * self.config.warps // 4)
        self.line(f"unsigned short* const staged = (unsigned short*)(shared_memory() + {start});")
        self.fetch_weights(row)
        words = dict(self.words)
        with self.block("const auto prologue = [&] {", "};"):
            self.print_row(row, self.threads)
            self.line("__syncthreads();")
        self.words = words
        return 16 * start + -(-staged.nbytes // 16) * 16

    def print_part(self, part: Kernel, block: Expr) -> None:
        config, (_, m, n, _) = self.config, part.gemv_axes
        self.part, self.tile = part, expr(Axis("tile", config.tiles))
        batch, tiles, rows = unravel(block, config.blocks(part))
        if batch.axes:
            self.variable("g", batch)
        self.first_tile = self.variable("first_tile", tiles * config.tiles)
        self.top = self.variable("top", rows) * block_m(part) if m.extent != 1 else Expr()
        loads = [each for each in walk(x.inputs[1] for x in part.dot_products) if isinstance(each, Load)]
        if not (is_early := all(each.buffer.is_weight for each in loads)):
            self.wait()
        self.operands = [[self.resolved(x, n) for x in each.inputs] for each in part.dot_products]
        self.define_loads()
        self.line("load(0, 0);")
        if is_early:
            self.wait()
        count = config.block_n(part) * block_m(part)
        if is_direct := config.tiles == 1 and count <= self.threads:
            self.place_output(expr(Axis("thread", self.threads)))
            roots = (root for store in part.stores for root in store.roots)
            for each in list(walk(roots, part.dot_products.__contains__)):
                if isinstance(each, Load):
                    self.text(each)
        if self.staged:
            self.line("prologue();")
        if config.tiles > 1:
            self.line("#pragma unroll 1")
        with self.counted("tile", config.tiles):
            self.add_up()
            self.line("__syncthreads();")
            at = Axis("thread", self.threads) if is_direct else Axis("at", count)
            head = (
                f"if (thread < {count})" if is_direct else f"for (int at = thread; at < {count}; at += {self.threads})"
            )
            with self.block(f"{head} {{", "}"):
                if not is_direct:
                    self.place_output(expr(at))
                self.finish(at.name, count)

    def resolved(self, operand: Value, n: Axis) -> Value:
        """With the staged row, and with a variable for each position that the whole block looks up."""

        def replaced(old: Value, new: Value) -> Value:
            if not isinstance(new, Load):
                return new
            offset = Expr((), new.offset.constant)
            for atom, factor in new.offset.terms:
                value = atom.value if isinstance(atom, Lookup) else None
                if (
                    isinstance(atom, Lookup)
                    and isinstance(value, Value)
                    and value.axes.isdisjoint([n, *self.part.inner])
                ):
                    offset += expr(Axis(f"int({self.text(value, named=True)})", atom.extent)) * factor
                else:
                    offset += expr(atom) * factor
            return values.load(self.staged.get(new.buffer, new.buffer), offset, new.conditions, new.fill)

        return Rewriter({}, replaced)(operand)

    def place_thread(self) -> tuple[list[Expr], Expr]:
        """Its outputs, of which spare ones repeat the last, and its first run along K."""
        config, part, n = self.config, self.part, self.part.gemv_axes[2]
        own, turn = config.outputs(part), expr(Axis("turn", config.turns(part)))
        group = (self.first_tile + self.tile) * (config.block_n(part) // own) + self.first_output() // own
        group = self.variable("group", group.capped((n.extent - 1) // own))
        step = (turn * config.sharers + self.warp % config.sharers) * config.depth + expr(Axis("step", config.depth))
        run = self.variable("run", step * config.lanes + self.lane % config.lanes)
        return [(group * own + at).capped(n.extent - 1) for at in range(own)], run

    def first_output(self) -> Expr:
        """The thread's, within its tile."""
        config = self.config
        group = self.warp // config.sharers * (32 // config.lanes) + self.lane // config.lanes
        return group * config.outputs(self.part)

    def terms(self, operand: Value, places: dict[Axis, Expr], run: Expr) -> list[Value]:
        """Of one run, in the order that the tensor cores get them."""
        (k,), count = self.part.inner, self.config.terms
        within = Within(run, k.extent // count)
        firsts = (run * count + term_at(expr(at), self.gap) for at in range(count))
        return [placement({**places, k: each}, None if within.always else within)(operand) for each in firsts]

    def define_loads(self) -> None:
        """The lambda `load`, which fills a turn's registers."""
        config, (_, _, n, k) = self.config, self.part.gemv_axes
        self.dtype = next(each for each in walk([self.operands[0][0]]) if isinstance(each, Load)).buffer.dtype
        self.gap = gap_of_pairs(self.operands[0][1], k, self.dtype, config.terms)
        start = len(self.lines)
        with self.block("const auto load = [&](int tile, int turn) {", "};"), self.each_step():
            outputs, run = self.place_thread()
            pairs = itertools.product(enumerate(self.operands), enumerate(outputs))
            self.weights = {(at, output): self.terms(b, {n: column}, run) for (at, (_, b)), (output, column) in pairs}
            known = set(self.words)
            self.held = self.fetches(term for terms in self.weights.values() for term in terms)
            for load in self.words.keys() - known:
                name, dot, rest = self.words[load][0].partition(".")
                self.words[load] = f"{name}[step]{dot}{rest}", self.words[load][1]
            for _, name, text in self.held:
                self.line(f"{name}{'_next' * config.ahead}[step] = {WIDE_LOAD.sub(READ_ONCE, text)};")
        names = defaultdict[str, list[str]](list)
        for kind, name, _ in self.held:
            names[kind] += [f"{name}{suffix}[{config.depth}]" for suffix in ("", "_next")[: 1 + config.ahead]]
        self.lines[start:start] = [
            f"{self.indent * self.level}{kind} {', '.join(each)};" for kind, each in names.items()
        ]

    def each_step(self) -> AbstractContextManager[None]:
        self.line("#pragma unroll")
        return self.counted("step", self.config.depth)

    def load_next_turn(self) -> None:
        turns = self.config.turns(self.part)
        if (count := turns * self.config.tiles) > 1:
            at = self.index(self.tile * turns + expr(Axis("turn", turns)) + 1)
            self.line(f"if ({at} < {count}) load(({at}) / {turns}, ({at}) % {turns});")

    def add_up(self) -> None:
        config, part, turns = self.config, self.part, self.config.turns(self.part)
        by_vector = defaultdict[Value, list[Column]](list)
        for column in self.weights:
            by_vector[self.operands[column[0]][0]].append(column)
        pairs = [(a, each[at : at + 2]) for a, each in by_vector.items() for at in range(0, len(each), 2)]
        panels = -(-block_m(part) // 8)
        self.line(f"float sums[{len(pairs)}][{panels}][4] = {{}};")
        if turns > 1:
            self.line("#pragma unroll 1")
        with self.counted("turn", turns):
            if config.ahead:
                with self.each_step():
                    self.line(", ".join(f"{name}[step] = {name}_next[step]" for _, name, _ in self.held) + ";")
                self.load_next_turn()
            with self.each_step():
                run, m = self.place_thread()[1], part.gemv_axes[1]
                rows = [(self.top + panel * 8 + self.lane // 4).capped(m.extent - 1) for panel in range(panels)]
                vectors = {a: [self.terms(a, {m: row}, run) for row in rows] for a in by_vector}
                self.fetch(term for each in vectors.values() for terms in each for term in terms)
                for at, (a, columns) in enumerate(pairs):
                    self.multiply(f"sums[{at}]", [self.weights[each] for each in columns], vectors[a])
            if not config.ahead:
                self.load_next_turn()
        self.line(
            f"float* const partial = partials{f' + tile % 2 * {config.partial_sums(part)}' * (config.tiles > 1)};"
        )
        for at, (_, columns) in enumerate(pairs):
            for half, column in enumerate(columns):
                self.lay_down(f"sums[{at}]", 2 * half, column, panels)

    def multiply(self, sums: str, columns: list[list[Value]], rows: list[list[Value]]) -> None:
        def words(terms: list[Value], first: int) -> list[str]:
            self.inline_single_uses(terms[first : first + 4])
            return [self.pair(terms[at], terms[at + 1], self.dtype) for at in (first, first + 2)]

        for first in range(0, self.config.terms, 4):
            upper, lower, *_ = *(words(each, first) for each in columns), ["0", "0"]
            fragment = self.names.fresh("fragment")
            self.line(f"const Words<4> {fragment} = {{{{{upper[0]}, {lower[0]}, {upper[1]}, {lower[1]}}}}};")
            for panel, terms in enumerate(rows):
                self.line(
                    f"add_{short_name(self.dtype)}({sums}[{panel}], {fragment}, {', '.join(words(terms, first))});"
                )

    def lay_down(self, sums: str, first: int, column: Column, panels: int) -> None:
        """Into `partial`, by sharer, product, row and output."""
        config, height, width = self.config, block_m(self.part), self.config.block_n(self.part)
        share = self.warp % config.sharers * len(self.operands) + column[0]
        place = share * height * width + self.first_output() + column[1]
        if config.lanes == 32:
            self.line(f"partial[{self.index(place)}] = diagonal_sum({sums}[0][{first}], {sums}[0][{first + 1}]);")
        elif height == 1:
            self.line(f"partial[{self.index(place)}] = {sums}[0][{first}];")
        else:
            for panel, at in itertools.product(range(panels), range(2)):
                row = panel * 8 + self.lane % 4 * 2 + at
                self.line(f"partial[{self.index(place + row * width)}] = {sums}[{panel}][{first + at}];")

    def place_output(self, at: Expr) -> None:
        """Spare threads repeat the last row, and store no spare column."""
        (_, m, n, _), width = self.part.gemv_axes, self.config.block_n(self.part)
        self.column = (self.first_tile + self.tile) * width + at % width
        self.variable("n", self.column.capped(n.extent - 1))
        if m.extent != 1:
            self.variable("m", (self.top + at // width).capped(m.extent - 1))

    def finish(self, at: str, count: int) -> None:
        products = self.part.dot_products
        for place, product in enumerate(products):
            shares = (
                f"partial[{at} + {(each * len(products) + place) * count}]" for each in range(self.config.sharers)
            )
            self.known[product] = " + ".join(shares)
            self.bind(product)
        conditions = open_conditions([Within(self.column, self.part.gemv_axes[2].extent)])
        self.stores([replace(each, conditions=conditions) for each in self.part.stores])

    def counted(self, name: str, count: int) -> AbstractContextManager[None]:
        return self.block(f"for (int {name} = 0; {name} < {count}; ++{name}) {{", "}")
