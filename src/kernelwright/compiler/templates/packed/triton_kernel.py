"""Prints attention within sequences. A tile walks the keys of each sequence that it has rows of, and no others.

Where there are few tiles, the keys are split among several programs, whose results a second kernel joins.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelwright.compiler.codegen.base import Function, Generator, Rendered, generates, next_power_of_two
from kernelwright.compiler.ir.index import Axis, expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.ir.tiling import Role
from kernelwright.compiler.ir.values import Buffer, Load, Rewriter, Score, Value, walk
from kernelwright.compiler.templates.attention.payloads import is_second, second_features
from kernelwright.compiler.templates.attention.triton_kernel import NOTHING, AttentionPrinter, Span, spans
from kernelwright.compiler.templates.gemm.triton_config import LEAST_SIDE, Tile, count_tiles
from kernelwright.compiler.templates.packed.payloads import Packed

WARPGROUP_ROWS, MAX_SPLITS, LEAST_SPLIT_KEYS, MAX_ACCUMULATORS = 64, 64, 256, 200
LONG_SEQUENCE = 2048


@dataclass(frozen=True)
class PackedTile:
    block_m: int
    block_k: int
    warps: int
    stages: int
    splits: int = 1
    has_one_loop: bool = False
    """It masks every block. That saves filling the pipeline twice, which counts in short sequences."""
    registers: int = 0
    """A limit for each thread, so that more programs share an SM."""

    def plain(self, kernel: Kernel) -> Tile:
        return Tile(self.block_m, kernel.tiling.columns.extent, self.block_k, self.warps, self.stages)


SMALLEST = PackedTile(LEAST_SIDE, LEAST_SIDE, 4, 1, has_one_loop=True)


def sequences_of(kernel: Kernel) -> int:
    assert kernel.dot
    return max(
        (size_hint(each.buffer.numel) for each in walk(kernel.dot["first"]) if isinstance(each, Load)), default=1
    )


class PackedPrinter(AttentionPrinter):
    LOCALS = f"{AttentionPrinter.LOCALS} j j_ok origin lower sees skipped step owner seen sequence"
    LOCALS += " first end share split place partial_sums_ptr"
    LOCALS += " products second_query second_query2 second_keys second_keys2"
    LOCALS += " k_ok partial_peaks_ptr partial_masses_ptr"

    def __init__(self, kernel: Kernel, tile: PackedTile, partials: tuple[Buffer, ...]) -> None:
        super().__init__(kernel, tile.plain(kernel), None)
        self.splits, self.tile_config = tile.splits, tile
        self.in_hand: dict[tuple[Value, int], str] = {}
        """In the present step. Values are often the keys, or their first features."""
        self.second_spans = spans(axis) if (axis := second_features(self.dot)) else []
        self.buffers += partials
        self.parameters |= {each: f"{each.name}_ptr" for each in partials}
        (first,) = self.dot["first"]
        self.sequence = next((axis for axis in first.axes if axis.name == "sequence"), None)
        """If a tile's rows may belong to several."""

    def product(self, name: str) -> Function:
        self.open_rows(self.splits)
        self.load_query()
        for span in self.second_spans:
            self.load_span("second_query", "second_query", span, "None, :")
        for role in (each for each in ("seen", "skipped") if self.dot[each]):
            self.line(f"{role} = {self.text(self.dot[role][0])} + 0 * m")
        with self.each_sequence():
            self.find_keys()
            self.start_sums()
            self.hoist(self.dot["logit"], [self.tiling.batch, self.tiling.rows])
            self.walk()
            self.write_partials() if self.splits > 1 else self.write()
        limit = f", maxnreg={self.tile_config.registers}" * bool(self.tile_config.registers)
        return self.function(name, self.tiles * self.splits, f", num_stages={self.sizes.stages}{limit}")

    def load_span(self, name: str, role: Role, span: Span, spread: str) -> str:
        key = Rewriter({span.whole: expr(Axis("d", span.length)) + span.first})(self.dot[role][0]), span.size
        if key in self.in_hand:
            self.line(f"{(name := name + '2' * bool(span.first))} = {self.in_hand[key]}")
            return name
        self.in_hand[key] = super().load_span(name, role, span, spread)
        return self.in_hand[key]

    def joining(self, name: str) -> Function:
        self.open_rows(1)
        self.start_sums()
        mine, scale = self.mask([self.tiling.rows]), self.bare(self.dot["scale"][0])
        masking = f", mask={mine}, other=0" * bool(mine)
        with self.block(f"for split in range({self.splits}):"):
            self.place()
            self.line(f"logits = tl.load(partial_peaks_ptr + place{masking})")
            self.line("top = tl.maximum(peak, logits)")
            self.line(f"anchor = tl.where(top == {NOTHING}, 0, top)")
            self.line(f"fade, a = tl.exp2((peak - anchor) * {scale}), tl.exp2((logits - anchor) * {scale})")
            self.line(f"peak, mass = top, mass * fade + a * tl.load(partial_masses_ptr + place{masking})")
            for total, address in self.partial_addresses():
                self.line(f"{total} = {total} * fade + a * tl.load({address}{masking})")
        self.write()
        return self.function(name, self.tiles)

    def open_rows(self, splits: int) -> None:
        """Later rows come first, since under a causal mask they take longest."""
        tiling, down = self.tiling, self.counts[self.tiling.rows]
        self.line("program = tl.program_id(0)")
        if splits > 1:
            self.line(f"split, program = program % {splits}, program // {splits}")
        self.line(f"g, program = program % {tiling.batch.extent}, program // {tiling.batch.extent}")
        block = self.block_size(tiling.rows, self.sizes.block_m)
        self.origins = {tiling.rows: f"({down - 1} - program) * {block} + "} if down != 1 else {}
        self.open_axis(tiling.rows, f"tl.arange(0, {block})[:, None]")

    @contextmanager
    def each_sequence(self) -> Iterator[None]:
        if not self.sequence:
            yield
            return
        rows, count, owner = self.tiling.rows, self.extent(self.sequence), f"{self.text(self.dot['owner'][0])} + 0 * m"
        self.line(f"owner = {f'tl.where({self.masks[rows]}, {owner}, {count})' if rows in self.masks else owner}")
        self.line("sequence = tl.min(owner)")
        with self.block(f"while sequence < {count}:"):
            self.line("mine = owner == sequence")
            self.masks[rows] = "mine"
            yield
            self.line(f"sequence = tl.min(tl.where(owner > sequence, owner, {count}))")

    def find_keys(self) -> None:
        """The program's run from `first` to `end`. Each row's end at `edge`, and may start at `lower`."""
        size, mine = self.sizes.block_k, self.mask([self.tiling.rows])
        seen = f"tl.where({mine}, seen, 0)" if mine else "seen"
        self.line(f"origin = {self.text(self.dot['first'][0])}")
        self.line(f"edge = tl.minimum(origin + {seen}, {self.extent(self.tiling.k)})")
        self.line("first, end = origin, tl.max(edge)")
        if self.dot["skipped"]:
            self.line("lower = origin + skipped")
            self.line("first = tl.min(tl.where(lower < edge, lower, end))")
            if any(axis.name == "j" for each in self.dot["logit"] for axis in each.axes):  # for aligned loads
                self.line(f"first = tl.where(first < end, first - (first - origin) % {size}, end)")
        if self.splits > 1:
            self.line(f"share = tl.cdiv(end - first, {self.splits * size}) * {size}")
            self.line("first += split * share")
            self.line("end = tl.minimum(end, first + share)")
            self.line("edge = tl.minimum(edge, end)")

    def walk(self) -> None:
        """The blocks that every row sees whole get a loop that applies no mask."""
        size, has_lower = self.sizes.block_k, bool(self.dot["skipped"])
        if self.tile_config.has_one_loop:
            with self.block(f"for start in range(first, end, {size}):"):
                return self.step_on(is_masked=True)
        self.line(f"sees = edge > {'tl.maximum(lower, first)' if has_lower else 'first'}")
        late = f" + tl.cdiv(tl.max(tl.where(sees, tl.maximum(lower - first, 0), 0)), {size}) * {size}"
        self.line(f"first_whole = first{late * has_lower}")
        self.line(f"whole = tl.maximum(tl.min(tl.where(sees, edge, end)) - first_whole, 0) // {size} * {size}")
        with self.block(f"for start in range(first_whole, first_whole + whole, {size}):"):
            self.step_on(is_masked=False)
        head = "step in range(first, end - whole" if has_lower else "start in range(first + whole, end"
        with self.block(f"for {head}, {size}):"):
            if has_lower:
                self.line("start = step + tl.where(step < first_whole, 0, whole)")
            self.step_on(is_masked=True)
        for total in self.totals:
            self.line(f"{total} = tl.where(sees, {total}, 0)")
        return self.line(f"peak, mass = tl.where(sees, peak, {NOTHING}), tl.where(sees, mass, 0)")

    def modify_scores(self) -> None:
        (logit,), size = self.dot["logit"], self.sizes.block_k
        with self.scope():
            for axis in (each for each in logit.axes if each.name == "j"):
                self.define(
                    axis, f"tl.multiple_of(start - origin, {size}) + tl.arange(0, {size})[None, :]", 2 * axis.extent
                )
            if any(axis.name == "column" for axis in logit.axes):
                self.masks[Axis("column", self.tiling.k.extent)] = f"column < {self.extent(self.tiling.k)}"
            for each in (each for each in walk([logit]) if isinstance(each, Score)):
                self.known[each] = "products" if is_second(each) else "scores"
            self.line(f"scores = {self.text(logit)}")

    def start_sums(self) -> None:
        self.line(f"peak, mass = {self.column(NOTHING)}, {self.column('0')}")
        for total, span in zip(self.totals, self.column_spans, strict=True):
            self.line(f"{total} = tl.zeros([{self.sizes.block_m}, {span.size}], tl.float32)")

    def step_on(self, is_masked: bool) -> None:
        size, depth = self.sizes.block_k, self.tiling.k
        self.line(f"k = start + tl.arange(0, {size})[:, None]")
        if is_masked:
            self.masks[depth] = "k_ok"
            self.line("k_ok = k < end")
        keys = [self.load_span("keys", "keys", span, "None, :") for span in self.feature_spans]
        self.score_spans([f"tl.trans({each})" for each in keys])
        keys = [self.load_span("second_keys", "second_keys", span, "None, :") for span in self.second_spans]
        self.score_spans([f"tl.trans({each})" for each in keys], "second_query", "products")
        if is_masked or self.dot["logit"]:
            self.line(f"column = start + tl.arange(0, {size})[None, :]")
        if self.dot["logit"]:
            self.modify_scores()
        if is_masked:
            shown = "(lower <= column) & (column < edge)" if self.dot["skipped"] else "column < edge"
            self.line(f"scores = tl.where({shown}, scores, {0 if self.softmax == 'none' else NOTHING})")
        self.line("a = scores") if self.softmax == "none" else self.add_to_softmax()
        if self.softmax != "log":
            self.add_spans()
        self.masks.pop(depth, None)
        self.in_hand.clear()

    def add_to_softmax(self) -> None:
        scale = self.bare(self.dot["scale"][0])
        self.line("top = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))")
        self.line(f"anchor = tl.where(top == {NOTHING}, 0, top)")
        self.line(f"fade = tl.exp2((peak - anchor) * {scale})")
        self.line(f"a = tl.exp2((scores - anchor) * {scale}){f' * {self.unit}' * (self.unit > 1)}")
        self.line("peak, mass = top, tl.fma(mass, fade, tl.sum(a, 1, keep_dims=True))")

    def place(self) -> None:
        self.line(f"place = (g * {self.splits} + split) * {self.tiling.rows.extent} + m")

    def partial_addresses(self) -> Iterator[tuple[str, str]]:
        pitch = sum(span.size for span in self.column_spans)
        for total, span in zip(self.totals, self.column_spans, strict=True):
            yield (
                total,
                f"partial_sums_ptr + place * {pitch} + tl.arange({span.first}, {span.first + span.size})[None, :]",
            )

    def write_partials(self) -> None:
        masking = f", mask={mine}" if (mine := self.mask([self.tiling.rows])) else ""
        self.place()
        self.line(f"tl.store(partial_peaks_ptr + place, peak{masking})")
        self.line(f"tl.store(partial_masses_ptr + place, mass{masking})")
        for total, address in self.partial_addresses():
            self.line(f"tl.store({address}, {total}{masking})")

    def normalise(self) -> None:
        """With no mask, PyTorch's fp32 kernel gives NaN if all of a row's scores are -inf."""
        is_unmasked = self.softmax == "safe" and not (self.dot["logit"] or self.dot["skipped"])
        if not (is_unmasked and self.splits == 1 and self.tiling.payload_as(Packed).weight_parts > 1):
            return super().normalise()
        for total in self.totals:
            self.line(f"{total} = {total} / tl.where(edge > first, mass, 1)")
        return None

    def write(self) -> None:
        if self.softmax == "log":
            self.line(f"total += (peak * {self.bare(self.dot['scale'][0])} + tl.log2(mass)) * {math.log(2)}")
        else:
            self.normalise()
        self.finish()


