"""Prints attention: each tile of rows walks the keys with a running softmax, and never stores a score."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import NamedTuple

import torch

from kernelwright.compiler.codegen.base import generates, next_power_of_two
from kernelwright.compiler.ir.contractions import Softmax
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.index import Axis, expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.sizes import divides, size_hint
from kernelwright.compiler.ir.tiling import Role
from kernelwright.compiler.ir.values import Buffer, Literal, Load, Op, ReduceOp, Rewriter, Score, Value, walk
from kernelwright.compiler.templates.attention.payloads import Flash
from kernelwright.compiler.templates.gemm.formats import least_sum
from kernelwright.compiler.templates.gemm.triton_config import LEAST_SIDE, Tile
from kernelwright.compiler.templates.gemm.triton_generator import TritonGemm
from kernelwright.compiler.templates.gemm.triton_kernel import FEW_LINES, GemmPrinter

LOG2_E = math.log2(math.e)
NOTHING = 'float("-inf")'
IN_L2, MANY_KEYS = 32 << 20, 512
COARSE = 2.0**26
"""From here a product's rounding error is too large for an exponent, and its factor is one that leaves none."""


class Span(NamedTuple):
    """Some of an axis, in a tile's side of this size."""

    whole: Axis
    first: int
    length: int
    size: int


def spans(axis: Axis) -> list[Span]:
    """Sides are powers of two, so 72 features take 64 and 16, and not 128."""
    size = max(next_power_of_two(axis.extent), LEAST_SIDE)
    half = size // 2
    if (rest := max(next_power_of_two(axis.extent - half), LEAST_SIDE)) >= half:
        return [Span(axis, 0, axis.extent, size)]
    return [Span(axis, 0, half, half), Span(axis, half, axis.extent - half, rest)]


def _shown(logit: Value) -> Value:
    """Without the masks that fill with -inf."""
    match logit:
        case Op(op="where", inputs=(mask, x, Literal(number=number)) | (mask, Literal(number=number), x)):
            is_mask = number == -math.inf and not any(isinstance(each, Score) for each in walk([mask]))
            return _shown(x) if is_mask else logit
    return logit


def _factor(logit: Value) -> float:
    """0 unless it is the scores times a number."""
    match logit:
        case Op(op="mul", inputs=(Score(), Literal(number=number)) | (Literal(number=number), Score())):
            return float(number)
    return 0


