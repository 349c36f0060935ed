"""Putting two kernels into one set of axes, so that what one stores the other has in hand."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kernelwright.compiler.fusion.inline import COLUMN
from kernelwright.compiler.fusion.runs import column_of, patch_columns, sweeps_runs
from kernelwright.compiler.ir.graph import dim_axes
from kernelwright.compiler.ir.index import Axis, Digit, Expr, expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.sizes import Undecided, size_hint


@dataclass(frozen=True)
class _Place:
    """One digit of an offset: `axis // unit % extent`, worth `stride`, and counted down if `reversed`."""

    axis: Axis
    unit: int
    extent: int
    stride: int
    reversed: bool


def _places(offset: Expr) -> list[_Place] | None:
    """The offset as a mixed-radix number, if it is one: then no two positions share an address."""
    places = []
    for atom, factor in offset.terms:
        if isinstance(atom, Axis):
            places.append(_Place(atom, 1, atom.extent, abs(factor), factor < 0))
        elif isinstance(atom, Digit) and len(atom.inner.axes) == 1 and atom.inner == expr(axis := min(atom.inner.axes)):
            extent = atom.modulus or axis.extent // atom.divisor
            if axis.extent % (atom.divisor * extent):
                return None
            places.append(_Place(axis, atom.divisor, extent, abs(factor), factor < 0))
        else:
            return None
    places.sort(key=lambda place: size_hint(place.stride))
    nested = all(upper.stride % (lower.stride * lower.extent) == 0 for lower, upper in itertools.pairwise(places))
    return places if nested else None


def _leftovers(axis: Axis, places: list[_Place]) -> list[tuple[int, int]] | None:
    """The (unit, extent) of each digit of `axis` that the places do not use. None if they overlap."""
    gaps, unit = [], 1
    used = sorted(
        ((each.unit, each.extent) for each in places if each.axis == axis), key=lambda pair: size_hint(pair[0])
    )
    for start, extent in [*used, (axis.extent, 1)]:
        if start % unit:
            return None
        gaps += [(unit, start // unit)] * (start != unit)
        unit = start * extent
    return gaps


def _solve(guest: Kernel, guest_offset: Expr, host: Kernel, host_offset: Expr) -> dict[Axis, Expr] | None:
    """The guest's axes in terms of the host's, such that the two offsets are equal and nothing runs twice."""
    places, host_places = _places(guest_offset), _places(host_offset)
    if places is None or host_places is None:
        return None
    if math.prod(place.extent for place in places) != math.prod(place.extent for place in host_places):
        return None
    # A product's store may lack the axis that its epilogue has reduced, or the columns within each run.
    for axis in {*(() if host.dot else host.outer), *host_offset.axes}:
        if (lacking := _leftovers(axis, host_places)) != [] and (axis, lacking) != (column_of(host), [(1, host.run)]):
            return None
    mapping = dict.fromkeys((*guest.outer, *guest.inner), expr(0))
    for place in places:
        digit = (host_offset - guest_offset.low) // place.stride % place.extent
        mapping[place.axis] += (place.extent - 1 - digit if place.reversed else digit) * place.unit
    # Along the digits that are left, the guest sees one value of the host's: they become the sweep.
    gaps = {axis: _leftovers(axis, places) for axis in mapping}
    if any(each is None for each in gaps.values()):
        return None
    free = [(axis, unit, extent) for axis, each in gaps.items() for unit, extent in each or ()]
    if free:
        column = Axis(COLUMN, math.prod(extent for _, _, extent in free))
        if host.inner != (column,) or column in host_offset.axes:
            return None
        step = 1
        for axis, unit, extent in free:
            mapping[axis] += expr(column) // step % extent * unit
            step *= extent
    return mapping if guest_offset.substitute(mapping) == host_offset else None


def _keeps_sweeps(guest: Kernel, host: Kernel, mapping: Mapping[Axis, Expr]) -> bool:
    if not guest.inner:
        return True
    column = guest.inner[0]
    if (
        host.inner != guest.inner
        or mapping[column].axes != {column}
        or (guest.scans and mapping[column] != expr(column))
    ):
        return False
    return all(column not in mapping[axis].axes for axis in guest.outer)


def _suits_epilogue(guest: Kernel, host: Kernel, mapping: Mapping[Axis, Expr]) -> bool:
    """A reduction does if each of its rows lies in one tile."""
    if not guest.inner:
        return True
    if guest.scans or host.tiling.column_dim is None:
        return sweeps_runs(guest, host, mapping) or bool(patch_columns(guest, host, mapping))
    column = dim_axes(host.tiling.shape)[host.tiling.column_dim]
    return mapping[guest.inner[0]].axes == {column} and all(column not in mapping[axis].axes for axis in guest.outer)


def alignments(guest: Kernel, host: Kernel, offsets: list[tuple[Expr, Expr]]) -> Iterator[dict[Axis, Expr]]:
    """Ways to run `guest` in the axes of `host`. Each pair of offsets (the guest's, the host's) suggests one."""
    if guest.dot:
        return
    for guest_offset, host_offset in offsets:
        try:
            mapping = _solve(guest, guest_offset, host, host_offset)
        except Undecided:
            continue
        if mapping is not None and (
            _suits_epilogue(guest, host, mapping) if host.dot else _keeps_sweeps(guest, host, mapping)
        ):
            yield mapping
    if not host.dot and guest.outer == host.outer and guest.inner in (host.inner, ()):
        yield {}
