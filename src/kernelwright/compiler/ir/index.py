"""Integer index expressions, kept in one canonical form so that equal addresses compare equal.

An expression is a sum of atoms with integer coefficients. Known bounds simplify division and
remove masks. `//` and `%` round down, and the operand of a `Digit` is never negative, so C's
truncating operators print them correctly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from kernelwright.compiler.ir.sizes import (
    Undecided,
    at_most,
    common_factor,
    divides,
    identity,
    separate,
    size_hint,
    varies,
)


@dataclass(frozen=True)
class Axis:
    """A loop variable in [0, extent)."""

    name: str
    extent: int

    def __lt__(self, other: Axis) -> bool:
        return (self.name, size_hint(self.extent)) < (other.name, size_hint(other.extent))


@dataclass(frozen=True)
class Digit:
    """`inner // divisor % modulus`."""

    inner: Expr
    divisor: int
    modulus: int | None


@dataclass(frozen=True)
class Capped:
    """`min(inner, cap)`."""

    inner: Expr
    cap: int


class Computed(Protocol):
    """What this module needs to know of a kernel's value."""

    @property
    def serial(self) -> int: ...

    @property
    def axes(self) -> frozenset[Axis]: ...


@dataclass(frozen=True)
class Lookup:
    """An index that comes from data and has been clamped to [0, extent)."""

    value: Computed
    extent: int


Atom = Axis | Digit | Capped | Lookup


def atom_bounds(atom: Atom) -> tuple[int, int]:
    match atom:
        case Digit(inner, divisor, None):
            return inner.low // divisor if at_most(0, inner.low) else 0, inner.high // divisor
        case Digit(_, _, modulus) if modulus:
            return 0, modulus - 1
        case Capped(inner, cap):
            high = inner.high if at_most(inner.high, cap) else cap
            if at_most(inner.low, cap):
                return inner.low, high
            return 0 if varies(inner.low, cap) and at_most(0, inner.low) and at_most(0, cap) else min(
                inner.low, cap
            ), high
    assert isinstance(atom, Axis | Lookup)
    return 0, atom.extent - 1


def atom_axes(atom: Atom) -> frozenset[Axis]:
    if isinstance(atom, Axis):
        return frozenset([atom])
    return atom.value.axes if isinstance(atom, Lookup) else atom.inner.axes


def _sort_key(atom: Atom) -> str:
    match atom:
        case Axis(name, extent):
            return f"{name}:{identity(extent)}"
        case Digit(inner, divisor, modulus):
            return f"({inner.key})/{identity(divisor)}%{identity(modulus)}"
        case Capped(inner, cap):
            return f"({inner.key})<{identity(cap)}"
    return f"~{atom.value.serial:012}"


