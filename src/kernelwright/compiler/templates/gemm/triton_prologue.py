"""Prints a GEMM whose A operand is computed in registers, one tile at a time."""

from collections.abc import Sequence

from kernelwright.compiler.codegen.triton.printer import type_name
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.tiling import Role
from kernelwright.compiler.ir.values import Index, Load, Value
from kernelwright.compiler.templates.gemm.triton_kernel import GemmPrinter


class ProloguePrinter(GemmPrinter):
    def spell(self, value: Value) -> str:
        if isinstance(value, Index):  # a repair's loop variable may be a plain number
            return f"tl.cast({self.index(value.index)}, {type_name(value.dtype)})"
        return super().spell(value)

    def load_parts(self, name: str, role: Role, spanned: Sequence[Axis], shape: list[int]) -> None:
        if role != "a":
            return super().load_parts(name, role, spanned, shape)
        with self.scope():
            text, mask = self.text(self.dot["computed"][0]), self.mask(spanned)
        text = f"tl.broadcast_to({f'tl.where({mask}, {text}, 0)' if mask else text}, {shape})"
        if self.tiling.format == "plain":
            text += f".to({type_name(next(each.buffer.dtype for each in self.dot['b'] if isinstance(each, Load)))})"
        return self.line(f"{name} = {text}")
