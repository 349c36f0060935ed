"""Matmuls and convolutions in the graph: as the model wrote them, and as a kernel of ours does them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.dtypes import HALVES, short_name
from kernelwright.compiler.ir.graph import Node, Reindex, Shape, dim_axes
from kernelwright.compiler.ir.index import Axis, Expr, Within
from kernelwright.compiler.ir.lookups import Rows
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.ir.tiling import Role, Tiling

Softmax = Literal["none", "plain", "safe", "log"]
"""A row that is masked throughout gives NaN under a plain one, and zeros under a safe one.

With "log", the result is the logarithm of its divisor.
"""
THIN, THIN_CHANNELS, THIN_TERMS = 4, 2, 1024
VOCABULARY, WIDENING, MANY_LOGITS = 4096, 6, 1 << 22


def gives_logits(rows: int, columns: int, depth: int) -> bool:
    """Whether a matmul's result is large, larger than its weight, and far wider than any hidden layer."""
    return columns >= max(VOCABULARY, WIDENING * depth) and rows > depth and rows * columns >= MANY_LOGITS


@dataclass(frozen=True, eq=False, repr=False)
class Contraction(Node):
    """Until an algorithm is chosen for it, fusion cannot see this node."""

    a: Node
    b: Node
    bias: Node | None
    has_constant_b: bool = field(default=False, kw_only=True)
    """B follows from weights alone, so it can be prepacked."""

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.a, self.b, *([self.bias] if self.bias else []))

    @property
    def multiplications(self) -> int:
        raise NotImplementedError

    @property
    def is_thin(self) -> bool:
        """Whether it is bound by memory, however it is done."""
        return False

    @property
    def signature(self) -> str:
        """Contractions with the same one use the same algorithm."""
        constant = "constant " if self.has_constant_b else ""
        return f"{short_name(self.dtype)} {list(self.a.shape)} by {constant}{list(self.b.shape)}"


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Contraction):
    """(batch, rows, K) by (batch, columns, K). The shape is any reshape of (batch, rows, columns)."""

    hidden: tuple[Node, ...] = ()
    """If known, how many terms at the start and at the end of each sum are zero or unwanted."""
    reduced: bool = False
    """Its rows are only reduced, or looked up."""
    run: int = 0
    """If not 0, they are reduced in runs of this length."""
    rescaled: bool = False
    """Its larger operand is cheap arithmetic on an argument, and could be computed as the argument is read."""
    decodes: bool = False
    """It is in a step of text generation: A has few rows, and B follows from weights alone."""
    dead: Node | None = None
    """For each row, and for the end, how many rows before it cannot reach a result. Their sums may be anything."""

    @property
    def operands(self) -> tuple[Node, ...]:
        return (*super().operands, *self.hidden, *filter(None, [self.dead]))

    @property
    def flat_shape(self) -> Shape:
        return (*self.a.shape[:2], self.b.shape[1])

    @property
    def multiplications(self) -> int:
        return self.numel * self.a.shape[2]

    @property
    def signature(self) -> str:
        reduced = ", reduced" * self.reduced + f" in runs of {self.run}" * bool(self.run)
        kinds = ", rescaled" * self.rescaled + ", decoding" * self.decodes + ", A transposed" * self.has_transposed_a
        return super().signature + reduced + kinds

    @property
    def has_transposed_a(self) -> bool:
        """As for a weight's gradient."""
        depth = dim_axes(self.a.shape)[-1]
        along = [depth in at.axes for at in self.a.index] if isinstance(self.a, Reindex) else []
        return any(along) and not along[-1]

    @property
    def is_thin(self) -> bool:
        return min(*self.a.shape[1:], self.b.shape[1]) <= THIN

    @property
    def larger_first(self) -> int:
        """The step, 1 or -1, that puts the larger of (A, B) first. Dynamic sizes count as the example's."""
        return -1 if size_hint(self.b.numel) > size_hint(self.a.numel) else 1


