"""Prints pointwise work with many divisions, each as a product with a reciprocal.

A GPU divides so anyway, after six instructions that bring a huge or denormal divisor into range. Here one instruction
notes such a divisor, and a tile that met one is computed again in the usual way.
"""

from kernelwright.compiler.backends.printer import atomic, infix
from kernelwright.compiler.backends.triton.printer import TritonPrinter
from kernelwright.compiler.backends.triton.schedule import divisors_of
from kernelwright.compiler.values import Op, Value


class QuotientPrinter(TritonPrinter):
    def body(self, is_last: bool = True) -> None:
        kernel, self.count = self.kernel, self.names.fresh("in_range")
        self.inverses: dict[Value, str] = dict.fromkeys(divisors_of(kernel), "")
        results = {store.value: self.names.fresh("result") for store in kernel.stores if store.value.operands}
        for load in kernel.loads:
            self.text(load)
        self.line(f"{self.count} = 0.0")
        with self.scope():
            self.compute(results)
        wanted, self.inverses = sum(map(bool, self.inverses.values())), {}
        with self.block(f"if tl.max(tl.where(tl.abs({self.count} - {wanted}) < 0.5, 0, 1)) > 0:"):
            self.compute(results)
        self.known.update(results)
        self.stores(kernel.stores)

    def compute(self, results: dict[Value, str]) -> None:
        for value, name in results.items():
            self.line(f"{name} = {self.text(value)}")

    def op(self, value: Op) -> str:
        if value.op != "div" or (divisor := value.inputs[1]) not in self.inverses:
            return super().op(value)
        if not self.inverses[divisor]:
            text, self.inverses[divisor] = self.text(divisor, named=True), self.names.fresh("inverse")
            self.line(f"{self.inverses[divisor]} = libdevice.fast_dividef(tl.full([], 1.0, tl.float32), {text})")
            self.line(f"{self.count} = tl.fma({text}, {self.inverses[divisor]}, {self.count})")
        return infix(atomic(self.bare(value.inputs[0])), "*", self.inverses[divisor])
