"""Prints a tiled product: a loop of tensor-core steps, a check that nothing was lost, and the epilogue."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext

from kernelwright.compiler.backends.base import Function, next_power_of_two
from kernelwright.compiler.backends.epilogue import epilogue
from kernelwright.compiler.backends.printer import atomic
from kernelwright.compiler.backends.triton.printer import INT32_LIMIT, TritonPrinter, type_name
from kernelwright.compiler.backends.triton.schedule import Layout, Schedule
from kernelwright.compiler.backends.triton.tiles import Tile, blocks_of, count_tiles, fits_twice
from kernelwright.compiler.contractions.packing import least_sum
from kernelwright.compiler.index import Axis, Expr, atom_axes, reach
from kernelwright.compiler.kernel import Kernel, Store
from kernelwright.compiler.sizes import usual, varies
from kernelwright.compiler.tiling import Role
from kernelwright.compiler.values import Buffer, Fold, Load, SizeArgument, Value

BAND = 8
"""Rows of tiles that run together, so that the cache serves both operands."""
FEW_LINES = 3
"""Of fewer sums than this, all may be tiny by chance. A large partial sum then shows that no repair is needed."""


class ProductPrinter(TritonPrinter):
    LOCALS = "g m h n p k mine tile total part doubts column band band_rows row_tile column_tile largest"
    LOCALS += " left right left_low right_low unit"

    def __init__(self, kernel: Kernel, tile: Tile, doubts: Buffer | None) -> None:
        layout = Layout([kernel], blocks_of(kernel, tile), by_columns=False, strided=False)
        super().__init__([kernel], layout, Schedule(warps=tile.warps), checks=False)
        assert kernel.dot
        self.names.taken.update(self.LOCALS.split())
        self.dot, self.tiling, self.sizes = kernel.dot, kernel.dot.tiling, tile
        self.across = [self.tiling.planes, self.tiling.columns, self.tiling.phases]
        self.width = math.prod(self.blocks[axis] for axis in self.across)
        self.counts = {axis: -(-axis.extent // block) for axis, block in self.blocks.items()}
        self.origins: dict[Axis, str] = {}
        self.tiles, self.doubts = count_tiles(kernel, tile), doubts
        self.partial_sums = ""
        """For a thin tile: see FEW_LINES."""
        if doubts:
            self.buffers.append(doubts)
            self.parameters[doubts] = "doubts_ptr"

    def product(self, name: str) -> Function:
        limit, resident = ", maxnreg=128" * fits_twice(self.kernel, self.sizes), self.sizes.resident
        loop = f"for tile in tl.range(tl.program_id(0), {self.tiles}, {resident}, flatten=True):"
        with self.block(loop) if resident else nullcontext():
            self.line(f"program = {'tile' if resident else 'tl.program_id(0)'}")
            if self.doubts:
                self.line("doubts = doubts_ptr + program")
            self.open_tile()
            self.steps()
            self.settle()
            self.finish()
        return self.function(name, resident or self.tiles, f", num_stages={self.sizes.stages}{limit}")

    def repair(self, name: str, processors: int) -> Function:
        """Does the doubtful tiles again. In a kernel of its own, this costs the others no registers."""
        programs = processors if varies(self.tiles) else min(processors, self.tiles)
        self.line("# Rare: an infinity, a NaN, or magnitudes too far apart. Use the original operands.")
        share = next_power_of_two(-(-usual(self.tiles) // programs)) * (4 if varies(self.tiles) else 1)
        self.line(f"mine = tl.program_id(0) + {programs} * tl.arange(0, {share})")
        is_needed = f"tl.sum(tl.load(doubts_ptr + mine, mask=mine < {self.tiles}, other=0)) != 0"
        if varies(self.tiles):
            is_needed = f"({is_needed}) | ({self.tiles} > {programs * share})"
        with (
            self.block(f"if {is_needed}:"),
            self.block(f"for tile in range(tl.program_id(0), {self.tiles}, {programs}):"),
            self.block("if tl.load(doubts_ptr + tile) != 0:"),
        ):
            self.line("program = tile")
            self.open_tile()
            self.exact_steps()
            self.finish()
        return self.function(name, programs, ", num_stages=1")

    def function(self, name: str, programs: int, options: str = "") -> Function:
        words = set(re.findall(r"\w+", " ".join(self.lines)))
        self.buffers = [
            buffer for buffer in self.buffers if self.parameters[buffer] in words or isinstance(buffer, SizeArgument)
        ]
        return super().function(name, programs, options)

    def open_tile(self) -> None:
        tiling = self.tiling
        down, across = self.counts[tiling.rows], self.counts[tiling.planes] * self.counts[tiling.columns]
        if tiling.batch.extent != 1:
            self.line(f"g, program = program // {down * across}, program % {down * across}")
        if usual(across) > BAND and down != 1:
            self.line(f"band, program = program // {BAND * across} * {BAND}, program % {BAND * across}")
            self.line(f"band_rows = tl.minimum({down} - band, {BAND})")
            self.line("row_tile, column_tile = band + program % band_rows, program // band_rows")
        elif across != 1:
            self.line(f"row_tile, column_tile = program // {across}, program % {across}")
        columns, planes = self.counts[tiling.columns], self.counts[tiling.planes]
        tiles = {
            tiling.rows: ("row_tile" if across != 1 else "program")
            + ".to(tl.int64)" * (usual(tiling.rows.extent) > INT32_LIMIT),
            tiling.planes: f"column_tile // {columns}" if columns != 1 else "column_tile",
            tiling.columns: f"column_tile % {columns}" if planes != 1 else "column_tile",
        }
        self.origins = {
            axis: f"{tile} * {self.blocks[axis]} + " for axis, tile in tiles.items() if self.counts[axis] != 1
        }
        self.open_axis(tiling.rows, f"tl.arange(0, {self.sizes.rows})[:, None]")
        used = [axis for axis in self.across if axis.extent != 1 or self.blocks[axis] > 1]
        numbers, later = f"tl.arange(0, {self.width})[None, :]", self.width
        if len(used) > 1:
            self.line(f"column = {numbers}")
            numbers = "column"
        for axis in used:
            later //= (block := self.blocks[axis])
            self.open_axis(axis, numbers + f" // {later}" * (later > 1) + f" % {block}" * (later * block < self.width))
        self.line(f"total = tl.zeros([{self.sizes.rows}, {self.width}], tl.float32)")

    def open_axis(self, axis: Axis, within: str) -> None:
        self.define(axis, self.origins.get(axis, "") + within, self.blocks[axis])

    def address(self, access: Load | Store, axes: frozenset[Axis]) -> str:
        """Terms are grouped by axis, so that only the last sum is as large as the tile."""
        groups = defaultdict(list)
        for atom, factor in access.offset.terms:
            along = atom_axes(atom)
            groups[self.tiling.depth in along, max(along - {self.tiling.batch}, default=self.tiling.batch)].append(
                (atom, factor)
            )
        parts = [Expr(tuple(groups[key])) for key in sorted(groups)] or [Expr()]
        parts[0] += access.offset.constant
        wide = ".to(tl.int64)" * (reach(access.offset) >= INT32_LIMIT)
        texts = [atomic(self.index(part)) + wide * bool(part.terms) for part in parts if part != Expr()]
        spread = [f"0 * {axis.name}" for axis in sorted(axes - access.offset.axes) if self.blocks.get(axis, 2) > 1]
        return " + ".join([self.parameters[access.buffer], *texts, *spread])

    def load_parts(self, name: str, role: Role, spanned: Sequence[Axis], shape: list[int]) -> None:
        """In their stored type, with zeros past the depth."""
        for suffix, part in zip(("", "_low"), self.dot[role], strict=False):
            if isinstance(part, Load):
                axes = part.axes.union(axis for axis in spanned if axis not in self.blocks)
                mask = self.mask(axes, part.conditions)
                text = f"tl.load({self.address(part, axes)}{f', mask={mask}, other=0' if mask else ''})"
                free = [axis for axis in spanned if axis in self.blocks]
                text = f"tl.broadcast_to({text}, {shape})" if free and axes.isdisjoint(free) else text
            else:
                stored = next(each.buffer.dtype for each in self.dot["right"] if isinstance(each, Load))
                text = f"tl.zeros({shape}, {type_name(stored)})"
            self.line(f"{name}{suffix} = {text}")

    def column(self, fill: str) -> str:
        return f"tl.full([{self.sizes.rows}, 1], {fill}, tl.float32)"

    def multiplied(self, left: str, right: str, exact: bool = False) -> str:
        if exact or self.tiling.parts == 1:
            return f"tl.dot({left}, {right}" + ', input_precision="ieee"' * exact + ")"
        return f"tl.dot({left}, {right}, tl.dot({left}, {right}_low, tl.dot({left}_low, {right})))"

    def visible(self, size: int) -> str:
        """The range of the depth that some sum of the tile needs. Past the tile's edge, a count may be negative."""
        depth = self.tiling.depth.extent
        if not self.dot["hidden"]:
            return f"0, {depth}"
        with self.scope():
            before, after = (f"tl.maximum(tl.min({self.text(each)} + 0 * m), 0)" for each in self.dot["hidden"])
        return f"{before} // {size} * {size}, {depth} - {after}"

    def steps(self) -> None:
        depth, size, rows = self.tiling.depth, self.sizes.depth, self.sizes.rows
        in_registers = self.tiling.is_scaled and not self.dot["left_unit"]
        if in_registers:
            self.line(f"largest = {self.column('0')}")
        sides = ((self.tiling.rows.extent, rows), (self.tiling.width, self.width))
        if self.tiling.parts > 1 and any(varies(lines) or 0 < lines % block < FEW_LINES for lines, block in sides):
            self.line("part, unit = total, largest" if in_registers else "part = total")
            self.partial_sums = "part" + " * unit" * in_registers
        with self.block(f"for start in range({self.visible(size)}, {size}):"):
            self.define(depth, f"start + tl.arange(0, {size})[None, :]", size)
            self.load_parts("left", "left", [self.tiling.rows, depth], [rows, size])
            self.define(depth, f"start + tl.arange(0, {size})[:, None]", size)
            self.load_parts("right", "right", [depth, *self.across], [size, self.width])
            if in_registers:
                self.add_in_registers()
            elif self.tiling.parts == 1:
                precision = ', input_precision="tf32"' * (self.tiling.arithmetic == "tf32")
                self.line(f"total = tl.dot(left, right, total{precision})")
            else:
                self.line(f"part = {self.multiplied('left', 'right')}")
                self.line("total = tl.fma(part, 1.0, total)  # added outside the tensor core, which would truncate")
        self.masks.pop(depth, None)

    def add_in_registers(self) -> None:
        self.line("left, left_low, unit = halves(left)")
        self.line(f"part = {self.multiplied('left', 'right')}")
        self.line("total, largest = tl.fma(part, unit, total), tl.maximum(largest, unit)")

    def exact_steps(self) -> None:
        with self.block(f"for k in range({self.tiling.depth.extent}):"):
            self.line(f"total += {self.text(self.dot['exact_term'][0])}")

    def unit(self, load: Value, spread: str) -> str:
        """Loaded as a vector: in two dimensions, each thread would read it once for each of its sums."""
        assert isinstance(load, Load)
        if load.axes.isdisjoint(self.blocks):
            return self.text(load)
        name, mask = self.names.fresh("unit"), self.mask(load.axes)
        masking = f", mask=tl.ravel({mask}), other=0" * bool(mask)
        self.line(f"{name} = tl.load(tl.ravel({self.address(load, load.axes)}){masking})[{spread}]")
        return name

    def settle(self) -> None:
        if self.tiling.is_scaled:
            self.scale_back()
        elif self.doubts:  # a tap that a phase lacks may have met an infinity or a NaN
            self.line("tl.store(doubts, tl.sum(tl.sum(total * 0, 1)))")

    def scale_back(self, more_doubts: str = "") -> None:
        """Also notes whether fp16's range may show in the sums."""
        with self.scope():
            units = [self.unit(each, ":, None") for each in self.dot["left_unit"]]
            in_registers = not units and self.tiling.softmax == "none"
            units.append(self.unit(self.dot["right_unit"][0], "None, :"))
            sums = f"tl.maximum(tl.abs(total), tl.abs({self.partial_sums}))" if self.partial_sums else "total"
            self.line(f"part, total = {sums}{' * (1 / largest)' * in_registers}, total * {' * '.join(units)}")
        least = least_sum(self.tiling.arithmetic, self.tiling.depth.extent)
        check = "weak_lines" if self.tiling.parts > 1 else "weak_pairs"
        self.line(f"tl.store(doubts, {check}(part, {least}, total){more_doubts})")

    def finish(self) -> None:
        """The epilogue sees a dimension for each axis. Phases come first, as they are neighbours in memory."""
        tiling = self.tiling
        kernel, total = epilogue(self.kernel)
        self.begin(kernel)
        self.known[total] = "total"
        held = [axis for axis in (tiling.rows, *self.across) if self.blocks[axis] > 1 or axis == tiling.columns]
        dims = sorted(held, key=lambda axis: axis != tiling.phases)
        if len(dims) > 2 or any(self.blocks[axis] == 1 != axis.extent for axis in self.across):
            text = f"tl.reshape(total, {[self.blocks[axis] for axis in held]})"
            self.line(f"total = {text if dims == held else f'tl.permute({text}, {[held.index(a) for a in dims]})'}")
            self.dims = list(dims)
            for axis in self.blocks:
                if axis in dims or axis.extent != 1:
                    self.open_axis(axis, self.arange(self.blocks[axis], axis) if axis in dims else "0")
        self.dims = [None if axis == tiling.columns else axis for axis in dims]
        for fold in (value for value in kernel.values if isinstance(value, Fold)):
            self.known[fold] = self.collapse(fold.kind, self.terms(fold, tiling.columns))
            self.bind(fold)
        self.stores(kernel.stores)

    def store_axes(self, store: Store) -> frozenset[Axis]:
        """An axis of extent 1 is in no index, though its tile is wider."""
        lone = {axis for axis, block in self.blocks.items() if axis.extent == 1 < block}
        return super().store_axes(store) | lone
