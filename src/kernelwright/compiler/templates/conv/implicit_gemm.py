"""A convolution as one GEMM, in which a block of outputs reads a window of inputs. The subclasses vary its parts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.blocking import Blocking, block
from kernelwright.compiler.ir.contractions import Convolution, Read, TiledContraction
from kernelwright.compiler.ir.graph import Node, Reindex, own_index
from kernelwright.compiler.ir.index import Expr, Within, dense_strides, expr, ravel, unravel
from kernelwright.compiler.ir.tiling import Payload, is_scaled
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.base import Expansion, channels_last
from kernelwright.compiler.templates.conv import winograd
from kernelwright.compiler.templates.conv.payloads import SmemConv, Winograd
from kernelwright.compiler.templates.conv.smem_layout import SmemLayout
from kernelwright.compiler.templates.gemm import formats, prepacking
from kernelwright.compiler.templates.gemm.algorithm import Tiled
from kernelwright.compiler.templates.gemm.payloads import Gemm, Prepacked
from kernelwright.compiler.templates.gemm.tiler import Nest, Tiler, split_k_for

Term = tuple[list[Expr], Expr, list[Within]]
"""The taps and the channel at a position along K, and where that is a real term."""
Reads = tuple[Sequence[Read], Sequence[Read], Sequence[Within]]
"""Those that are stored, those that are inlined, and where the inlined ones are a real term."""


@dataclass(frozen=True)
class ImplicitGemm(Tiled):
    """On tensor cores, from a channels-last copy of the input."""

    widening: tuple[int, ...] = ()
    """Multiplies the least block of outputs along each dimension."""
    fuses_pool: bool = False
    """Its blocks are made of the windows of the pool that follows."""

    def details(self) -> list[str]:
        blocks = [f"blocks of {'x'.join(map(str, self.widening))}"] if max(self.widening, default=1) > 1 else []
        return blocks + (["pooled"] if self.fuses_pool else [])

    def with_symbolic_sizes(self, node: Convolution, target: Target) -> Self | None:
        return replace(self, split_k=1)

    def writes_channels_last(self, feeds_convolution: bool) -> bool:
        return feeds_convolution

    def with_split_k(self, node: Convolution, target: Target) -> Self:
        dims = self.dims(node)
        rows = node.shape[0] * math.prod(each.blocks for each in dims)
        columns = node.outputs_per_group * math.prod(each.size for each in dims)
        return replace(self, split_k=split_k_for(node.groups, rows, columns, self.k(node), target))

    def dims(self, node: Convolution) -> Sequence[Blocking]:
        return block(node, self.widening)

    def channels(self, node: Convolution) -> int:
        """Padded for loads of 16 bytes, or of 8 where that saves half of the work."""
        channels, vector = node.inputs_per_group, 16 // formats.item_size(node.dtype, self.format)
        return channels + -channels % (4 if channels <= 4 else vector)

    def k(self, node: Convolution) -> int:
        return math.prod(each.taps for each in self.dims(node)) * self.channels(node)

    def term_at(self, node: Convolution, k: Expr) -> Term:
        *taps, channel = unravel(k, [*(each.taps for each in self.dims(node)), self.channels(node)])
        return taps, channel, [Within(channel, node.inputs_per_group)]

    def phases(self, node: Convolution) -> int:
        return size if (size := self.dims(node)[-1].size) in (2, 4, 8, 16) else 1

    def place(self, node: Convolution, plane: Expr, phase: Expr) -> Sequence[Expr]:
        """In a block of outputs."""
        return unravel(plane * self.phases(node) + phase, [each.size for each in self.dims(node)])

    def weight_at(self, node: Convolution, *at: Expr) -> tuple[tuple[Expr, ...], list[Within]]:
        group, plane, column, phase, k = at
        taps, channel, conditions = self.term_at(node, k)
        within = self.place(node, plane, phase)
        spots = [each.weight(*pair) for each, *pair in zip(self.dims(node), within, taps, strict=True)]
        first, second = (channel, column) if node.transposed else (column, channel)
        index = (group * (node.b.shape[0] // node.groups) + first, second, *(spot for spot, _ in spots))
        conditions += [Within(rest, 1) for _, rest in spots]
        return index, conditions + [Within(*pair) for pair in zip(index[2:], node.filter_shape, strict=True)]

    def sums(self, expansion: Expansion, tiler: Tiler, node: Convolution) -> Node:
        dims, phases = self.dims(node), self.phases(node)
        blocks, planes = [each.blocks for each in dims], math.prod(each.size for each in dims) // phases
        filters = (node.groups, planes, node.outputs_per_group, phases, self.k(node))
        nest = self.nest(node.groups, node.shape[0] * math.prod(blocks), *filters[1:])
        index, conditions = self.weight_at(node, *own_index(filters))
        b = self.b_reads(tiler, node, nest, build.masked(build.reindex(node.b, filters, index), conditions))
        sample, *where = unravel(nest.row, [node.shape[0], *blocks])
        taps, channel, _ = self.term_at(node, nest.k)
        source = [each.source(*pair) for each, *pair in zip(dims, where, taps, strict=True)]
        a = self.a_reads(tiler, node, (sample, *source, nest.batch, channel))
        index, conditions = self.weight_at(node, nest.batch, nest.plane, nest.column, nest.phase, nest.k)
        exact = [
            Read("exact_a", node.a, (sample, nest.batch * node.inputs_per_group + channel, *source)),
            Read("exact_b", node.b, index),
        ]
        reads = (a + b, exact, conditions) if self.may_lose(node) else (a + b, [], [])
        return self.placed(node, nest, (sample, nest.batch * node.outputs_per_group + nest.column, *where), reads)

    def may_lose(self, node: Convolution) -> bool:
        """Whether a tile may need the original operands. A weight that is padding could pass a NaN on."""
        return is_scaled(self.format) or not all(each.is_full for each in self.dims(node))

    def payload(self, node: Convolution) -> Payload:
        return Gemm()

    def reduces_columns(self, node: Convolution) -> bool:
        return True

    def positions(self, node: Convolution, nest: Nest, blocks: Sequence[Expr]) -> list[Expr]:
        within = self.place(node, nest.plane, nest.phase)
        return [at * each.size + rest for at, each, rest in zip(blocks, self.dims(node), within, strict=True)]

    def placed(self, node: Convolution, nest: Nest, at: Sequence[Expr], reads: Reads) -> Node:
        """`at` has the sample, the channel and the block."""
        at = (*at[:2], *self.positions(node, nest, at[2:]))
        column_dim = nest.column_dim(at) if self.reduces_columns(node) else None
        return nest.result(node.shape, at, self.payload(node), *reads, column_dim=column_dim)

    def by_windows(self, node: Convolution, nest: Nest, sizes: Sequence[int], at: Sequence[Expr], reads: Reads) -> Node:
        """A view of a result whose last dimension runs over each window, so that a pool is a reduction along it."""
        sample, channel, *places = own_index(node.shape)
        shape = (*node.shape[:2], *(n // size for n, size in zip(node.shape[2:], sizes, strict=True)), math.prod(sizes))
        total = nest.result(shape, at, self.payload(node), *reads, column_dim=len(shape) - 1)
        blocks, within = zip(*((at // size, at % size) for at, size in zip(places, sizes, strict=True)), strict=True)
        return build.reindex(total, node.shape, [sample, channel, *blocks, ravel(within, dense_strides(sizes))])

    def b_reads(self, tiler: Tiler, node: Convolution, nest: Nest, filters: Node) -> list[Read]:
        (weights,), scale = tiler.pack(filters, filters, [1, 3, 4])
        reads, zero = [Read("b", weights, (nest.batch, nest.plane, nest.column, nest.phase, nest.k))], expr(0)
        return reads + ([Read("b_scale", scale, (nest.batch, zero, nest.column, zero, zero))] if scale else [])

    def stored_padding(self, node: Convolution) -> tuple[list[int], list[int]]:
        """The zeros before and after each spatial dimension of the packed input."""
        return [0] * len(node.slides), [0] * len(node.slides)

    def a_reads(self, tiler: Tiler, node: Convolution, at: Sequence[Expr]) -> list[Read]:
        """The input is packed as (batch, *positions, group, channel)."""
        x, rank, (before, after) = node.a, len(node.slides), self.stored_padding(node)
        if (key := (x, self.format, node.groups, *before, *after)) not in tiler.shared:
            grouped = build.reshape(x, (x.shape[0], node.groups, node.inputs_per_group, *x.shape[2:]))
            moved = build.permute(grouped, [0, *range(3, 3 + rank), 1, 2])
            moved = build.pad(moved, [0, *before, 0, 0], [0, *after, 0, 0], 0)
            tiler.shared[key] = tiler.pack(formats.padded(moved, rank + 2, self.channels(node)), x, range(1, rank + 2))
        (part,), scale = tiler.shared[key]
        shifted = tuple(each + zeros for each, zeros in zip(at, [0, *before, 0, 0], strict=True))
        scales = [Read("a_scale", scale, (at[0], *[expr(0)] * (rank + 1)))] if scale else []
        return [Read("a", part, shifted), *scales]


@dataclass(frozen=True)
class InSharedMemory(ImplicitGemm):
    """The input is not packed: each tile's share goes to shared memory as it is read."""

    def details(self) -> list[str]:
        return ["input in shared memory", *super().details()]

    def with_symbolic_sizes(self, node: Convolution, target: Target) -> Self | None:
        return None

    def writes_channels_last(self, feeds_convolution: bool) -> bool:
        return False

    def dims(self, node: Convolution) -> Sequence[Blocking]:
        dims = super().dims(node)
        if self.fuses_pool:  # which drops a last, partial window
            dims = [replace(each, blocks=size // each.size) for each, size in zip(dims, node.shape[2:], strict=True)]
        return dims

    def layout(self, node: Convolution) -> SmemLayout:
        shape = (node.shape[0], node.inputs_per_group, *node.a.shape[2:])
        vector = 16 // formats.item_size(node.dtype, self.format)
        return SmemLayout(tuple(self.dims(node)), shape, node.outputs_per_group, vector)

    def k(self, node: Convolution) -> int:
        return self.layout(node).depth

    def term_at(self, node: Convolution, k: Expr) -> Term:
        return self.layout(node).split(k)

    def may_lose(self, node: Convolution) -> bool:
        return True

    def payload(self, node: Convolution) -> Payload:
        return SmemConv(self.layout(node))

    def reduces_columns(self, node: Convolution) -> bool:
        return self.layout(node).fits(False, node.outputs_per_group)

    def placed(self, node: Convolution, nest: Nest, at: Sequence[Expr], reads: Reads) -> Node:
        if not self.fuses_pool:
            return super().placed(node, nest, at, reads)
        sizes, within = [each.size for each in self.dims(node)], nest.plane * self.phases(node) + nest.phase
        return self.by_windows(node, nest, sizes, (*at, within), reads)

    def a_reads(self, tiler: Tiler, node: Convolution, at: Sequence[Expr]) -> list[Read]:
        x, group, (sample, channel, *spatial) = node.a, at[-2], map(expr, self.layout(node).input_axes)
        reads = [Read("a", x, (sample, group * node.inputs_per_group + channel, *spatial))]
        if is_scaled(self.format):
            scale = tiler.shared.setdefault((x, "scale"), formats.scale_of(x, range(1, len(x.shape))))
            reads.append(Read("a_scale", scale, (sample, *[expr(0)] * (len(x.shape) - 1))))
        return reads


@dataclass(frozen=True)
class OnCpu(ImplicitGemm):
    panel: int = 0
    """The weights are prepacked, in panels of this many columns."""

    def details(self) -> list[str]:
        return super().details() + (["prepacked"] if self.panel else [])

    def writes_channels_last(self, feeds_convolution: bool) -> bool:
        return True

    def channels(self, node: Convolution) -> int:
        return node.inputs_per_group

    def phases(self, node: Convolution) -> int:
        return 1

    def payload(self, node: Convolution) -> Payload:
        return Prepacked(self.panel) if self.panel else Gemm()

    def reduces_columns(self, node: Convolution) -> bool:
        return False

    def sums(self, expansion: Expansion, tiler: Tiler, node: Convolution) -> Node:
        if self.panel:
            expansion.note(prepacking.NOTE)
        if isinstance(total := super().sums(expansion, tiler, node), TiledContraction):
            expansion.graph.layouts[total] = channels_last(total)  # in case it is stored before what follows it
        return total

    def stored_padding(self, node: Convolution) -> tuple[list[int], list[int]]:
        """Scalar loads have no masks."""
        dims = self.dims(node)
        ends = [each.source(expr(each.blocks - 1), expr(each.taps - 1)).constant + 1 for each in dims]
        after = [max(end - size, 0) for end, size in zip(ends, node.a.shape[2:], strict=True)]
        return [max(-each.first, 0) for each in dims], after

    def a_reads(self, tiler: Tiler, node: Convolution, at: Sequence[Expr]) -> list[Read]:
        x, (before, after) = node.a, self.stored_padding(node)
        if any([*before, *after]) or isinstance(x, Reindex) or tiler.graph.strides(x) != channels_last(x):
            return super().a_reads(tiler, node, at)
        return [Read("a", x, (at[0], at[-2] * node.inputs_per_group + at[-1], *at[1:-2]))]

    def b_reads(self, tiler: Tiler, node: Convolution, nest: Nest, filters: Node) -> list[Read]:
        if not self.panel:
            return super().b_reads(tiler, node, nest, filters)
        flat, at = (
            build.reshape(filters, (*filters.shape[:3], filters.shape[4])),
            (nest.batch, nest.plane, nest.column, nest.k),
        )
        return [tiler.panels(flat, at, self.panel, (node.b, node.signature))]


@dataclass(frozen=True)
class ByWinograd(OnCpu):
    def details(self) -> list[str]:
        return ["Winograd", *super().details()]

    def with_symbolic_sizes(self, node: Convolution, target: Target) -> Self | None:
        return None

    def phases(self, node: Convolution) -> int:
        return math.prod(node.pool) if self.fuses_pool else 1

    def place(self, node: Convolution, plane: Expr, phase: Expr) -> Sequence[Expr]:
        if self.fuses_pool:
            return winograd.place_in_block(self.widening[0], node.pool, plane, phase)
        return super().place(node, plane, phase)

    def payload(self, node: Convolution) -> Payload:
        return Winograd(self.widening[0], node.pool if self.fuses_pool else (1, 1), bool(self.panel))

    def sums(self, expansion: Expansion, tiler: Tiler, node: Convolution) -> Node:
        expansion.note("3x3 convolutions use Winograd's transforms")
        return super().sums(expansion, tiler, node)

    def stored_padding(self, node: Convolution) -> tuple[list[int], list[int]]:
        return ImplicitGemm.stored_padding(self, node)

    def placed(self, node: Convolution, nest: Nest, at: Sequence[Expr], reads: Reads) -> Node:
        if not self.fuses_pool:
            return super().placed(node, nest, at, reads)
        windows = (each // size for each, size in zip(self.positions(node, nest, at[2:]), node.pool, strict=True))
        return self.by_windows(node, nest, node.pool, (*at[:2], *windows, nest.phase), reads)

    def b_reads(self, tiler: Tiler, node: Convolution, nest: Nest, filters: Node) -> list[Read]:
        point, channel = unravel(nest.k, [winograd.points_for(self.widening[0]), node.inputs_per_group])
        at = (nest.column // winograd.PANEL, point, channel, nest.column % winograd.PANEL)
        points = winograd.transformed_weights(node, self.widening[0])
        return [Read("b", prepacking.prepacked(tiler.graph, points) if self.panel else points, at)]