@dataclass(frozen=True, eq=False)
class Expr:
    """Build these with `expr` and the operators, which keep the form canonical."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    @cached_property
    def key(self) -> str:
        return "+".join(
            [*(f"{identity(factor)}*{_sort_key(atom)}" for atom, factor in self.terms), identity(self.constant)]
        )

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __repr__(self) -> str:
        return self.key

    @cached_property
    def low(self) -> int:
        return self.constant + sum(factor * atom_bounds(atom)[factor < 0] for atom, factor in self.terms)

    @cached_property
    def high(self) -> int:
        return self.constant + sum(factor * atom_bounds(atom)[factor > 0] for atom, factor in self.terms)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(atom_axes(atom) for atom, _ in self.terms))

    def atoms(self) -> Iterator[Atom]:
        """Every atom, nested ones included."""
        for atom, _ in self.terms:
            yield atom
            if isinstance(atom, Digit | Capped):
                yield from atom.inner.atoms()

    def sizes(self) -> Iterator[int]:
        """Every number in it."""
        yield self.constant
        for atom, factor in self.terms:
            yield factor
            yield from (atom.extent,) if isinstance(atom, Axis | Lookup) else atom.inner.sizes()
            yield from (atom.divisor, atom.modulus or 1) if isinstance(atom, Digit) else ()
            yield from (atom.cap,) if isinstance(atom, Capped) else ()

    def stride(self, axis: Axis) -> int | None:
        """How far one step along `axis` moves this index; None if that varies."""
        if any(atom != axis and axis in atom_axes(atom) for atom, _ in self.terms):
            return None
        return dict(self.terms).get(axis, 0)

    def __add__(self, other: Expr | int) -> Expr:
        if not isinstance(other, Expr):
            return Expr(self.terms, self.constant + other)
        return _canonical(self.terms + other.terms, self.constant + other.constant)

    __radd__ = __add__

    def __mul__(self, scale: int) -> Expr:
        return _canonical([(atom, factor * scale) for atom, factor in self.terms], self.constant * scale)

    __rmul__ = __mul__

    def __sub__(self, other: Expr | int) -> Expr:
        return self + other * -1

    def __rsub__(self, other: int) -> Expr:
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> Expr:
        whole, rest = self._separate(divisor)
        if (known := rest._quotient(divisor)) is not None:
            return whole + known
        if factored := rest._factor(divisor):
            common, upper, _ = factored
            return whole + upper // (divisor // common)
        match rest.terms, rest.constant:
            case ((Digit(inner, first, modulus), 1),), 0:
                if modulus is None:
                    return whole + inner // (first * divisor)
                if divides(divisor, modulus):
                    return whole + inner // (first * divisor) % (modulus // divisor)
        shift = rest._shift(divisor)
        return whole + expr(Digit(rest - shift * divisor, divisor, None)) + shift

    def __mod__(self, modulus: int) -> Expr:
        rest = self._separate(modulus)[1]
        if (known := rest._quotient(modulus)) is not None:
            return rest - known * modulus
        if factored := rest._factor(modulus):
            common, upper, lower = factored
            return upper % (modulus // common) * common + lower
        match rest.terms, rest.constant:
            case ((Digit(inner, divisor, wider), 1),), 0 if wider is None or divides(modulus, wider):
                return inner % modulus if divisor == 1 else expr(Digit(inner, divisor, modulus))
        return expr(Digit(rest - rest._shift(modulus) * modulus, 1, modulus))

    def _quotient(self, unit: int) -> int | None:
        """`self // unit`, if that is the same at every position."""
        if not varies(self.low, self.high, unit):
            return self.low // unit if self.low // unit == self.high // unit else None
        guess = size_hint(self.low) // size_hint(unit)
        return guess if at_most(guess * unit, self.low) and at_most(self.high + 1, (guess + 1) * unit) else None

    def _shift(self, unit: int) -> int:
        """A number of units, at most 0, that it never falls below."""
        if at_most(0, self.low):
            return 0
        if varies(self.low, unit) and not at_most(self.low, 0):
            raise Undecided(f"the sign of {self.low} is needed")
        return self.low if varies(unit) else self.low // unit

    def _separate(self, unit: int) -> tuple[Expr, Expr]:
        """(whole, rest) with self == whole * unit + rest."""
        whole = [(atom, factor // unit) for atom, factor in self.terms if divides(unit, factor)]
        rest = tuple((atom, factor) for atom, factor in self.terms if not divides(unit, factor))
        units, left = separate(self.constant, unit)
        return Expr(tuple(whole), units), Expr(rest, left)

    def _factor(self, unit: int) -> tuple[int, Expr, Expr] | None:
        """(common, upper, lower) with self == upper * common + lower, 0 <= lower < common and common | unit."""
        for common in sorted(
            {common_factor(factor, unit) for _, factor in self.terms} - {1}, key=size_hint, reverse=True
        ):
            upper, lower = self._separate(common)
            if (carry := lower._quotient(common)) is not None:
                return common, upper + carry, lower - carry * common
        return None

    def capped(self, cap: int) -> Expr:
        return self if at_most(self.high, cap) else expr(cap if at_most(cap, self.low) else Capped(self, cap))

    def substitute(self, axes: Mapping[Axis, Expr], values: Callable[[Computed], Computed] | None = None) -> Expr:
        """Replace axes, all at once, and the values behind lookups."""
        terms: list[tuple[Atom, int]] = []
        constant = self.constant
        for atom, factor in self.terms:
            match atom:
                case Axis():
                    new = axes[atom] if atom in axes else expr(atom)
                case Digit(inner, divisor, modulus):
                    new = inner.substitute(axes, values) // divisor
                    new = new % modulus if modulus else new
                case Capped(inner, cap):
                    new = inner.substitute(axes, values).capped(cap)
                case Lookup(value, extent):
                    new = expr(Lookup(values(value) if values else value, extent))
            terms += [(part, factor * scale) for part, scale in new.terms]
            constant += factor * new.constant
        return _canonical(terms, constant)


def expr(value: Atom | int) -> Expr:
    return _canonical([(value, 1)], 0) if isinstance(value, Axis | Digit | Capped | Lookup) else Expr((), value)


def _canonical(terms: Iterable[tuple[Atom, int]], constant: int) -> Expr:
    factors: dict[Atom, int] = {}
    for atom, factor in terms:
        low, high = atom_bounds(atom)
        if low == high:
            constant += factor * low
        else:
            factors[atom] = factors.get(atom, 0) + factor
    digits = [atom for atom, factor in factors.items() if factor and isinstance(atom, Digit)]
    for lower in digits:
        for upper in digits if lower.modulus else ():
            assert lower.modulus
            adjacent = upper.divisor == lower.divisor * lower.modulus and upper.inner == lower.inner
            if adjacent and factors[upper] == factors[lower] * lower.modulus:
                joined = lower.inner // lower.divisor
                joined = joined % (lower.modulus * upper.modulus) if upper.modulus else joined
                scale = factors.pop(lower)
                del factors[upper]
                rest = [*factors.items(), *((atom, factor * scale) for atom, factor in joined.terms)]
                return _canonical(rest, constant + joined.constant * scale)
    kept = [(atom, factor) for atom, factor in factors.items() if factor]
    return Expr(tuple(sorted(kept, key=lambda term: (-abs(size_hint(term[1])), _sort_key(term[0])))), constant)


def reach(index: Expr) -> int:
    """A bound on every partial sum of its terms. Where sizes vary, the guards see to that."""
    terms = (_magnitude(factor) * max(map(_magnitude, atom_bounds(atom))) for atom, factor in index.terms)
    return _magnitude(index.constant) + sum(terms)


def _magnitude(size: int) -> int:
    return abs(size_hint(size))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides without gaps; `order` lists the dimensions from slowest to fastest."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * (shape[dim] or 1)
    return tuple(strides)


def memory_order(strides: Sequence[int]) -> list[int]:
    """Dimensions from slowest to fastest."""
    return sorted(range(len(strides)), key=lambda dim: -size_hint(strides[dim]))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    packed = dense_strides(shape, memory_order(strides))
    return all(size == 1 or ours == theirs for size, ours, theirs in zip(shape, packed, strides, strict=True))


def ravel(index: Sequence[Expr], strides: Sequence[int]) -> Expr:
    pairs = list(zip(index, strides, strict=True))
    terms = [(atom, factor * stride) for position, stride in pairs for atom, factor in position.terms]
    return _canonical(terms, sum(position.constant * stride for position, stride in pairs))


def unravel(flat: Expr, shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[Expr, ...]:
    return tuple(flat // stride % size for size, stride in zip(shape, dense_strides(shape, order), strict=True))


@dataclass(frozen=True)
class Within:
    """The condition `0 <= index < size`."""

    index: Expr
    size: int

    @property
    def always(self) -> bool:
        return not self.may_be_under and not self.may_be_over

    @property
    def may_be_under(self) -> bool:
        return not at_most(0, self.index.low)

    @property
    def may_be_over(self) -> bool:
        return not at_most(self.index.high + 1, self.size)

    @property
    def never(self) -> bool:
        return at_most(self.index.high, -1) or at_most(self.size, self.index.low)


def open_conditions(conditions: Iterable[Within]) -> tuple[Within, ...]:
    """The conditions that bounds do not prove, in a fixed order."""
    return tuple(sorted({c for c in conditions if not c.always}, key=lambda c: (c.index.key, size_hint(c.size))))
