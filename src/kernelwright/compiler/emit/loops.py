"""Statements that repeat on other tensors, as a model's layers do, become a `for` loop.

The loop runs the same calls in the same order, and frees each tensor at the same point.
"""

import ast
import functools
import itertools
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kernelwright.compiler.ir.names import Names

LEAST_REPEATS, LEAST_SAVED, PERIODS_TRIED = 3, 12, 16
Element = tuple[str, int]
"""A tuple's name, and a place in it."""


@dataclass(frozen=True)
class Statement:
    texts: tuple[str, ...]
    """What stands round its variables."""
    variables: tuple[str, ...]
    uses: tuple[type, ...]
    """`ast.Load`, `ast.Store` or `ast.Del`, for each."""

    @classmethod
    def parse(cls, line: str, variables: Collection[str]) -> "Statement":
        names = (each for each in ast.walk(ast.parse(line)) if isinstance(each, ast.Name) and each.id in variables)
        found = sorted(names, key=lambda each: each.col_offset)
        edges = [0, *(at for each in found for at in (each.col_offset, each.end_col_offset)), None]
        texts = (line.encode()[start:end].decode() for start, end in zip(edges[::2], edges[1::2], strict=True))
        return cls(tuple(texts), tuple(each.id for each in found), tuple(type(each.ctx) for each in found))

    def named(self, *uses: type) -> list[str]:
        return [name for name, use in zip(self.variables, self.uses, strict=True) if use in uses]

    def renamed(self, names: Mapping[str, str]) -> "Statement":
        return replace(self, variables=tuple(names.get(each, each) for each in self.variables))

    def __str__(self) -> str:
        return "".join(itertools.chain(*itertools.zip_longest(self.texts, self.variables, fillvalue="")))


