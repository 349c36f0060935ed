"""Neighbouring elements, moved by one instruction, and the small integers that are packed in them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from kernelwright.compiler.codegen.base import Function
from kernelwright.compiler.codegen.cpp.expressions import STORED
from kernelwright.compiler.codegen.cuda.bit_fields import Bits, bits_of
from kernelwright.compiler.codegen.cuda.scalars import Scalars
from kernelwright.compiler.codegen.printer import atomic, linear_text
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.index import Axis, Expr, Within, reach
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.values import Buffer, Convert, Inside, Load, Op, Rewriter, Value, walk

Access = TypeVar("Access", Load, Store)
MANTISSA = 23


def _divisor(*sizes: int) -> int:
    """The largest number that divides them all, whatever their symbols are."""
    return math.gcd(*(factor for size in sizes for _, factor in getattr(size, "terms", [((), size)])))


def _coarse(conditions: Iterable[Within]) -> tuple[Within, ...]:
    """In the largest unit, so that neighbours have the same ones."""
    units = ((each, _divisor(each.size, *(factor for _, factor in each.index.terms))) for each in conditions)
    return tuple(Within(each.index // unit, each.size // unit) for each, unit in units)


def placed(value: Value, axes: dict[Axis, Expr]) -> Value:
    return placement(axes)(value)


def placement(axes: dict[Axis, Expr], within: Within | None = None) -> Rewriter:
    """Gives values at some position, with products fused into sums. What moves with it is read only `within`."""

    def simplified(old: Value, new: Value) -> Value:
        match new:
            case Load():
                more = [within] if within and not within.index.axes.isdisjoint(new.axes) else []
                return values.load(new.buffer, new.offset, _coarse([*new.conditions, *more]), new.fill)
            case Inside():
                return values.inside(_coarse(new.conditions))
            case Op(op="add", dtype=torch.float32, inputs=(Op(op="mul") as product, other)):
                return values.apply("fma", *product.inputs, other)
        return new

    return Rewriter(axes, simplified)


def _fixed(access: Load | Store) -> int:
    """The part of its offset that is a plain number."""
    return dict(getattr(constant := access.offset.constant, "terms", [((), constant)])).get((), 0)


def _runs(accesses: Iterable[Access]) -> Iterable[tuple[Expr, int, dict[int, Access]]]:
    """Aligned runs of up to 16 bytes: each one's offset, its length, and the accesses by their place in it."""
    groups: dict[object, list[Access]] = defaultdict(list)
    for each in accesses:
        groups[each.buffer, each.offset - _fixed(each), _coarse(each.conditions)].append(each)
    for group in groups.values():
        size, base = group[0].buffer.dtype.itemsize, group[0].offset - _fixed(group[0])
        unit = _divisor(16 // size, base.constant, *(factor for _, factor in base.terms))
        lengths = [width // size for width in (4, 8, 16) if size <= 4 and size < width <= unit * size]
        counts = {length: len({_fixed(each) // length for each in group}) for length in lengths}
        if counts and min(counts.values()) < len(group):
            length, runs = min(counts, key=counts.__getitem__), defaultdict[int, dict[int, Access]](dict)
            for each in group:
                runs[_fixed(each) // length][_fixed(each) % length] = each
            yield from ((base + at * length, length, run) for at, run in runs.items())


def _as_words(texts: list[str], stored: torch.dtype) -> list[str]:
    if not stored.is_floating_point:
        shifted = [f"({atomic(each)} & 255u) << {at % 4 * 8}" for at, each in enumerate(texts)]
        return [" | ".join(shifted[at : at + 4]) for at in range(0, len(texts), 4)]
    if stored.itemsize == 4:
        return [f"unsigned(__float_as_int({each}))" for each in texts]
    return [f"two_{str(stored)[6:]}({a}, {b})" for a, b in zip(texts[::2], texts[1::2], strict=True)]


class VectorLoads(Scalars):
    def __init__(self, kernel: Kernel, reserved: Iterable[str]) -> None:
        super().__init__(kernel, reserved)
        self.words: dict[Value, tuple[str, int]] = {}
        """Where each fetched element lies: a word, and its first bit."""
        self.wide: set[Buffer] = set()

    def index(self, index: Expr) -> str:
        """In 32 bits where that is enough, even with a looked-up position."""
        if reach(index) >= 2**31:
            return super().index(index)
        return linear_text(index, lambda atom: re.sub(r"^long\(", "int(", self.atom(atom)))

    def standing_for(self, text: str) -> Value:
        """A value that prints as `text`, a float that the kernel holds already."""
        self.known[value := values.load(Buffer("sum", (), (), torch.float32), Expr())] = text
        return value

    def fetches(self, roots: Iterable[Value], streams: bool = False) -> list[tuple[str, str, str]]:
        """The type, name and text of each variable that must be defined to hold their loads."""
        loads = [each for each in walk(roots, self.known.__contains__) if isinstance(each, Load) and not each.operands]
        loads = [each for each in loads if not each.fill.number and each not in self.words and each not in self.known]
        found = [self.whole_run(*each, streams) for each in _runs(loads)]
        for load in (each for each in loads if each not in self.words and each.buffer.dtype.itemsize <= 4):
            text = f"{self.parameters[load.buffer]}[{self.index(load.offset)}]"
            text = f"__float_as_int({text})" if load.buffer.dtype == torch.float32 else text
            found.append(self.holder(load, "unsigned", f"unsigned({text})"))
            self.words[load] = found[-1][1], 0
        return found

    def holder(self, first: Load, kind: str, text: str) -> tuple[str, str, str]:
        text = f"{atomic(self.all_hold(first.conditions))} ? {text} : {kind}{{}}" if first.conditions else text
        return kind, self.names.fresh(first.buffer.name), text

    def whole_run(self, offset: Expr, length: int, run: dict[int, Load], streams: bool = False) -> tuple[str, str, str]:
        first, size = next(iter(run.values())), next(iter(run.values())).buffer.dtype.itemsize
        kind = f"Words<{length * size // 4}>"
        place = f"(const {kind}*)({self.parameters[first.buffer]} + ({self.index(offset)}))"
        _, name, text = self.holder(first, kind, f"streamed({place})" if streams else f"*{place}")
        self.wide.add(first.buffer)
        self.words |= {load: (f"{name}.at[{at * size // 4}]", at * size % 4 * 8) for at, load in run.items()}
        return kind, name, text

    def fetch_gathered(self, roots: Iterable[Value]) -> None:
        """Issues their wide loads, whose addresses may come from other loads."""
        loads = (each for each in walk(roots, self.known.__contains__) if isinstance(each, Load))
        for run in _runs(each for each in loads if each not in self.known and not each.fill.number):
            self.line("const {} {} = {};".format(*self.whole_run(*run)))

    def fetch(self, roots: Iterable[Value]) -> None:
        """Issues all of their loads now."""
        for kind, name, text in self.fetches(roots):
            self.line(f"const {kind} {name} = {text};")

    def text(self, root: Value, named: bool = False) -> str:
        """A packed integer becomes a float with no conversion, and without the steps that unpack it."""
        for value in walk([root], lambda each: each in self.known or bool(self.as_bits(each))):
            if value not in self.known:
                bits = self.as_bits(value)
                self.known[value] = self.as_float(bits) if bits else self.spell(value)
                if value.operands or (isinstance(value, Load) and value not in self.words):
                    self.bind(value)
        return self.bind(root) if named else self.known[root]

    def as_bits(self, value: Value) -> Bits | None:
        is_float = value.dtype == torch.float32 and isinstance(value, Convert | Op)
        return bits_of(value) if is_float else None

    def as_float(self, bits: Bits) -> str:
        """The fields go into the mantissa of a power of two, as near as can be to where the first lies already."""
        text, lowest = "", 0
        for field in bits.fields:
            word, first = self.words.get(field.source) or (f"unsigned({self.text(field.source)})", 0)
            first += field.first
            if not text:
                lowest = max(first % 16 - field.to, 0) if first % 16 + bits.width <= MANTISSA else 0
                text = hex((127 + MANTISSA - lowest) << MANTISSA)
            move = lowest + field.to - first
            moved = f"{word} {'<<' if move > 0 else '>>'} {abs(move)}" if move else word
            text = f"with_bits({text}, {moved}, {hex((1 << field.width) - 1 << lowest + field.to)})"
        return f"__int_as_float({text}) - {float(2 ** (MANTISSA - lowest) - bits.bias)}f"

    def load(self, load: Load) -> str:
        if load not in self.words:
            return super().load(load)
        (word, bit), stored = self.words[load], load.buffer.dtype
        if stored.is_floating_point and stored != torch.float16:
            upper = "" if stored == torch.float32 else " & 0xffff0000" if bit else " << 16"
            return f"__int_as_float({word}{upper})"
        return self.widened(f"({STORED[stored]})({word} >> {bit})", stored, False)

    def stores(self, stores: Sequence[Store]) -> None:
        left = dict.fromkeys(replace(each, conditions=_coarse(each.conditions)) for each in stores)
        for store in left:
            self.text(store.value)
        packable = [x for x in left if x.buffer.dtype.is_floating_point or x.buffer.dtype in (torch.int8, torch.uint8)]
        for offset, length, run in _runs([] if self.kernel.overwrites else packable):
            if len(run) == length:
                words = _as_words([self.text(run[at].value) for at in range(length)], run[0].buffer.dtype)
                guard = f"if {atomic(self.all_hold(run[0].conditions))} " if run[0].conditions else ""
                target = f"*(Words<{len(words)}>*)({self.parameters[run[0].buffer]} + ({self.index(offset)}))"
                self.line(f"{guard}{target} = {{{{{', '.join(words)}}}}};")
                left = {each: None for each in left if each not in run.values()}
        super().stores(list(left))

    def finished(self, name: str, buffers: Sequence[Buffer], launch: tuple[int, int, int], parameters: str) -> Function:
        """Of the lines so far."""
        head = f'extern "C" __global__ void __launch_bounds__({launch[1]}) {name}({parameters}) {{'
        source, self.lines, self.words = "\n".join([head, *self.lines, "}"]), [], {}
        aligned = tuple(at for at, each in enumerate(buffers) if each in self.wide)
        return Function(name, source, tuple(buffers), launch=launch, aligned=aligned)
