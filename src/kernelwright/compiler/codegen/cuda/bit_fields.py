"""Recognises small integers that are put together from the bits of others."""

import functools
from dataclasses import dataclass, replace

import torch

from kernelwright.compiler.ir.values import Convert, Literal, Op, Value

WIDEST = 8
"""Every float type holds an integer of this many bits exactly."""


@dataclass(frozen=True)
class Field:
    """`width` bits of `source`, moved from bit `first` to bit `to`."""

    source: Value
    first: int
    width: int
    to: int


@dataclass(frozen=True)
class Bits:
    """Disjoint fields, plus a constant."""

    fields: tuple[Field, ...]
    bias: int = 0

    @property
    def width(self) -> int:
        return max(each.to + each.width for each in self.fields)


def _window(fields: tuple[Field, ...], low: int, high: int, move: int = 0) -> tuple[Field, ...]:
    """Bits `low` to `high`, then moved up."""
    spans = ((each, max(each.to, low), min(each.to + each.width, high)) for each in fields)
    return tuple(Field(each.source, each.first + a - each.to, b - a, a + move) for each, a, b in spans if a < b)


def _used(fields: tuple[Field, ...]) -> int:
    return sum((1 << each.width) - 1 << each.to for each in fields)


def _fields_of(value: Value, wanted: int = 32) -> tuple[Field, ...]:
    """The lowest `wanted` bits of an int32."""
    match value:
        case Op(op="and", inputs=(x, Literal(number=int(mask)))) if mask > 0 and not mask & (mask + 1):
            return _fields_of(x, min(wanted, mask.bit_length()))
        case Op(op="shift_left", inputs=(x, Literal(number=int(by)))) if 0 <= by < wanted:
            return _window(_fields_of(x, wanted - by), 0, 32, by)
        case Op(op="shift_right", inputs=(x, Literal(number=int(by)))) if 0 <= by < 32:
            fields = _fields_of(x, min(wanted + by, 32))
            if wanted + by <= 32 or not _used(fields) >> 31:  # no copy of the sign comes down
                return _window(fields, by, 32, -by)
        case Op(op="or", inputs=(x, y)):
            first, second = _fields_of(x, wanted), _fields_of(y, wanted)
            if not _used(first) & _used(second):
                return first + second
        case Op(op="where", inputs=(_, x, y)):
            return (Field(value, 0, max(_used(_fields_of(x, wanted)), _used(_fields_of(y, wanted))).bit_length(), 0),)
        case Convert(storage=torch.uint8, inputs=(x,)) if x.dtype == torch.int32:
            return _fields_of(x, min(wanted, 8))
    is_byte = getattr(getattr(value, "buffer", None), "dtype", None) == torch.uint8
    return (Field(value, 0, min(wanted, 8 if is_byte else 32), 0),)


@functools.lru_cache(maxsize=4096)
def bits_of(value: Value) -> Bits | None:
    """If it is a small whole number, of any type, that has such a form."""
    match value:
        case Op(op="add" | "sub" as op, inputs=(x, Literal(number=number))) if number in range(-128, 129):
            bits = bits_of(x)
            bias = int(number if op == "add" else -number)
            return replace(bits, bias=bias) if bits and not bits.bias and (1 << bits.width) + bias <= 256 else None
        case Convert(inputs=(x,)) if value.dtype.is_floating_point:
            return bits_of(x)
    fields = _fields_of(value) if value.dtype == torch.int32 else ()
    return Bits(fields) if 0 < _used(fields) < 1 << WIDEST else None
