"""Values as C++ expressions. A value that varies along the lanes' axis is a vector, and any other is a scalar."""

import math
from collections.abc import Iterable

import torch

from kernelwright.compiler.codegen.printer import Printer, atomic, infix, linear_text, spell
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.dtypes import HALVES, NARROW_INTEGERS, short_name
from kernelwright.compiler.ir.index import Atom, Axis, Capped, Digit, Expr, Within, atom_axes, reach
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.ops import BIT_CASTS, OPS
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.ir.values import Argument, Checked, Convert, Index, Inside, Literal, Load, Op, Value

SCALARS = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int32: "int",
    torch.int64: "long",
    torch.bool: "bool",
}
STORED = SCALARS | {
    torch.bool: "unsigned char",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.float16: "unsigned short",
    torch.bfloat16: "unsigned short",
}
ALWAYS_DEFINED = ["abs", "fma", "maximum", "minimum", "where", "from_e4m3", "to_e4m3"]
ALWAYS_DEFINED += [name for name, _ in BIT_CASTS.values()]


def typed(size: int, lanes: str) -> str:
    """A size that can meet a vector of that element type."""
    return f"{lanes}({size})" if lanes and varies(size) else str(size)


def vector_type(dtype: torch.dtype) -> str:
    return "ints" if dtype == torch.bool else f"{SCALARS[dtype]}s"


def number(value: Literal) -> str:
    if value.dtype == torch.bool:
        return str(value.number).lower()
    if not value.dtype.is_floating_point:
        suffix = "L" * (value.dtype == torch.int64)
        is_least = value.number == torch.iinfo(value.dtype).min
        return f"({value.number + 1}{suffix} - 1)" if is_least else f"{value.number}{suffix}"
    if not math.isfinite(value.number):
        text = "NAN" if math.isnan(value.number) else "-" * (value.number < 0) + "INFINITY"
        return text if value.dtype == torch.float32 else f"double({text})"
    if value.dtype == torch.float64:
        return repr(value.number)
    return f"{values.shortest(value)!r}f"