@generates(Packed, "triton")
class TritonPacked(Generator):
    def widths(self, kernel: Kernel) -> tuple[int, int, int]:
        """The padded features and columns, and the bytes of each."""
        assert kernel.dot and kernel.tiling.chained_k
        features, columns = (
            sum(x.size for x in spans(axis)) for axis in (kernel.tiling.chained_k, kernel.tiling.columns)
        )
        features += sum(x.size for x in spans(second)) if (second := second_features(kernel.dot)) else 0
        return features, columns, next(x.buffer.dtype.itemsize for x in kernel.dot["b"] if isinstance(x, Load))

    def shared_bytes(self, kernel: Kernel, tile: PackedTile) -> int:
        """A bound. In fp32, each operand is also held in two parts. Loads through a table get half the stages."""
        assert kernel.dot
        features, columns, size = self.widths(kernel)
        (keys,), (values,), tiling = kernel.dot["keys"], kernel.dot["b"], kernel.tiling
        assert tiling.chained_k
        are_keys = Rewriter({tiling.columns: expr(tiling.chained_k)})(values) is keys
        columns *= not (
            are_keys and columns in (spans(tiling.chained_k)[0].size, sum(x.size for x in spans(tiling.chained_k)))
        )
        buffers = (tile.stages + 1) // 2 if kernel.dot["key_rows"] else tile.stages
        buffers -= buffers > 1 and not (self.target.mma != "mma.sync" and tile.block_m >= WARPGROUP_ROWS)
        held = tile.block_m * (features * size * size // 2 + 4 * tile.block_k * (tile.block_m < WARPGROUP_ROWS))
        tiled = (
            x for x in walk(kernel.dot["logit"]) if isinstance(x, Load) and {"j", "column"} & {a.name for a in x.axes}
        )
        rows = tiling.rows
        held += (
            tile.stages
            * tile.block_k
            * sum(x.buffer.dtype.itemsize * (tile.block_m if rows in x.axes else 1) for x in tiled)
        )
        return held + (buffers + 2 * (size > 2)) * tile.block_k * (features + columns) * size + 2048

    def is_valid(self, kernel: Kernel, tile: Any) -> bool:
        assert kernel.dot
        if not isinstance(tile, PackedTile) or not (2 <= tile.warps <= 8 and 1 <= tile.stages <= 7):
            return False
        tiling, (_, columns, _) = kernel.tiling, self.widths(kernel)
        sized = LEAST_SIDE <= tile.block_m <= min(max(next_power_of_two(tiling.rows.extent), WARPGROUP_ROWS), 128)
        sized &= LEAST_SIDE <= tile.block_k <= 128 and 1 <= tile.splits <= MAX_SPLITS
        sized &= (
            tile.splits == 1
            or size_hint(count_tiles(kernel, tile.plain(kernel))) * tile.splits <= 16 * self.target.sm_count
        )
        sized &= tile.splits == 1 or tiling.payload_as(Packed).softmax in ("plain", "safe")
        fits = (
            tile.block_m * (columns + tile.block_k * (2 if kernel.dot["second_keys"] else 1))
            <= MAX_ACCUMULATORS * 32 * tile.warps
        )
        return sized and fits and self.shared_bytes(kernel, tile) <= self.target.shared_bytes

    def seeds(self, kernel: Kernel) -> list[PackedTile]:
        valid = [each for each in self.shapes(kernel) if self.is_valid(kernel, each)][:3] or [SMALLEST]
        split = (replace(each, splits=self.splits(kernel, each)) for each in valid)
        return [new if self.is_valid(kernel, new) else old for old, new in zip(valid, split, strict=True)]

    def shapes(self, kernel: Kernel) -> Iterator[PackedTile]:
        """The best first. Two programs on an SM hide each other's start, and each other's softmax."""
        assert kernel.dot
        tiling, sequences, (_, columns, _) = kernel.tiling, sequences_of(kernel), self.widths(kernel)
        is_mixed = any(axis.name == "sequence" for axis in kernel.dot["first"][0].axes)
        rows = next_power_of_two(size_hint(tiling.rows.extent) // (sequences if is_mixed else 1))

        def fills_gpu(tile: PackedTile) -> bool:
            return size_hint(count_tiles(kernel, tile.plain(kernel))) >= self.target.sm_count

        halves = [PackedTile(WARPGROUP_ROWS, 64, 4, stages) for stages in (3, 2)]
        twice = [each for each in halves if 2 * (self.shared_bytes(kernel, each) - 1024) <= self.target.shared_bytes]
        if rows > WARPGROUP_ROWS and fills_gpu(large := PackedTile(128, 64, 8, 3)):
            if not twice:
                yield from (large, replace(large, stages=2))
            elif not is_mixed and size_hint(tiling.k.extent) >= LONG_SEQUENCE * sequences and not kernel.dot["logit"]:
                yield from [replace(large, registers=128), large][:: 1 if columns < 128 else -1]
        if rows >= WARPGROUP_ROWS:
            yield from (*(twice or halves), replace(halves[1], has_one_loop=True), replace(halves[1], block_k=32))
        few = replace(SMALLEST, block_m=min(max(rows, LEAST_SIDE), 32) if columns <= 256 else LEAST_SIDE, block_k=64)
        if columns > 256:
            yield replace(few, warps=8, stages=2)
        elif fills_gpu(few):
            yield replace(few, warps=2 if columns * few.block_m <= 2048 else 4, stages=3)
        else:
            yield replace(few, block_k=128, stages=3)
        yield from (replace(few, stages=3), replace(few, block_k=32, stages=3), replace(SMALLEST, stages=2))

    def splits(self, kernel: Kernel, tile: PackedTile) -> int:
        """Enough to fill the GPU, unless a second launch would cost more."""
        keys = size_hint(kernel.tiling.k.extent) // sequences_of(kernel)
        wanted = (2 if tile.block_m < WARPGROUP_ROWS else 1) * self.target.sm_count
        wanted //= size_hint(count_tiles(kernel, tile.plain(kernel)))
        count = min(wanted, keys // LEAST_SPLIT_KEYS, MAX_SPLITS)
        return 1 << count.bit_length() - 1 if count > 1 and keys >= 4 * LEAST_SPLIT_KEYS else 1

    def neighbours(self, kernel: Kernel, now: PackedTile) -> Iterator[PackedTile]:
        moves = [replace(now, stages=now.stages + step) for step in (1, -1)]
        for knobs in (["block_k"], ["block_m", "warps"], ["splits"], ["warps"], ["block_m"]):
            moves += [replace(now, **{knob: getattr(now, knob) * by // 2 for knob in knobs}) for by in (4, 1)]
        moves += [replace(now, has_one_loop=not now.has_one_loop), replace(now, registers=0 if now.registers else 128)]
        return (each for each in moves if self.is_valid(kernel, each))

    def render(self, kernel: Kernel, tile: PackedTile, name: str, checks: bool) -> Rendered:
        if tile.splits == 1:
            return Rendered((PackedPrinter(kernel, tile, ()).product(name),))
        rows = kernel.tiling.batch.extent * tile.splits * kernel.tiling.rows.extent
        sizes = {"sums": rows * self.widths(kernel)[1], "peaks": rows, "masses": rows}
        partials = tuple(Buffer(f"partial_{each}", (size,), (1,), torch.float32) for each, size in sizes.items())
        joined = PackedPrinter(kernel, replace(tile, block_m=LEAST_SIDE, warps=4), partials).joining(f"{name}_join")
        return Rendered((PackedPrinter(kernel, tile, partials).product(name), joined))
