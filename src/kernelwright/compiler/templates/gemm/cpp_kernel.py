"""Prints a GEMM: each task packs a panel of B, multiplies its rows by it, and runs the epilogue."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from kernelwright.compiler.codegen.base import Function
from kernelwright.compiler.codegen.cpp.printer import CppPrinter
from kernelwright.compiler.codegen.cpp.schedule import Schedule
from kernelwright.compiler.codegen.cpp.transpose import Transposer, crosswise
from kernelwright.compiler.codegen.epilogue import epilogue
from kernelwright.compiler.codegen.printer import infix
from kernelwright.compiler.ir.index import Axis, Expr, expr
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.ir.tiling import Role
from kernelwright.compiler.ir.values import Load, Op, Value, walk
from kernelwright.compiler.templates.gemm.cpp_config import Panel, lanes_axis


class GemmPrinter(CppPrinter):
    LOCALS = "g m h n k v first_row first_lane end_row at sums panels q start count total steps block rows row in_lanes"
    LOCALS += " listed slot last"

    def __init__(self, kernel: Kernel, panel: Panel, lanes: int, threads: int, reserved: set[str]) -> None:
        assert kernel.dot
        self.dot, self.tiling, self.panel = kernel.dot, kernel.dot.tiling, panel
        self.along, self.whole = lanes_axis(self.tiling), kernel
        super().__init__(kernel, self.along, Schedule(), lanes, threads, {*reserved, *self.LOCALS.split()})

    def function(self, name: str) -> Function:
        tiling, panel = self.tiling, self.panel
        with self.tasks([("first_row", tiling.rows, panel.height), ("h", tiling.planes, 1)]):
            self.take_rows()
            self.line(
                f"floats panels[{panel.count}][{panel.depth}][{panel.vectors}], sums[{panel.height}][{panel.width}];"
            )
            with self.each_stretch("0", str(tiling.k.extent)):
                self.pack("b", tiling.k, "start", "count")
                self.multiply("sums", "a", (tiling.rows, "first_row", "end_row"), (tiling.k, "start", "count"))
            self.finish(tiling.rows, "first_row", "end_row")
            self.finish_dead_rows()
        return self.wrapped(name)

    def take_rows(self) -> None:
        """If some may be dead, `first_row` to `end_row` are places in a list of the others."""
        rows, height = self.tiling.rows.extent, self.panel.height
        if not self.dot["dead"]:
            return self.line(f"const long end_row = minimum(first_row + {height}, {rows}L);")
        task = f"{self.dead_table}, {rows}, first_row / {height}, ({rows} + {height - 1}) / {height}"
        self.line(f"int listed[{height}];")
        return self.line(f"const long end_row = first_row + list_live_rows<{self.panel.rows}>(listed, {task});")

    @property
    def dead_table(self) -> str:
        return self.parameters[self.operand("dead").buffer]

    def row_at(self, place: str) -> str:
        return f"listed[{place} - first_row]" if self.dot["dead"] else place

    @contextlib.contextmanager
    def each_row(self, name: str, first: str, end: str) -> Iterator[str]:
        """Gives the row's place."""
        place = "slot" if self.dot["dead"] else name
        with self.block(f"for (long {place} = {first}; {place} < {end}; ++{place}) {{", "}"):
            if place != name:
                self.line(f"const long {name} = {self.row_at(place)};")
            yield place

    def finish_dead_rows(self) -> None:
        if self.dot["dead"]:
            table = self.dead_table
            self.line("// The sums of dead rows count as zero.")
            self.line(f"long count = 0, last = minimum(first_row + {self.panel.height}, {self.tiling.rows.extent}L);")
            self.line(f"for (long m = first_row; {table}[m] < {table}[last]; ++m)")
            self.line(f"    listed[count] = m, count += {table}[m + 1] != {table}[m];")
            self.write_zero_sums("first_row", "first_row + count")

    def write_zero_sums(self, first: str, end: str) -> None:
        """Down the columns of each block, so that what its rows have in common is computed once."""
        (kernel, total), rows = epilogue(self.whole), self.panel.rows
        with (
            self.block(f"for (long block = {first}; block < {end}; block += {rows}) {{", "}"),
            self.each_vector(True),
            self.each_row("m", "block", f"minimum(block + {rows}, {end})"),
        ):
            self.line("const floats total = {};")
            self.begin(kernel)
            self.known[total] = "total" if self.is_vector(total) else "total[0]"
            self.stores(kernel.stores)

    @contextlib.contextmanager
    def tasks(
        self, middle: Sequence[tuple[str, Axis, int]] = (), across: bool = True, order: str = ""
    ) -> Iterator[None]:
        loops = [("g", self.tiling.batch, 1), *middle] + [
            ("first_lane", self.along, self.panel.width * self.lanes)
        ] * across
        loops = [each for each in loops if each[1].extent > 1 or each[0] != each[1].name]
        if not self.panel.serial:
            order = order or ("dynamic" if across else "static")
            self.line(f"#pragma omp parallel for schedule({order}) collapse({len(loops)})")
        with contextlib.ExitStack() as nest:
            for variable, axis, step in loops:
                head = f"for (long {variable} = 0; {variable} < {axis.extent}; {variable} += {step}) {{"
                nest.enter_context(self.block(head, "}"))
            yield
        self.line("return 0;")

    @contextlib.contextmanager
    def each_stretch(self, first: str, end: str) -> Iterator[None]:
        has_rows = " && first_row < end_row" * bool(self.dot["dead"])
        with self.block(f"for (long start = {first}; start < {end}{has_rows}; start += {self.panel.depth}) {{", "}"):
            self.line(f"const long count = minimum({end} - start, {self.panel.depth}L);")
            yield

    @contextlib.contextmanager
    def each_vector(self, stops_at_end: bool = False) -> Iterator[None]:
        (name, extent), vectors = (self.along.name, self.along.extent), self.panel.width
        bound = f"v < {vectors}" + f" && {name} < {extent}" * bool(stops_at_end and extent % (vectors * self.lanes))
        with self.block(f"for (long v = 0, {name} = first_lane; {bound}; ++v, {name} += {self.lanes}) {{", "}"):
            if extent % (self.lanes if stops_at_end else vectors * self.lanes):
                self.tail = "in_lanes"
                self.line(f"const Live in_lanes = first_lanes({extent} - {name});")
            yield
            self.tail = ""

    def operand(self, role: Role) -> Load:
        (load,) = self.dot[role]
        assert isinstance(load, Load) and not load.conditions
        return load

    def pointer(self, load: Load | Store, offset: Expr) -> str:
        return infix(self.parameters[load.buffer], "+", self.index(offset))

    def pack(self, role: Role, depth: Axis, start: str, count: str) -> None:
        load, k = self.operand(role), depth.name
        panel, slot = f"panels[v / {self.panel.vectors}]", f"v % {self.panel.vectors}"
        self.line(f"// Pack {load.buffer.name}.")
        with self.each_vector():
            if load.offset.stride(depth) == 1 and (step := load.offset.stride(self.along)) and not varies(step):
                corner, left = self.pointer(load, load.offset - expr(depth)), f"{self.along.extent} - {self.along.name}"
                self.line(f"pack_across<{step}>({panel}, {slot}, {corner} + {start}, {left}, {count});")
            else:
                with self.block(f"for (long {k} = {start}; {k} < {start} + {count}; ++{k}) {{", "}"):
                    self.line(f"{panel}[{k} - {start}][{slot}] = {self.spread(load)};")

    def multiply(
        self, sums: str, role: Role, down: tuple[Axis, str, str], deep: tuple[Axis, str, str], panel: str = "panels[q]"
    ) -> None:
        """`down` is an axis with its first position and its end, and `deep` one with its first position and count."""
        load, rows, (axis, first, end), (depth, start, count) = self.operand(role), self.panel.rows, down, deep
        steps = self.steps_along(load, depth, start, count)
        adds = "true" if self.tiling.chained_k and depth == self.tiling.k else start
        with self.block(f"for (long block = {first}; block < {end}; block += {rows}) {{", "}"):
            self.point_at_rows(load, depth, axis, end)
            vectors, width = self.panel.vectors, self.panel.vectors * self.lanes
            with self.block(
                f"for (long q = 0; q < {self.panel.count} && first_lane + q * {width} < {self.along.extent}; ++q) {{",
                "}",
            ):
                target = f"{sums} + (block - {first}), q * {vectors}"
                self.multiply_rows(f"{target}, rows, {steps}, {panel}, {count}, {adds}", f"{end} - block", 0, axis)

    def steps_along(self, load: Load, depth: Axis, start: str, count: str) -> str:
        """A function that gives the distance of each term of a stretch from the start of its row."""
        along = load.offset - load.offset.substitute({depth: expr(0)})
        step = self.index(along.substitute({depth: expr(Axis(f"({start} + at)", depth.extent))}))
        if along.stride(depth) is None:
            self.line(f"long steps[{self.panel.depth}];")
            self.line(f"for (long at = 0; at < {count}; ++at) steps[at] = {step};")
            step = "steps[at]"
        return f"[&](long at) {{ return {step}; }}"

    def point_at_rows(self, load: Load, depth: Axis, axis: Axis, end: str) -> None:
        self.line(f"const float* rows[{self.panel.rows}];")
        with self.block(f"for (long row = 0; row < {self.panel.rows}; ++row) {{", "}"):
            self.line(f"const long {axis.name} = {self.row_at(f'minimum(block + row, {end} - 1L)')};")
            self.line(f"rows[row] = {self.pointer(load, load.offset.substitute({depth: expr(0)}))};")

    def multiply_rows(self, arguments: str, count: str, share: int, axis: Axis | None = None) -> None:
        """A last block that is short does only its `count` rows."""
        rows, vectors = self.panel.rows, self.panel.vectors
        if rest := size_hint((axis or self.tiling.rows).extent) % rows:
            self.line(f"if ({count} <= {rest}) multiply<{vectors}, {rest}, {share}>({arguments});")
        self.line(f"{'else ' * bool(rest)}multiply<{vectors}, {rows}, {share}>({arguments});")

    def hoist_columns(self) -> None:
        """Computes once for a task what its epilogue needs for each column, such as a batch norm's scale."""
        kernel, total = epilogue(self.kernel)
        steady = {self.tiling.batch, self.along}

        def is_hoisted(value: Value) -> bool:
            is_steady = self.along in value.axes and value.axes <= steady
            return is_steady and isinstance(value, Op) and total not in walk([value])

        roots = walk((store.value for store in kernel.stores), is_hoisted)
        found = {value: self.names.fresh(f"column_{self.noun(value)}") for value in roots if is_hoisted(value)}
        for value, name in found.items():
            self.line(f"{self.type_of(value)} {name}[{self.panel.width}];")
        with self.each_vector(True) if found else contextlib.nullcontext():
            for value, name in found.items():
                self.line(f"{name}[v] = {self.text(value)};")
        self.known.update({value: f"{name}[v]" for value, name in found.items()})

    def total(self, row: str) -> None:
        self.line(f"floats total = sums[{row}][v];")
        for term in self.dot["exact_term"]:
            with self.block("if (across(total * 0.f, add_of) != 0) {", "}"):
                self.line("// Rare: an infinity or a NaN may have come from an input that this output does not read.")
                self.line("total = floats{};")
                with self.block(f"for (long k = 0; k < {self.tiling.k.extent}; ++k) {{", "}"):
                    self.line(f"total += {self.spread(term)};")

    def finish(self, axis: Axis, first: str, end: str, origin: str = "") -> None:
        """`origin` is the position of the first row of sums, if that is not `first`."""
        (kernel, total), name = epilogue(self.kernel), axis.name
        self.line(f"// Write {', '.join(buffer.name for buffer in kernel.writes)}.")

        def write(stores: Callable[[Sequence[Store]], None], place: str = name) -> None:
            self.total(f"{place} - {origin or first}")
            self.begin(kernel)
            self.known[total] = "total" if self.is_vector(total) else "total[0]"
            stores(kernel.stores)

        in_order = not origin and not self.dot["dead"]
        if in_order and size_hint(axis.extent) >= self.lanes // 2 and crosswise(kernel.stores, self.along, axis):
            loads = [load for load in kernel.loads if load is not total]
            with self.each_vector(True), self.in_squares(axis, first, end, loads, kernel.stores) as stores:
                write(stores)
        else:
            with self.each_row(name, first, end) as place, self.each_vector(True):
                write(self.stores, place)

    @contextlib.contextmanager
    def in_squares(
        self, axis: Axis, first: str, end: str, loads: Sequence[Load], stores: Sequence[Store] = ()
    ) -> Iterator[Callable[[Sequence[Store]], None]]:
        """A loop along `axis`, which turns the accesses that are contiguous along it. Gives what prints its stores."""
        loads, stores = crosswise(loads, self.along, axis), crosswise(stores, self.along, axis)
        variable, step = (self.names.fresh("side"), self.lanes) if loads or stores else (axis.name, 1)
        with self.block(f"for (long {variable} = {first}; {variable} < {end}; {variable} += {step}) {{", "}"):
            transposer = Transposer(self, axis, variable, end)
            with transposer.loop(loads, stores) if loads or stores else contextlib.nullcontext():
                yield transposer.stores
