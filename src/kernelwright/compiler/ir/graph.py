"""The tensor graph: an immutable DAG with few kinds of node."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import torch

from kernelwright.compiler.ir.dtypes import Number
from kernelwright.compiler.ir.index import Axis, Expr, dense_strides, expr, is_dense, memory_order
from kernelwright.compiler.ir.sizes import Symbol, at_most, size_hint, symbols_in

Shape = tuple[int, ...]
Tape = Literal["", "writes", "reads"]
LOOPS = "loops"
"""`loops[n]`, as the function of a Call, repeats the nth of its graph's `bodies`."""
_serials = itertools.count()


def dim_axes(shape: Sequence[int]) -> tuple[Axis, ...]:
    """The axes in which a node of this shape writes its index expressions."""
    return tuple(Axis(f"d{dim}", size) for dim, size in enumerate(shape))


def own_index(shape: Sequence[int]) -> list[Expr]:
    return [expr(axis) for axis in dim_axes(shape)]


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    shape: Shape
    dtype: torch.dtype
    serial: int = field(default_factory=_serials.__next__, kw_only=True)
    """Creation order, which is also a valid order to run in."""

    @property
    def operands(self) -> tuple[Node, ...]:
        return ()

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """In the example."""
        return size_hint(self.numel) * self.dtype.itemsize


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    """An argument, weight or literal tensor; or a Python scalar, whose strides are None."""

    name: str
    strides: Shape | None


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    number: Number


@dataclass(frozen=True, eq=False, repr=False)
class Scalar(Node):
    """A Python number that is known only at run time, at every position."""

    source: Input | Call

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False, repr=False)
class Position(Node):
    """An index expression as a value."""

    index: Expr


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    """A scalar op on operands of one shape. `cast` converts and rounds; `copy` only names a new tensor.

    `stored` is a copy that is never computed again where it is read.
    """

    op: str
    arguments: tuple[Node, ...]

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False, repr=False)
class Reindex(Node):
    """`source[index]`: every view, broadcast and window."""

    source: Node
    index: tuple[Expr, ...]

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Node):
    """`source[index]`, where some positions are integer tensors of this node's shape."""

    source: Node
    index: tuple[Expr | Node, ...]

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.source, *(position for position in self.index if isinstance(position, Node)))


@dataclass(frozen=True)
class Piece:
    node: Node
    start: Shape

    def overlaps(self, start: Sequence[int], shape: Sequence[int]) -> bool:
        spans = zip(self.start, self.node.shape, start, shape, strict=True)
        return not any(
            at_most(theirs + length, ours) or at_most(ours + size, theirs) for ours, size, theirs, length in spans
        )


@dataclass(frozen=True, eq=False, repr=False)
class Assemble(Node):
    """Disjoint pieces laid over a background: concatenation, padding and assignment to a slice."""

    pieces: tuple[Piece, ...]
    background: Node | None

    @property
    def operands(self) -> tuple[Node, ...]:
        return (*([self.background] if self.background else []), *(piece.node for piece in self.pieces))


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """Collapses `dims` to size 1. A positional reduction picks from `positions`."""

    kind: str
    source: Node
    dims: tuple[int, ...]
    positions: Node | None = None
    window: bool = False
    swept: bool = False
    """It is never written out tap by tap, so that it can join the product before it."""

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.source, self.positions) if self.positions else (self.source,)

    @property
    def extent(self) -> int:
        return self.source.numel // self.numel


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Node):
    kind: str
    source: Node
    dim: int

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False, repr=False)
class Sort(Node):
    """Integers in rising order along `dim`, whose length is fixed.

    They are distinct along it. If they have 64 bits, their low 32 rise already. If it is shorter than its source, it
    holds the least few, each of which takes a sweep.
    """

    source: Node
    dim: int
    kind: ClassVar[str] = "sort"

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False, repr=False)
class Segments(Node):
    """Row i is the sum of `terms[starts[i]:starts[i + 1]]`."""

    terms: Node
    starts: Node

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.terms, self.starts)


