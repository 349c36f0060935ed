"""What the kernels of a decoding step share: each starts early, and then waits for the one before it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from kernelwright.compiler.codegen.base import Function
from kernelwright.compiler.codegen.cuda.half2 import Half2
from kernelwright.compiler.codegen.printer import Printer
from kernelwright.compiler.ir.index import Atom, Capped
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.values import Buffer, Checked, Load, Value, walk
from kernelwright.compiler.target import Target


class DependentPrinter(Half2):
    size_type = torch.int32

    def __init__(self, kernel: Kernel, target: Target, checks: bool, reserved: Iterable[str]) -> None:
        super().__init__(kernel, [*reserved, "failed", "lane", "warp", "block", "thread"])
        self.is_dependent = target.dependent_launch
        self.may_fail = any(isinstance(each, Checked) for each in kernel.values)
        self.checks, self.inlined = checks and self.may_fail, set[Value]()

    def parameter(self, buffer: Buffer) -> str:
        """With `__restrict__`, a load could be moved above the wait."""
        return super().parameter(buffer).replace(" __restrict__", "")

    def atom(self, atom: Atom, lanes: str = "") -> str:
        return f"minimum<int>({self.index(atom.inner)}, {atom.cap})" if isinstance(atom, Capped) else super().atom(atom)

    def inline_single_uses(self, roots: Iterable[Value]) -> None:
        """So that written-out arithmetic takes a line for each element, and not for each op."""
        uses = Counter(each for value in walk(roots, self.known.__contains__) for each in value.operands)
        self.inlined |= {value for value, count in uses.items() if count == 1 and not isinstance(value, Load | Checked)}

    def bind(self, value: Value) -> str:
        is_short = value in self.inlined and len(self.known[value]) < 80
        return self.known[value] if is_short else Printer.bind(self, value)

    def stores(self, stores: Sequence[Store]) -> None:
        for root in (root for store in stores for root in store.roots[1:]):
            self.text(root)
        super().stores(stores)

    def open(self) -> None:
        self.line("const int block = blockIdx.x, thread = threadIdx.x, lane = thread % 32, warp = thread / 32;")
        if self.may_fail:
            self.line("bool failed = false;")
        if self.is_dependent:
            self.line("let_next_start();")

    def wait(self) -> None:
        if self.is_dependent:
            self.line("await_previous();")

    def close(self, name: str, blocks: int, threads: int, shared_bytes: int, cluster: int = 1) -> Function:
        if self.checks:
            self.line('assert(!failed && "index out of range");')
        self.lines = [re.sub(r"(?<=[\w)]) // ", " / ", each) for each in self.lines]  # sizes print as Python
        parameters = ", ".join(map(self.parameter, self.buffers))
        function = self.finished(name, self.buffers, (blocks, threads, shared_bytes), parameters)
        source = (
            function.source.replace(" void ", f" void __cluster_dims__({cluster}) ", 1)
            if cluster > 1
            else function.source
        )
        return replace(function, source=source, is_dependent=self.is_dependent)