@dataclass(frozen=True, eq=False, repr=False)
class QuantisedMatmul(Contraction):
    """(1, rows, K) by (1, columns, K), of int8 numbers or of the codes of fp8 ones. The result is a matrix."""

    kinds: tuple[torch.dtype, ...]
    scales: tuple[Node, ...] = ()
    """For fp8, as `_scaled_mm` takes them."""
    sums_fast: bool = False

    @property
    def operands(self) -> tuple[Node, ...]:
        return (*super().operands, *self.scales)

    @property
    def multiplications(self) -> int:
        return self.numel * self.a.shape[2]

    @property
    def is_scaled_after(self) -> bool:
        """Whether each sum has one scale from each side."""
        a, b = self.scales
        return (a.numel == 1 or a.shape[1:] == (1,)) and (b.numel == 1 or b.shape[:-1] == (1,))

    def scaled(self, sums: Node) -> Node:
        a, b = self.scales
        return build.mul(build.mul(sums, build.reshape(a, (a.numel, 1))), build.reshape(b, (1, b.numel)))

    @property
    def signature(self) -> str:
        scales = "".join(f", scales {list(each.shape)}" for each in self.scales) + ", fast" * self.sums_fast
        return f"{super().signature} in {' and '.join(map(short_name, self.kinds))}{scales}"


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Node):
    """Stands for the first GEMM of an attention. Neither it nor what follows from it is ever stored."""


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Contraction):
    """Two chained matmuls: queries by keys, as in Matmul, and a function of those scores by the values."""

    values: Node
    """(batch, columns, keys)"""
    logits: Node
    """(batch, rows, keys)"""
    softmax: Softmax
    hidden: tuple[Node, ...]
    """If known, how many keys are masked at the start and at the end of each row, as (batch, rows, 1)."""
    shown: Node | None = None
    """Or else a mask that is false for keys that do not count. Its batch or its rows may have the size 1."""
    sink: Node | None = None
    """One more logit for each row, which has no value: (batch, rows, 1)."""
    heads_per_key: int = 0
    """For one query of each head: how many neighbours in the batch share their keys and values."""
    unmasked: tuple[Node, ...] = ()
    """With `hidden`: the logits where the mask shows them, and how many keys it hides between a row's ends."""
    is_rounded: bool = False
    """Its operands have fewer bits than its result, which is only ever rounded to their type."""
    adds_mask: bool = False
    """PyTorch adds its boolean mask to the scores, where the logits choose by it."""

    @property
    def operands(self) -> tuple[Node, ...]:
        optional = (*self.hidden, *self.unmasked, *filter(None, [self.shown, self.sink]))
        return (self.a, self.b, self.values, self.logits, *optional)

    @property
    def multiplications(self) -> int:
        return self.logits.numel * (self.a.shape[2] + self.values.shape[1])

    @property
    def signature(self) -> str:
        narrow = f", from {short_name(self.a.dtype)}{', rounded' * self.is_rounded}" * (self.a.dtype != self.dtype)
        return f"{super().signature} by {list(self.values.shape)}{', decoding' * bool(self.heads_per_key)}{narrow}"


