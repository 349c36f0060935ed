"""One kernel for each root, with everything between it and earlier roots computed in place."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from kernelwright.compiler.fusion.choices import Choices
from kernelwright.compiler.fusion.roots import (
    MAX_INLINE_PIECES,
    as_updated_input,
    find_roots,
    is_unrolled,
    place,
    update_layout,
    with_eager_placements,
)
from kernelwright.compiler.fusion.segments import index_inputs, segment_sum
from kernelwright.compiler.ir import values
from kernelwright.compiler.ir.contractions import Scores, TiledContraction
from kernelwright.compiler.ir.dtypes import compute_type
from kernelwright.compiler.ir.graph import (
    Assemble,
    Call,
    Constant,
    Dots,
    Gather,
    Graph,
    Input,
    Map,
    Node,
    Piece,
    Position,
    Reduce,
    Reindex,
    Scalar,
    Scan,
    Scatter,
    Segments,
    Sort,
    Unrolled,
    dim_axes,
    own_index,
    reachable,
)
from kernelwright.compiler.ir.index import Axis, Expr, Lookup, Within, expr, memory_order, ravel, unravel
from kernelwright.compiler.ir.kernel import Kernel, ScatterStore, Store, wide
from kernelwright.compiler.ir.loops import Stepped
from kernelwright.compiler.ir.names import short_op
from kernelwright.compiler.ir.ops import REDUCTIONS
from kernelwright.compiler.ir.program import Library, Program, Step, View
from kernelwright.compiler.ir.sizes import varies
from kernelwright.compiler.ir.values import Buffer, Checked, Literal, Op, Value

At = tuple[Expr, ...]
ROW, COLUMN = "i", "r"
"""Until a schedule reshapes them, a kernel has one flat outer axis and one flat inner axis."""


def first_program(graph: Graph, choices: Choices, weights: Collection[Input], on_gpu: bool) -> Program:
    for target, value in graph.updates.items():
        update_layout(graph, target, value)
    graph = with_eager_placements(graph)
    buffers: dict[Node, Buffer] = {}
    indices = index_inputs(graph.nodes())
    roots = find_roots(graph, choices)
    scatters = sorted((node for node in roots if isinstance(node, Scatter)), key=lambda node: -node.serial)
    for scatter in scatters:
        graph.layouts[scatter.base] = graph.strides(scatter)
    for node in sorted({*roots, *graph.inputs}, key=lambda node: node.serial):
        strides = node.strides if isinstance(node, Input | Call) else graph.strides(node)
        name = node.name if isinstance(node, Input) else short_op(graph.origins.get(node, "view"))
        is_weight = node in weights and node not in graph.updates
        buffers[node] = Buffer(name, node.shape, strides, node.dtype, indices.get(node), is_weight)

    def operand(value: Any, may_share: bool = False) -> Any:
        if isinstance(value, list | tuple):
            return [operand(item, may_share) for item in value]
        if not isinstance(value, Node):
            return value
        placed = place(graph, value, may_share)
        buffer = buffers[placed.base]
        whole = (buffer.shape, buffer.strides or (), 0) == (value.shape, placed.strides, placed.offset)
        return buffer if whole else View(buffer, value.shape, placed.strides, placed.offset)

    steps: list[Step] = []
    for node, buffer in buffers.items():
        if isinstance(node, Call):
            kwargs = {key: operand(value, not node.aliases) for key, value in node.kwargs.items()}
            args = tuple(operand(node.args, not node.aliases))
            steps.append(
                Library(
                    node,
                    buffer,
                    args,
                    kwargs,
                    graph.origins.get(node, "view"),
                    graph.owners.get(node, ""),
                    graph.sources.get(node),
                )
            )
        elif pieces := _pieces_apart(node, buffers, on_gpu):
            steps += [_Inliner(graph, buffers, choices, node).piece(piece) for piece in pieces]
        elif isinstance(node, Unrolled):
            results = [each for each in buffers if isinstance(each, Unrolled) and each.routine is node.routine]
            steps += [_Inliner(graph, buffers, choices, node).routine(results)] if node is results[0] else []
        elif isinstance(node, Stepped):
            stepped = [each for each in buffers if isinstance(each, Stepped) and each.routine is node.routine]
            steps += [_Inliner(graph, buffers, choices, node).loop(stepped)] if node is stepped[0] else []
        elif not isinstance(node, Input):
            steps.append(_Inliner(graph, buffers, choices, node).kernel())
    updates = {buffers[target]: operand(value) for target, value in graph.updates.items()}
    outputs = operand([as_updated_input(graph, each) for each in graph.outputs])
    for at, view in ((at, each.view) for at, each in graph.placements.items() if each.view):
        whole = outputs[at]
        memory, start = (whole.buffer, whole.offset) if isinstance(whole, View) else (whole, 0)
        outputs[at] = View(memory, view.shape, view.strides, start + view.offset, view.is_detached)
    inputs = {node: buffers[node] for node in graph.inputs}
    stored = {buffers[node]: why for node, why in roots.items() if not isinstance(node, Input | Call)}
    homes = {buffers[node]: buffers[_memory_of(node)] for node in scatters}
    return Program(inputs, steps, outputs, updates, homes, stored, precision_flags=frozenset(graph.flags))


def _pieces_apart(node: Node, stored: Collection[Node], on_gpu: bool) -> Sequence[Piece]:
    """Those that get a kernel each: if they are many, or if one may then join the reduction that it is scaled by."""
    if not isinstance(node, Assemble):
        return ()
    if len(node.pieces) > MAX_INLINE_PIECES:
        return [*([Piece(node.background, (0,) * len(node.shape))] if node.background else []), *node.pieces]

    def follows_reduction(piece: Node) -> bool:
        sums = (x for each in reachable([piece], stored) for x in each.operands if isinstance(x, Reduce))
        return any(x in stored and x.source.numel == piece.numel and x.dims == (len(x.shape) - 1,) for x in sums)

    is_whole = on_gpu and not node.background and not varies(*node.shape)
    return node.pieces if is_whole and any(follows_reduction(each.node) for each in node.pieces) else ()


def _memory_of(node: Node) -> Node:
    return _memory_of(node.base) if isinstance(node, Scatter) else node


def _bounds(at: Sequence[Expr], shape: Sequence[int]) -> list[Within]:
    return [Within(position, size) for position, size in zip(at, shape, strict=True)]


class _Inliner:
    def __init__(self, graph: Graph, buffers: dict[Node, Buffer], choices: Choices, root: Node) -> None:
        self.graph, self.buffers, self.choices, self.root = graph, buffers, choices, root
        self.buffer, self.owner = buffers[root], graph.owners.get(root, "")
        self.strides = self.buffer.strides or ()
        self.known: dict[tuple[Node, At], Value] = {}

    def finish(self, axes: Sequence[Axis], at: Sequence[Expr], value: Value) -> Kernel:
        inlined = {self.root, *(node for node, _ in self.known if node not in self.buffers)}
        store = Store(self.buffer, ravel(at, self.strides), value)
        return self.labelled(wide(axes[:1]), wide(axes[1:]), store, sorted(inlined, key=lambda node: node.serial))

    def labelled(self, outer: tuple[Axis, ...], inner: tuple[Axis, ...], store: Store, nodes: list[Node]) -> Kernel:
        ops = tuple(dict.fromkeys(filter(None, map(self.graph.origins.get, nodes))))
        sources = tuple(dict.fromkeys(filter(None, map(self.graph.sources.get, nodes))))
        return Kernel(outer, inner, (store,), ops, owner=self.owner, sources=sources)

    def piece(self, piece: Piece) -> Kernel:
        row = Axis(ROW, piece.node.numel)
        at = unravel(expr(row), piece.node.shape, memory_order(self.strides))
        placed = [position + start for position, start in zip(at, piece.start, strict=True)]
        return self.finish([row], placed, self.value(piece.node, at))

    def contraction(self, root: TiledContraction) -> Kernel:
        factors = [read for read in root.inlined if read.role in ("exact_a", "exact_b") and not root.tiling.chained_k]
        reads = (read for read in (*root.stored, *root.inlined) if read not in factors)
        inputs, tables = [], dict[Axis, Expr]()
        for read in reads:
            inputs.append((read.role, self.value(read.node, tuple(at.substitute(tables) for at in read.index))))
            tables |= {read.axis: expr(Lookup(inputs[-1][1], read.axis.extent))} if read.axis else {}
        if factors:
            bounds = [each for read in factors for each in _bounds(read.index, read.node.shape)]
            term = values.apply("mul", *(self.value(read.node, read.index) for read in factors))
            real = values.inside([*bounds, *root.conditions])
            inputs.append(("exact_term", values.apply("where", real, term, values.literal(0, term.dtype))))
        store = Store(self.buffer, ravel(own_index(root.shape), self.strides), values.dot(root.tiling, inputs))
        return self.labelled(wide(dim_axes(root.shape)), (), store, [root])

    def dots(self, root: Dots) -> Kernel:
        outer, depth = [Axis(*each) for each in zip("gmn", root.shape, strict=True)], Axis("k", root.a.shape[2])
        batch, row, column, k = map(expr, (*outer, depth))
        operands = [self.value(root.a, (batch, row, k)), self.value(root.b, (batch, column, k))]
        store = Store(self.buffer, ravel((batch, row, column), self.strides), values.fold("dot", operands, [depth]))
        return self.labelled(wide(outer), (depth,), store, [root])

    def scatter(self, root: Scatter) -> Kernel:
        shape, axes = root.values.shape, dim_axes(root.values.shape)
        row = Axis(ROW, root.values.numel)
        at = unravel(expr(row), shape) if root.is_distinct else tuple(own_index(shape))
        extents, through = root.view or (root.shape, own_index(root.shape))
        when = wanted = self.value(root.mask, at) if root.mask else values.literal(True, torch.bool)
        index = []
        for each, size in zip(root.index, extents, strict=True):
            if isinstance(each, Node):
                given = self.value(each, at)
                inside = values.checked(values.apply("where", wanted, given, values.literal(0, given.dtype)), size)
                if isinstance(inside, Checked):
                    valid = values.apply("eq", inside, given)
                    when = valid if isinstance(when, Literal) and when.number else values.apply("and", when, valid)
                index.append(expr(Lookup(inside, size)))
            else:
                index.append(each.substitute(dict(zip(axes, at, strict=True))))
        place = [each.substitute(dict(zip(dim_axes(extents), index, strict=True))) for each in through]
        kernel = self.finish([row], place, self.value(root.values, at))
        if root.is_distinct:
            return kernel
        (plain,), over = kernel.stores, self.buffers[root.base]
        store = ScatterStore(
            plain.buffer, plain.offset, plain.value, over=over, when=when, combine=root.combine, is_racy=root.is_racy
        )
        apart = [axis for axis in axes if expr(axis) in root.index]
        others = [axis for axis in axes if axis not in apart]
        return replace(kernel, outer=wide(apart), inner=wide(others), stores=(store,), overwrites=True)

    def routine(self, results: Sequence[Unrolled]) -> Kernel:
        batch = (first := results[0]).matrices[0].shape[:-2]
        at = unravel(expr(row := Axis(ROW, math.prod(batch))), batch)

        def entries(x: Node) -> list[list[Value]]:
            return [[self.value(x, (*at, expr(i), expr(j))) for j in range(x.shape[-1])] for i in range(x.shape[-2])]

        found, stores = first.routine(*map(entries, first.matrices)), []
        for result in results:
            buffer, places = self.buffers[result], itertools.product(*map(range, result.shape[len(batch) :]))
            for entry, value in zip(places, found[result.result], strict=True):
                stores.append(Store(buffer, ravel([*at, *map(expr, entry)], buffer.strides or ()), value))
        return replace(self.finish([row], own_index(first.shape), stores[0].value), stores=tuple(stores))

    def loop(self, results: Sequence[Stepped]) -> Kernel:
        given = [self.value(read.node, read.index) for read in results[0].reads]
        kernel = results[0].routine(given, {each.result: self.buffers[each] for each in results})
        labels = self.labelled((), (), kernel.stores[0], [self.root])
        return replace(kernel, ops=labels.ops, sources=labels.sources, owner=self.owner)

    def kernel(self) -> Kernel:
        root, order = self.root, memory_order(self.strides)
        if isinstance(root, Dots):
            return self.dots(root)
        if isinstance(root, Scatter):
            return self.scatter(root)
        if isinstance(root, TiledContraction):
            return self.contraction(root)
        if isinstance(root, Segments):
            at = unravel(expr(row := Axis(ROW, root.numel)), root.shape)
            total, entry = segment_sum(root, at, self.value)
            return self.finish([row, entry], at, total)
        if isinstance(root, Scan | Sort):
            dims: Sequence[int] = [root.dim]
        elif isinstance(root, Reduce) and (root.window, is_unrolled(root, self.choices)) != (True, True):
            dims = root.dims
        else:
            row = Axis(ROW, root.numel)
            at = unravel(expr(row), root.shape, order)
            return self.finish([row], at, self.compute(root, at))
        kept = [1 if dim in dims else size for dim, size in enumerate(root.source.shape)]
        swept = [size if dim in dims else 1 for dim, size in enumerate(root.source.shape)]
        column = Axis(COLUMN, root.source.shape[root.dim] if isinstance(root, Scan | Sort) else root.extent)
        row = Axis(ROW, root.source.numel // column.extent)
        outer = unravel(expr(row), kept, order)
        at = tuple(a + b for a, b in zip(outer, unravel(expr(column), swept), strict=True))
        inputs = [self.value(each, at) for each in root.operands]
        if isinstance(root, Sort) and root.shape != root.source.shape:
            return self.least_few(root, [row, column], outer, inputs[0])
        if isinstance(root, Scan | Sort):
            return self.finish([row, column], at, values.running(root.kind, inputs[0], column))
        return self.finish([row, column], outer, values.fold(root.kind, inputs, [column]))

    def least_few(self, root: Sort, axes: Sequence[Axis], first: At, key: Value) -> Kernel:
        left, stores = key, []
        for rank in range(root.shape[root.dim]):
            least = values.fold("min", [left], axes[1:])
            stores.append(Store(self.buffer, ravel(first, self.strides) + rank * self.strides[root.dim], least))
            left = values.apply("where", values.apply("lt", least, key), key, values.identity("min", key.dtype))
        return replace(self.finish(axes, first, key), stores=tuple(stores))

    def value(self, node: Node, at: At) -> Value:
        """The node's value at `at`. Outside the node's shape it is arbitrary, but safe to compute."""
        if (node, at) not in self.known:
            if node in self.buffers and node is not self.root:
                buffer = self.buffers[node]
                found = values.load(buffer, ravel(at, buffer.strides or ()), _bounds(at, node.shape))
            else:
                found = self.compute(node, at)
            self.known[node, at] = found
        return self.known[node, at]

    def compute(self, node: Node, at: At) -> Value:
        here = dict(zip(dim_axes(node.shape), at, strict=True))
        match node:
            case Constant():
                return values.literal(node.number, node.dtype)
            case Scalar():
                return values.argument(self.buffers[node.source], compute_type(node.dtype))
            case Position():
                return values.index(node.index.substitute(here), node.dtype)
            case Scores():
                return values.score(at)
            case Reindex():
                return self.value(node.source, tuple(position.substitute(here) for position in node.index))
            case Map(op="copy" | "stored"):
                return self.value(node.arguments[0], at)
            case Map(op="cast"):
                return values.convert(self.value(node.arguments[0], at), node.dtype)
            case Map(op="div", arguments=(x, Constant() as divisor)) if self.multiplies_instead(node, divisor):
                return values.apply("mul", self.value(x, at), values.literal(1 / divisor.number, node.dtype))
            case Map():
                return values.apply(node.op, *(self.value(each, at) for each in node.arguments))
            case Gather():
                pairs = zip(node.index, node.source.shape, strict=True)
                index = [self.lookup(p, at, size) if isinstance(p, Node) else p.substitute(here) for p, size in pairs]
                return self.value(node.source, tuple(index))
            case Assemble():
                return self.assembled(node, at)
            case Reduce():
                return self.unrolled(node, at, node.dims)
        raise AssertionError(f"{type(node).__name__} must be a root")

    def multiplies_instead(self, quotient: Node, divisor: Constant) -> bool:
        """On a GPU, eager divides by a number through its reciprocal. The last bit can tip a rounding that follows."""
        is_eagers = self.graph.device.type == "cuda" and self.graph.origins.get(quotient) in ("div", "truediv")
        return is_eagers and quotient.dtype == torch.float32 and 1e-30 < abs(divisor.number) < 1e30

    def lookup(self, positions: Node, at: At, size: int) -> Expr:
        position = self.value(positions, at)
        real = values.inside(_bounds(at, positions.shape))
        position = values.apply("where", real, position, values.literal(0, position.dtype))
        return expr(Lookup(values.checked(position, size), size))

    def assembled(self, node: Assemble, at: At) -> Value:
        result = self.value(node.background, at) if node.background else None
        for piece in reversed(node.pieces):
            local = tuple(position - start for position, start in zip(at, piece.start, strict=True))
            chosen = self.value(piece.node, local)
            within = values.inside(_bounds(local, piece.node.shape))
            result = chosen if result is None else values.apply("where", within, chosen, result)
        assert result is not None
        return result

    def unrolled(self, node: Reduce, at: At, dims: Sequence[int]) -> Value:
        """One dimension at a time, so that neighbouring outputs can share the results for whole rows of taps."""
        if not dims:
            return self.value(node.source, at)
        dim, combine = dims[0], REDUCTIONS[node.kind].combine
        taps = [(*at[:dim], expr(tap), *at[dim + 1 :]) for tap in range(node.source.shape[dim])]
        result, *rest = (self.unrolled(node, tap, dims[1:]) for tap in taps)
        if combine == "add" and result.dtype.is_floating_point and not node.window and dim == node.dims[0]:
            result = values.apply("add", values.literal(0, result.dtype), result)  # no sum is -0 in PyTorch
        for value in rest:
            is_product = isinstance(value, Op) and value.op == "mul" and value.dtype.is_floating_point
            if combine == "add" and is_product:
                result = values.apply("fma", *value.arguments, result)
            else:
                result = values.apply(combine, result, value)
        return result
