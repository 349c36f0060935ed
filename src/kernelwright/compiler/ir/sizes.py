"""Sizes that are known only at run time. They stand in for ints anywhere in the compiler.

A size is a polynomial in symbols. `==` asks whether two are always equal, so a remainder that may be anything counts
as not zero. An order that the symbols' bounds do not prove raises Undecided, except while `guessing`.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

LIMIT = 1 << 30
"""The guards keep every tensor and loop with such a size under this, so that 32-bit indices serve."""
_is_guessing = contextvars.ContextVar("guessing", default=False)


class Undecided(Exception):
    """Something depends on the value of a size that varies."""


@dataclass(frozen=True)
class Symbol:
    name: str
    """A variable of the generated code; or, for a quotient, its text."""
    hint: int
    low: int = 2
    high: int = LIMIT
    quotient: tuple[Any, Any] | None = None

    def at(self, values: Mapping[Symbol, int]) -> int:
        if self.quotient:
            return evaluate(self.quotient[0], values) // evaluate(self.quotient[1], values)
        return values.get(self, self.hint)


Monomial = tuple[Symbol, ...]
Terms = dict[Monomial, int]


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), [each.name for each in reversed(monomial)]


def _terms(size: Any) -> Terms:
    return dict(size.terms) if isinstance(size, SymbolicSize) else {(): size}


def _size(terms: Mapping[Monomial, int]) -> Any:
    kept = sorted((term for term in terms.items() if term[1]), key=lambda term: _rank(term[0]), reverse=True)
    return SymbolicSize(tuple(kept)) if kept and kept[0][0] else sum(factor for _, factor in kept)


def _monomial(symbols: Iterable[Symbol]) -> Monomial:
    return tuple(sorted(symbols, key=lambda each: each.name))


def size_of(symbol: Symbol) -> Any:
    return _size({(symbol,): 1})


@dataclass(frozen=True, repr=False)
class SymbolicSize:
    terms: tuple[tuple[Monomial, int], ...]

    @cached_property
    def hint(self) -> int:
        return evaluate(self, {})

    def __repr__(self) -> str:
        """As Python, in brackets unless it is one name."""
        words = []
        for monomial, factor in self.terms:
            factors = [each.name for each in monomial] + [str(abs(factor))] * (abs(factor) != 1 or not monomial)
            words += ["+" if factor > 0 else "-", " * ".join(factors)]
        if len(self.terms) == len(self.terms[0][0]) == self.terms[0][1] == 1:
            return words[1]
        return f"({words[0].strip('+')}{' '.join(words[1:])})"

    def __add__(self, other: Any) -> Any:
        if not is_size(other):
            return NotImplemented
        total = Counter(_terms(self))
        total.update(_terms(other))
        return _size(total)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, float):
            return self._guess() * other
        if not is_size(other):
            return NotImplemented
        total: Counter[Monomial] = Counter()
        for ours, factor in self.terms:
            for theirs, scale in _terms(other).items():
                total[_monomial(ours + theirs)] += factor * scale
        return _size(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, divisor: Any) -> Any:
        return _floor(self, divisor)

    def __rfloordiv__(self, dividend: Any) -> Any:
        return _floor(dividend, self)

    def __mod__(self, divisor: Any) -> Any:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: Any) -> Any:
        return dividend - dividend // self * self

    def __truediv__(self, other: Any) -> float:
        return self._guess() / size_hint(other)

    def __rtruediv__(self, other: Any) -> float:
        return other / self._guess()

    def __le__(self, other: Any) -> bool:
        return _decide(self, other, 0)

    def __lt__(self, other: Any) -> bool:
        return _decide(self, other, 1)

    def __ge__(self, other: Any) -> bool:
        return _decide(other, self, 0)

    def __gt__(self, other: Any) -> bool:
        return _decide(other, self, 1)

    def __index__(self) -> int:
        raise Undecided(f"the value of {self} is needed")

    def _guess(self) -> int:
        return self.hint if _is_guessing.get() else self.__index__()


def is_size(value: Any) -> bool:
    return isinstance(value, int | SymbolicSize)


def varies(*sizes: Any) -> bool:
    return any(isinstance(size, SymbolicSize) for size in sizes)


def size_hint(size: Any) -> Any:
    """Its value in the example. For choices that are right either way."""
    return size.hint if isinstance(size, SymbolicSize) else size


def evaluate(size: Any, values: Mapping[Symbol, int]) -> Any:
    if not isinstance(size, SymbolicSize):
        return size
    return sum(factor * math.prod(each.at(values) for each in monomial) for monomial, factor in size.terms)


def symbols_in(sizes: Iterable[Any]) -> list[Symbol]:
    """The variables that they need, in a fixed order."""
    found = {
        each for size in sizes if isinstance(size, SymbolicSize) for monomial, _ in size.terms for each in monomial
    }
    inner = (each for symbol in found for each in (symbols_in(symbol.quotient) if symbol.quotient else [symbol]))
    return list(_monomial(set(inner)))


def identity(size: Any) -> str:
    """Text that tells it from a size of the same name in another model."""
    if not isinstance(size, SymbolicSize):
        return str(size)
    return f"{size}{[(each.hint, each.low, each.high) for each in symbols_in([size])]}"


@contextlib.contextmanager
def guessing() -> Iterator[None]:
    """For heuristics: what bounds do not decide is decided as in the example."""
    token = _is_guessing.set(True)
    try:
        yield
    finally:
        _is_guessing.reset(token)


def _decide(first: Any, second: Any, gap: int) -> bool:
    if is_size(first) and is_size(second) and (at_most(first + gap, second) or at_most(second + 1, first + gap)):
        return at_most(first + gap, second)
    if not _is_guessing.get():
        raise Undecided(f"{first} is compared with {second}")
    return bool(size_hint(first) < size_hint(second) if gap else size_hint(first) <= size_hint(second))


def _bound(size: Any, upper: bool) -> int:
    return sum(
        factor * math.prod(each.high if (factor > 0) == upper else each.low for each in monomial)
        for monomial, factor in _terms(size).items()
    )


def at_most(first: Any, second: Any) -> bool:
    """Whether `first <= second` is certain."""
    gap = second - first
    if not isinstance(gap, SymbolicSize):
        return bool(gap >= 0)
    if gap.hint < 0:
        return False
    if _bound(gap, upper=False) >= 0:
        return True
    # Counted from their least values, the symbols must all raise it.
    moved = sum(factor * math.prod(size_of(each) + each.low for each in monomial) for monomial, factor in gap.terms)
    return all(factor >= 0 for factor in _terms(moved).values())


def separate(size: Any, unit: Any) -> tuple[Any, Any]:
    """(whole, rest) with `size == whole * unit + rest`, taking out all that plainly divides."""
    if not isinstance(unit, SymbolicSize):
        if not isinstance(size, SymbolicSize):
            return divmod(size, unit)
        whole = _size({monomial: factor // unit for monomial, factor in size.terms if not (monomial and factor % unit)})
        return whole, size - whole * unit
    (leading, scale), whole = unit.terms[0], 0
    while True:
        for monomial, factor in _terms(size).items():
            if not Counter(leading) - Counter(monomial) and factor % scale == 0:
                step = _size({_monomial((Counter(monomial) - Counter(leading)).elements()): factor // scale})
                whole, size = whole + step, size - step * unit
                break
        else:
            return whole, size


def divides(unit: Any, size: Any) -> bool:
    return bool(separate(size, unit)[1] == 0)


def common_factor(first: Any, second: Any) -> Any:
    if not varies(first, second):
        return math.gcd(first, second)
    first, second = (-each if size_hint(each) < 0 else each for each in (first, second))
    if divides(first, second) or divides(second, first):
        return min(first, second, key=size_hint)
    monomials, factors = zip(*_terms(first).items(), *_terms(second).items(), strict=True)
    shared = (each for each in set(monomials[0]) for _ in range(min(other.count(each) for other in monomials)))
    return _size({_monomial(shared): math.gcd(*factors)})


def _floor(dividend: Any, divisor: Any) -> Any:
    """Quotients are kept over dividends that are never negative, where C's division is Python's."""
    if not is_size(dividend) or not is_size(divisor) or not at_most(1, divisor):
        raise Undecided(f"{dividend} is divided by {divisor}")
    whole, rest = separate(dividend, divisor)
    if varies(rest) and at_most(dividend, 0) and not varies(divisor):
        return -((divisor - 1 - dividend) // divisor)
    for step in (0, -1):
        if at_most(step * divisor, rest) and at_most(rest + 1, (step + 1) * divisor):
            return whole + step
    if at_most(rest, 0):
        return whole - (divisor - 1 - rest) // divisor
    if not at_most(0, rest):
        raise Undecided(f"the sign of {rest} is needed")
    low = max(_bound(rest, upper=False), 0) // max(_bound(divisor, upper=True), 1)
    high = _bound(rest, upper=True) // max(_bound(divisor, upper=False), 1)
    return whole + size_of(
        Symbol(f"({rest} // {divisor})", size_hint(rest) // size_hint(divisor), low, high, (rest, divisor))
    )
