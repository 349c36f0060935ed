"""How a GEMV is shared out over a GPU."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelwright.compiler.codegen.base import next_power_of_two
from kernelwright.compiler.ir.index import expr
from kernelwright.compiler.ir.kernel import Group, Kernel
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.gemv.operands import lies_by_columns, matrix_of

MAX_LOADS, MAX_WEIGHTS, MAX_SHARED_BYTES = 16, 512, 48 << 10
"""The first two are for one thread, in one turn."""
LONGEST_RUN = 128


@dataclass(frozen=True)
class GemvConfig:
    lanes: int
    """That lie side by side along K. With 4, a warp has eight times as many columns; 32 is for one row only."""
    columns: int
    """Of the matrix, for each thread."""
    terms: int
    """Neighbours along K, for each thread."""
    depth: int
    """Such runs that a thread loads at once, in one turn."""
    warps: int
    sharers: int
    """The warps that share each sum."""
    tiles: int = 1
    """That a block does in turn, after one prologue."""
    ahead: bool = False
    """Whether a turn's loads are issued before the turn before it is computed."""

    def outputs(self, part: Kernel) -> int:
        """For each thread."""
        return max(self.columns // len(part.dot_products), 1)

    def block_n(self, part: Kernel) -> int:
        return self.outputs(part) * (32 // self.lanes) * (self.warps // self.sharers)

    def turns(self, part: Kernel) -> int:
        return -(-part.row_length // (self.terms * self.lanes * self.depth * self.sharers))

    def blocks(self, part: Kernel) -> tuple[int, int, int]:
        """Along the batch, the columns and the rows."""
        g, m, n, _ = part.gemv_axes
        return g.extent, -(-n.extent // (self.block_n(part) * self.tiles)), -(-m.extent // block_m(part))

    def partial_sums(self, part: Kernel) -> int:
        return self.sharers * len(part.dot_products) * self.block_n(part) * block_m(part)


def parts_of(kernel: Kernel) -> tuple[Kernel, ...]:
    return kernel.parts if isinstance(kernel, Group) else (kernel,)


def block_m(part: Kernel) -> int:
    rows = part.gemv_axes[1].extent
    return 1 if rows == 1 else 8 if size_hint(rows) <= 8 else 16


@functools.lru_cache(maxsize=256)
def _terms_in_a_load(part: Kernel) -> int:
    """The weights in 16 bytes of the matrix."""
    (g, _, n, k), matrix = part.gemv_axes, matrix_of(part)
    if matrix is None:
        return 8
    places = [
        matrix.offset.substitute({g: expr(0), n: expr(0), k: expr(at)}) for at in range(min(k.extent, LONGEST_RUN))
    ]
    return 16 * max(len(places) // len(set(places)), 1) // matrix.buffer.dtype.itemsize


def _shortest_run(part: Kernel) -> int:
    """Of neighbours along K that fill whole loads."""
    (g, _, n, k), matrix = part.gemv_axes, matrix_of(part)
    for count in (each for each in (8, 16, 32, 64, LONGEST_RUN) if matrix and k.extent % each == 0):
        assert matrix
        places = {matrix.offset.substitute({g: expr(0), n: expr(0), k: expr(at)}).constant for at in range(count)}
        unit = 16 // matrix.buffer.dtype.itemsize
        if len(places) == unit * len({each // unit for each in places}):
            return count
    return 8


def is_valid(kernel: Kernel, config: GemvConfig) -> bool:
    sized = min(config.columns // 2, config.terms // 8, config.depth, config.sharers, config.tiles) >= 1
    if not sized or not config.sharers <= config.warps <= 16 or config.warps < 2 or config.warps % config.sharers:
        return False
    for part in parts_of(kernel):
        weights = config.outputs(part) * len(part.dot_products) * config.terms * config.depth
        most = min(MAX_LOADS * _terms_in_a_load(part) // (1 + config.ahead), MAX_WEIGHTS)
        if weights > most or part.row_length % config.terms or (config.lanes == 32 and block_m(part) > 1):
            return False
        if 8 * config.partial_sums(part) > MAX_SHARED_BYTES:
            return False
    return True


def fills_turns(kernel: Kernel, config: GemvConfig) -> bool:
    """Whether it loads whole runs, and few of its loads lie past the end of K."""
    turn, parts = config.terms * config.lanes * config.depth * config.sharers, parts_of(kernel)
    is_even = all(7 * config.turns(each) * turn <= 8 * each.row_length for each in parts)
    return is_even and all(config.terms % _shortest_run(x) == 0 and not lies_by_columns(x) for x in parts)


def seeds(kernel: Kernel, target: Target) -> list[GemvConfig]:
    part = max(parts_of(kernel), key=lambda each: len(each.dot_products))
    outputs = sum(size_hint(each.rows) // size_hint(each.gemv_axes[1].extent) for each in parts_of(kernel))
    fewest = len(part.dot_products) * (1 + (len({x.inputs[0] for x in part.dot_products}) > 1))
    terms, found = _shortest_run(part), []
    if lies_by_columns(part):
        shapes = [(8, 8), (4, 8)]
    elif block_m(part) == 1 and _terms_in_a_load(part) == 8:
        shapes, found = [(2, terms)], _along_whole_lines(part, terms, fewest)
    else:
        shapes = [(2, terms), (4, terms)]
    for columns, run in [*shapes, (2, 8)]:
        columns = max(columns, fewest)
        warps_without_sharing = max(outputs * len(part.dot_products) // (8 * columns), 1)
        steps = -(-part.row_length // (4 * run))
        wanted = next_power_of_two(-(-16 * target.sm_count // warps_without_sharing))
        sharers = min(max(wanted, 2), 8, next_power_of_two(steps))
        most = max(min(MAX_LOADS * _terms_in_a_load(part), MAX_WEIGHTS) // (columns * run), 1)
        depths = (_even_depth(-(-steps // sharers), min(each, most)) for each in (2 if run > 8 else 4, most))
        found += [GemvConfig(4, columns, run, depth, 8, sharers) for depth in depths]
    valid = [each for each in dict.fromkeys(found) if is_valid(kernel, each)]
    return valid[:4] or [GemvConfig(4, 2, 8, 1, 4, 4)]


def _along_whole_lines(part: Kernel, terms: int, fewest: int) -> list[GemvConfig]:
    """For one row. A thread has all the loads in flight that it can: deep along K, or wide over the columns."""
    steps, found = -(-part.row_length // (32 * terms)), []
    for columns, depth in ((4, 4), (8, 1), (16, 1)):
        sharers = min(next_power_of_two(-(-steps // depth)), 16)
        warps = max(sharers, 4 if depth > 1 else 16)
        depth = _even_depth(-(-steps // sharers), depth)
        found.append(GemvConfig(32, max(columns, fewest), terms, depth, warps, sharers))
    return found


def _even_depth(steps: int, most: int) -> int:
    """The least that takes no more turns than `most` does."""
    return -(-steps // -(-steps // most))


def neighbours(kernel: Kernel, now: GemvConfig) -> Iterator[GemvConfig]:
    moves = [
        {"warps": 1},
        {"tiles": 1},
        {"depth": 1},
        {"sharers": 1, "depth": -1, "warps": 1},
        {"sharers": 1, "warps": 1},
        {"sharers": 1},
        {"columns": 1},
        {"columns": 1, "depth": -1},
        {"columns": 1, "depth": -1, "sharers": 1, "warps": 1},
    ]
    found = [
        replace(now, **{knob: int(getattr(now, knob) * 2.0 ** (sign * by)) for knob, by in move.items()})  # type: ignore[arg-type]
        for move in moves
        for sign in (1, -1)
    ]
    found += [replace(now, ahead=not now.ahead, depth=each) for each in (now.depth, now.depth // 2)]
    part = parts_of(kernel)[0]
    for each in dict.fromkeys(found):
        is_useful = is_valid(kernel, each) and each.terms * each.lanes * each.depth * each.sharers < 2 * part.row_length
        if is_useful and each.turns(part) * each.tiles > each.ahead:
            yield each
