"""What the printers of all languages share: scopes, names, hoisting, and inlining of values that are used once."""

import re
from abc import ABC, abstractmethod
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from kernelwright.compiler.codegen.layout import constant
from kernelwright.compiler.codegen.naming import argument_names
from kernelwright.compiler.ir.index import Atom, Axis, Expr
from kernelwright.compiler.ir.kernel import Kernel, Sweep
from kernelwright.compiler.ir.names import Names
from kernelwright.compiler.ir.ops import OPS
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.ir.values import (
    Argument,
    Buffer,
    Checked,
    Convert,
    Index,
    Inside,
    Literal,
    Load,
    Op,
    ReduceOp,
    ScanOp,
    SizeArgument,
    Value,
    walk,
)

MAX_INLINE_TEXT, LEAST_NAMED = 64, 16
_RANKS = {"*": 3, "/": 3, "//": 3, "%": 3, "+": 2, "-": 2}


def _rank(text: str) -> int:
    """How tightly the outermost operator of an expression binds."""
    while (outside := re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", text)) != text:
        text = outside
    return min((_RANKS.get(symbol, 1) for symbol in text.split(" ")[1::2]), default=4 if text[:1] in "-~!" else 5)


def atomic(text: str) -> str:
    return text if _rank(text) == 5 else f"({text})"


def infix(left: str, symbol: str, right: str) -> str:
    rank = _RANKS.get(symbol, 3.5)  # comparisons and bit operations bind differently in C++ and in Python
    left = left if _rank(left) >= rank else f"({left})"
    return f"{left} {symbol} {right if _rank(right) > rank else f'({right})'}"


def spell(template: str, operands: Sequence[str]) -> str:
    if match := re.fullmatch(r"\{0\} (\S+) \{1\}", template):
        return infix(operands[0], match[1], operands[1])
    return template.format(*(operands if "(" in template else map(atomic, operands)))


def linear_text(index: Expr, atom_text: Callable[[Atom], str], size_text: Callable[[int], str] = str) -> str:
    text = ""
    for atom, factor in index.terms:
        term = atom_text(atom) if abs(factor) == 1 else infix(atom_text(atom), "*", size_text(abs(factor)))
        text = infix(text, "+" if factor > 0 else "-", term) if text else term if factor > 0 else f"-{atomic(term)}"
    if text and varies(index.constant):
        return f"{text} + {index.constant}"
    if text and index.constant:
        return f"{text} {'+' if index.constant > 0 else '-'} {abs(index.constant)}"
    return text or str(index.constant)


def has_sharp_quotient(kernel: Kernel) -> bool:
    """Whether a last-bit error in a quotient could change some value by a whole step."""

    def jumps(value: Value) -> bool:
        return (
            OPS[value.op].steps
            if isinstance(value, Op)
            else isinstance(value, Convert) and not value.dtype.is_floating_point
        )

    return any(isinstance(each, Op) and each.op == "div" for each in walk(filter(jumps, kernel.values)))


class Printer(ABC):
    indent = "    "
    size_type = torch.int64

    def __init__(self, kernels: Sequence[Kernel], reserved: Iterable[str]) -> None:
        """`kernels` are printed one after another into one function."""
        self.lines: list[str] = []
        self.level = 1
        self.names = Names([*reserved, *(axis.name for each in kernels for axis in (*each.outer, *each.inner))])
        self.known: ChainMap[Value, str] = ChainMap()
        self.stems = argument_names(kernels)
        self.buffers = list(self.stems)
        self.parameters = {
            buffer: self.names.fresh(stem if buffer.strides is None else f"{stem}_ptr")
            for buffer, stem in self.stems.items()
        }
        self.strides: dict[int, str] = {}
        for buffer, stem in self.stems.items():
            for dim, (extent, step) in enumerate(zip(buffer.shape, buffer.strides or (), strict=False)):
                if not varies(step) and step >= LEAST_NAMED and extent != 1:
                    self.strides[step] = f"stride{dim}" if step in self.strides else f"{stem}_stride{dim}"
        self.begin(kernels[0])
        for symbol in dict.fromkeys(symbol for each in kernels for symbol in each.symbols):
            self.buffers.append(size := SizeArgument(symbol.name, (), None, self.size_type))
            self.parameters[size] = symbol.name

    def begin(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.uses = Counter(each for value in kernel.values for each in value.operands)
        self.uses.update(store.value for store in kernel.stores)

    @abstractmethod
    def spell(self, value: Value) -> str:
        """The text of a value whose operands are known. It may write lines first."""

    @abstractmethod
    def declare(self, name: str, value: Value, text: str) -> None: ...

    def stride(self, step: int) -> str:
        return constant(self.strides[step], step) if not varies(step) and step in self.strides else str(step)

    @staticmethod
    def extent(axis: Axis) -> str:
        return constant(f"size_{axis.name}", axis.extent)

    def line(self, text: str) -> None:
        self.lines.append(self.indent * self.level + text)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed inside is forgotten afterwards."""
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    @contextmanager
    def block(self, head: str, tail: str = "") -> Iterator[None]:
        self.line(head)
        self.level += 1
        with self.scope():
            yield
        self.level -= 1
        if tail:
            self.line(tail)

    def text(self, root: Value, named: bool = False) -> str:
        for value in walk([root], self.known.__contains__):
            if value not in self.known:
                self.known[value] = text = self.spell(value)
                if self.uses[value] > 1 or len(text) > MAX_INLINE_TEXT or isinstance(value, Load | Checked):
                    self.bind(value)
        return self.bind(root) if named else self.known[root]

    def bind(self, value: Value) -> str:
        """Give a known value a variable, unless it is a name or a literal already."""
        if not isinstance(value, Literal) and not self.known[value].isidentifier():
            name = self.names.fresh(self.noun(value))
            self.declare(name, value, self.known[value])
            self.known[value] = name
        return self.known[value]

    def noun(self, value: Value) -> str:
        match value:
            case Load() | Argument():
                return self.stems.get(value.buffer, value.buffer.name)
            case Op():
                return OPS[value.op].noun
            case ReduceOp():
                return f"row_{value.kind}"
            case ScanOp():
                return f"running_{value.kind}"
        return "inside" if isinstance(value, Inside) else "index" if isinstance(value, Index | Checked) else "converted"

    def hoist(self, roots: Iterable[Value], available: Iterable[Axis]) -> None:
        """Compute now whatever `roots` need that varies only along the `available` axes."""
        axes, ready, frontier = frozenset(available), set[Value](), list(roots)
        for value in walk(list(frontier), self.known.__contains__):
            if value in self.known or (
                not isinstance(value, ReduceOp | ScanOp) and value.axes <= axes and ready.issuperset(value.operands)
            ):
                ready.add(value)
            else:
                frontier += value.operands
        for value in frontier:
            if value in ready:
                self.text(value, named=True)

    def scans_in(self, sweep: Sweep) -> list[ScanOp]:
        needed = walk(sweep.roots, self.known.__contains__)
        return [value for value in needed if isinstance(value, ScanOp) and value not in self.known]

    def summary(self, sweep: Sweep) -> str:
        """What a sweep does, for its comment."""
        kinds = ", ".join(dict.fromkeys(fold.kind for fold in sweep.folds))
        written = ", ".join(dict.fromkeys(self.stems.get(store.buffer, store.buffer.name) for store in sweep.stores))
        jobs = [f"find the {kinds}"] * bool(kinds) + [f"write {written}"] * bool(written)
        return f"Along {' and '.join(axis.name for axis in sweep.axes)}: {' and '.join(jobs)}."

    def is_written(self, buffer: Buffer) -> bool:
        return buffer in self.kernel.writes
