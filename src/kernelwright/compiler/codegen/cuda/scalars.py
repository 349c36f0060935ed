"""Values as CUDA C++, one for each thread."""

from collections.abc import Iterable, Sequence

import torch

from kernelwright.compiler.codegen.cpp.expressions import SCALARS, STORED, Expressions
from kernelwright.compiler.codegen.printer import atomic, has_sharp_quotient, linear_text
from kernelwright.compiler.ir.index import Axis, Expr, expr, reach
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.values import AlongRun, Buffer, Op


class Scalars(Expressions):
    def __init__(self, kernel: Kernel, reserved: Iterable[str]) -> None:
        super().__init__(kernel, None, reserved)
        self.exact_division = has_sharp_quotient(kernel)
        self.has_runs = any(isinstance(each, AlongRun) and each.kind for each in kernel.values)
        """Then it most likely divides by a run's scale."""

    def parameter(self, buffer: Buffer) -> str:
        if buffer.strides is None:
            return f"{SCALARS[buffer.dtype]} {self.parameters[buffer]}"
        qualifier = "" if self.is_written(buffer) else "const "
        return f"{qualifier}{STORED[buffer.dtype]}* __restrict__ {self.parameters[buffer]}"

    def index(self, index: Expr) -> str:
        if reach(index) < 2**31:
            return super().index(index)
        return linear_text(index, lambda atom: f"long({self.atom(atom)})")

    def variable(self, name: str, index: Expr, extent: int = 0) -> Expr:
        """Names an index that is never negative. With `extent`, the caller keeps it below that."""
        self.line(f"const int {name} = {self.index(index)};")
        return expr(Axis(name, extent or index.high + 1))

    def op(self, value: Op) -> str:
        if value.op == "div" and self.exact_division and value.dtype == torch.float32:
            return f"{'divide' if self.has_runs else '__fdiv_rn'}({', '.join(map(self.text, value.inputs))})"
        return super().op(value)

    def stores(self, stores: Sequence[Store]) -> None:
        for store in stores:
            text = self.narrowed(self.text(store.value), store.buffer.dtype, False)
            guard = f"if {atomic(self.all_hold(store.conditions))} " if store.conditions else ""
            self.line(f"{guard}{self.parameters[store.buffer]}[{self.index(store.offset)}] = {text};")
