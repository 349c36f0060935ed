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
    lead: int = 0
    """How many turns beyond those loads are asked into the L2 cache."""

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


def seeds(kernel: Kernel, target: Target) -> list[GemvConfig]:
    """Each thread has all the loads in flight that it can, and warps share sums until the GPU is full."""
    part = max(parts_of(kernel), key=lambda each: len(each.dot_products))
    products, whole = len(part.dot_products), _terms_in_a_load(part)
    terms = _shortest_run(part)
    is_wide = block_m(part) == 1 and whole == 8
    shapes = [(32, 4, terms), (32, 2, terms)] * is_wide + [(4, 2, terms), (4, 4, terms)]
    shapes = [(4, 8, 8), (4, 4, 8)] if lies_by_columns(part) else shapes
    total = sum(
        size_hint(each.rows) // size_hint(each.gemv_axes[1].extent) * len(each.dot_products)
        for each in parts_of(kernel)
    )
    found = []
    for lanes, columns, run in [*shapes, (4, 2, 8)]:
        columns = max(columns, products * (1 + (len({x.inputs[0] for x in part.dot_products}) > 1)))
        steps = -(-part.row_length // (run * lanes))
        most = max(min(MAX_LOADS * whole, MAX_WEIGHTS) // (columns * run), 1)
        groups = total // (columns * 32 // lanes)
        wanted = (
            next_power_of_two(-(-steps // most))
            if lanes == 32
            else next_power_of_two(-(-16 * target.sm_count // max(groups, 1)))
        )
        sharers = min(wanted, 16, next_power_of_two(steps))
        turns = -(-steps // (sharers * most))
        found.append(GemvConfig(lanes, columns, run, -(-steps // (sharers * turns)), max(sharers, 4), sharers))
    return [each for each in dict.fromkeys(found) if is_valid(kernel, each)][:3] or [GemvConfig(4, 2, 8, 1, 4, 4)]


def neighbours(kernel: Kernel, now: GemvConfig) -> Iterator[GemvConfig]:
    moves = [
        {"warps": 1},
        {"tiles": 1},
        {"depth": 1},
        {"sharers": 1, "depth": -1, "warps": 1},
        {"sharers": 1, "warps": 1},
        {"sharers": 1},
        {"columns": 1, "depth": -1},
        {"columns": 1, "depth": -1, "sharers": 1, "warps": 1},
    ]
    found = [
        replace(now, **{knob: int(getattr(now, knob) * 2.0 ** (sign * by)) for knob, by in move.items()})  # type: ignore[arg-type]
        for move in moves
        for sign in (1, -1)
    ]
    found += [replace(now, ahead=not now.ahead, depth=each) for each in (now.depth, now.depth // 2)]
    found += [replace(now, lead=each) for each in (now.lead // 2, 2 * now.lead or 1)]
    part = parts_of(kernel)[0]
    for each in dict.fromkeys(found):
        is_useful = is_valid(kernel, each) and each.terms * each.lanes * each.depth * each.sharers < 2 * part.row_length
        if is_useful and each.turns(part) * each.tiles > max(each.ahead, each.lead):
            yield each
