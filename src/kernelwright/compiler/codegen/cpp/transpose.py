"""Accesses that are adjacent across the lanes, not along them: a square of them is turned in registers."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from kernelwright.compiler.codegen.base import Function
from kernelwright.compiler.codegen.cpp.printer import CppPrinter
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.values import Checked, Load, Value

Access = TypeVar("Access", bound=Load | Store)
TURNED_TYPES = (torch.float32, torch.int32, torch.bool)
MAX_SQUARES = 8


def crosswise(accesses: Iterable[Access], vector: Axis, across: Axis) -> list[Access]:
    """Those that are contiguous along `across`, and far apart from lane to lane."""

    def suits(access: Load | Store) -> bool:
        value = access.value if isinstance(access, Store) else access
        is_plain = value.dtype in TURNED_TYPES and not (isinstance(access, Load) and access.operands)
        is_far = vector in access.offset.axes and access.offset.stride(vector) not in (1, 2, -1)
        return is_plain and is_far and access.offset.stride(across) == 1

    return [access for access in accesses if suits(access)][:MAX_SQUARES]


def transpose_axis(kernel: Kernel, vector: Axis | None, lanes: int) -> Axis | None:
    """For a pointwise kernel, the axis along which most of its strided traffic is contiguous."""
    if (
        kernel.inner
        or kernel.symbols
        or not vector
        or vector.extent < lanes // 2
        or any(isinstance(x, Checked) for x in kernel.values)
    ):
        return None
    others = [axis for axis in kernel.outer if axis != vector and axis.extent >= lanes // 2]
    traffic = {axis: sum(x.buffer.nbytes for x in crosswise(kernel.accesses, vector, axis)) for axis in others}
    return max(
        (axis for axis in others if 16 * traffic[axis] > kernel.bytes_moved), key=traffic.__getitem__, default=None
    )


class Transposer:
    """Prints a loop along `across` for up to one vector's worth of positions, from `first` and short of `end`."""

    def __init__(self, printer: CppPrinter, across: Axis, first: str, end: str) -> None:
        self.printer, self.across, self.first, self.end = printer, across, first, end
        self.slot = f"[{across.name} - {first}]"
        self.squares: dict[Store, str] = {}

    @contextlib.contextmanager
    def loop(self, loads: Sequence[Load], stores: Sequence[Store] = ()) -> Iterator[None]:
        """In its body the `loads` are known, and `stores` must go through `self.stores`."""
        printer, name = self.printer, self.across.name
        loaded = {load: self.square(load) for load in loads}
        self.squares = {store: self.square(store.value) for store in stores}
        for load, square in loaded.items():
            with self.turned() as slot:
                printer.line(f"{square}{slot} = {printer.spell(load)};")
            printer.line(f"transpose({square});")
        end = f"minimum({self.first} + {printer.lanes}, long({self.end}))"
        with printer.block(f"for (long {name} = {self.first}; {name} < {end}; ++{name}) {{", "}"):
            printer.known.update({load: square + self.slot for load, square in loaded.items()})
            yield
        for store, square in self.squares.items():
            printer.line(f"transpose({square});")
            with self.turned() as slot:
                printer.store_vector(store, square + slot)

    def square(self, value: Value) -> str:
        name, kind = self.printer.names.fresh("square"), "floats" if value.dtype == torch.float32 else "ints"
        self.printer.line(f"{kind} {name}[{self.printer.lanes}]{' = {}' * bool(self.printer.tail)};")
        return name

    @contextlib.contextmanager
    def turned(self) -> Iterator[str]:
        """A loop over the lanes, in which vectors run across."""
        printer, vector, tail = self.printer, self.printer.vector, self.printer.tail
        assert vector
        corner, live, lane = (printer.names.fresh(each) for each in ("corner", "live", "turn"))
        printer.line(f"const long {corner} = {vector.name};")
        printer.line(f"const Live {live} = first_lanes({self.end} - {self.first});")
        printer.line("#pragma GCC unroll 16")
        with printer.block(f"for (long {lane} = 0; {lane} < {printer.lanes}; ++{lane}) {{", "}"):
            if tail:
                printer.line(f"if ({corner} + {lane} >= {vector.extent}) continue;")
            printer.line(f"const long {vector.name} = {corner} + {lane}, {self.across.name} = {self.first};")
            printer.vector, printer.tail = self.across, live
            yield f"[{lane}]"
            printer.vector, printer.tail = vector, tail

    def stores(self, stores: Sequence[Store]) -> None:
        for store in filter(self.squares.__contains__, stores):
            self.printer.line(f"{self.squares[store]}{self.slot} = {self.printer.spread(store.value)};")
        self.printer.stores([store for store in stores if store not in self.squares])


class TransposePrinter(CppPrinter):
    """A pointwise kernel that changes the layout."""

    def function(self, name: str) -> Function:
        kernel, vector = self.kernel, self.vector
        across = transpose_axis(kernel, vector, self.lanes)
        assert vector and across
        first, roots = self.names.fresh("first"), [store.value for store in kernel.stores]
        loads, stores = crosswise(kernel.loads, vector, across), crosswise(kernel.stores, vector, across)
        # The innermost loop runs along whatever is read, so that the processor sees few streams to fetch.
        last = across if loads else vector
        loops = sorted(kernel.outer, key=lambda axis: axis == last)
        if not self.schedule.serial:
            self.line(f"#pragma omp parallel for schedule(static) collapse({len(loops)})")
        with contextlib.ExitStack() as nest:
            for axis in loops:
                variable, step = first if axis == across else axis.name, self.lanes if axis in (vector, across) else 1
                head = f"for (long {variable} = 0; {variable} < {axis.extent}; {variable} += {step}) {{"
                nest.enter_context(self.block(head, "}"))
            if vector.extent % self.lanes:
                self.tail = self.names.fresh("live")
                self.line(f"const Live {self.tail} = first_lanes({vector.extent} - {vector.name});")
            self.hoist(roots, [axis for axis in loops if axis != across])
            with (transposer := Transposer(self, across, first, str(across.extent))).loop(loads, stores):
                transposer.stores(kernel.stores)
        self.line("return 0;")
        return self.wrapped(name)