class AttentionPrinter(GemmPrinter):
    LOCALS = f"{GemmPrinter.LOCALS} d query query_low query_scale keys keys_low"
    LOCALS += " scores logits tiny peak top anchor mass fade rate reach edge whole first_whole"
    LOCALS += " query2 keys2 b2 total2 a_rest query_d query2_d keys_d keys2_d b_n b2_n"

    def __init__(self, kernel: Kernel, tile: Tile, recompute: Buffer | None) -> None:
        super().__init__(kernel, tile, recompute)
        self.feature_spans, self.column_spans = spans(self.features), spans(self.tiling.columns)
        if self.tiling.is_scaled or any(isinstance(value, ReduceOp) for value in kernel.values):
            self.column_spans = [Span(self.tiling.columns, 0, self.tiling.columns.extent, self.width)]
        self.width = self.blocks[self.tiling.columns] = self.column_spans[0].size
        self.totals = ["total", "total2"][: len(self.column_spans)]
        self.weight_parts = self.tiling.payload_as(Flash).weight_parts
        self.stored = next(each.buffer.dtype for each in self.dot["b"] if isinstance(each, Load))
        self.unit = 16384 if self.weight_parts > 1 and self.stored == torch.float16 else 1
        """The largest weight. Small ones then keep their low parts in fp16."""

    @property
    def features(self) -> Axis:
        assert self.tiling.chained_k
        return self.tiling.chained_k

    @property
    def softmax(self) -> Softmax:
        return self.tiling.payload_as(Flash).softmax

    @property
    def is_narrow(self) -> bool:
        """Whether the weights are rounded to 16 bits, so that an exponent may be one fused multiply-add."""
        return self.tiling.format == "plain" and self.stored in HALVES and self.weight_parts == 1

    @cached_property
    def scaling(self) -> Value | None:
        """The scores times a number, if the logits that are shown are just that. It joins the exponent's factor."""
        found = set(map(_shown, self.dot["logit"] + self.dot["logit_unmasked"]))
        is_free = self.is_narrow and self.softmax != "none" and not self.dot["sink"] and len(found) == 1
        return shown if is_free and 0 < _factor(shown := found.pop()) <= 1 else None

    @property
    def scales_a_in_registers(self) -> bool:
        return self.tiling.is_scaled and self.softmax == "none"

    def take_batch(self, tiles: int) -> None:
        """Later rows come first, since under a causal mask they take longest: of all heads, if L2 holds their keys."""
        if tiles == 1 or not (self.dot["hidden"] or self.dot["skipped"]):
            return super().take_batch(tiles)
        buffers = {each.buffer for each in self.dot["keys"] + self.dot["b"] if isinstance(each, Load)}
        if (batch := self.tiling.batch.extent) != 1 and sum(size_hint(each.nbytes) for each in buffers) <= IN_L2:
            self.line(f"g, program = program % {batch}, program // {batch}")
        else:
            super().take_batch(tiles)
        return self.line(f"program = {tiles - 1} - program")

    def steps(self) -> None:
        self.walk_keys(self.sizes.block_k, exact=False)

    def exact_steps(self) -> None:
        self.walk_keys(LEAST_SIDE, exact=True)
        self.normalise()

    def walk_keys(self, size: int, exact: bool) -> None:
        tiling, rows = self.tiling, self.sizes.block_m
        scaled, width = tiling.is_scaled and not exact, max(next_power_of_two(self.features.extent), LEAST_SIDE)
        if tiling.is_scaled:
            self.define(self.features, f"tl.arange(0, {width})[None, :]", width)
            self.load_parts("query", "query", [tiling.rows, self.features], [rows, width])
        else:
            self.load_query()
            for span in self.column_spans[1:]:
                self.line(f"total2 = tl.zeros([{rows}, {span.size}], tl.float32)")
        if scaled:
            self.line("query, query_low, query_scale = halves(query)")
            self.line(f"tiny = {self.column('0')}")
        if self.softmax != "none":
            self.line(f"peak, mass = {self.column(NOTHING)}, {self.column('0')}")
            for sink in self.dot["sink"]:
                with self.scope():
                    self.line(
                        f"peak, mass = tl.maximum(peak, {self.text(sink)}), mass + {16384 if scaled else self.unit}"
                    )
        elif scaled:
            self.line(f"largest = {self.column('0')}")
        if scaled and tiling.parts > 1 and size_hint(tiling.width) < FEW_LINES:
            self.partial_sums = "reach"
            self.line("reach = total")
        if tiling.is_scaled:
            self.define(self.features, f"tl.arange(0, {width})[:, None]", width)
        if self.dot["holes"]:
            with self.each_unmasked_step(size):
                self.step(size, exact, is_masked=False)
        elif self.has_short_tail(size):
            self.line(f"whole = {self.extent(tiling.k)} // {size} * {size}")
            with self.block(f"for start in range(0, whole, {size}):"):
                self.step(size, exact, is_masked=False)
        with self.each_step(size):
            self.step(size, exact, is_masked=True)
        self.masks.pop(tiling.k, None)

    def has_short_tail(self, size: int) -> bool:
        """Whether only the last of many blocks of keys needs a mask."""
        keys, is_dense = self.tiling.k.extent, not (self.dot["hidden"] or self.dot["skipped"])
        return is_dense and self.is_narrow and size_hint(keys) >= MANY_KEYS and not divides(size, keys)

    def step(self, size: int, exact: bool, is_masked: bool) -> None:
        tiling, width = self.tiling, max(next_power_of_two(self.features.extent), LEAST_SIDE)
        scaled = tiling.is_scaled and not exact
        logit: Role = "logit" if is_masked or not self.dot["holes"] else "logit_unmasked"

        def place(spread: str) -> None:
            self.define(tiling.k, f"start + tl.arange(0, {size})[{spread}]", size if is_masked else 1)

        place("None, :")
        if not tiling.is_scaled:
            self.score_spans([self.load_span("keys", "keys", span, ":, None") for span in self.feature_spans])
            self.weigh(logit, scaled)
            place(":, None")
            return self.add_spans()
        self.fetch("keys", "keys", "exact_keys", [self.features, tiling.k], [width, size], exact)
        self.score(scaled, exact)
        self.weigh(logit, scaled)
        place(":, None")
        self.fetch("b", "b", "exact_b", [tiling.k, tiling.columns], [size, self.width], exact)
        self.add_values(scaled, exact)
        if self.partial_sums:
            self.line(f"reach = tl.maximum(reach{' * fade' * (self.softmax != 'none')}, tl.abs(total))")

    def load_span(self, name: str, role: Role, span: Span, spread: str) -> str:
        """Gives the variable. Its other side is the rows or the keys."""
        name += "2" * bool(span.first)
        along, side = (
            Axis(f"{name}_{span.whole.name}", span.length),
            self.tiling.rows if "query" in role else self.tiling.k,
        )
        load = Rewriter({span.whole: expr(along) + span.first})(self.dot[role][0])
        assert isinstance(load, Load)
        self.define(along, f"tl.arange(0, {span.size})[{spread}]", span.size)
        axes = load.axes | {along, side}
        mask = self.mask(axes, load.conditions)
        self.line(f"{name} = tl.load({self.address(load, axes)}{f', mask={mask}, other=0' if mask else ''})")
        return name

    def load_query(self) -> None:
        for span in self.feature_spans:
            self.load_span("query", "query", span, "None, :")

    @property
    def precision(self) -> str:
        return ', input_precision="tf32x3"' * (self.stored == torch.float32 and self.tiling.format == "plain")

    def score_spans(self, keys: Sequence[str], queries: str = "query", name: str = "scores") -> None:
        for query, key, earlier in zip((queries, f"{queries}2"), keys, ("", f", {name}"), strict=False):
            self.line(f"{name} = tl.dot({query}, {key}{earlier}{self.precision})")

    def add_spans(self) -> None:
        values = [self.load_span("b", "b", span, "None, :") for span in self.column_spans]
        parts = ["a", "a_low", "a_rest"][: self.weight_parts]
        for part, rest in itertools.pairwise(parts):
            self.line(f"{rest} = {part} - {part}.to(b.dtype).to(tl.float32)")
        for total, value in zip(self.totals, values, strict=True):
            faded = total + " * fade" * (self.softmax != "none")
            is_wide = self.weight_parts > 1 or self.precision  # then added outside the tensor core, which truncates
            text = "" if is_wide else f", {faded}"
            for part in reversed(parts):
                text = f", tl.dot({part}.to(b.dtype), {value}{text}{self.precision})"
            self.line(f"{total} = {f'tl.fma({faded}, 1.0{text})' if is_wide else text[2:]}")

    def each_unmasked_step(self, size: int) -> AbstractContextManager[None]:
        """Over the blocks of keys that every row of the tile sees whole."""
        with self.scope():
            before, after = (f"tl.maximum(tl.max({self.text(each)} + 0 * m), 0)" for each in self.dot["hidden"])
            holes = f"tl.max(tl.abs({self.text(self.dot['holes'][0])} + 0 * m))"
        self.line(f"first_whole = tl.cdiv({before}, {size}) * {size}")
        self.line(f"whole = tl.maximum({self.extent(self.tiling.k)} - {after} - first_whole, 0)")
        self.line(f"whole = tl.where({holes} == 0, whole, 0) // {size} * {size}")
        return self.block(f"for start in range(first_whole, first_whole + whole, {size}):")

    @contextmanager
    def each_step(self, size: int) -> Iterator[None]:
        skips = bool(self.dot["holes"])
        keys = f"whole, {self.extent(self.tiling.k)}" if self.has_short_tail(size) else self.visible(size)
        with self.block(f"for {'edge' if skips else 'start'} in range({keys}{' - whole' * skips}, {size}):"):
            if skips:
                self.line("start = edge + tl.where(edge < first_whole, 0, whole)")
            yield

    def fetch(
        self, name: str, role: Role, exact_role: Role, axes: Sequence[Axis], shape: list[int], exact: bool
    ) -> None:
        if not exact:
            return self.load_parts(name, role, axes, shape)
        with self.scope():
            text, mask = self.text(self.dot[exact_role][0]), self.mask(axes)
        self.line(f"{name} = tl.broadcast_to({f'tl.where({mask}, {text}, 0)' if mask else text}, {shape})")

    def score(self, scaled: bool, exact: bool) -> None:
        self.line(f"scores = {self.multiplied('query', 'keys', exact)}")
        if scaled:
            least = least_sum(self.tiling.format, self.features.extent)
            least //= 16 if self.tiling.parts > 1 else 1  # so that fewer than one in 2^17 is tiny by chance
            self.line(f"tiny += tl.sum(tl.where(is_tiny(scores, {least}), 1.0, scores * 0), 1, keep_dims=True)")
            self.line(f"scores = scores * query_scale * {self.scale(self.dot['key_scale'][0], 'None, :')}")

    def weigh(self, role: Role, scaled: bool) -> None:
        (logit,), has_softmax = self.dot[role], self.softmax != "none"
        with self.scope():
            self.known.update({each: "scores" for each in walk([logit]) if isinstance(each, Score)})
            self.known.update({self.scaling: "scores"} if self.scaling else {})
            text, mask = self.text(logit), self.mask([self.tiling.k])
        beyond = NOTHING if has_softmax else "0"
        self.line(f"{'logits' if has_softmax else 'a'} = {f'tl.where({mask}, {text}, {beyond})' if mask else text}")
        if has_softmax:
            unit = 16384 if scaled else self.unit
            self.line("top = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))")
            self.line(f"anchor = tl.where(top == {NOTHING}, 0, top)")
            rate = LOG2_E * (_factor(self.scaling) if self.scaling else 1)
            self.line(f"fade = tl.exp2((peak - anchor) * {rate})")
            if self.is_narrow:
                exact = 2.0 ** math.floor(math.log2(rate))
                self.line(f"rate = tl.where(tl.abs(anchor) < {COARSE / rate:.4g}, {rate}, {exact})")
                self.line("a = tl.exp2(tl.fma(logits, rate, -anchor * rate))")
            else:
                self.line(f"a = tl.exp2((logits - anchor) * {rate}){f' * {unit}' * (unit > 1)}")
            self.line("peak, mass = top, tl.fma(mass, fade, tl.sum(a, 1, keep_dims=True))")

    def add_values(self, scaled: bool, exact: bool) -> None:
        if self.softmax == "none" and scaled:
            return self.add_in_registers()
        if scaled and self.tiling.parts > 1:
            self.line("a, a_low = high_and_low(a)")
            return self.line(f"total = tl.fma(total, fade, {self.multiplied('a', 'b')})")
        faded = "total" + " * fade" * (self.softmax != "none")
        precision = ', input_precision="ieee"' * exact
        return self.line(f"total = tl.dot(a.to(b.dtype), b, {faded}{precision})")

    def normalise(self) -> None:
        if self.softmax != "none":
            divisor = "tl.where(mass == 0, 1, mass)" if self.softmax == "safe" else "mass"
            for total in self.totals:
                self.line(f"{total} = {total} / {divisor}")

    def finish(self) -> None:
        columns, whole = self.tiling.columns, self.kernel
        for span in self.column_spans:
            if span.first:
                self.line("total = total2")
            with self.scope():
                self.begin(whole)
                self.masks.pop(columns, None)
                places = f"tl.arange({span.first}, {span.first + span.size})[None, :]"
                self.define(columns, places, 1 if span.length == span.size else 2 * columns.extent)
                super().finish()

    def settle(self) -> None:
        if self.tiling.is_scaled:
            chance = 4 + (self.sizes.block_m * size_hint(self.tiling.k.extent) >> 17)
            self.scale_back(f" + tl.where(tl.sum(tiny) < {chance}, 0, 1)")
        self.normalise()


@generates(Flash, "triton")
class TritonAttention(TritonGemm):
    printer = AttentionPrinter
