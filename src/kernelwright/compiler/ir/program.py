"""The host program: kernels and library calls in running order, with the memory that they use."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kernelwright.compiler.ir.graph import LOOPS, Call, Input, Shape, Source, leaves_in
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.ops import INDEXING
from kernelwright.compiler.ir.sizes import Symbol, symbols_in
from kernelwright.compiler.ir.values import Buffer, Checked

ASSERTING = tuple(
    f"aten.{each}" for each in ("_assert", "bernoulli", "binary_cross_entropy.", "masked_scatter", "repeat_interleave")
)
"""These check their operands' values on the device. On a GPU, a failed check ends all use of it by the process."""
CHEAP_COPY = 64 << 10
"""Bytes of an updated input up to which, on a CPU, its new value waits until all checks have passed."""


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int
    is_detached: bool = False


@dataclass(frozen=True, eq=False)
class Library:
    """A call, with Buffers and Views for its tensors."""

    call: Call
    result: Buffer
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    op: str
    owner: str = ""
    source: Source | None = None

    @property
    def reads(self) -> list[Buffer]:
        return list(buffers_in((self.args, self.kwargs)))

    @property
    def writes(self) -> list[Buffer]:
        return [self.result]

    @property
    def can_be_timed(self) -> bool:
        """There is no tuple to take an item of. On random data a loop might never end, and an assertion would fail."""
        function = self.call.function
        return function != "operator.getitem" and not function.startswith((LOOPS, *ASSERTING))

    @property
    def symbols(self) -> list[Symbol]:
        given = [*leaves_in((self.args, self.kwargs)), *self.reads]
        placed = [each for each in given if isinstance(each, Buffer | View)]
        shapes = (size for each in placed for size in (*each.shape, *(each.strides or ()), getattr(each, "offset", 0)))
        return symbols_in([*given, *shapes])


Step = Kernel | Library


def buffers_in(value: Any) -> Iterator[Buffer]:
    placed = (each for each in leaves_in(value) if isinstance(each, Buffer | View))
    return (each.buffer if isinstance(each, View) else each for each in placed)


@dataclass
class Program:
    inputs: dict[Input, Buffer]
    steps: list[Step]
    outputs: list[Any]
    updates: dict[Buffer, Buffer | View]
    """Inputs that change, with their new values."""
    homes: dict[Buffer, Buffer] = field(default_factory=dict)
    """Buffers that take over the memory of one that has just been read for the last time."""
    stored: dict[Buffer, str] = field(default_factory=dict)
    """Why each began as a kernel's result. One that no step touches has been fused away since."""
    refusals: list[str] = field(default_factory=list)
    """Why neighbouring kernels were not fused."""
    precision_flags: frozenset[str] = frozenset()
    """Whose `allow_tf32` the kernels rely on: "cudnn", "matmul"."""
    preparation: "Program | None" = None
    """It reads only weights, and runs when they change. Its outputs are the inputs in `prepared`."""
    prepared: list[Buffer] = field(default_factory=list)

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]

    @property
    def all_kernels(self) -> list[Kernel]:
        return self.kernels + (self.preparation.kernels if self.preparation else [])

    @property
    def results(self) -> set[Buffer]:
        return set(buffers_in([self.outputs, self.updates]))

    @property
    def checking(self) -> list[int]:
        """The steps that raise for some values."""

        def checks(step: Step) -> bool:
            if isinstance(step, Library):
                return any(word in step.call.function for word in ("assert", "check_errors", *INDEXING))
            return any(isinstance(value, Checked) for value in step.values)

        return [at for at, step in enumerate(self.steps) if checks(step)]

    @property
    def writes_inputs_last(self) -> bool:
        """Whether its inputs are as they were if a step raises."""
        inputs, last = set(self.inputs.values()), max(self.checking, default=-1)
        return not any(self.homes.get(each) in inputs for step in self.steps[: last + 1] for each in step.writes)

    def shares_inputs(self) -> bool:
        """Whether a result may lie in the memory of an input."""
        shared = set(self.inputs.values())
        for step in (each for each in self.steps if isinstance(each, Library)):
            if step.call.aliases and "einsum" not in step.call.function and shared.intersection(step.reads):
                shared.add(step.result)
        return bool(shared & self.results)

    def addressed(self) -> set[Buffer]:
        """The buffers whose strides something relies on."""
        calls = [(step.args, step.kwargs) for step in self.steps if isinstance(step, Library)]
        viewed = {each.buffer for each in leaves_in([calls, self.outputs, self.updates]) if isinstance(each, View)}
        return viewed.union(*(kernel.reads for kernel in self.kernels))

    def last_uses(self) -> dict[Buffer, int]:
        """The last step that touches each buffer. Results outlive every step."""
        last = {buffer: at for at, step in enumerate(self.steps) for buffer in (*step.reads, *step.writes)}
        return last | dict.fromkeys(self.results, len(self.steps))

    def peak_bytes(self) -> int:
        """The most that the program's own tensors take at once."""
        last, live, peak = self.last_uses(), dict[Buffer, int](), 0
        for at, step in enumerate(self.steps):
            for buffer in step.writes:
                home = self.homes.get(buffer)
                live[buffer] = live.pop(home, 0) if home else buffer.nbytes * (buffer.strides is not None)
            peak = max(peak, sum(live.values()))
            for buffer in (*step.reads, *step.writes):
                if last[buffer] == at:
                    live.pop(buffer, None)
        return peak