@dataclass(frozen=True, eq=False, repr=False)
class Dots(Node):
    """(batch, rows, K) by (batch, columns, K), as a sum for each element. B is computed where it is read."""

    a: Node
    b: Node

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.a, self.b)


@dataclass(frozen=True, eq=False, repr=False)
class Unrolled(Node):
    """One result of straight-line code on each of a batch of small matrices. All that are needed share a kernel."""

    matrices: tuple[Node, ...]
    routine: Callable[..., Sequence[Sequence[Any]]]
    """From each matrix as rows of a kernel's values, to each result's values in order."""
    result: int

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.matrices


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Node):
    """`base[index] = values`, in the memory of `base`, which nothing reads afterwards. See `build.scatter`.

    Some positions are integer tensors with the shape of `values`, and the others are written in its axes.
    """

    base: Node
    values: Node
    index: tuple[Expr | Node, ...]
    combine: str = ""
    """The scalar op that joins a value to what is there. With none, the last of a position's values stays."""
    mask: Node | None = None
    """Where it is false, nothing is written and no position is checked."""
    view: tuple[Shape, tuple[Expr, ...]] | None = None
    """If `index` points into a view of `base`: the view's shape, and its own index."""
    is_distinct: bool = False
    """No position is repeated, so plain stores serve."""
    is_racy: bool = False
    """The result depends on the order of a GPU's threads, so deterministic algorithms must be off."""

    @property
    def positions(self) -> tuple[Node, ...]:
        return tuple(each for each in self.index if isinstance(each, Node))

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.base, self.values, *self.positions, *filter(None, [self.mask]))


@dataclass(frozen=True, eq=False, repr=False)
class Call(Node):
    """Work left to PyTorch or Python. Strides are None unless the result is a tensor that kernels can read.

    They read a complex one through a view of its parts.
    """

    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    strides: Shape | None
    reason: str = ""
    """Why no kernel does this; empty for bookkeeping such as scalar arithmetic."""
    aliases: bool = False
    """The result may share memory with an operand."""
    is_complex: bool = False
    """Only its complex numbers keep it from being lowered."""

    @property
    def operands(self) -> tuple[Node, ...]:
        return tuple(nodes_in((self.args, self.kwargs)))


N = TypeVar("N", bound=Node)


def changed(node: N, **changes: Any) -> N:
    """A new node, which runs after all that exist."""
    return replace(node, serial=next(_serials), **changes)


