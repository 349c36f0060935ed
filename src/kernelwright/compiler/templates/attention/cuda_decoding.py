"""Attention from one query of each head, in CUDA C++, split over the keys.

A block takes heads that share their keys, which are the rows of its products. Each warp takes 16 keys at a time,
straight from memory into the tensor cores' registers. The warps join their results in shared memory, and then the
blocks of a cluster do.
"""

import itertools
from dataclasses import dataclass

from kernelwright.compiler.codegen.base import Function, Rendered, generates, next_power_of_two
from kernelwright.compiler.codegen.cuda.dependent import DependentPrinter
from kernelwright.compiler.codegen.cuda.generator import CudaGenerator
from kernelwright.compiler.codegen.cuda.vector_loads import placement
from kernelwright.compiler.codegen.epilogue import epilogue
from kernelwright.compiler.ir.dtypes import short_name
from kernelwright.compiler.ir.index import Axis, Expr, Within, expr, unravel
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.ir.values import Load, Score, Value, walk
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.attention.payloads import Decoding

KEYS, MAX_SHARED_BYTES = 16, 64 << 10


@dataclass(frozen=True)
class DecodingConfig:
    heads: int
    """In a block."""
    splits: int
    """The blocks of a cluster."""
    warps: int


@generates(Decoding, "cuda")
class DecodingGenerator(CudaGenerator):
    def is_valid(self, kernel: Kernel, config: DecodingConfig) -> bool:
        tiling = kernel.tiling
        shared_bytes = 4 * (config.warps + 1) * config.heads * (tiling.columns.extent + 2)
        sized = 1 <= config.heads <= min(8, tiling.rows.extent) and 1 <= config.splits <= 8 and 2 <= config.warps <= 8
        return sized and shared_bytes <= MAX_SHARED_BYTES

    def seeds(self, kernel: Kernel) -> list[DecodingConfig]:
        group, batch = kernel.tiling.rows.extent, size_hint(kernel.tiling.batch.extent)
        heads = -(-group // -(-group // 8))
        while heads % 2 == 0 and 16 * batch * (group // heads) <= self.target.sm_count // 2:
            heads //= 2
        splits = min(next_power_of_two(self.target.sm_count // (batch * -(-group // heads))), 8)
        tries = (DecodingConfig(heads, splits, warps) for warps in (8, 4, 2))
        return [each for each in tries if self.is_valid(kernel, each)][:2]

    def render(self, kernel: Kernel, config: DecodingConfig, name: str, checks: bool) -> Rendered:
        return self.rendered(DecodingPrinter(kernel, config, self.target, checks, self.reserved_names()).function(name))


class DecodingPrinter(DependentPrinter):
    LOCALS = "g m n k d at top split first last start head quad sums scores weights peak mass anchor fade high own"
    LOCALS += " joined shares all total row feature following"

    def __init__(
        self, kernel: Kernel, config: DecodingConfig, target: Target, checks: bool, reserved: set[str]
    ) -> None:
        super().__init__(kernel, target, checks, [*reserved, *self.LOCALS.split(), *(f"key{at}" for at in range(6))])
        assert kernel.dot
        assert kernel.tiling.chained_k
        self.dot, self.tiling, self.config, self.features = kernel.dot, kernel.tiling, config, kernel.tiling.chained_k
        self.dtype = next(each for each in walk(self.dot["keys"]) if isinstance(each, Load)).buffer.dtype
        self.lane, self.warp = expr(Axis("lane", 32)), expr(Axis("warp", config.warps))
        self.pitch = self.tiling.columns.extent + 2
        """A row of partial results: its peak, its mass and its sums."""

    def function(self, name: str) -> Function:
        tiling, config = self.tiling, self.config
        counts = (tiling.batch.extent, -(-tiling.rows.extent // config.heads), config.splits)
        batch, heads, split = unravel(expr(Axis("block", blocks := counts[0] * counts[1] * counts[2])), counts)
        self.open()
        self.variable("g", batch)
        self.top, self.split = self.variable("top", heads * config.heads), self.variable("split", split)
        self.own = (self.split * config.warps + self.warp) * KEYS
        if self.is_dependent:
            self.prefetch((self.own + self.lane % KEYS).capped(tiling.k.extent - 1))
        self.wait()
        with self.block("{", "}"):
            self.variable("m", (self.top + (self.lane // 4).capped(config.heads - 1)).capped(tiling.rows.extent - 1))
            self.walk_keys()
        self.line("__syncthreads();")
        self.join()
        shared_bytes = -(-4 * (config.warps + 1) * config.heads * self.pitch // 16) * 16
        return self.close(name, blocks, 32 * config.warps, shared_bytes, config.splits)

    def prefetch(self, key: Expr) -> None:
        """A warp's next keys and values, into the L2 cache, which stays right whatever is written meanwhile."""
        for role, along in (("keys", self.features), ("b", self.tiling.columns)):
            for first in range(0, along.extent, 128):
                place = (self.lane // KEYS * 64 + first).capped(along.extent - 1)
                load = placement({self.tiling.k: key, along: place})(self.dot[role][0])
                if isinstance(load, Load):
                    self.line(f"prefetch({self.parameters[load.buffer]} + {self.index(load.offset)});")

    def run_of(self, role: str, key: Expr, along: Axis, run: Expr) -> list[Value]:
        """Eight neighbours; zeros past the end."""
        within = Within(run, along.extent // 8)
        places = ({self.tiling.k: key, along: run * 8 + at} for at in range(8))
        return [placement(each, None if within.always else within)(self.dot[role][0]) for each in places]

    def pairs(self, terms: list[Value]) -> list[str]:
        return [self.pair(*each, self.dtype) for each in zip(terms[::2], terms[1::2], strict=True)]

    def walk_keys(self) -> None:
        tiling, config, kind = self.tiling, self.config, short_name(self.dtype)
        runs = [self.lane % 4 + first for first in range(0, self.features.extent // 8, 4)]
        outputs = [self.lane // 4 + first for first in range(0, tiling.columns.extent // 8, 8)]
        query = [self.run_of("query", Expr(), self.features, run) for run in runs]
        self.fetch(term for each in query for term in each)
        self.line(f"int first = 0, last = {tiling.k.extent};")
        if self.dot["hidden"]:
            self.find_ends()
        self.line(f"float peak = -INFINITY, mass = 0, sums[{8 * len(outputs)}][4] = {{}};")
        self.line("#pragma unroll 1")
        step = KEYS * config.warps * config.splits
        with self.block(f"for (int start = first + {self.index(self.own)}; start < last; start += {step}) {{", "}"):
            places = [self.lane // 4, self.lane // 4 + 8, *(self.lane % 4 * 2 + each for each in (0, 1, 8, 9))]
            for at, place in enumerate(places):
                self.line(f"const int key{at} = minimum(start + {self.index(place)}, last - 1);")
            named = [expr(Axis(f"key{at}", tiling.k.extent)) for at in range(6)]
            keys = [[self.run_of("keys", key, self.features, run) for run in runs] for key in named[:2]]
            values = [[self.run_of("b", key, tiling.columns, run) for key in named[2:]] for run in outputs]
            self.fetch(term for group in (*keys, *values) for each in group for term in each)
            self.line(f"const int following = start + {step} + lane % {KEYS};")
            with self.block("if (following < last) {", "}"):
                self.prefetch(expr(Axis("following", tiling.k.extent)))
            self.line("float scores[2][4] = {};")
            for (unit, terms), half in itertools.product(enumerate(query), range(2)):
                ours, theirs = self.pairs(terms), self.pairs(keys[half][unit])
                for at in (0, 2):
                    self.line(
                        f"add_{kind}(scores[{half}], {{{{{ours[at]}, 0, {ours[at + 1]}, 0}}}}, {theirs[at]}, {theirs[at + 1]});"
                    )
            self.weigh(named[2:], places[2:])
            for (unit, four), at in itertools.product(enumerate(values), range(8)):
                self.line(
                    f"add_{kind}(sums[{8 * unit + at}], weights, {', '.join(self.pairs([each[at] for each in four]))});"
                )
        self.line("mass = join_quad(mass, add_of{});")
        self.line(
            f"float* const row = (float*)shared_memory() + {self.index((self.warp * config.heads + self.lane // 4) * self.pitch)};"
        )
        with self.block(f"if (lane / 4 < {config.heads}) {{", "}"):
            self.line("row[0] = peak, row[1] = mass;")
            self.line("#pragma unroll")
            with self.block(f"for (int at = 0; at < {16 * len(outputs)}; ++at) {{", "}"):
                self.line("const int feature = at / 16 * 64 + lane % 4 * 16 + at % 16;")
                self.line(
                    f"if (feature < {tiling.columns.extent}) row[2 + feature] = sums[at / 16 * 8 + at % 8][at / 8 % 2];"
                )

    def find_ends(self) -> None:
        """The keys that some head of the block may see."""
        before, after = self.dot["hidden"]
        if self.tiling.rows not in before.axes | after.axes:
            return self.line(f"first = {self.text(before)}, last -= {self.text(after)};")
        first, last = (f"int(join_warp({self.text(each)}, minimum_of{{}}))" for each in (before, after))
        return self.line(f"first = {first}, last -= {last};")

    def weigh(self, keys: list[Expr], places: list[Expr]) -> None:
        """One step of the running softmax, for the thread's four keys."""
        (logit,), kind, logits = self.dot["logit"], short_name(self.dtype), []
        for at, (key, place) in enumerate(zip(keys, places, strict=True)):
            rewriter, score = placement({self.tiling.k: key}), self.standing_for(f"scores[{at // 2}][{at % 2}]")
            rewriter.done.update({each: score for each in walk([logit]) if isinstance(each, Score)})
            self.inline_single_uses([value := rewriter(logit)])
            logits.append(f"start + {self.index(place)} < last ? {self.text(value)} : -INFINITY")
        self.line(f"float own[] = {{{', '.join(logits)}}};")
        self.line(
            "const float high = fmaxf(peak, join_quad(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3])), maximum_of{}));"
        )
        self.line("const float anchor = high == -INFINITY ? 0 : high, fade = __expf(peak - anchor);")
        self.line("peak = high, mass *= fade;")
        self.line("#pragma unroll")
        self.line("for (float& each : own) mass += each = __expf(each - anchor);")
        self.line("#pragma unroll")
        self.line("for (auto& each : sums) each[0] *= fade, each[1] *= fade, each[2] = each[3] = 0;")
        self.line(f"const Words<4> weights = {{{{two_{kind}(own[0], own[1]), 0, two_{kind}(own[2], own[3]), 0}}}};")

    def join(self) -> None:
        config, columns, pitch = self.config, self.tiling.columns.extent, self.pitch
        count, threads, size = config.heads * columns, 32 * config.warps, config.heads * pitch
        self.line("float* const shares = (float*)shared_memory();")
        place = f"at / {columns} * {pitch} + (what < 2 ? what : 2 + at % {columns})"
        from_warps = f"[&](int part, int what) {{ return shares[part * {size} + {place}]; }}"
        if config.splits == 1:
            with self.block(f"for (int at = thread; at < {count}; at += {threads}) {{", "}"):
                return self.finish(config.warps, from_warps, count)
        self.line(f"float* const joined = shares + {config.warps * size};")
        with self.block(f"for (int at = thread; at < {count}; at += {threads}) {{", "}"):
            self.line(f"const Weighed all = join_softmax<{config.warps}>({from_warps});")
            self.line(f"float* const row = joined + at / {columns} * {pitch};")
            self.line(f"row[0] = all.peak, row[1] = all.mass, row[2 + at % {columns}] = all.sum;")
        self.line("reach_cluster(), await_cluster();")
        share = -(-count // config.splits)
        head = f"for (int at = split * {share} + thread; at < minimum(split * {share} + {share}, {count}); at += {threads})"
        with self.block(f"{head} {{", "}"):
            self.finish(config.splits, f"[&](int part, int what) {{ return in_block(joined + {place}, part); }}", count)
        return self.line("reach_cluster(), await_cluster();")

    def finish(self, parts: int, read: str, count: int) -> None:
        tiling, (kernel, total) = self.tiling, epilogue(self.kernel)
        head, column = unravel(expr(Axis("at", count)), (self.config.heads, tiling.columns.extent))
        self.variable("m", (self.top + head).capped(tiling.rows.extent - 1))
        self.variable("n", column)
        arguments = ", ".join([read, *map(self.text, self.dot["sink"])])
        self.line(f"const Weighed all = join_softmax<{parts}>({arguments});")
        divisor = "(all.mass == 0 ? 1 : all.mass)" if tiling.payload_as(Decoding).softmax == "safe" else "all.mass"
        self.line(f"const float total = all.sum / {divisor};")
        self.known[total] = "total"
        self.stores(kernel.stores)
