"""Attention from one query of each head, in C++. The lanes run along a head's features."""

from dataclasses import dataclass

from kernelwright.compiler.codegen.base import Function, Generator, Rendered, generates
from kernelwright.compiler.codegen.cpp.generator import rendered, reserved_names
from kernelwright.compiler.codegen.cpp.printer import CppPrinter
from kernelwright.compiler.codegen.cpp.schedule import Schedule
from kernelwright.compiler.codegen.epilogue import epilogue
from kernelwright.compiler.codegen.printer import atomic
from kernelwright.compiler.ir.index import Axis, expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.values import Rewriter, Score, Value, walk
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.attention.payloads import Decoding


@dataclass(frozen=True)
class DecodingConfig:
    block_k: int
    """Keys between two steps of the running softmax."""


@generates(Decoding, "cpp")
class DecodingGenerator(Generator):
    def seeds(self, kernel: Kernel) -> list[DecodingConfig]:
        return [DecodingConfig(128)]

    def render(self, kernel: Kernel, config: DecodingConfig, name: str, checks: bool) -> Rendered:
        return rendered([DecodingPrinter(kernel, config, self.target)], name, checks)


class DecodingPrinter(CppPrinter):
    LOCALS = "g m n k d at start end last query sums weights products score peak top anchor fade mass added total"

    def __init__(self, kernel: Kernel, config: DecodingConfig, target: Target) -> None:
        reserved = {*reserved_names(), *self.LOCALS.split()}
        super().__init__(kernel, None, Schedule(), target.vector_lanes, target.threads, reserved)
        assert kernel.dot
        self.dot, self.tiling, self.block_k = kernel.dot, kernel.tiling, config.block_k

    def vectors(self, value: Value, axis: Axis) -> list[str]:
        """All of it along `axis`, with zeros past the end."""
        texts, self.vector = [], Axis("0", self.lanes)
        for first in range(0, axis.extent, self.lanes):
            self.tail = f"first_lanes({axis.extent - first})" * (first + self.lanes > axis.extent)
            texts.append(self.spread(Rewriter({axis: expr(self.vector) + first})(value)))
        self.vector, self.tail = None, ""
        return texts

    def function(self, name: str) -> Function:
        tiling, dot, (kernel, total) = self.tiling, self.dot, epilogue(self.kernel)
        assert tiling.chained_k
        before, after = dot["hidden"] or (None, None)
        if self.threads > 1:
            self.line("#pragma omp parallel for schedule(static) collapse(2)")
        with self.loop(tiling.batch), self.loop(tiling.rows):
            self.line(f"const floats query[] = {{{', '.join(self.vectors(dot['query'][0], tiling.chained_k))}}};")
            self.line(f"floats sums[{-(-tiling.columns.extent // self.lanes)}] = {{}};")
            peak, mass = (self.text(dot["sink"][0]), 1) if dot["sink"] else ("-INFINITY", 0)
            self.line(f"float peak = {peak}, mass = {mass}, weights[{self.block_k + self.lanes}];")
            self.line(f"const long last = {tiling.k.extent} - {atomic(self.text(after)) if after else 0};")
            first = self.text(before) if before else 0
            with self.block(f"for (long start = {first}; start < last; start += {self.block_k}) {{", "}"):
                self.line(f"const long end = minimum(start + {self.block_k}, last);")
                self.weigh(tiling.chained_k)
                with self.block("for (long k = start; k < end; ++k) {", "}"):
                    for at, each in enumerate(self.vectors(dot["b"][0], tiling.columns)):
                        self.line(f"sums[{at}] = fma(splat(weights[k - start]), {each}, sums[{at}]);")
            divisor = "(mass == 0 ? 1 : mass)" if tiling.payload_as(Decoding).softmax == "safe" else "mass"
            with self.loop(tiling.columns):
                self.line(f"const float total = sums[n / {self.lanes}][n % {self.lanes}] / {divisor};")
                self.begin(kernel)
                self.known[total] = "total"
                self.stores(kernel.stores)
        self.line("return 0;")
        return self.wrapped(name)

    def weigh(self, features: Axis) -> None:
        (logit,) = self.dot["logit"]
        self.line("float top = peak;")
        with self.block("for (long k = start; k < end; ++k) {", "}"):
            self.line("floats products{};")
            for at, each in enumerate(self.vectors(self.dot["keys"][0], features)):
                self.line(f"products = fma(query[{at}], {each}, products);")
            self.line("const float score = across(products, add_of);")
            self.known.update({each: "score" for each in walk([logit]) if isinstance(each, Score)})
            self.line(f"weights[k - start] = {self.text(logit)};")
            self.line("top = weights[k - start] > top ? weights[k - start] : top;")
        self.line("const float anchor = top == -INFINITY ? 0 : top, fade = faded(splat(peak - anchor))[0];")
        self.line("store(weights + (end - start), splat(-INFINITY));")
        self.line("floats added{};")
        with self.block(f"for (long at = 0; at < end - start; at += {self.lanes}) {{", "}"):
            self.line("store(weights + at, faded(load(weights + at) - anchor));")
            self.line("added += load(weights + at);")
        self.line("peak = top, mass = mass * fade + across(added, add_of);")
        self.line("for (floats& each : sums) each *= fade;")