def leaves_in(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves_in(item)
    else:
        yield value


def nodes_in(value: Any) -> Iterator[Node]:
    return (leaf for leaf in leaves_in(value) if isinstance(leaf, Node))


def reachable(roots: Iterable[Node], known: Any = ()) -> list[Node]:
    """The nodes that `roots` need, in running order, not looking past those in `known`."""
    seen: set[Node] = set()
    stack = list(roots)
    while stack:
        if (node := stack.pop()) not in seen and node not in known:
            seen.add(node)
            stack += node.operands
    return sorted(seen, key=lambda node: node.serial)


@dataclass(frozen=True)
class Strided:
    """A view of a tensor's memory, which starts `offset` elements after that tensor does."""

    shape: Shape
    strides: Shape
    offset: int
    is_detached: bool


@dataclass(frozen=True)
class Placement:
    """Where an output lies in eager PyTorch. The graph gives the whole tensor, of which the caller may get a view."""

    owner: int
    """Outputs share memory if they have the same."""
    order: tuple[int, ...] | None
    """Of the whole tensor's dimensions, the slowest first. None if it is an input."""
    view: Strided | None = None


class Source(NamedTuple):
    """A line of the user's code."""

    file: str
    """Without its folder."""
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass
class Graph:
    device: torch.device
    inputs: list[Input] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    """Nodes, and Python constants."""
    placements: dict[int, Placement] = field(default_factory=dict)
    """By position among the outputs."""
    updates: dict[Input, Node] = field(default_factory=dict)
    """The values that inputs are left with."""
    effects: list[Call] = field(default_factory=list)
    """Calls that run though nothing uses their result."""
    layouts: dict[Node, Shape] = field(default_factory=dict)
    """The strides that PyTorch gives a node."""
    origins: dict[Node, str] = field(default_factory=dict)
    """The PyTorch op that a node came from."""
    sources: dict[Node, Source] = field(default_factory=dict)
    owners: dict[Node, str] = field(default_factory=dict)
    """The signature of the latest contraction at or before a node."""
    rewrites: list[str] = field(default_factory=list)
    """What has been changed beyond fusion, for the report."""
    flags: set[str] = field(default_factory=set)
    """The precision flags that it relies on."""
    prepared: dict[Input, Node] = field(default_factory=dict)
    """Inputs that are made from weights ahead of time, with their values."""
    bodies: list[Graph] = field(default_factory=list)
    """Each gives whether to go on, and the next values of those of its first inputs that it does not update."""
    count: int = 0
    """If it is a body that runs so many times. It then gives its next states, and what is stacked of each step."""
    tape: Tape = ""
    """A body that writes one also gives what its gradient reads. That gradient takes its sums, states and those."""

    def nodes(self) -> list[Node]:
        return reachable([*nodes_in(self.outputs), *self.updates.values(), *self.effects])

    def prepare(self, node: Node) -> Input:
        """A new input that stands for `node`, which follows from weights alone."""
        self.layouts[node], self.origins[node] = (strides := dense_strides(node.shape)), "packed"
        stand_in = Input(node.shape, node.dtype, "packed", strides)
        self.inputs, self.prepared[stand_in] = [*self.inputs, stand_in], node
        return stand_in

    def readers(self) -> dict[Node, set[Node | None]]:
        """None stands for the caller."""
        found: dict[Node, set[Node | None]] = defaultdict(set)
        for node in self.nodes():
            for operand in node.operands:
                found[operand].add(node)
        for node in nodes_in([self.outputs, self.updates]):
            found[node].add(None)
        return found

    def strides(self, node: Node) -> Shape:
        """How `node` lies in memory, if it is stored."""
        if isinstance(node, Input | Call):
            return node.strides or ()
        wanted = self.layouts.get(node) or self._unpadded_strides(node)
        if wanted is None or is_dense(node.shape, wanted):
            return wanted or dense_strides(node.shape)
        return dense_strides(node.shape, None if 0 in wanted else memory_order(wanted))

    def _unpadded_strides(self, node: Node) -> Shape | None:
        """Padding that a window adds keeps the order of what it pads."""
        if not isinstance(node, Assemble) or len(node.pieces) > 1:
            return None
        inner = node.pieces[0].node
        while isinstance(inner, Map) and inner not in self.layouts:
            inner = inner.arguments[0]
        strides = inner.strides if isinstance(inner, Input | Call) else self.layouts.get(inner)
        return dense_strides(node.shape, memory_order(strides)) if strides and 0 not in strides else None


def _wraps_negative_index(node: Node) -> bool:
    """Whether it is `where(at < 0, at + size, at)`."""
    match node:
        case Map(
            op="where", arguments=(Map(op="lt", arguments=(at, Constant(number=0))), Map(op="add") as wrapped, own)
        ):
            return at is own is wrapped.arguments[0] and not at.dtype.is_floating_point
    return False


def sizes_read_as_numbers(graph: Graph) -> list[Symbol]:
    """The dynamic sizes that arithmetic reads, and not only shapes, indices and the checks of those."""
    numbers: list[Any] = []
    wraps = {node.operands[1] for node in graph.nodes() if _wraps_negative_index(node)}
    effects = (each for each in graph.effects if "_assert_async" not in each.function)
    for node in reachable([*nodes_in(graph.outputs), *graph.updates.values(), *effects], wraps):
        if isinstance(node, Constant | Position):
            numbers.append(node.number if isinstance(node, Constant) else node.index.constant)
        elif isinstance(node, Call) and not node.reason and node.strides is None:
            numbers += leaves_in(node.args)
    return symbols_in(numbers)
