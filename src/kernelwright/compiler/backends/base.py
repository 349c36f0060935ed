"""What a back end is: a space of schedules, a printer, and a way to build and launch."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from kernelwright.compiler.contractions.methods import Hardware
from kernelwright.compiler.kernel import Kernel
from kernelwright.compiler.sizes import usual
from kernelwright.compiler.values import Buffer


@dataclass(frozen=True)
class Function:
    name: str
    source: str
    buffers: tuple[Buffer, ...]
    needs: frozenset[str] = frozenset()
    """What the section must define for it, beyond the names in its source."""
    launch: tuple[int, ...] = ()
    """For CUDA C++: blocks, threads and bytes of shared memory."""
    aligned: tuple[int, ...] = ()
    """For CUDA C++: the arguments that it reads 16 bytes at a time."""


@dataclass(frozen=True)
class Rendered:
    """The functions that do one kernel's work, in the order that they are called."""

    functions: tuple[Function, ...]
    zeroed: tuple[Buffer, ...] = field(default=())
    """Scratch buffers that must start at zero."""
    language: str = ""
    """If it is not the back end's own."""

    @property
    def source(self) -> str:
        return "\n\n".join(function.source for function in self.functions)


class Backend(Protocol):
    language: str
    hardware: Hardware

    def identity(self) -> str:
        """The toolchain and hardware, as far as they change a kernel's speed."""

    def starts(self, kernel: Kernel) -> list[Any]:
        """Schedules that differ in kind. The first is the default."""

    def neighbours(self, kernel: Kernel, schedule: Any) -> Iterator[Any]:
        """Schedules one step away."""

    def adapted(self, kernel: Kernel, schedule: Any) -> Any | None:
        """Another kernel's schedule, made to suit this one if it can be."""

    def render(self, kernel: Kernel, schedule: Any, name: str, checks: bool = True) -> Rendered:
        """Without `checks`, an index that is out of range is clamped and not reported, and no tile is repaired."""

    def section(self, functions: Sequence[Function]) -> str:
        """Python source that makes each function callable by its name, with tensors and numbers."""

    def ready_check(self, functions: Sequence[Function], gpu: str) -> str:
        """An expression that says whether they can run, given one for the GPU's index; empty if they always can."""

    def build(self, namespace: dict[str, Any], functions: Sequence[Function]) -> None:
        """Compile the functions of a section that has been run, without launching them."""


def describe(schedule: Any) -> str:
    """The knobs that are not at their plain values."""
    knobs = ((knob.name, getattr(schedule, knob.name), knob.default) for knob in dataclasses.fields(schedule))
    return " ".join(f"{name}={value}" for name, value, default in knobs if value != default) or "default"


def doubled_and_halved(schedule: Any) -> Iterator[Any]:
    """One knob at a time."""
    for knob, value in dataclasses.asdict(schedule).items():
        yield from (dataclasses.replace(schedule, **{knob: each}) for each in (2 * value, value // 2))


def argument_types(function: Function) -> list[str]:
    """For ctypes, in generated code."""
    numbers = {torch.float64: "ctypes.c_double", torch.int64: "ctypes.c_long", torch.bool: "ctypes.c_bool"}
    numbers[torch.int32] = "ctypes.c_int"
    return [numbers[each.dtype] if each.strides is None else "_TENSOR" for each in function.buffers]


def next_power_of_two(number: int) -> int:
    return 1 << max(usual(number) - 1, 0).bit_length()
