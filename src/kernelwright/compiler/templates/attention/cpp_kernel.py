"""Prints attention with a query in each lane, so that keys and values need no packing and a softmax no shuffles."""

from kernelwright.compiler.codegen.base import Function, generates
from kernelwright.compiler.ir.contractions import Softmax
from kernelwright.compiler.ir.index import Axis, expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.ir.tiling import Role, Tiling
from kernelwright.compiler.ir.values import Load, Score, walk
from kernelwright.compiler.templates.attention.payloads import Flash, is_second, second_features
from kernelwright.compiler.templates.gemm.cpp_config import Panel
from kernelwright.compiler.templates.gemm.cpp_generator import PanelGenerator
from kernelwright.compiler.templates.gemm.cpp_kernel import GemmPrinter


class AttentionPrinter(GemmPrinter):
    LOCALS = f"{GemmPrinter.LOCALS} d weights peak mass top anchor fade added before after end score"
    LOCALS += " e second_panels products"

    @property
    def softmax(self) -> Softmax:
        return self.tiling.payload_as(Flash).softmax

    def function(self, name: str) -> Function:
        tiling, panel, features = self.tiling, self.panel, self.tiling.chained_k
        assert features
        columns = tiling.columns.extent
        # Where there are many heads, a thread takes a few whole ones, so that no other fetches their keys.
        heads = size_hint(tiling.batch.extent) // (8 * self.threads)
        chunk = heads * -(-size_hint(tiling.rows.extent) // (panel.width * self.lanes))
        with self.tasks(order=f"dynamic, {chunk or 1}"):
            sizes = {"panels[1]": features.extent, "weights": panel.depth + panel.rows, "sums": columns + panel.rows}
            if second := second_features(self.dot):
                sizes = {"second_panels[1]": second.extent, "products": sizes["weights"]} | sizes
            self.line(f"floats {', '.join(f'{each}[{size}][{panel.vectors}]' for each, size in sizes.items())} = {{}};")
            if self.softmax != "none":
                self.line(f"floats peak[{panel.vectors}], mass[{panel.vectors}] = {{}};")
                self.line("for (floats& each : peak) each = splat(-INFINITY);")
            for sink in self.dot["sink"]:
                with self.each_vector():
                    self.line(f"peak[v] = {self.spread(sink)}, mass[v] = splat(1.f);")
            self.pack("query", features, "0", str(features.extent))
            if second:
                with self.block("{", "}"):
                    self.line("auto& panels = second_panels;")
                    self.pack("second_query", second, "0", str(second.extent))
            with self.each_stretch(*self.visible()):
                self.line("const long end = start + count;")
                self.multiply("weights", "keys", (tiling.k, "start", "end"), (features, "0", str(features.extent)))
                if second:
                    depth = (second, "0", str(second.extent))
                    self.multiply("products", "second_keys", (tiling.k, "start", "end"), depth, "second_panels[q]")
                with self.each_vector():
                    self.weigh()
                self.multiply("sums", "b", (tiling.columns, "0", str(columns)), (tiling.k, "start", "count"), "weights")
            self.finish(tiling.columns, "0", str(columns))
        return self.wrapped(name)

    def visible(self) -> tuple[str, str]:
        """The range of keys that some query of the task may see."""
        keys = self.tiling.k.extent
        if not self.dot["hidden"]:
            return "0", str(keys)
        self.line(f"int before = {keys}, after = {keys};")
        with self.each_vector(stops_at_end=True):
            for name, count in zip(("before", "after"), self.dot["hidden"], strict=True):
                self.line(f"{name} = minimum({name}, across({self.spread(count)}, minimum_of));")
        return "maximum(before, 0)", f"({keys} - maximum(after, 0))"  # lanes past the last query may be negative

    def prefetch_next_head(self) -> None:
        """Row k of each operand. A head's rows lie far apart, where the processor would not fetch them by itself."""
        tiling, features = self.tiling, self.tiling.chained_k
        assert features
        following = {tiling.batch: expr(tiling.batch) + 1, tiling.rows: expr(tiling.k)}
        rows: dict[Role, Axis] = {"query": features, "keys": features, "b": tiling.columns}
        for role, along in rows.items():
            offset = (load := self.operand(role)).offset.substitute(following)
            if offset.stride(along) == 1 and offset.stride(tiling.k) != along.extent:
                lines = f"long {along.name} = 16 * v; !first_lane && {along.name} < {along.extent}"
                fetch = f"__builtin_prefetch({self.pointer(load, offset)}, 0, 2)"
                self.line(f"for ({lines}; {along.name} += {16 * self.panel.vectors}) {fetch};")

    def weigh(self) -> None:
        (logit,), has_softmax = self.dot["logit"], self.softmax != "none"
        each_key = "for (long k = start; k < end; ++k) {"
        if has_softmax:
            self.line("floats top = peak[v], added{};")
        loads = [each for each in walk([logit]) if isinstance(each, Load)]
        with self.in_squares(self.tiling.k, "start", "end", loads):
            self.line("floats& score = weights[k - start][v];")
            for each in (each for each in walk([logit]) if isinstance(each, Score)):
                self.known[each] = "products[k - start][v]" if is_second(each) else "score"
            self.line(f"score = {self.spread(logit)};")
            if has_softmax:
                self.line("top = score > top ? score : top;")
        if has_softmax:
            self.line("const floats anchor = top == -INFINITY ? 0.f : top, fade = faded(peak[v] - anchor);")
            with self.block(each_key, "}"):
                self.prefetch_next_head()
                self.line("added += weights[k - start][v] = faded(weights[k - start][v] - anchor);")
            self.line("peak[v] = top, mass[v] = fma(mass[v], fade, added);")
            self.line(f"for (long n = 0; n < {self.tiling.columns.extent}; ++n) sums[n][v] *= fade;")

    def total(self, row: str) -> None:
        if self.softmax == "log":
            self.calls.add(("log", "floats"))
            return self.line("const floats total = peak[v] + log(mass[v]);")
        divisor = {"none": "", "plain": " / mass[v]", "safe": " / (mass[v] == 0.f ? 1.f : mass[v])"}
        return self.line(f"const floats total = sums[{row}][v]{divisor[self.softmax]};")


@generates(Flash, "cpp")
class CppAttention(PanelGenerator):
    printer = AttentionPrinter

    def shaped(self, tiling: Tiling, vectors: int, depth: int, height: int, count: int) -> Panel:
        rows = self.rows_for(vectors)
        return Panel(rows, vectors, -(-min(depth, tiling.k.extent) // rows) * rows, height, 1, self.is_serial(tiling))

    def seeds(self, kernel: Kernel) -> list[Panel]:
        return [self.shaped(tiling := kernel.tiling.in_example(), self.vectors_for(tiling), 96, 24, 1)]
