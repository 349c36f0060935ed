"""Two packed integers at once, unpacked and scaled in 16-bit arithmetic. It rounds once, as float32 then would."""

from dataclasses import dataclass

import torch

from kernelwright.compiler.codegen.cuda.bit_fields import Bits, bits_of
from kernelwright.compiler.codegen.cuda.vector_loads import VectorLoads
from kernelwright.compiler.ir.dtypes import short_name
from kernelwright.compiler.ir.values import Load, Op, Value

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


class Half2(VectorLoads):
    def pair(self, low: Value, high: Value, dtype: torch.dtype) -> str:
        """Both in one word."""
        first, second = as_scaled(low, dtype), as_scaled(high, dtype)
        if first and second and (codes := self.codes(first.bits, second.bits, dtype)):
            factors = [self.pair(*each, dtype) for each in zip(first.factors, second.factors, strict=False)]
            if len(first.factors) == len(second.factors):
                return f"scale_{short_name(dtype)}({', '.join([codes, *factors])})"
        if not all(
            isinstance(each, Load) and each.buffer.dtype == dtype and each in self.words for each in (low, high)
        ):
            return f"two_{short_name(dtype)}({self.text(low)}, {self.text(high)})"
        return _joined(*self.words[low], *self.words[high])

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
