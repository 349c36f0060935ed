"""A matmul whose larger operand is computed straight into the tensor cores' registers.

A sum may take its terms in any order, so each thread takes a run of neighbouring rows and a run of neighbouring terms.
With both written out, shifts are constants, a scale is loaded once for its group, and packed words come 16 bytes at a
time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelwright.compiler.codegen.base import Function, Rendered, generates
from kernelwright.compiler.codegen.cuda.generator import CudaGenerator
from kernelwright.compiler.codegen.cuda.half2 import Half2, gap_of_pairs, term_at
from kernelwright.compiler.codegen.cuda.vector_loads import placed
from kernelwright.compiler.codegen.epilogue import epilogue
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.axes import step_of
from kernelwright.compiler.ir.dtypes import short_name
from kernelwright.compiler.ir.index import Axis, Expr, expr, unravel
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.values import Buffer, Dot, Inside, Load, Value, walk
from kernelwright.compiler.templates.gemm.payloads import Dequantise

MAX_VALUES, MAX_SUMS, MAX_SHARED_BYTES, MAX_STAGED_BYTES = 512, 64, 64 << 10, 128 << 10
FEW_COLUMNS = 4
"""With more, the other operand is first put in the order in which warps read it."""


@dataclass(frozen=True)
class DequantiseConfig:
    rows: int
    """For each thread. A warp has eight times as many."""
    terms: int
    """For each thread, in each step. A warp has four times as many."""
    warps: int
    sharers: int
    """The warps that share each sum."""
    ahead: bool = False
    """Whether each step loads the next one's words before it starts."""
    apart: bool = False
    """Whether sharers each take a stretch of the sum, or else take turns."""
    staged: bool = False
    """Whether the other operand comes through shared memory, a step early, or else from the cache for each warp."""


def _dot(kernel: Kernel) -> Dot:
    assert kernel.dot
    return kernel.dot


