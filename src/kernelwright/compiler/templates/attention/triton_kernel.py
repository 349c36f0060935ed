"""Prints attention: each tile of rows walks the keys with a running softmax, and never stores a score."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from kernelwright.compiler.codegen.base import generates, next_power_of_two
from kernelwright.compiler.ir.contractions import Softmax
from kernelwright.compiler.ir.index import Axis
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.ir.tiling import Role
from kernelwright.compiler.ir.values import Score, walk
from kernelwright.compiler.templates.attention.payloads import Flash
from kernelwright.compiler.templates.gemm.formats import least_sum
from kernelwright.compiler.templates.gemm.triton_config import LEAST_SIDE
from kernelwright.compiler.templates.gemm.triton_generator import TritonGemm
from kernelwright.compiler.templates.gemm.triton_kernel import FEW_LINES, GemmPrinter

LOG2_E = math.log2(math.e)
NOTHING = 'float("-inf")'


class AttentionPrinter(GemmPrinter):
    LOCALS = f"{GemmPrinter.LOCALS} d query query_low query_scale keys keys_low"
    LOCALS += " scores logits tiny peak top anchor mass fade reach edge whole first_whole"

    @property
    def features(self) -> Axis:
        assert self.tiling.chained_k
        return self.tiling.chained_k

    @property
    def softmax(self) -> Softmax:
        return self.tiling.payload_as(Flash).softmax

    @property
    def scales_a_in_registers(self) -> bool:
        return self.tiling.is_scaled and self.softmax == "none"

    def steps(self) -> None:
        self.walk_keys(self.sizes.block_k, exact=False)

    def exact_steps(self) -> None:
        self.walk_keys(LEAST_SIDE, exact=True)
        self.normalise()

    def walk_keys(self, size: int, exact: bool) -> None:
        tiling, rows = self.tiling, self.sizes.block_m
        scaled, width = tiling.is_scaled and not exact, max(next_power_of_two(self.features.extent), LEAST_SIDE)
        self.define(self.features, f"tl.arange(0, {width})[None, :]", width)
        self.load_parts("query", "query", [tiling.rows, self.features], [rows, width])
        if scaled:
            self.line("query, query_low, query_scale = halves(query)")
            self.line(f"tiny = {self.column('0')}")
        if self.softmax != "none":
            self.line(f"peak, mass = {self.column(NOTHING)}, {self.column('0')}")
            for sink in self.dot["sink"]:
                with self.scope():
                    self.line(f"peak, mass = tl.maximum(peak, {self.text(sink)}), mass + {16384 if scaled else 1}")
        elif scaled:
            self.line(f"largest = {self.column('0')}")
        if scaled and tiling.parts > 1 and size_hint(tiling.width) < FEW_LINES:
            self.partial_sums = "reach"
            self.line("reach = total")
        self.define(self.features, f"tl.arange(0, {width})[:, None]", width)
        if self.dot["holes"]:
            with self.each_unmasked_step(size):
                self.step(size, exact, is_masked=False)
        with self.each_step(size):
            self.step(size, exact, is_masked=True)
        self.masks.pop(tiling.k, None)

    def step(self, size: int, exact: bool, is_masked: bool) -> None:
        tiling, width = self.tiling, max(next_power_of_two(self.features.extent), LEAST_SIDE)
        scaled = tiling.is_scaled and not exact

        def place(spread: str) -> None:
            self.define(tiling.k, f"start + tl.arange(0, {size})[{spread}]", size if is_masked else 1)

        place("None, :")
        self.fetch("keys", "keys", "exact_keys", [self.features, tiling.k], [width, size], exact)
        self.score(scaled, exact)
        self.weigh("logit" if is_masked else "logit_unmasked", scaled)
        place(":, None")
        self.fetch("b", "b", "exact_b", [tiling.k, tiling.columns], [size, self.width], exact)
        self.add_values(scaled, exact)
        if self.partial_sums:
            self.line(f"reach = tl.maximum(reach{' * fade' * (self.softmax != 'none')}, tl.abs(total))")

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
        with self.block(
            f"for {'edge' if skips else 'start'} in range({self.visible(size)}{' - whole' * skips}, {size}):"
        ):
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
            text, mask = self.text(logit), self.mask([self.tiling.k])
        beyond = NOTHING if has_softmax else "0"
        self.line(f"{'logits' if has_softmax else 'a'} = {f'tl.where({mask}, {text}, {beyond})' if mask else text}")
        if has_softmax:
            self.line("top = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))")
            self.line(f"anchor = tl.where(top == {NOTHING}, 0, top)")
            self.line(f"fade = tl.exp2((peak - anchor) * {LOG2_E})")
            self.line(f"a = tl.exp2((logits - anchor) * {LOG2_E}){' * 16384' * scaled}")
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
            self.line(f"total = total / {divisor}")

    def settle(self) -> None:
        if self.tiling.is_scaled:
            chance = 4 + (self.sizes.block_m * size_hint(self.tiling.k.extent) >> 17)
            self.scale_back(f" + tl.where(tl.sum(tiny) < {chance}, 0, 1)")
        self.normalise()


@generates(Flash, "triton")
class TritonAttention(TritonGemm):
    printer = AttentionPrinter
