"""The Python function that allocates tensors and calls kernels and libraries."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelwright.compiler.codegen.base import Rendered
from kernelwright.compiler.emit.loops import rolled
from kernelwright.compiler.emit.text import listed
from kernelwright.compiler.frontend.guards import literal
from kernelwright.compiler.ir.graph import Strided
from kernelwright.compiler.ir.index import dense_strides
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.names import Names
from kernelwright.compiler.ir.program import Library, Program, View
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.ir.values import Buffer, SizeArgument

HUGE_BYTES = 4 << 20
MANY_COPIES = 4
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}


@dataclass(frozen=True)
class Built:
    """A rendered kernel. Kernels that differ only in their buffers share one."""

    kernel: Kernel
    rendered: Rendered


def strided(base: str, view: View | Strided) -> str:
    offset = f", {base}.storage_offset() + {view.offset}" if view.offset else ""
    return f"{base}.as_strided({view.shape}, {view.strides}{offset})" + ".detach()" * view.is_detached


class Host:
    prologue: tuple[str, ...] = ()

    def __init__(self, taken: Iterable[str]) -> None:
        self.names = Names([*taken, "device"])
        self.variables: dict[Buffer, str] = {}
        self.early_flags: dict[int, Buffer] = {}
        """By the step that writes each. The host reads it without waiting for the steps after that."""

    def name(self, buffer: Buffer) -> str:
        if buffer not in self.variables:
            self.variables[buffer] = self.names.fresh(buffer.name)
        return self.variables[buffer]

    def allocation(self, buffer: Buffer, zeroed: bool = False) -> str:
        options = f"dtype={buffer.dtype}, device=device"
        if buffer.strides == dense_strides(buffer.shape):
            return f"torch.{'zeros' if zeroed else 'empty'}({buffer.shape}, {options})"
        return f"torch.empty_strided({buffer.shape}, {buffer.strides}, {options})"

    def text(self, value: Any) -> str:
        if isinstance(value, Buffer):
            return self.name(value)
        if isinstance(value, View):
            return strided(self.name(value.buffer), value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.text, value))}]"
        return re.sub(r"^torch.device\('cuda.*", "device", str(literal(value)))

    def launch(self, kernel: Kernel, built: Built) -> Iterator[str]:
        """Calls the functions of `built` with the buffers of `kernel`."""
        pairs = zip((*built.kernel.reads, *built.kernel.writes), (*kernel.reads, *kernel.writes), strict=True)
        names = {theirs: self.name(ours) for theirs, ours in pairs}
        scratch = []
        for function in built.rendered.functions:
            for buffer in function.buffers:
                if isinstance(buffer, SizeArgument):
                    names[buffer] = buffer.name
                elif buffer not in names:
                    scratch.append(names.setdefault(buffer, self.name(buffer)))
                    yield f"{names[buffer]} = {self.allocation(buffer, buffer in built.rendered.zeroed)}"
            call = f"{function.name}({', '.join(names[buffer] for buffer in function.buffers)})"
            yield f"if {function.when}: {call}" if function.when else call
        if scratch:
            yield f"del {', '.join(scratch)}"

    def call(self, step: Library, is_laid_out: bool) -> str:
        function, args = step.call.function, [self.text(each) for each in step.args]
        if function == "operator.getitem":
            text = f"{args[0]}[{args[1]}]"
        elif (symbol := OPERATORS.get(function.removeprefix("operator."))) and not args[0].startswith("-"):
            text = f"{args[0]} {symbol} {args[1]}"
        else:
            text = f"{function}({', '.join(args + [f'{key}={self.text(each)}' for key, each in step.kwargs.items()])})"
        return f"_laid_out({text}, {step.result.strides})" if is_laid_out and step.result.shape else text

    def body(
        self, program: Program, built: Mapping[Kernel, Built], tuples: Mapping[str, Sequence[str]], owns_inputs: bool
    ) -> list[str]:
        """A loop may fetch variables from `tuples`, by their places."""
        lines = list(self.statements(program, built, owns_inputs))
        elements = {name: (holder, at) for holder, names in tuples.items() for at, name in enumerate(names)}
        return rolled(lines, set(self.variables.values()), self.names, elements)

    def statements(self, program: Program, built: Mapping[Kernel, Built], owns_inputs: bool) -> Iterator[str]:
        inputs = set() if owns_inputs else set(program.inputs.values())
        containers = {step.result for step in program.steps if isinstance(step, Library) and step.call.reason}
        dying = defaultdict(list)
        for buffer, at in program.last_uses().items():
            if buffer not in inputs and (buffer.strides is not None or buffer in containers):
                dying[at].append(buffer)
        by_address = program.addressed()
        yield from self.prologue
        for at, step in enumerate(program.steps):
            if isinstance(step, Library):
                yield f"{self.name(step.result)} = {self.call(step, step.result in by_address)}"
            else:
                for buffer in (each for each in step.writes if each not in self.variables):
                    yield f"{self.name(buffer)} = {self.memory_for(buffer, program.homes.get(buffer))}"
                yield from self.launch(step, built[step])
            if at in self.early_flags:
                yield f"_mark_ready({self.name(self.early_flags[at])})"
            if dying[at] and at < len(program.steps) - 1:
                yield f"del {listed(map(self.name, dying[at]))}"
        yield from self.updates(program)
        yield f"return {listed(map(self.text, program.outputs)) or '()'}{',' * (len(program.outputs) == 1)}"

    def updates(self, program: Program) -> Iterator[str]:
        """Many of one type, such as the statistics of batch norms, take one launch."""
        computed = {x: value for x, value in program.updates.items() if isinstance(value, Buffer)}
        in_place = [target for target, value in computed.items() if program.homes.get(value) is target]
        fresh = [x for x, value in computed.items() if value not in {*program.homes, *program.inputs.values()}]
        groups = ([x for x in fresh if x.dtype == dtype] for dtype in dict.fromkeys(x.dtype for x in fresh))
        batches = [each for each in groups if len(each) >= MANY_COPIES]
        if in_place:
            yield f"torch.autograd.graph.increment_version({self.text(in_place if in_place[1:] else in_place[0])})"
        for target, value in program.updates.items():
            if not any(target in each for each in (in_place, *batches)):
                yield f"{self.name(target)}.copy_({self.text(value)})"
        for batch in batches:
            yield f"torch._foreach_copy_({self.text(batch)}, {self.text([computed[target] for target in batch])})"
        for target, value in computed.items():
            if target not in in_place and value.strides == target.strides:
                self.variables[value] = self.name(target)

    def memory_for(self, buffer: Buffer, home: Buffer | None) -> str:
        if home is None:
            return self.allocation(buffer)
        alike = (home.shape, home.strides) == (buffer.shape, buffer.strides)
        return self.text(home if alike else View(home, buffer.shape, buffer.strides or (), 0))


class CpuHost(Host):
    def memory_for(self, buffer: Buffer, home: Buffer | None) -> str:
        memory = super().memory_for(buffer, home)
        return f"_in_huge_pages({memory})" if home is None and size_hint(buffer.nbytes) >= HUGE_BYTES else memory


class GpuHost(Host):
    """Where no graph replays the calls, `torch.empty` would take a third of a launch's time on the host."""

    prologue = ("empty = _allocator()",)

    def __init__(self, taken: Iterable[str]) -> None:
        super().__init__([*taken, "empty"])

    def allocation(self, buffer: Buffer, zeroed: bool = False) -> str:
        return f"empty({buffer.shape}, {buffer.strides}, {buffer.dtype})" + ".zero_()" * zeroed