@dataclass(frozen=True, eq=False, repr=False)
class PackedAttention(Contraction):
    """Attention within sequences. Queries, keys, values and the result are (rows, heads, features)."""

    values: Node
    owner: Node
    """Each query's sequence."""
    first: Node
    """Each sequence's first key."""
    seen: Node
    """How many keys from there each query sees."""
    scale: float
    run: int
    """If not 0, the queries come in runs of this length that have one owner."""
    softmax: Softmax = "safe"
    skipped: Node | None = None
    """How many of those keys, at the start, each query does not see after all."""
    logits: Node | None = None
    """(slots, heads, keys of a sequence), if they are more than the scores times `scale`."""
    slots: Node | None = None
    """Each query's, if that is not its own position."""
    is_absolute: bool = False
    """The logits have a column for each of all the keys."""
    second: tuple[Node, ...] = ()
    """For a gradient, more queries and keys. The scores then have a first dimension, in which theirs is 1."""
    is_rounded: bool = False
    """The result is only ever rounded to the type that the values were widened from."""

    @property
    def operands(self) -> tuple[Node, ...]:
        optional = filter(None, [self.skipped, self.logits, self.slots])
        return (self.a, self.b, self.values, self.owner, self.first, self.seen, *optional, *self.second)

    @property
    def widened_from(self) -> torch.dtype | None:
        dtype, *others = {Rows.of(each).view.dtype for each in (self.a, self.b, self.values, *self.second)}
        if self.softmax == "none" and self.dtype not in HALVES:  # nothing bounds the weights
            return None
        return dtype if dtype in HALVES and not others else None

    @property
    def is_worth_packing(self) -> bool:
        """Whether its operands are true fp32, and so many queries read each key that a GPU had best split it first."""
        return self.softmax in ("plain", "safe") and size_hint(self.run) >= 64 and not self.widened_from

    @property
    def multiplications(self) -> int:
        """For sequences of one length."""
        return (self.a.numel + self.numel) * (size_hint(self.b.shape[0]) // size_hint(self.first.numel))

    @property
    def signature(self) -> str:
        narrow = f", from {short_name(self.widened_from)}{', rounded' * self.is_rounded}" if self.widened_from else ""
        return f"packed {super().signature} by {list(self.values.shape)}, {self.softmax}{narrow}, in runs of {self.run}"


@dataclass(frozen=True)
class Slide:
    """How a filter moves along one spatial dimension."""

    stride: int = 1
    padding: int = 0
    dilation: int = 1


@dataclass(frozen=True, eq=False, repr=False)
class Convolution(Contraction):
    """Input and weight are laid out as PyTorch's are."""

    slides: tuple[Slide, ...]
    groups: int
    transposed: bool
    pool: tuple[int, ...] = ()
    """The window of a pool that alone needs the result."""
    has_phases: bool = False
    """Its channels are four phases of an image of twice the size. Only that image is read."""

    @property
    def filter_shape(self) -> Shape:
        return self.b.shape[2:]

    @property
    def inputs_per_group(self) -> int:
        return self.a.shape[1] // self.groups

    @property
    def outputs_per_group(self) -> int:
        return self.shape[1] // self.groups

    @property
    def multiplications(self) -> int:
        return (self.a if self.transposed else self).numel * math.prod(self.b.shape[1:])

    @property
    def is_thin(self) -> bool:
        few_channels = min(self.inputs_per_group, self.outputs_per_group) <= THIN_CHANNELS
        return few_channels and not self.transposed and self.multiplications <= THIN_TERMS * self.numel

    @property
    def padding_after(self) -> list[int]:
        """As far as the last output reads. Passes make convolutions in which that differs from the padding before."""
        sizes = zip(self.slides, self.a.shape[2:], self.filter_shape, self.shape[2:], strict=True)
        return [
            (outputs - 1) * s.stride + (length - 1) * s.dilation + 1 - s.padding - inputs
            for s, inputs, length, outputs in sizes
        ]

    def padded(self, x: Node) -> Node:
        return build.pad(x, [0, 0, *(slide.padding for slide in self.slides)], [0, 0, *self.padding_after], 0)

    @property
    def signature(self) -> str:
        slides = [(each.stride, each.padding, each.dilation) for each in self.slides]
        kind = " transposed" * self.transposed + " in phases" * self.has_phases
        return f"{super().signature}{kind} to {list(self.shape)}, {slides}{self.pool or ''}"


@dataclass(frozen=True)
class Read:
    """`node[index]` in the axes of a tiling; zero outside the node's shape."""

    role: Role
    node: Node
    index: tuple[Expr, ...]
    axis: Axis | None = None
    """It is a table of positions along this axis, which later reads use."""


@dataclass(frozen=True, eq=False, repr=False)
class TiledContraction(Node):
    """A contraction that a tiled kernel computes."""

    tiling: Tiling
    stored: tuple[Read, ...]
    inlined: tuple[Read, ...] = ()
    """These may be computed where they are used."""
    conditions: tuple[Within, ...] = ()
    """Where a pair of exact operands is a real term."""

    @property
    def operands(self) -> tuple[Node, ...]:
        return tuple(read.node for read in (*self.stored, *self.inlined))
