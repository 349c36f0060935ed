"""Prints what follows a convolution: each thread takes a position, and walks its channels."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from kernelwright.compiler.codegen.cpp.expressions import SCALARS, number
from kernelwright.compiler.codegen.cuda.scalars import Scalars
from kernelwright.compiler.codegen.printer import spell
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import Axis, Expr, Within, expr, open_conditions, unravel
from kernelwright.compiler.ir.kernel import Kernel, Store, Sweep
from kernelwright.compiler.ir.ops import OPS, REDUCTIONS
from kernelwright.compiler.ir.values import Literal, Value
from kernelwright.compiler.templates.conv.cuda_config import MAX_CHANNEL_VALUES, WARPGROUP, Storage
from kernelwright.compiler.templates.conv.cuda_sectors import outputs_of
from kernelwright.compiler.templates.conv.smem_layout import ROWS
from kernelwright.compiler.templates.gemm.formats import least_sum


class EpiloguePrinter(Scalars):
    LOCALS = "a b g h k n p s at item thread lines by_channel first_channel layer run pass plane row local"
    LOCALS += " b0 b1 b2 inexact product finish manner total raw is_inexact hand slot runs start first count"
    first_channel: Expr
    origins: list[Expr]
    """Of the tile, in blocks."""
    loops: dict[str, Expr]

    def __init__(self, kernel: Kernel, storage: Storage, reserved: set[str]) -> None:
        super().__init__(kernel, {*reserved, *self.LOCALS.split()})
        assert kernel.dot
        self.dot, self.tiling = kernel.dot, kernel.dot.tiling
        self.storage, self.smem, self.conv_tile = storage, storage.smem, storage.conv_tile
        self.outputs = outputs_of(kernel)
        self.after, self.total, self.folded = self.outputs.kernel, self.outputs.total, set(self.outputs.kernel.inner)
        self.kept: list[Value] = []
        self.planes = self.tiling.planes.extent if self.conv_tile.joint and self.tiling.planes not in self.folded else 1
        self.places = ROWS * (1 if self.tiling.phases in self.folded else self.smem.phases)
        """Of one plane in a run. Each goes to a thread, with one hand of the channels."""
        self.hands = 2 if self.planes * self.places < WARPGROUP and self.tiling.columns not in self.folded else 1
        if storage.line and storage.rows:
            self.hands = max(self.hands, storage.rows.classes)
        self.per_hand = -(-self.conv_tile.channels // self.hands)

    @contextlib.contextmanager
    def unrolled(self, head: str, count: str = "") -> Iterator[None]:
        self.line(f"#pragma unroll {count}".rstrip())
        with self.block(head, "}"):
            yield

    def keep_channel_values(self) -> None:
        """Whatever depends on the channel alone is computed once, by the whole block."""
        fixed, columns = {self.tiling.batch, self.tiling.columns}, self.tiling.columns
        roots = [*self.dot["b_scale"], *(store.value for store in self.after.stores)]
        varying = {self.total}
        for value in values.walk(roots):
            varying |= {value} if not value.axes <= fixed or not varying.isdisjoint(value.operands) else set()
        frontier = [*roots, *(each for value in values.walk(roots) if value in varying for each in value.operands)]
        steady = [each for each in dict.fromkeys(frontier) if each not in varying and not isinstance(each, Literal)]
        self.kept = [each for each in steady if columns in each.axes and each.dtype == torch.float32][
            :MAX_CHANNEL_VALUES
        ]
        self.begin(self.after)
        for value in (each for each in steady if columns not in each.axes):
            self.text(value, named=True)
        if self.kept:
            self.line("// What the epilogue needs of each channel.")
            bounds = f"local < {self.conv_tile.passes * self.conv_tile.channels} && n < {columns.extent}"
            start, step = "int local = threadIdx.x, n = first_channel + local", "local += blockDim.x, n += blockDim.x"
            with self.block(f"for ({start}; {bounds}; {step}) {{", "}"):
                local, channels = (
                    expr(Axis("local", self.conv_tile.passes * self.conv_tile.channels)),
                    self.conv_tile.channels,
                )
                self.variable(
                    "slot", self.slot(local // channels, local % channels % self.hands, local % channels // self.hands)
                )
                for value in self.kept:
                    self.line(f"{self.kept_place(value)} = {self.text(value)};")

    def kept_place(self, value: Value) -> str:
        return f"by_channel[{self.kept.index(value) * 4 * self.storage.channel_units // MAX_CHANNEL_VALUES} + slot]"

    def slot(self, channel_pass: Expr, hand: Expr, within: Expr) -> Expr:
        """A thread's channels lie side by side, so that it can load four at a time."""
        return (channel_pass * self.hands + hand) * (-(-self.per_hand // 4) * 4) + within

    def start_of_run(self) -> Expr:
        """In the input tile."""
        if not (line := self.storage.line):
            return self.loops["run"] * ROWS
        table = ", ".join(f"{{{', '.join(map(str, run))}}}" for run in line.runs)
        self.line(f"static const short runs[][3] = {{{table}}};")
        fields = (
            f"{name} = runs[{self.index(self.loops['run'])}][{at}]"
            for at, name in enumerate(("start", "first", "count"))
        )
        self.line(f"const int {', '.join(fields)};")
        return expr(Axis("start", self.storage.positions))

    def finish(self) -> None:
        count, blocks = self.hands * self.planes * self.places, self.outputs.blocks
        self.line(f"// Write {', '.join(buffer.name for buffer in self.after.writes)}.")
        with self.unrolled(f"for (int item = thread; item < {count}; item += {WARPGROUP}) {{", "1"):
            hand, plane, place = unravel(expr(Axis("item", count)), [self.hands, self.planes, self.places])
            self.hand, self.first = (
                self.variable("hand", hand),
                self.first_channel + self.loops["pass"] * self.conv_tile.channels,
            )
            if self.tiling.planes not in self.folded:
                self.variable("h", plane + self.loops["plane"])
            down, along, conditions = self.on_line(place) if self.storage.line else self.in_order(place)
            local = [self.loops["layer"], down, along][-len(blocks) :]
            for axis, origin, index in zip(blocks, self.origins, local, strict=True):
                self.variable(axis.name, origin + index)
                conditions.append(Within(origin + index, axis.extent))
            self.skip_unless([Within(down, self.storage.height), *conditions, *self.common_conditions()])
            self.read_product()
            with self.block("auto finish = [&](auto manner) {", "};"):
                self.channels()
            self.line("finish(Quick{});")
            self.line("if (inexact) finish(Careful{});")

    def in_order(self, place: Expr) -> tuple[Expr, Expr, list[Within]]:
        """A thread's block within the tile, and what must hold of it."""
        pitch, phases = self.storage.grid[-1], self.places // ROWS
        if self.tiling.phases not in self.folded:
            self.variable("p", place % phases)
        at = self.loops["run"] * ROWS + self.variable("row", place // phases)
        return at // pitch, at % pitch, [Within(at % pitch, self.conv_tile.extent[-1])]

    def on_line(self, place: Expr) -> tuple[Expr, Expr, list[Within]]:
        """The same, where each warp starts at a sector."""
        line, rows, phases, blocks = self.storage.line, self.storage.rows, self.smem.phases, self.outputs.blocks
        assert line and rows
        local = [self.loops["layer"], expr(0), expr(0)][-len(blocks) :]
        corner = {axis: origin + index for axis, origin, index in zip(blocks, self.origins, local, strict=True)}
        corner |= {self.tiling.phases: expr(0), self.tiling.columns: self.first + self.hand}
        address = self.outputs.main.offset.substitute(corner)
        shift = (
            Expr(tuple((atom, factor % rows.sector) for atom, factor in address.terms), address.constant) % rows.sector
        )
        self.line(f"const int at = first + {self.index(place - shift)};")
        self.line(f"if (at < 0 || {self.index(place)} >= count) continue;")
        at = expr(Axis("at", sum(line.runs[-1][1:])))
        down, along = at // line.pitch, at % line.pitch
        self.variable("p", along % phases)
        self.line(f"const int row = {self.index(down * self.storage.grid[-1] + along // phases)} - start;")
        return down, along // phases, [Within(along, line.width)]

    def common_conditions(self) -> list[Within]:
        inner = {self.tiling.columns, *self.folded}
        return [each for each in self.after.stores[0].conditions if inner.isdisjoint(each.index.axes)]

    def skip_unless(self, conditions: Sequence[Within]) -> None:
        if undecided := open_conditions(conditions):
            self.line(f"if (!({self.all_hold(undecided)})) continue;")

    def read_product(self) -> None:
        """A sum that is not finite or is tiny may have lost something. The careful manner adds its terms again."""
        tiling, phases = self.tiling, self.smem.phases
        line = f"n - ({self.index(self.first)})" + f" + h * {self.conv_tile.channels}" * self.conv_tile.joint
        self.line("bool inexact = false;")
        with self.block("auto product = [&](auto manner, int h, int n, int p, int slot) {", "};"):
            self.known.update({value: self.kept_place(value) for value in self.kept})
            self.line(f"const float raw = lines[({line}) * {(ROWS + 4) * phases} + row * {phases} + p];")
            units = [self.text(each) for each in (*self.dot["a_scale"], *self.dot["b_scale"])]
            self.line(f"float total = {' * '.join(['raw', *units])};")
            tiny = f" | (abs(raw) < {least_sum('fp16', tiling.k.extent)}) & (raw != 0)" * bool(units)
            self.line(f"const bool is_inexact = !(abs(total) < INFINITY){tiny};")
            self.line("inexact |= is_inexact;")
            with self.block("if (decltype(manner)::repairs && is_inexact) {", "}"):
                self.line("total = 0;")
                with self.unrolled(f"for (int k = 0; k < {tiling.k.extent}; ++k) {{", "1"):
                    self.line(f"total += {self.text(self.outputs.by_block(self.dot['exact_term'][0]))};")
            self.line("return total;")

    @contextlib.contextmanager
    def along(self, axes: Sequence[Axis]) -> Iterator[None]:
        with contextlib.ExitStack() as nest:
            for axis in axes:
                count = self.per_hand if axis == self.tiling.columns else axis.extent
                variable = "local" if axis == self.tiling.columns else axis.name
                unroll = "1" if len(self.after.values) > 150 else "decltype(manner)::unroll"
                nest.enter_context(
                    self.unrolled(f"for (int {variable} = 0; {variable} < {count}; ++{variable}) {{", unroll)
                )
                if axis == self.tiling.columns:
                    channel = self.hand + (local := expr(Axis("local", count))) * self.hands
                    self.variable("n", self.first + channel)
                    self.variable("slot", self.slot(self.loops["pass"], self.hand, local))
                    self.skip_unless(
                        [Within(channel, self.conv_tile.channels), Within(self.first + channel, axis.extent)]
                    )
                    self.known.update({value: self.kept_place(value) for value in self.kept})
            yield

    def channels(self) -> None:
        after, columns = self.after, self.tiling.columns
        with self.along([] if columns in self.folded else [columns]):
            for sweep in after.sweeps:
                self.sweep(sweep)
            if stores := [store for store in after.stores if not after.is_inner(store)]:
                self.write(stores, with_product=not self.folded)

    def write(self, stores: Sequence[Store], with_product: bool) -> None:
        if with_product:
            self.line("const float total = product(manner, h, n, p, slot);")
            self.known[self.total] = "total"
        settled = set(self.common_conditions())
        self.stores(
            [replace(each, conditions=tuple(c for c in each.conditions if c not in settled)) for each in stores]
        )

    def sweep(self, sweep: Sweep) -> None:
        names = {}
        for fold in sweep.folds:
            names[fold] = [self.names.fresh(noun) for noun in (f"row_{fold.kind}", "position")[: len(fold.inputs)]]
            for name, fill in zip(names[fold], values.fills(fold), strict=True):
                self.line(f"{SCALARS[fill.dtype]} {name} = {number(fill)};")
        with self.along(sweep.axes):
            self.write(sweep.stores, with_product=True)
            for fold, (best, *position) in names.items():
                term, *place = (self.text(each, named=True) for each in fold.inputs)
                if position:
                    better = f"{term} {'>' if fold.kind == 'argmax' else '<'} {best}"
                    first = f"({term} == {best} || {term} != {term}) && {place[0]} < {position[0]}"
                    wins = f"{better} || ({first}) || ({term} != {term} && {best} == {best})"
                    self.line(f"if ({wins}) {best} = {term}, {position[0]} = {place[0]};")
                else:
                    self.line(f"{best} = {spell(OPS[REDUCTIONS[fold.kind].combine].cpp, [best, term])};")
        self.known.update({fold: each[-1] for fold, each in names.items()})