def _panels(kernel: Kernel) -> int:
    return -(-_dot(kernel).tiling.columns.extent // 8)


def _stage_units(kernel: Kernel, config: DequantiseConfig) -> int:
    """Of eight terms of the other operand, for one step of each sharer."""
    return config.sharers * config.terms // 8 * _panels(kernel) * 32


def _can_stage(kernel: Kernel, config: DequantiseConfig) -> bool:
    """All warps meet at each step, so they must take equally many."""
    tiling = _dot(kernel).tiling
    is_even = not config.apart and tiling.k.extent % (4 * config.terms * config.sharers) == 0
    return is_even and tiling.columns.extent > FEW_COLUMNS and 32 * _stage_units(kernel, config) <= MAX_STAGED_BYTES


def _has_masks(dot: Dot, terms: int) -> bool:
    depth = dot.tiling.k
    first = expr(Axis("run", max(depth.extent // terms, 1))) * terms
    ends = [placed(dot["computed"][0], {depth: first + at}) for at in (0, terms - 1)]
    return depth.extent % (4 * terms) > 0 or any(isinstance(each, Inside) for each in walk(ends))


@generates(Dequantise, "cuda")
class DequantiseGenerator(CudaGenerator):
    def is_valid(self, kernel: Kernel, config: DequantiseConfig) -> bool:
        tiling, sums = _dot(kernel).tiling, 2 * config.rows * _panels(kernel)
        return (
            min(config.rows // 2, config.terms // 8, config.sharers) >= 1
            and config.sharers <= config.warps <= 16
            and config.rows * config.terms <= MAX_VALUES
            and sums <= MAX_SUMS
            and 160 * sums * config.warps <= MAX_SHARED_BYTES
            and tiling.rows.extent >= config.rows
            and tiling.k.extent % (4 * config.terms) == 0
            and tiling.k.extent >= 4 * config.terms * config.sharers
            and (not config.staged or _can_stage(kernel, config))
        )

    def seeds(self, kernel: Kernel) -> list[DequantiseConfig]:
        """Long runs lie along memory, and sums are shared until there are warps enough."""
        dot, tiling = _dot(kernel), _dot(kernel).tiling
        loads = [each for each in walk(dot["computed"]) if isinstance(each, Load)]
        largest = max(loads, key=lambda load: load.buffer.nbytes, default=None)
        down, along = (step_of(largest.offset, axis) if largest else 0 for axis in (tiling.rows, tiling.k))
        shapes = [(4, 32), (2, 128), (4, 64), (2, 32)]
        shapes = [(16, 8), (8, 8), (4, 8)] if 0 < down < along else shapes
        whole = [each for each in (32, 64, 128) if not _has_masks(dot, each)]
        if whole and whole[0] > 32:  # shorter runs would have to compute every piece of a concatenation
            shapes = [(2, whole[0]), (4, whole[0])]
        found = []
        for rows, terms in (*shapes, (2, 8)):
            warps = tiling.batch.extent * tiling.rows.extent // (8 * rows)
            enough = next((count for count in (1, 2, 4, 8) if count * warps >= 24 * self.target.sm_count), 16)
            tries = (
                DequantiseConfig(rows, terms, max(count, 4), count) for count in (16, 8, 4, 2, 1) if count <= enough
            )
            found += [each for each in tries if self.is_valid(kernel, each)][:1]
        staged = (replace(each, warps=4, sharers=1, staged=True) for each in found[:2])
        return [*found[:3], *(each for each in staged if self.is_valid(kernel, each))]

    def neighbours(self, kernel: Kernel, now: DequantiseConfig) -> Iterator[DequantiseConfig]:
        for knobs in (["rows"], ["terms"], ["warps"], ["warps", "sharers"]):
            moves = (replace(now, **{knob: getattr(now, knob) * by // 2 for knob in knobs}) for by in (4, 1))
            yield from (each for each in moves if self.is_valid(kernel, each))
        flips = (replace(now, **{knob: not getattr(now, knob)}) for knob in ("ahead", "apart", "staged"))
        yield from (each for each in flips if self.is_valid(kernel, each))

    def render(self, kernel: Kernel, schedule: DequantiseConfig, name: str, checks: bool) -> Rendered:
        return self.rendered(*DequantisePrinter(kernel, schedule, self.reserved_names()).functions(name))


class DequantisePrinter(Half2):
    LOCALS = "g m n k h p lane warp quarter step first_row block_row group sums partial total at place load end"
    LOCALS += " stage stages bring turn"

    def __init__(self, kernel: Kernel, config: DequantiseConfig, reserved: set[str]) -> None:
        super().__init__(kernel, [*reserved, *self.LOCALS.split()])
        self.dot, self.tiling, self.config, self.panels = _dot(kernel), _dot(kernel).tiling, config, _panels(kernel)
        (self.b,) = (each for each in self.dot["b"] if isinstance(each, Load))
        self.kind = short_name(self.b.buffer.dtype)
        self.steps = self.tiling.k.extent // (4 * config.terms)
        self.order = (self.tiling.batch.extent, self.steps, config.terms // 8, self.panels, 32)
        """Of the other operand's units of eight terms, once it is packed."""
        self.gap = gap_of_pairs(self.dot["computed"][0], self.tiling.k, self.b.buffer.dtype, config.terms)
        self.packed = None
        if self.tiling.columns.extent > FEW_COLUMNS:
            count = self.tiling.batch.extent * self.panels * 8 * self.tiling.k.extent
            self.packed = Buffer("in_order", (count,), (1,), self.b.buffer.dtype)
            self.parameters[self.packed] = self.names.fresh("in_order_ptr")
        self.stage = Buffer("staged", (8 * _stage_units(kernel, config),), (1,), self.b.buffer.dtype)
        self.parameters[self.stage] = "stage"

    def functions(self, name: str) -> tuple[Function, ...]:
        return (*([self.packing(f"{name}_packing", self.packed)] if self.packed else []), self.product(name))

    def other_terms(self, batch: Expr, step: Expr, unit: Expr, panel: Expr, lane: Expr) -> list[Value]:
        """Spare columns repeat the last."""
        tiling, first = self.tiling, (step * 4 + lane % 4) * self.config.terms
        column = (panel * 8 + lane // 4).capped(tiling.columns.extent - 1)
        depths = (first + term_at(unit * 8 + at, self.gap) for at in range(8))
        return [placed(self.b, {tiling.batch: batch, tiling.columns: column, tiling.k: at}) for at in depths]

    def pairs(self, terms: list[Value]) -> list[str]:
        return [self.pair(*each, self.b.buffer.dtype) for each in zip(terms[::2], terms[1::2], strict=True)]

    def packing(self, name: str, packed: Buffer) -> Function:
        units = packed.numel // 8
        with self.scope():
            self.line("const int at = blockIdx.x * 128 + threadIdx.x;")
            self.line(f"if (at >= {units}) return;")
            self.fetch(terms := self.other_terms(*unravel(expr(Axis("at", units)), self.order)))
            self.line(f"((Words<4>*){self.parameters[packed]})[at] = {{{{{', '.join(self.pairs(terms))}}}}};")
        parameters = f"{self.parameter(self.b.buffer)}, unsigned short* {self.parameters[packed]}"
        return self.finished(name, [self.b.buffer, packed], (-(-units // 128), 128, 0), parameters)

    def product(self, name: str) -> Function:
        tiling, config = self.tiling, self.config
        self.height = 8 * config.rows * (config.warps // config.sharers)
        counts = (tiling.batch.extent, -(-tiling.rows.extent // self.height))
        batch, block = unravel(expr(Axis("int(blockIdx.x)", counts[0] * counts[1])), counts)
        thread = expr(Axis("int(threadIdx.x)", 32 * config.warps))
        self.variable("g", batch)
        self.block_row = self.variable("block_row", block) * self.height
        lane, warp = self.variable("lane", thread % 32), self.variable("warp", thread // 32)
        own = (warp // config.sharers * 8 + lane // 4) * config.rows
        group = self.variable(
            "group", ((self.block_row + own) // config.rows).capped((tiling.rows.extent - 1) // config.rows)
        )
        self.line(f"float sums[{config.rows // 2}][{self.panels}][4] = {{}};")
        self.walk(
            [(group * config.rows + at).capped(tiling.rows.extent - 1) for at in range(config.rows)],
            lane,
            warp % config.sharers,
        )
        pitch = self.height + 4  # which avoids most bank conflicts
        self.line("// Add up the warps' shares, and finish.")
        if config.staged:
            self.line("__syncthreads();")
        self.line("float* const partial = (float*)shared_memory();")
        corner = (warp % config.sharers * 8 * self.panels + lane % 4 * 2) * pitch + own
        self.line(f"lay_out_sums<{pitch}>(partial + {self.index(corner)}, sums);")
        self.line("__syncthreads();")
        self.finish(pitch)
        buffers = [*self.buffers, *filter(None, [self.packed])]
        shared_bytes = max(4 * config.sharers * 8 * self.panels * pitch, 2 * self.stage.nbytes * config.staged)
        launch = (counts[0] * counts[1], 32 * config.warps, shared_bytes)
        return self.finished(name, buffers, launch, ", ".join(map(self.parameter, buffers)))

    def walk(self, rows: list[Expr], lane: Expr, sharer: Expr) -> None:
        tiling, config, step = self.tiling, self.config, expr(Axis("step", self.steps))
        depths = [(step * 4 + lane % 4) * config.terms + term_at(expr(at), self.gap) for at in range(config.terms)]
        terms = [[placed(self.dot["computed"][0], {tiling.rows: row, tiling.k: at}) for at in depths] for row in rows]
        fetches = self.fetches((value for each in terms for value in each), streams=config.apart)
        stretch, stride = -(-self.steps // config.sharers), 1 if config.apart else config.sharers
        first = self.index(sharer * stretch if config.apart else sharer)
        self.line(f"const int end = {f'minimum({first} + {stretch}, {self.steps})' if config.apart else self.steps};")
        if config.ahead:
            for kind, name, _ in fetches:
                self.line(f"{kind} {name}_next;")
            with self.block("const auto load = [&](int step) {", "};"):
                for _, name, text in fetches:
                    self.line(f"{name}_next = {text};")
            self.line(f"load(minimum({first}, {self.steps - 1}));")
        if config.staged:
            self.start_staging()
        self.line("#pragma unroll 1")
        with self.block(f"for (int step = {first}; step < end; step += {stride}) {{", "}"):
            for kind, name, text in fetches:
                self.line(f"const {kind} {name} = {f'{name}_next' if config.ahead else text};")
            if config.ahead:
                self.line(f"if (step + {stride} < end) load(step + {stride});")
            if config.staged:
                self.turn_stages()
            self.step(terms, step, lane)

    def start_staging(self) -> None:
        """A block copies the next turn's terms into one of two stages, while its warps read the other."""
        assert self.packed
        units, turns = self.stage.numel // 8, self.steps // self.config.sharers
        source = f"(const Unit*){self.parameters[self.packed]} + (g * {turns} + turn) * {units} + at"
        self.line("Unit* const stages = shared_memory();")
        with self.block("const auto bring = [&](int turn) {", "};"):
            self.line(f"for (int at = threadIdx.x; at < {units}; at += {32 * self.config.warps})")
            self.line(f"    copy_ahead<16>(stages + turn % 2 * {units} + at, {source});")
        self.line("bring(0);")

    def turn_stages(self) -> None:
        sharers, units = self.config.sharers, self.stage.numel // 8
        self.line(f"const int turn = step / {sharers};")
        self.line("await_copies();")
        self.line("__syncthreads();")
        self.line(f"if (turn + 1 < {self.steps // sharers}) bring(turn + 1);")
        self.line(f"const unsigned short* const stage = (const unsigned short*)(stages + turn % 2 * {units});")

    def step(self, terms: list[list[Value]], step: Expr, lane: Expr) -> None:
        config = self.config
        for unit in range(config.terms // 8):
            others = [self.other_words(step, unit, panel, lane) for panel in range(self.panels)]
            for tile in range(config.rows // 2):
                upper, lower = (self.pairs(each[8 * unit : 8 * unit + 8]) for each in terms[2 * tile : 2 * tile + 2])
                for at in (0, 2):
                    words, name = (upper[at], lower[at], upper[at + 1], lower[at + 1]), self.names.fresh("fragment")
                    self.line(f"const Words<4> {name} = {{{{{', '.join(words)}}}}};")
                    for panel, other in enumerate(others):
                        self.line(f"add_{self.kind}(sums[{tile}][{panel}], {name}, {other[at]}, {other[at + 1]});")

    def other_words(self, step: Expr, unit: int, panel: int, lane: Expr) -> list[str]:
        batch = expr(self.tiling.batch)
        if self.packed:
            is_staged = self.config.staged
            source, part = (
                (self.stage, step % self.config.sharers) if is_staged else (self.packed, batch * self.steps + step)
            )
            at = ((part * (self.config.terms // 8) + unit) * self.panels + panel) * 32 + lane
            terms = [values.load(source, at * 8 + each) for each in range(8)]
        else:
            terms, span = self.other_terms(batch, step, expr(unit), expr(panel), lane), max(self.gap // 4, 1)
            units = range(unit // span * span, unit // span * span + span)  # which lie among each other
            self.fetch(x for each in units for x in self.other_terms(batch, step, expr(each), expr(panel), lane))
        self.fetch(terms)
        return self.pairs(terms)

    def finish(self, pitch: int) -> None:
        tiling, (kernel, total) = self.tiling, epilogue(self.kernel)
        count, share = self.height * tiling.columns.extent, 8 * self.panels * pitch
        self.line("#pragma unroll 1")
        with self.block(f"for (int at = threadIdx.x; at < {count}; at += {32 * self.config.warps}) {{", "}"):
            column, row = unravel(expr(Axis("at", count)), (tiling.columns.extent, self.height))
            self.variable("n", column)
            self.variable("m", self.block_row + row)
            self.line(f"if (m >= {tiling.rows.extent}) continue;")
            self.variable("place", column * pitch + row)
            shares = " + ".join(f"partial[place + {at * share}]" for at in range(self.config.sharers))
            self.line(f"const float total = {shares};")
            self.known[total] = "total"
            self.stores(kernel.stores)
