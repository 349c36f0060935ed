"""Matmuls and convolutions in the graph: as the model wrote them, and as a kernel of ours does them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from kernelwright.compiler.dtypes import short_name
from kernelwright.compiler.graph import Node, Shape
from kernelwright.compiler.index import Axis, Expr, Within
from kernelwright.compiler.sizes import usual
from kernelwright.compiler.tiling import Role, Softmax, Tiling


@dataclass(frozen=True, eq=False, repr=False)
class Product(Node):
    """Until a method is chosen for it, fusion cannot see this node."""

    left: Node
    right: Node
    bias: Node | None
    fixed: bool = field(default=False, kw_only=True)
    """The right operand follows from weights alone, so it can be packed ahead of time."""

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.left, self.right, *([self.bias] if self.bias else []))

    @property
    def multiplications(self) -> int:
        raise NotImplementedError

    @property
    def signature(self) -> str:
        """Products with the same one use the same method."""
        return f"{short_name(self.dtype)} {list(self.left.shape)} by {'fixed ' * self.fixed}{list(self.right.shape)}"


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Product):
    """(batch, rows, depth) by (batch, columns, depth). The shape is any reshape of (batch, rows, columns)."""

    hidden: tuple[Node, ...] = ()
    """If known, how many terms at the start and at the end of each sum are zero or unwanted."""
    reduced: bool = False
    """Its rows are only reduced, or looked up."""
    run: int = 0
    """If not 0, they are reduced in runs of this length."""
    rescaled: bool = False
    """Its larger operand is cheap arithmetic on an argument, and could be computed as the argument is read."""

    @property
    def operands(self) -> tuple[Node, ...]:
        return (*super().operands, *self.hidden)

    @property
    def flat_shape(self) -> Shape:
        return (*self.left.shape[:2], self.right.shape[1])

    @property
    def multiplications(self) -> int:
        return self.numel * self.left.shape[2]

    @property
    def signature(self) -> str:
        reduced = ", reduced" * self.reduced + f" in runs of {self.run}" * bool(self.run)
        return super().signature + reduced + ", rescaled" * self.rescaled

    @property
    def larger_first(self) -> int:
        """The step, 1 or -1, that puts the larger of (left, right) first. Dynamic sizes count as the example's."""
        return -1 if usual(self.right.numel) > usual(self.left.numel) else 1


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Node):
    """Stands for the first product of an attention. Neither it nor what follows from it is ever stored."""


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Product):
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

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.left, self.right, self.values, self.logits, *self.hidden, *filter(None, [self.shown]))

    @property
    def multiplications(self) -> int:
        return self.logits.numel * (self.left.shape[2] + self.values.shape[1])

    @property
    def signature(self) -> str:
        return f"{super().signature} by {list(self.values.shape)}"


@dataclass(frozen=True)
class Slide:
    """How a filter moves along one spatial dimension."""

    stride: int = 1
    padding: int = 0
    dilation: int = 1


@dataclass(frozen=True)
class Plane:
    """One channel of an image, and a filter that slides over it."""

    axes: tuple[Axis, Axis]
    slides: tuple[Slide, ...]
    filter_shape: Shape


@dataclass(frozen=True, eq=False, repr=False)
class Convolution(Product):
    """Input and weight are laid out as PyTorch's are."""

    slides: tuple[Slide, ...]
    groups: int
    transposed: bool
    pool: tuple[int, ...] = ()
    """The window of a pool that alone needs the result."""

    @property
    def filter_shape(self) -> Shape:
        return self.right.shape[2:]

    @property
    def inputs_per_group(self) -> int:
        return self.left.shape[1] // self.groups

    @property
    def outputs_per_group(self) -> int:
        return self.shape[1] // self.groups

    @property
    def multiplications(self) -> int:
        return (self.left if self.transposed else self).numel * math.prod(self.right.shape[1:])

    @property
    def signature(self) -> str:
        slides = [(each.stride, each.padding, each.dilation) for each in self.slides]
        kind = " transposed" * self.transposed
        return f"{super().signature}{kind} to {list(self.shape)}, {slides}{self.pool or ''}"


@dataclass(frozen=True)
class Read:
    """`node[index]` in the axes of a tiling; zero outside the node's shape."""

    role: Role
    node: Node
    index: tuple[Expr, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Contract(Node):
    """A product that a tiled kernel computes."""

    tiling: Tiling
    stored: tuple[Read, ...]
    inlined: tuple[Read, ...] = ()
    """These may be computed where they are used."""
    conditions: tuple[Within, ...] = ()
    """Where a pair of exact operands is a real term."""

    @property
    def operands(self) -> tuple[Node, ...]:
        return tuple(read.node for read in (*self.stored, *self.inlined))
