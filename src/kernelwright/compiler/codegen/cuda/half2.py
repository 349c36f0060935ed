"""Two packed integers at once, unpacked and scaled in 16-bit arithmetic. It rounds once, as float32 then would."""

from dataclasses import dataclass

import torch

from kernelwright.compiler.codegen.cuda.bit_fields import Bits, Field, bits_of
from kernelwright.compiler.codegen.cuda.vector_loads import VectorLoads, placed
from kernelwright.compiler.ir.dtypes import short_name
from kernelwright.compiler.ir.index import Axis, Expr, expr
from kernelwright.compiler.ir.values import Load, Op, Value, stored_byte

FORMATS = {torch.bfloat16: (7, 127), torch.float16: (10, 15)}
"""The bits of the mantissa, and the exponent's bias."""


@dataclass(frozen=True)
class Scaled:
    """`bits * factors[0]`, plus `factors[1]` if there is one."""

    bits: Bits
    factors: tuple[Value, ...]


def as_scaled(value: Value, dtype: torch.dtype) -> Scaled | None:
    if isinstance(value, Op) and value.op in ("mul", "fma"):
        first, second, *offset = value.inputs
        for code, scale in ((first, second), (second, first)):
            bits, factors = bits_of(code), (scale, *offset)
            is_narrow = all(isinstance(each, Load) and each.buffer.dtype == dtype for each in factors)
            if bits and is_narrow and bits.width <= FORMATS[dtype][0] and bits.bias <= 0:
                return Scaled(bits, factors)
    return None


def _bit_of(field: Field, later: int = 0) -> object:
    """Where it starts in its tensor."""
    if not isinstance(load := field.source, Load):
        return field, later
    return load.buffer, load.offset * (8 * load.buffer.dtype.itemsize) + field.first + later


def gap_of_pairs(operand: Value, depth: Axis, dtype: torch.dtype, terms: int) -> int:
    """How many terms apart the codes are that lie in the two halves of a word."""
    first = as_scaled(placed(operand, {depth: expr(0)}), dtype)
    for gap in (each for each in (2, 4, 8, 16) if first and 2 * each <= terms):
        second = as_scaled(placed(operand, {depth: expr(gap)}), dtype)
        if first and second and _bit_of(second.bits.fields[0]) == _bit_of(first.bits.fields[0], 16):
            return gap
    return 1


def term_at(place: Expr, gap: int) -> Expr:
    """Which of a run's terms the tensor cores get at this place."""
    return place // (2 * gap) * (2 * gap) + place // 2 % gap + place % 2 * gap


class Half2(VectorLoads):
    def pair(self, low: Value, high: Value, dtype: torch.dtype) -> str:
        """Both in one word."""
        first, second = as_scaled(low, dtype), as_scaled(high, dtype)
        if first and second and (codes := self.codes(first.bits, second.bits, dtype)):
            factors = [self.pair(*each, dtype) for each in zip(first.factors, second.factors, strict=False)]
            if len(first.factors) == len(second.factors):
                return f"scale_{short_name(dtype)}({', '.join([codes, *factors])})"
        if text := self.bytes_as_pair(low, high, dtype):
            return text
        if not all(
            isinstance(each, Load) and each.buffer.dtype == dtype and each in self.words for each in (low, high)
        ):
            return f"two_{short_name(dtype)}({self.text(low)}, {self.text(high)})"
        return _joined(*self.words[low], *self.words[high])

    def bytes_as_pair(self, low: Value, high: Value, dtype: torch.dtype) -> str:
        """For fp8 or int8 numbers that have been fetched; else nothing."""
        (first, kind), (second, other) = map(stored_byte, (low, high))
        if not (first in self.words and second in self.words and kind and kind == other):
            return ""
        (word, bit), (next_word, next_bit) = self.words[first], self.words[second]
        if kind == torch.int8:
            return f"two_{short_name(dtype)}(from_int8({word}, {bit // 8}), from_int8({next_word}, {next_bit // 8}))"
        is_whole = (word, bit + 8) == (next_word, next_bit)
        both = (
            _moved(word, -bit)
            if is_whole
            else f"__byte_perm({word}, {next_word}, {hex(bit // 8 + (next_bit // 8 + 4 << 4))})"
        )
        return f"widen_e4m3({both})" if dtype == torch.float16 else f"to_two_bfloat16(widen_e4m3({both}))"

    def codes(self, low: Bits, high: Bits, dtype: torch.dtype) -> str | None:
        shapes = [(bits.bias, [(each.width, each.to) for each in bits.fields]) for bits in (low, high)]
        if shapes[0] != shapes[1] or any(each.source not in self.words for each in low.fields + high.fields):
            return None
        (mantissa, bias), text, lowest = FORMATS[dtype], "", 0
        for ours, theirs in zip(low.fields, high.fields, strict=True):
            (word, first), (other, second) = (self.words[each.source] for each in (ours, theirs))
            first, second = first + ours.first, second + theirs.first
            within = first % 16 if first % 16 + ours.width <= 16 else 0
            if not text:  # it stays near where it lies, so that neighbours share their shifts
                lowest = max(within - ours.to, 0) % min(mantissa - low.width + 1, 4)
                text = hex((bias + mantissa - lowest << mantissa) * 0x10001)
            both = _moved(_joined(word, first - within, other, second - within), lowest + ours.to - within)
            text = f"with_bits({text}, {both}, {hex(((1 << ours.width) - 1 << lowest + ours.to) * 0x10001)})"
        constant = torch.tensor(low.bias - 2 ** (mantissa - lowest), dtype=dtype, device="cpu")
        if constant.item() != low.bias - 2 ** (mantissa - lowest):
            return None
        return f"sum_{short_name(dtype)}({text}, {hex((int(constant.view(torch.int16)) & 0xFFFF) * 0x10001)})"


def _moved(word: str, by: int) -> str:
    return f"({word} {'<<' if by > 0 else '>>'} {abs(by)})" if by else word


def _joined(low: str, first: int, high: str, second: int) -> str:
    """Sixteen bits of each word, from these places on."""
    if (low, first, second) == (high, 0, 16):
        return low
    places = [
        (word, at // 8) if at in (0, 8, 16) else (_moved(word, -at), 0) for word, at in ((low, first), (high, second))
    ]
    (low, first), (high, second) = places
    return f"__byte_perm({low}, {high}, {hex(first * 0x11 + 0x10 + (second * 0x11 + 0x54 << 8))})"