def repeats(items: Sequence[Hashable]) -> list[tuple[int, int, int]]:
    """(start, period, count) of runs that do not overlap, in order."""
    last, gaps, numbers = dict[Hashable, int](), Counter[int](), dict[Hashable, int]()
    codes = [numbers.setdefault(each, len(numbers)) for each in items]
    for at, code in enumerate(codes):
        gaps[at - last.setdefault(code, at)] += 1
        last[code] = at
    runs = []
    for period in (each for each, _ in gaps.most_common(PERIODS_TRIED) if each):
        alike = "".join("=" if one == other else " " for one, other in zip(codes, codes[period:], strict=False))
        runs += [(x.start(), period, len(x[0]) // period + 1) for x in re.finditer(f"={{{period},}}", alike)]
    chosen, taken = [], set[int]()
    for start, period, count in sorted(runs, key=lambda run: -run[1] * (run[2] - 1)):
        while count and not taken.isdisjoint(range(start, start + period)):
            start, count = start + period, count - 1
        while count and not taken.isdisjoint(range(start, start + period * count)):
            count -= 1
        if count >= LEAST_REPEATS and period * (count - 1) >= LEAST_SAVED:
            chosen.append((start, period, count))
            taken.update(range(start, start + period * count))
    return sorted(chosen)


class _Irregular(Exception):
    """The trips do not use their variables alike."""


class _Loop:
    """Its body is the first trip. Each variable there is local, the same in all trips, given to each, or carried."""

    def __init__(self, trips: list[list[Statement]], later: Sequence[Statement], names: Names) -> None:
        self.trips, self.names = trips, names
        self.slots = [[name for each in trip for name in each.variables] for trip in trips]
        self.uses = [use for each in trips[0] for use in each.uses]
        self.given: dict[str, tuple[str, ...]] = {}
        self.carried: dict[str, int] = {}
        """By the name that it has before the loop, the slot that gives its next value."""
        self.kinds: dict[str, object] = {}
        self.definitions: dict[str, tuple[int, int]] = {}
        """The trip and the slot of the latest."""
        reaching = [[self.reach(trip, slot) for slot in range(len(self.uses))] for trip in range(len(trips))]
        for slot, column in enumerate(zip(*reaching, strict=True)):
            self.classify(slot, column)
        self.find_results(later)

    def reach(self, trip: int, slot: int) -> tuple[int, int] | None:
        """How many trips back, and in which slot, a variable got its value. None if that was before the loop."""
        name = self.slots[trip][slot]
        if self.uses[slot] is ast.Store:
            self.definitions[name] = (trip, slot)
        return (trip - self.definitions[name][0], self.definitions[name][1]) if name in self.definitions else None

    def classify(self, slot: int, column: Sequence[tuple[int, int] | None]) -> None:
        first, *rest = column
        names = tuple(each[slot] for each in self.slots)
        if len(set(rest)) > 1:
            raise _Irregular
        if first and first == rest[0]:
            return
        if not first and rest[0] and rest[0][0] == 1 and names[0].isidentifier():
            kind: object = self.carried.setdefault(names[0], rest[0][1]) == rest[0][1]
        elif not first and not rest[0] and self.uses[slot] is ast.Load:
            kind = names
            self.given |= {names[0]: names} if len(set(names)) > 1 else {}
        else:
            raise _Irregular
        if not kind or self.kinds.setdefault(names[0], kind) != kind:
            raise _Irregular

    def find_results(self, later: Sequence[Statement]) -> None:
        """What later statements need: of the last trip, or `kept` from each."""
        needed, deleted, assigned = dict[str, None](), set[str](), set[str]()
        for each in later:
            needed |= dict.fromkeys(name for name in each.named(ast.Load, ast.Del) if name not in assigned)
            deleted.update(each.named(ast.Del))
            assigned.update(each.named(ast.Store))
        results = {name: self.definitions[name] for name in needed if name in self.definitions}
        self.kept = sorted({slot for trip, slot in results.values() if trip < len(self.trips) - 1})
        self.carriers = {slot: name for name, slot in self.carried.items()}
        is_read_again = any(name in needed or name in self.definitions for name in self.carried)
        is_read_again |= any(name in self.carried for names in self.given.values() for name in names)
        is_freed = any(slot in self.kept and name in deleted for name, (_, slot) in results.items())
        if is_read_again or is_freed or len(self.carriers) < len(self.carried) or not assigned.isdisjoint(results):
            raise _Irregular
        self.list = self.names.fresh("kept") if self.kept else ""
        self.renames = {
            name: f"{self.list}[{trip * len(self.kept) + self.kept.index(slot)}]"
            if slot in self.kept
            else self.carriers.get(slot, self.slots[0][slot])
            for name, (trip, slot) in results.items()
        }

    def lines(self, elements: Mapping[str, Element]) -> Iterator[str]:
        given = {first: self.names.fresh(_common_ending(names)) for first, names in self.given.items()}
        trip, first = self.names.fresh("layer"), self.slots[0]
        yield from [f"{self.list} = []"] if self.kept else []
        yield f"for {trip} in range({len(self.trips)}):"
        for name, names in self.given.items():
            yield f"    {given[name]} = {_picked(names, elements, trip)}"
        yield from (f"    {each.renamed(given)}" for each in self.trips[0])
        yield from [f"    {self.list} += [{', '.join(first[slot] for slot in self.kept)}]"] if self.kept else []
        if self.carried:
            values = ", ".join(first[slot] for slot in self.carriers)
            yield from (f"    {', '.join(self.carriers.values())} = {values}", f"    del {values}")


def _common_ending(names: Sequence[str]) -> str:
    columns = zip(*(reversed(name.split("_")) for name in names), strict=False)
    ending = [words[0] for words in itertools.takewhile(lambda words: len(set(words)) == 1, columns)]
    return "_".join(reversed(ending)) or names[0].rstrip("_0123456789")


def _picked(names: Sequence[str], elements: Mapping[str, Element], trip: str) -> str:
    if all(name in elements for name in names):
        (holder, start), (_, second), *_ = places = [elements[name] for name in names]
        if second > start and places == [(holder, start + at * (second - start)) for at in range(len(names))]:
            return f"{holder}[{second - start} * {trip} + {start}]"
    return f"({', '.join(names)})[{trip}]"


def _with_slices(line: str) -> str:
    """`*kept[2:5]` for a run of its elements among the results."""
    elements = re.findall(r"(\w+)\[(\d+)\]", line)
    (holder, start), count = elements[0] if elements else ("", "0"), len(elements)
    run = ", ".join(f"{holder}[{int(start) + at}]" for at in range(count))
    listed = re.sub(rf"(?<=[ (]){re.escape(run)}(?=[,)]|$)", f"*{holder}[{start}:{int(start) + count}],", line)
    return listed.replace(",,", ",") if count > 2 and line.startswith("return ") else line


def rolled(
    lines: Sequence[str], variables: Collection[str], names: Names, elements: Mapping[str, Element]
) -> list[str]:
    """Each line is a simple statement. `elements` are the variables that a loop may fetch from a tuple."""
    if len(lines) <= LEAST_SAVED:
        return list(lines)
    statements = list(map(functools.partial(Statement.parse, variables=variables), lines))
    done, end = list[str](), 0
    for start, period, count in repeats([each.texts for each in statements]):
        for skipped, dropped in ((0, 0), (1, 0), (0, 1), (1, 1)):
            first, last = start + skipped * period, start + (count - dropped) * period
            trips = [statements[at : at + period] for at in range(first, last, period)]
            try:
                loop = _Loop(trips, statements[last:], names) if len(trips) >= LEAST_REPEATS else None
            except _Irregular:
                continue
            if loop:
                done += [*map(str, statements[end:first]), *loop.lines(elements)]
                statements[last:], end = [each.renamed(loop.renames) for each in statements[last:]], last
                break
    return [*done, *map(_with_slices, map(str, statements[end:]))] if done else list(lines)


def unpacked(holder: str, names: Sequence[str], body: Sequence[str]) -> Iterator[str]:
    """Statements that bind those elements of a tuple that `body` still names."""
    words = set(re.findall(r"\w+", " ".join(body)))
    for is_used, group in itertools.groupby(enumerate(names), key=lambda pair: pair[1] in words):
        places, wanted = zip(*group, strict=True)
        if is_used and wanted[1:]:
            yield f"({', '.join(wanted)}) = {holder}[{places[0]}:{places[-1] + 1}]"
        elif is_used:
            yield f"{wanted[0]} = {holder}[{places[0]}]"
