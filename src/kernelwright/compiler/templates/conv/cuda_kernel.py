"""Prints a convolution for Hopper's tensor cores.

A block keeps its weights in shared memory for good. Each of its warpgroups then takes tile after tile: it copies the
inputs in, multiplies them where they lie, lays the sums down in lines, and runs the epilogue along those.
"""

import contextlib
import math
from collections.abc import Iterator

import torch

from kernelwright.compiler.codegen.base import Function, Rendered, generates
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import Axis, Expr, Within, expr, unravel
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.values import Load
from kernelwright.compiler.templates.conv.cuda_config import WARPGROUP, ConvTile, ConvTileSpace, storage_for
from kernelwright.compiler.templates.conv.cuda_epilogue import EpiloguePrinter
from kernelwright.compiler.templates.conv.payloads import SmemConv

KINDS = {torch.float32: "tf32", torch.float16: "f16", torch.bfloat16: "bf16"}


class ConvolutionPrinter(EpiloguePrinter):
    LOCALS = (
        f"{EpiloguePrinter.LOCALS} warpgroup filters inputs conv_tile trip fetched held e sums steps step units column"
    )
    LOCALS += " scale t0 t1 t2 j0 j1 j2 r0 r1 part turn end"

    def __init__(self, kernel: Kernel, conv_tile: ConvTile, sm_count: int, reserved: set[str]) -> None:
        super().__init__(kernel, storage_for(kernel, conv_tile), reserved)
        (self.a,), (self.b,) = ([each for each in self.dot[role] if isinstance(each, Load)] for role in ("a", "b"))
        self.kind = KINDS[self.b.buffer.dtype]
        self.teams = self.tiling.batch.extent * self.storage.teams
        self.conv_tiles = self.smem.input_shape[0] * math.prod(self.storage.counts)
        self.members = max(min(sm_count // self.teams, -(-self.conv_tiles // conv_tile.warpgroups)), 1)

    def function(self, name: str) -> Function:
        storage, conv_tile, threads = self.storage, self.conv_tile, self.conv_tile.warpgroups * WARPGROUP
        team = expr(Axis("blockIdx.x", self.teams * self.members)) % self.teams
        self.line(f"const int warpgroup = warpgroup_index(), thread = threadIdx.x % {WARPGROUP};")
        self.variable("g", team // storage.teams)
        self.first_channel = self.variable(
            "first_channel", team % storage.teams * (conv_tile.passes * conv_tile.channels)
        )
        self.line("Unit* const filters = shared_memory();")
        self.line(f"float* const by_channel = (float*)(filters + {storage.filter_units});")
        common = storage.filter_units + storage.channel_units
        self.line(f"Unit* const inputs = filters + {common} + warpgroup * {storage.warpgroup_units};")
        self.line(f"float* const lines = (float*)(inputs + {storage.input_units});")
        pairs = self.pairs()
        self.copy_filters(pairs)
        self.keep_channel_values()
        self.line("publish();")
        self.line("__syncthreads();")
        with self.block(self.each_tile(), "}"):
            sample, *tile = unravel(
                expr(Axis("conv_tile", self.conv_tiles)), [self.smem.input_shape[0], *storage.counts]
            )
            self.variable("s", sample)
            self.origins = [self.variable(f"t{dim}", at) * conv_tile.extent[dim] for dim, at in enumerate(tile)]
            self.copy_inputs()
            with self.each_pass():
                self.multiply(pairs)
                self.finish()
        parameters = ", ".join(map(self.parameter, self.buffers))
        head = f'extern "C" __global__ void __launch_bounds__({threads}, 1) {name}({parameters}) {{'
        source, needs = "\n".join([head, *self.lines, "}"]), frozenset([f"{self.kind} {storage.columns}"])
        return Function(name, source, tuple(self.buffers), needs, (self.teams * self.members, threads, storage.nbytes))

    def each_tile(self) -> str:
        count = self.members * self.conv_tile.warpgroups
        self.line(f"const long turn = blockIdx.x / {self.teams} * {self.conv_tile.warpgroups} + warpgroup;")
        if self.conv_tile.consecutive:
            first, end = (f"{turn} * {self.conv_tiles} / {count}" for turn in ("turn", "(turn + 1)"))
            return f"for (int conv_tile = {first}, end = {end}; conv_tile < end; ++conv_tile) {{"
        return f"for (int conv_tile = turn; conv_tile < {self.conv_tiles}; conv_tile += {count}) {{"

    def pairs(self) -> list[list[tuple[int, int]]]:
        """For each plane, where each unit's inputs lie and which unit of the weights it is. A filler has none."""
        found, per_tap = [], self.smem.depth // self.smem.vector // len(self.smem.taps)
        for taps in [self.smem.taps] if self.conv_tile.joint else self.smem.taps_by_plane:
            units = sorted(
                (offset, self.smem.taps.index(tap) * per_tap + at)
                for tap in taps
                for at, offset in enumerate(self.storage.unit_offsets(tap))
            )
            found.append(units + [(units[-1][0], -1)] * (len(units) % 2))
        return found

    def copy_filters(self, pairs: list[list[tuple[int, int]]]) -> None:
        tiling, storage, conv_tile = self.tiling, self.storage, self.conv_tile
        per_plane = tiling.k.extent // self.smem.vector
        units = [unit if unit < 0 else plane * per_plane + unit for plane, each in enumerate(pairs) for _, unit in each]
        self.line("// Copy the weights in, in the order of the steps.")
        self.line(f"static const short units[] = {{{', '.join(map(str, units))}}};")
        head = f"for (int at = threadIdx.x; at < {storage.filter_units}; at += {conv_tile.warpgroups * WARPGROUP}) {{"
        self.line("#pragma unroll 4")
        with self.block(head, "}"):
            part, unit, column = unravel(
                expr(Axis("at", storage.filter_units)), [conv_tile.passes, len(units), storage.columns]
            )
            column, channels = self.variable("column", column), column // self.smem.phases
            self.line(f"const int e = units[{self.index(unit)}], k = e % {per_plane} * {self.smem.vector};")
            self.line(f"const int h = e / {per_plane} + {self.index(channels // conv_tile.channels)};")
            self.variable("n", self.first_channel + part * conv_tile.channels + channels % conv_tile.channels)
            self.variable("p", column % self.smem.phases)
            columns = self.smem.columns(conv_tile.joint, conv_tile.channels)
            real = f"e >= 0 && n < {self.smem.outputs} && column < {columns}"
            source = f"{self.parameters[self.b.buffer]} + ({self.index(self.b.offset)})"
            self.line(f"filters[at] = {real} ? *(const Unit*)({source}) : Unit{{}};")

    def copy_inputs(self) -> None:
        storage, smem = self.storage, self.smem
        fetch, units, count = storage.fetch, storage.fetch // smem.vector, storage.fetches
        batch = -(-count // (storage.trips * WARPGROUP))
        each_of_batch = f"for (int at = 0, item = trip + thread; at < {batch}; ++at, item += {WARPGROUP}) {{"
        self.line("// Copy the inputs in. All loads of a trip are in flight before the first is used.")
        convert = f"{self.kind}_unit(held[at] + part * {smem.vector})"
        for unit in self.dot["a_scale"]:
            self.line(f"const float scale = __frcp_rn({self.text(unit, named=True)});")
            convert = f"scaled_unit(held[at] + part * {smem.vector}, scale)"
        self.line("#pragma unroll 1")
        with self.block(f"for (int trip = 0; trip < {count}; trip += {batch * WARPGROUP}) {{", "}"):
            self.line(f"float held[{batch}][{fetch}];")
            with self.unrolled(each_of_batch):
                self.line(f"const unsigned fetched = minimum(item, {count - 1});")
                load = self.input_load(expr(Axis("int(fetched)", count)))
                with self.unrolled(f"for (int e = 0; e < {fetch}; ++e) {{"):
                    self.line(f"held[at][e] = {self.text(load)};")
            with self.unrolled(each_of_batch), self.unrolled(f"for (int part = 0; part < {units}; ++part) {{"):
                place = f"item + (item / {storage.positions} * {units - 1} + part) * {storage.positions}"
                self.line(f"if (item < {count}) inputs[{place if units > 1 else 'item'}] = {convert};")
        self.line("publish();")
        self.line("meet(warpgroup);")

    def input_load(self, fetched: Expr) -> values.Value:
        storage, smem, rank = self.storage, self.smem, len(self.smem.dims)
        digits = unravel(fetched, [*map(len, smem.remainders), smem.width // storage.fetch, *storage.grid])
        element = self.variable("part", digits[rank - 1]) * storage.fetch + expr(Axis("e", storage.fetch))
        _, channel, *spatial = smem.input_axes
        remainders = [self.variable(f"r{dim}", digits[dim]) * each.step for dim, each in enumerate(smem.remainders)]
        remainders.append(element // channel.extent)
        places = {channel: element % channel.extent}
        for dim, axis in enumerate(spatial):
            places[axis] = smem.source(
                dim, self.origins[dim] + self.variable(f"j{dim}", digits[rank + dim]), remainders[dim]
            )
        conditions = [Within(places[axis], axis.extent) for axis in spatial] + [Within(remainders[-1], smem.neighbours)]
        return values.load(self.a.buffer, self.a.offset.substitute(places), conditions)

    @contextlib.contextmanager
    def each_pass(self) -> Iterator[None]:
        planes = len(self.smem.steps[self.conv_tile.joint])
        loops = {"layer": self.storage.layers, "run": self.storage.runs, "pass": self.conv_tile.passes, "plane": planes}
        self.loops = {name: expr(Axis(name, count)) for name, count in loops.items()}
        with contextlib.ExitStack() as nest:
            for name, count in loops.items():
                if count > 1:
                    self.line("#pragma unroll 1")
                    nest.enter_context(self.block(f"for (int {name} = 0; {name} < {count}; ++{name}) {{", "}"))
            yield

    def multiply(self, pairs: list[list[tuple[int, int]]]) -> None:
        storage, loops = self.storage, self.loops
        steps = [a | (b - a) << 16 for each in pairs for (a, _), (b, _) in zip(each[::2], each[1::2], strict=True)]
        corner = loops["layer"] * math.prod(storage.grid[-2:]) + self.start_of_run()
        filters = loops["pass"] * (storage.filter_units // self.conv_tile.passes) + (storage.columns << 16)
        self.line(f"constexpr unsigned steps[] = {{{', '.join(map(hex, steps))}}};")
        self.line(f"const unsigned a = unit_number(inputs) + {self.index(corner)};")
        self.line(f"const unsigned b = unit_number(filters) + {self.index(filters)};")
        self.line(f"float sums[{storage.columns // 2}];")
        first = 0
        for plane, each in enumerate(pairs):
            end = first + len(each) // 2
            head = f"{'else ' * bool(plane)}{f'if (plane == {plane}) ' * (plane < len(pairs) - 1)}{{"
            with self.block(head, "}") if len(pairs) > 1 else contextlib.nullcontext():
                self.line("start_products();")
                with self.unrolled(f"for (int step = {first}; step < {end}; ++step) {{"):
                    operands = f"operand(a + steps[step]), operand(b + step * {2 * storage.columns})"
                    self.line(f"multiply_{self.kind}(sums, {operands}, step > {first});")
                self.line("finish_products(sums);")
            first = end
        self.line("meet(warpgroup);")
        self.line(f"lay_down<{self.smem.phases}>(lines, sums, thread);")
        self.line("meet(warpgroup);")


@generates(SmemConv, "cuda")
class ConvGenerator(ConvTileSpace):
    def render(self, kernel: Kernel, tile: ConvTile, name: str, checks: bool) -> Rendered:
        return self.rendered(ConvolutionPrinter(kernel, tile, self.sm_count, self.reserved_names()).function(name))
