"""Epilogues that combine neighbouring elements of a product, as RoPE, a head's norm and a group norm's sums do.

They can if each run of columns lies in one tile. An element can read only those that its own thread holds.
"""

import math
from collections.abc import Iterator, Mapping

from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.graph import dim_axes
from kernelwright.compiler.ir.index import Axis, Expr, Within, expr
from kernelwright.compiler.ir.kernel import Kernel, Store
from kernelwright.compiler.ir.ops import REDUCTIONS
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.ir.tiling import HELD, LEAST_RUN, WARP_ROWS, held_columns
from kernelwright.compiler.ir.values import Buffer, Inside, Load, Op, ReduceOp, Value


def column_of(host: Kernel) -> Axis | None:
    """The axis of its product's columns, if its epilogue can combine them."""
    if not host.dot or not host.tiling.payload.tile_columns or expr(host.tiling.columns) not in host.tiling.at:
        return None
    return dim_axes(host.tiling.shape)[host.tiling.at.index(expr(host.tiling.columns))]


def _lengths(host: Kernel) -> list[int]:
    most, columns = host.tiling.payload.tile_columns // len(host.dots), host.tiling.columns.extent
    return [each for each in range(LEAST_RUN, most + 1, LEAST_RUN) if columns % each == 0]


def _only_folds(guest: Kernel, host: Kernel) -> bool:
    """Whether its sweep only sums floats, or the like."""
    if not column_of(host) or guest.payload or guest.scans or len(guest.inner) != 1 or varies(guest.row_length):
        return False
    folds = [each for each in guest.values if isinstance(each, ReduceOp)]
    return not any(REDUCTIONS[each.kind].positional or each.dtype != host.dots[0].dtype for each in folds)


def patch_columns(guest: Kernel, host: Kernel, mapping: Mapping[Axis, Expr]) -> int:
    """If each of the guest's rows is a patch of the host's product that one warp holds, its columns. Else 0."""
    if not _only_folds(guest, host) or varies(host.tiling.rows.extent) or host.tiling.rows.extent % WARP_ROWS:
        return 0
    tiling, width = host.tiling, guest.row_length // WARP_ROWS
    if not width or HELD % width or guest.inner[0] not in mapping:
        return 0
    place = mapping[guest.inner[0]].substitute(dict(zip(dim_axes(tiling.shape), tiling.at, strict=True)))
    return width * (place == expr(tiling.rows) % WARP_ROWS * width + expr(tiling.columns) % width)


def sweeps_runs(guest: Kernel, host: Kernel, mapping: Mapping[Axis, Expr]) -> bool:
    """Whether each of the guest's rows is a run of the host's columns."""
    column, (sweep,) = column_of(host), guest.inner
    if not column or not _only_folds(guest, host) or sweep.extent not in _lengths(host):
        return False
    places = [{column: each} for each in held_columns(column.extent, sweep.extent)]
    is_steady = all(mapping[x].substitute(at) == mapping[x].substitute(places[0]) for x in guest.outer for at in places)
    return is_steady and mapping[sweep] == expr(column) % sweep.extent


def packings(guest: Kernel, host: Kernel) -> Iterator[dict[Axis, Expr]]:
    """For a guest that makes one element of two columns, as 4-bit codes are packed. Both columns then compute it."""
    read = [each for each in host.stores if each.buffer in guest.reads]
    if not column_of(host) or guest.payload or guest.inner or len(guest.outer) != 1 or guest.symbols:
        return
    for at in (each.offset for each in read if each.buffer.numel == 2 * guest.rows == math.prod(host.tiling.shape)):
        yield {guest.outer[0]: at // 2}
        if (half := host.run // 2) % LEAST_RUN == 0 < half:
            yield {guest.outer[0]: at // host.run * half + at % half}


def in_epilogue(fold: ReduceOp, terms: Value, patch: int) -> Value:
    """Over a patch of that many columns, or else over a run."""
    if patch:
        return values.over_patch(terms, patch, fold.kind)
    return values.along_run(terms, math.prod(axis.extent for axis in fold.over), fold.kind)


def from_neighbours(guest: Kernel, host: Kernel) -> dict[Value, Value]:
    """For the loads of a guest in the host's axes that read other columns than their own, what the host has in hand."""
    column, stores = column_of(host), {each.buffer: each for each in host.stores}
    loads = [each for each in guest.loads if each.buffer in stores]
    for length in _lengths(host) if column and loads else ():
        assert column
        places = [{column: each} for each in held_columns(column.extent, length)]
        if found := _partners(guest, loads, stores, places):
            moved = {x: values.along_run(stores[x.buffer].value, length, "", at) for x, at in found.items()}
            return {x: values.apply("where", values.inside(x.conditions), new, x.fill) for x, new in moved.items()}
    return {}


def _partners(
    guest: Kernel, loads: list[Load], stores: Mapping[Buffer, Store], places: list[dict[Axis, Expr]]
) -> dict[Load, tuple[int, ...]]:
    """For each load and each of a thread's places, which of those it reads. Empty if it needs any other."""
    found = {}
    for load in loads:
        held = {stores[load.buffer].offset.substitute(place): at for at, place in enumerate(places)}
        partners = [held.get(load.offset.substitute(place)) for place in places]
        if any(at is None and _is_needed(load, guest, place) for at, place in zip(partners, places, strict=True)):
            return {}
        found[load] = tuple(own if at is None else at for own, at in enumerate(partners))
    return found


def _is_needed(load: Load, guest: Kernel, place: Mapping[Axis, Expr]) -> bool:
    """Not if it belongs to a piece of a concatenation that lies elsewhere."""

    def there(conditions: tuple[Within, ...]) -> list[Within]:
        return [Within(each.index.substitute(place), each.size) for each in conditions]

    seen, waiting = set[Value](), [root for store in guest.stores for root in store.roots]
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen.add(value)
            match value:
                case Op(op="where", inputs=(Inside(conditions=conditions), chosen, otherwise)):
                    waiting += [chosen] * (not any(each.never for each in there(conditions)))
                    waiting += [otherwise] * (not all(each.always for each in there(conditions)))
                case _:
                    waiting += value.operands
    return load in seen and not any(each.never for each in there(load.conditions))
