"""Prints a scatter as a pointwise kernel whose store is atomic."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch

from kernelwright.compiler.codegen.base import Rendered, generates
from kernelwright.compiler.codegen.printer import atomic
from kernelwright.compiler.codegen.triton.generator import TritonGenerator
from kernelwright.compiler.codegen.triton.printer import TritonPrinter, type_name
from kernelwright.compiler.codegen.triton.schedule import Schedule
from kernelwright.compiler.ir.axes import reshaped
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.kernel import Kernel, ScatterStore, Store
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.ir.tiling import Scattering
from kernelwright.compiler.templates.scatter.cpp_kernel import in_order

SHORT = 8
ATOMICS = {"add": "atomic_add", "maximum": "atomic_max", "minimum": "atomic_min"}


@functools.lru_cache(maxsize=64)
def _pointwise(kernel: Kernel) -> Kernel:
    kernel = replace(kernel, outer=tuple(in_order(kernel)), inner=())
    return reshaped(kernel, kernel.outer, [Axis("i", kernel.rows)]) if kernel.outer else kernel


class ScatterPrinter(TritonPrinter):
    def named(self, noun: str, text: str) -> str:
        self.line(f"{(name := self.names.fresh(noun))} = {text}")
        return name

    def store(self, store: Store) -> None:
        assert isinstance(store, ScatterStore)
        self.buffers.remove(store.over)
        text, axes = self.text(store.value, named=True), frozenset(self.kernel.outer)
        mask = self.named("is_written", " & ".join(map(atomic, filter(None, [self.mask(axes), self.text(store.when)]))))
        place = self.named("place", self.address(store, axes))
        if not store.combine:
            self.line(f"tl.store({place}, {text}, mask={mask})")
            return
        if store.combine != "add" and store.value.dtype.is_floating_point:
            self.line("# These atomics compare bits, so a NaN must have the sign that wins.")
            dtype, is_max = store.value.dtype, store.combine == "maximum"
            whole = torch.int32 if dtype == torch.float32 else torch.int64
            old = self.named("old", f"tl.load({place}, mask={mask}, other=0)")
            is_nan = self.named("is_nan", f"({text} != {text}) | ({old} != {old})")
            self.line(f"{mask} = {mask} & ({is_nan} | ({text} {'>' if is_max else '<'} {old}))")
            nan = f"tl.full([], {torch.iinfo(whole).max if is_max else -1}, {type_name(whole)})"
            bits = self.named("bits", f"tl.where({is_nan}, {nan}, {text}.to({type_name(whole)}, bitcast=True))")
            text = f"{bits}.to({type_name(dtype)}, bitcast=True)"
        self.line(f'tl.{ATOMICS[store.combine]}({place}, {text}, mask={mask}, sem="relaxed")')


@generates(Scattering, "triton")
class TritonScatters(TritonGenerator):
    printer = ScatterPrinter

    def is_valid(self, kernel: Kernel, schedule: Schedule) -> bool:
        return schedule.unroll == 1 and super().is_valid(_pointwise(kernel) if kernel.inner else kernel, schedule)

    def seeds(self, kernel: Kernel) -> list[Schedule]:
        """The values along a short last dimension go to neighbouring threads, since their addresses may be close."""
        is_short = any(size_hint(each.extent) <= SHORT for each in in_order(kernel)[-1:])
        return sorted(super().seeds(_pointwise(kernel)), key=lambda each: is_short and each.width > 0)

    def neighbours(self, kernel: Kernel, now: Schedule) -> Iterator[Schedule]:
        return super().neighbours(_pointwise(kernel), now)

    def printed(self, kernel: Kernel, schedule: Schedule, checks: bool) -> TritonPrinter:
        return super().printed(_pointwise(kernel), schedule, checks)

    def render(self, kernel: Kernel, schedule: Schedule, name: str, checks: bool) -> Rendered:
        return super().render(_pointwise(kernel), schedule, name, checks)