class Expressions(Printer):
    def __init__(self, kernel: Kernel, vector: Axis | None, reserved: Iterable[str]) -> None:
        super().__init__([kernel], reserved)
        self.vector = vector
        self.tail = ""
        """The variable that says which lanes are inside the axis, while that may be fewer than all."""
        self.calls: set[tuple[str, str]] = set()
        """The maths functions in use, each with its argument type."""

    def is_vector(self, thing: Value | Expr) -> bool:
        return self.vector in thing.axes

    def type_of(self, value: Value) -> str:
        return vector_type(value.dtype) if self.is_vector(value) else SCALARS[value.dtype]

    def declare(self, name: str, value: Value, text: str) -> None:
        self.line(f"const {self.type_of(value)} {name} = {text};")

    def spread(self, value: Value) -> str:
        """The value as a vector."""
        text = self.text(value)
        if self.is_vector(value):
            return text
        return f"splat(-int({text}))" if value.dtype == torch.bool else f"splat<{SCALARS[value.dtype]}>({text})"

    # Indices

    def index(self, index: Expr) -> str:
        """As a scalar; along the lanes' axis, for the first lane."""
        return linear_text(index, self.atom, self.stride)

    def atom(self, atom: Atom, lanes: str = "") -> str:
        """With `lanes`, a vector of that element type."""
        if isinstance(atom, Axis):
            return f"(splat<{lanes}>({atom.name}) + cast<{lanes}>(lane))" if lanes else atom.name
        if isinstance(atom, Capped):
            cap = f"splat<{lanes}>({atom.cap})" if lanes else f"{atom.cap}L"
            return f"minimum({self.indices(atom.inner, lanes) if lanes else f'long({self.index(atom.inner)})'}, {cap})"
        if isinstance(atom, Digit):
            text = self.indices(atom.inner, lanes) if lanes else self.index(atom.inner)
            text = text if atom.divisor == 1 else infix(text, "/", typed(atom.divisor, lanes))
            return infix(text, "%", typed(atom.modulus, lanes)) if atom.modulus else text
        assert isinstance(atom.value, Value)
        return f"cast<{lanes}>({self.text(atom.value)})" if lanes else f"long({self.text(atom.value)})"

    def indices(self, index: Expr, lanes: str) -> str:
        varying = Expr(tuple(term for term in index.terms if self.vector in atom_axes(term[0])))
        text, uniform = (
            linear_text(varying, lambda atom: self.atom(atom, lanes), lambda size: typed(size, lanes)),
            index - varying,
        )
        return infix(text, "+", f"{lanes}({self.index(uniform)})") if uniform != Expr() else text

    @staticmethod
    def lane_type(index: Expr) -> str:
        parts = [index, *(atom.inner for atom in index.atoms() if isinstance(atom, Digit | Capped))]
        return "int" if max(map(reach, parts)) < 2**30 else "long"

    def holds(self, condition: Within) -> str:
        index, lanes = condition.index, self.lane_type(condition.index)
        text = self.indices(index, lanes) if self.is_vector(index) else self.index(index)
        tests = [f"{text} >= 0"] * condition.may_be_under + [
            f"{text} < {typed(condition.size, lanes)}"
        ] * condition.may_be_over
        joined = " & ".join(map(atomic, tests)) if len(tests) > 1 else tests[0]
        return f"cast<int>({joined})" if self.is_vector(index) and lanes == "long" else joined

    def all_hold(self, conditions: Iterable[Within]) -> str:
        conditions = list(conditions)
        mixed = any(self.is_vector(each.index) for each in conditions)
        tests = [
            f"-int({self.holds(c)})" if mixed and not self.is_vector(c.index) else self.holds(c) for c in conditions
        ]
        return " & ".join(map(atomic, tests)) if len(tests) > 1 else tests[0]

    def live(self, conditions: Iterable[Within]) -> str:
        """The lanes in which the conditions hold; empty if that is all of them."""
        assert self.vector
        parts = [self.tail] * bool(self.tail)
        for condition in conditions:
            index, step = condition.index, condition.index.stride(self.vector)
            if step and not varies(step):
                parts += [f"~lanes_below<{step}>({self.index(index)}, 0)"] * condition.may_be_under
                below = f"lanes_below<{step}>({self.index(index)}, {condition.size})"
                parts += [below if condition.may_be_over else "every_lane"]
            else:
                parts.append(f"live_if({self.holds(condition)})")
        return " & ".join(dict.fromkeys(parts))

    # Memory

    def load(self, load: Load) -> str:
        pointer, stored = self.parameters[load.buffer], load.buffer.dtype
        if not self.is_vector(load):
            text = self.widened(f"{pointer}[{self.index(load.offset)}]", stored, False)
            return (
                f"{atomic(self.all_hold(load.conditions))} ? {text} : {number(load.fill)}" if load.conditions else text
            )
        live = self.live(load.conditions)
        if load.conditions and load.fill.number != 0:
            self.line(f"const Live {(name := self.names.fresh('live'))} = {live};")
            live = name
        text = self.widened(self.access("load", "gather", load, [live] * bool(live)), stored, True)
        filled = load.conditions and load.fill.number != 0
        return f"where(is_live({live}), {text}, {self.spread(load.fill)})" if filled else text

    def access(self, regular: str, irregular: str, access: Load | Store, rest: list[str]) -> str:
        assert self.vector
        pointer, offset = self.parameters[access.buffer], access.offset
        if (step := offset.stride(self.vector)) is None or varies(step):
            return f"{irregular}({', '.join([pointer, self.indices(offset, self.lane_type(offset)), *rest])})"
        name = regular if step == 1 else f"{regular}<{step}>"
        return f"{name}({', '.join([infix(pointer, '+', self.index(offset)), *rest])})"

    @staticmethod
    def widened(text: str, stored: torch.dtype, is_vector: bool) -> str:
        if stored in HALVES:
            return f"from_{short_name(stored)}({text})"
        if stored == torch.bool:
            return f"cast<int>({text}) != 0" if is_vector else f"{text} != 0"
        return text if stored in SCALARS else f"cast<int>({text})" if is_vector else f"int({text})"

    @staticmethod
    def narrowed(text: str, stored: torch.dtype, is_vector: bool) -> str:
        if stored in HALVES:
            return f"to_{short_name(stored)}({text})"
        if stored in SCALARS and stored != torch.bool:
            return text
        text = f"-{atomic(text)}" if stored == torch.bool and is_vector else text
        return f"cast<{STORED[stored]}>({text})" if is_vector else f"({STORED[stored]}){atomic(text)}"

    # Values

    def spell(self, value: Value) -> str:
        match value:
            case Literal():
                return number(value)
            case Argument():
                return f"{SCALARS[value.dtype]}({self.parameters[value.buffer]})"
            case Index() if self.is_vector(value):
                return f"cast<{SCALARS[value.dtype]}>({self.indices(value.index, self.lane_type(value.index))})"
            case Index():
                return f"{SCALARS[value.dtype]}({self.index(value.index)})"
            case Inside():
                return self.all_hold(value.conditions)
            case Load():
                return self.load(value)
            case Op():
                return self.op(value)
            case Convert():
                return self.convert(value)
            case Checked():
                tail = f", {self.tail}" * bool(self.tail and self.is_vector(value))
                return f"checked({self.text(value.inputs[0])}, {value.extent}, failed{tail})"
        raise AssertionError(f"{type(value).__name__} is used before its sweep")

    def convert(self, value: Convert) -> str:
        source, is_vector = value.inputs[0], self.is_vector(value)
        text = f"-{atomic(self.text(source))}" if source.dtype == torch.bool and is_vector else self.text(source)
        if source.dtype != value.dtype:
            text = f"cast<{SCALARS[value.dtype]}>({text})" if is_vector else f"{SCALARS[value.dtype]}({text})"
        if value.storage in NARROW_INTEGERS and is_vector:  # without leaving 32-bit lanes
            spare = 32 - 8 * value.storage.itemsize
            return f"{atomic(text)} << {spare} >> {spare}" if value.storage.is_signed else infix(text, "&", "255")
        return self.widened(self.narrowed(text, value.storage, is_vector), value.storage, is_vector)

    def op(self, value: Op) -> str:
        op, dtype, is_vector = OPS[value.op], value.inputs[-1].dtype, self.is_vector(value)
        is_call = "(" in op.cpp
        if is_call and value.op not in ALWAYS_DEFINED:
            self.calls.add((value.op, self.type_of(value)))
        as_vectors = is_vector and (is_call or dtype == torch.bool)
        operands = [self.spread(each) if as_vectors else self.text(each) for each in value.inputs]
        if is_call and dtype == torch.bool and not is_vector:  # `&` makes an int of two
            operands = [f"bool({each})" for each in operands]
        if value.op == "where":
            operands[0] = self.text(value.inputs[0])
        text = spell(op.cpp, operands)
        return f"cast<int>({text})" if op.boolean and is_vector and dtype.itemsize == 8 else text
