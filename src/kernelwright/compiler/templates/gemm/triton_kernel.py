"""Prints a GEMM: a loop of tensor-core steps, a check that nothing was lost, and the epilogue."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext

from kernelwright.compiler.codegen.base import Function, next_power_of_two
from kernelwright.compiler.codegen.epilogue import epilogue
from kernelwright.compiler.codegen.printer import atomic
from kernelwright.compiler.codegen.triton.printer import INT32_LIMIT, TritonPrinter, type_name
from kernelwright.compiler.codegen.triton.schedule import Layout, Schedule
from kernelwright.compiler.ir.index import Axis, Expr, atom_axes, reach
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.ir.tiling import Role
from kernelwright.compiler.ir.values import Buffer, Load, ReduceOp, SizeArgument, Value
from kernelwright.compiler.templates.gemm.formats import least_sum
from kernelwright.compiler.templates.gemm.triton_config import Tile, blocks_of, count_tiles, fits_twice

GROUP_M = 8
"""Rows of tiles that run together, so that the cache serves both operands."""
FEW_LINES = 3
"""Of fewer sums than this, all may be tiny by chance. A large partial sum then shows that no repair is needed."""


class GemmPrinter(TritonPrinter):
    LOCALS = "g m h n p k mine tile total part recompute column first_m group_m row_tile column_tile largest"
    LOCALS += " a b a_low b_low scale top height is_dead"

    def __init__(self, kernel: Kernel, tile: Tile, recompute: Buffer | None) -> None:
        layout = Layout([kernel], blocks_of(kernel, tile), by_columns=False, strided=False)
        super().__init__([kernel], layout, Schedule(warps=tile.warps), checks=False)
        assert kernel.dot
        self.names.taken.update(self.LOCALS.split())
        self.dot, self.tiling, self.sizes = kernel.dot, kernel.dot.tiling, tile
        self.across = [self.tiling.planes, self.tiling.columns, self.tiling.phases]
        self.width = math.prod(self.blocks[axis] for axis in self.across)
        self.counts = {axis: -(-axis.extent // block) for axis, block in self.blocks.items()}
        self.origins: dict[Axis, str] = {}
        self.tiles, self.recompute = count_tiles(kernel, tile), recompute
        self.partial_sums = ""
        """For a thin tile: see FEW_LINES."""
        if recompute:
            self.buffers.append(recompute)
            self.parameters[recompute] = "recompute_ptr"

    @property
    def scales_a_in_registers(self) -> bool:
        return self.tiling.is_scaled and not self.dot["a_scale"]

    def product(self, name: str) -> Function:
        limit, persistent = ", maxnreg=128" * fits_twice(self.kernel, self.sizes), self.sizes.persistent
        loop = f"for tile in tl.range(tl.program_id(0), {self.tiles}, {persistent}, flatten=True):"
        with self.block(loop) if persistent else nullcontext():
            self.line(f"program = {'tile' if persistent else 'tl.program_id(0)'}")
            if self.recompute:
                self.line("recompute = recompute_ptr + program")
            self.open_tile()
            self.steps()
            self.settle()
            self.finish()
        return self.function(name, persistent or self.tiles, f", num_stages={self.sizes.stages}{limit}")

    def recomputation(self, name: str, sm_count: int) -> Function:
        """Recomputes the flagged tiles. In a kernel of its own, this costs the others no registers."""
        programs = sm_count if varies(self.tiles) else min(sm_count, self.tiles)
        self.line("# Rare: an infinity, a NaN, or magnitudes too far apart. Use the original operands.")
        share = next_power_of_two(-(-size_hint(self.tiles) // programs)) * (4 if varies(self.tiles) else 1)
        self.line(f"mine = tl.program_id(0) + {programs} * tl.arange(0, {share})")
        is_needed = f"tl.sum(tl.load(recompute_ptr + mine, mask=mine < {self.tiles}, other=0)) != 0"
        if varies(self.tiles):
            is_needed = f"({is_needed}) | ({self.tiles} > {programs * share})"
        with (
            self.block(f"if {is_needed}:"),
            self.block(f"for tile in range(tl.program_id(0), {self.tiles}, {programs}):"),
            self.block("if tl.load(recompute_ptr + tile) != 0:"),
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
        self.take_batch(down * across)
        if size_hint(across) > GROUP_M and down != 1:
            self.line(f"first_m, program = program // {GROUP_M * across} * {GROUP_M}, program % {GROUP_M * across}")
            self.line(f"group_m = tl.minimum({down} - first_m, {GROUP_M})")
            self.line("row_tile, column_tile = first_m + program % group_m, program // group_m")
        elif across != 1:
            self.line(f"row_tile, column_tile = program // {across}, program % {across}")
        columns, planes = self.counts[tiling.columns], self.counts[tiling.planes]
        tiles = {
            tiling.rows: ("row_tile" if across != 1 else "program")
            + ".to(tl.int64)" * (size_hint(tiling.rows.extent) > INT32_LIMIT),
            tiling.planes: f"column_tile // {columns}" if columns != 1 else "column_tile",
            tiling.columns: f"column_tile % {columns}" if planes != 1 else "column_tile",
        }
        self.origins = {
            axis: f"{tile} * {self.block_size(axis, self.blocks[axis])} + "
            for axis, tile in tiles.items()
            if self.counts[axis] != 1
        }
        block_m, block_n = self.block_size(tiling.rows, self.sizes.block_m), self.block_size(tiling.columns, self.width)
        self.open_axis(tiling.rows, f"tl.arange(0, {block_m})[:, None]")
        used = [axis for axis in self.across if axis.extent != 1 or self.blocks[axis] > 1]
        numbers, later = f"tl.arange(0, {block_n})[None, :]", self.width
        if len(used) > 1:
            self.line(f"column = {numbers}")
            numbers = "column"
        for axis in used:
            later //= (block := self.blocks[axis])
            self.open_axis(axis, numbers + f" // {later}" * (later > 1) + f" % {block}" * (later * block < self.width))
        self.line(f"total = tl.zeros([{block_m}, {block_n}], tl.float32)")

    def take_batch(self, tiles: int) -> None:
        """Leaves in `program` the tile's number among those of its batch."""
        if self.tiling.batch.extent != 1:
            self.line(f"g, program = program // {tiles}, program % {tiles}")

    def open_axis(self, axis: Axis, within: str) -> None:
        self.define(axis, self.origins.get(axis, "") + within, self.blocks[axis])

    def address(self, access: Load | Store, axes: frozenset[Axis]) -> str:
        """Terms are grouped by axis, so that only the last sum is as large as the tile."""
        groups = defaultdict(list)
        for atom, factor in access.offset.terms:
            along = atom_axes(atom)
            groups[self.tiling.k in along, max(along - {self.tiling.batch}, default=self.tiling.batch)].append(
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
                text = self.loaded(part, spanned, shape)
            else:
                stored = next(each.buffer.dtype for each in self.dot["b"] if isinstance(each, Load))
                text = f"tl.zeros({shape}, {type_name(stored)})"
            self.line(f"{name}{suffix} = {text}")

    def loaded(self, part: Load, spanned: Sequence[Axis], shape: list[int]) -> str:
        axes = part.axes.union(axis for axis in spanned if axis not in self.blocks)
        mask = self.mask(axes, part.conditions)
        text = f"tl.load({self.address(part, axes)}{f', mask={mask}, other=0' if mask else ''})"
        free = [axis for axis in spanned if axis in self.blocks]
        return f"tl.broadcast_to({text}, {shape})" if free and axes.isdisjoint(free) else text

    def column(self, fill: str) -> str:
        return f"tl.full([{self.sizes.block_m}, 1], {fill}, tl.float32)"

    def multiplied(self, a: str, b: str, exact: bool = False) -> str:
        if exact or self.tiling.parts == 1:
            return f"tl.dot({a}, {b}" + ', input_precision="ieee"' * exact + ")"
        return f"tl.dot({a}, {b}, tl.dot({a}, {b}_low, tl.dot({a}_low, {b})))"

    def visible(self, size: int) -> str:
        """The range of the depth that some sum of the tile needs. Past the tile's edge, a count may be negative."""
        depth = self.extent(self.tiling.k)
        for table in self.dot["dead"]:
            assert isinstance(table, Load)
            pointer, rows = self.parameters[table.buffer], self.extent(self.tiling.rows)
            self.line(f"top = {self.origins.get(self.tiling.rows, '0').removesuffix(' + ')}")
            self.line(f"height = tl.minimum({rows} - top, {self.sizes.block_m})")
            self.line(f"is_dead = tl.load({pointer} + top + height) - tl.load({pointer} + top) == height")
            return f"0, tl.where(is_dead, 0, {depth})"
        if not self.dot["hidden"]:
            return f"0, {depth}"
        with self.scope():
            before, after = (f"tl.maximum(tl.min({self.text(each)} + 0 * m), 0)" for each in self.dot["hidden"])
        return f"{before} // {size} * {size}, {depth} - {after}"

    def steps(self) -> None:
        depth, size, rows = self.tiling.k, self.sizes.block_k, self.sizes.block_m
        in_registers = self.scales_a_in_registers
        if in_registers:
            self.line(f"largest = {self.column('0')}")
        sides = ((self.tiling.rows.extent, rows), (self.tiling.width, self.width))
        if self.tiling.parts > 1 and any(varies(lines) or 0 < lines % block < FEW_LINES for lines, block in sides):
            self.line("part, scale = total, largest" if in_registers else "part = total")
            self.partial_sums = "part" + " * scale" * in_registers
        block_k = self.block_size(depth, size)
        with self.block(f"for start in range({self.visible(size)}, {block_k}):"):
            self.define(depth, f"start + tl.arange(0, {block_k})[None, :]", size)
            self.load_parts("a", "a", [self.tiling.rows, depth], [rows, size])
            self.define(depth, f"start + tl.arange(0, {block_k})[:, None]", size)
            self.load_parts("b", "b", [depth, *self.across], [size, self.width])
            if in_registers:
                self.add_in_registers()
            elif self.tiling.parts == 1:
                precision = ', input_precision="tf32"' * (self.tiling.format == "tf32")
                self.line(f"total = tl.dot(a, b, total{precision})")
            else:
                self.line(f"part = {self.multiplied('a', 'b')}")
                self.line("total = tl.fma(part, 1.0, total)  # added outside the tensor core, which would truncate")
        self.masks.pop(depth, None)

    def add_in_registers(self) -> None:
        self.line("a, a_low, scale = halves(a)")
        self.line(f"part = {self.multiplied('a', 'b')}")
        self.line("total, largest = tl.fma(part, scale, total), tl.maximum(largest, scale)")

    def exact_steps(self) -> None:
        with self.block(f"for k in range({self.tiling.k.extent}):"):
            self.line(f"total += {self.text(self.dot['exact_term'][0])}")

    def scale(self, load: Value, spread: str) -> str:
        """Loaded as a vector: in two dimensions, each thread would read it once for each of its sums."""
        assert isinstance(load, Load)
        if load.axes.isdisjoint(self.blocks):
            return self.text(load)
        name, mask = self.names.fresh("scale"), self.mask(load.axes)
        masking = f", mask=tl.ravel({mask}), other=0" * bool(mask)
        self.line(f"{name} = tl.load(tl.ravel({self.address(load, load.axes)}){masking})[{spread}]")
        return name

    def settle(self) -> None:
        if self.tiling.is_scaled:
            self.scale_back()
        elif self.recompute:  # a tap that a phase lacks may have met an infinity or a NaN
            self.line("tl.store(recompute, tl.sum(tl.sum(total * 0, 1)))")

    def scale_back(self, more_flags: str = "") -> None:
        """Also notes whether fp16's range may show in the sums."""
        with self.scope():
            scales = [self.scale(each, ":, None") for each in self.dot["a_scale"]]
            in_registers = self.scales_a_in_registers
            scales.append(self.scale(self.dot["b_scale"][0], "None, :"))
            sums = f"tl.maximum(tl.abs(total), tl.abs({self.partial_sums}))" if self.partial_sums else "total"
            self.line(f"part, total = {sums}{' * (1 / largest)' * in_registers}, total * {' * '.join(scales)}")
        least = least_sum(self.tiling.format, self.tiling.k.extent)
        check = "weak_lines" if self.tiling.parts > 1 else "weak_pairs"
        self.line(f"tl.store(recompute, {check}(part, {least}, total){more_flags})")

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
        for fold in (value for value in kernel.values if isinstance(value, ReduceOp)):
            self.known[fold] = self.collapse(fold.kind, self.terms(fold, tiling.columns))
            self.bind(fold)
        self.stores(kernel.stores)

    def store_axes(self, store: Store) -> frozenset[Axis]:
        """An axis of extent 1 is in no index, though its tile is wider."""
        lone = {axis for axis, block in self.blocks.items() if axis.extent == 1 < block}
        return super().store_axes(store) | lone
