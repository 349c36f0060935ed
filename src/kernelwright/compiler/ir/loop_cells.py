"""A loop's step as a recurrent cell: products of one state with fixed matrices, and arithmetic on their columns."""

import functools

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul, Scores
from kernelwright.compiler.ir.graph import Assemble, Map, Node, own_index
from kernelwright.compiler.ir.index import Expr, dense_strides, expr, ravel
from kernelwright.compiler.ir.loop_axes import MAX_NODES, Tangled
from kernelwright.compiler.ir.loop_body import Body, varying
from kernelwright.compiler.ir.loops import Carried
from kernelwright.compiler.ir.rebuild import viewed

MAX_MATRIX_BYTES = 1 << 20


def _offset(view: Node) -> tuple[Node, Expr]:
    source, index = viewed(view)
    return source, ravel(index, dense_strides(source.shape))


def _past_copies(view: Node) -> Node:
    source, index = viewed(view)
    is_copy = isinstance(source, Map) and source.op == "copy" and source.arguments[0].dtype == source.dtype
    return _past_copies(build.reindex(source.operands[0], view.shape, index)) if is_copy else view


class Cell:
    """Its tensors are (step, batch, row, column). The first state is the one that is multiplied. Raises Tangled."""

    def __init__(self, body: Body, outputs: tuple[Node, ...]) -> None:
        self.body, loop = body, body.loop
        needed = dict.fromkeys(x for root in (*loop.nexts, *outputs) for x in body.reached(root, ()))
        matmuls = [each for each in needed if isinstance(each, Matmul)]
        if not matmuls or len(needed) > MAX_NODES:
            raise Tangled
        self.shape, hidden = matmuls[0].a.shape, _offset(_past_copies(matmuls[0].a))
        self.space, self.own = (loop.count, *self.shape), ravel(own_index(self.shape), dense_strides(self.shape))
        for each in matmuls:
            is_fixed = body.varying.keys().isdisjoint(each.operands[1:]) and not each.hidden
            if not is_fixed or (each.a.shape, _offset(_past_copies(each.a))) != (self.shape, (hidden[0], self.own)):
                raise Tangled
        if sum(each.b.nbytes for each in matmuls) > MAX_MATRIX_BYTES * self.shape[0]:
            raise Tangled
        if hidden[0] not in loop.states or any(each.numel != hidden[0].numel for each in (*loop.states, *outputs)):
            raise Tangled
        pairs = sorted(zip(loop.states, loop.nexts, strict=True), key=lambda pair: pair[0] is not hidden[0])
        self.states: list[Node] = [state for state, _ in pairs]
        self.firsts = [build.reshape(state.first, self.shape) for state, _ in pairs]
        values = [new for _, new in pairs]
        self.slots = {x: slot for slot, new in enumerate(values) for x in _conversions(new) if x.dtype == new.dtype}
        """Of each output. One that is no state gets a slot too."""
        for output in (each for each in outputs if each not in self.slots):
            self.slots[output] = len(values)
            values.append(output)
            self.firsts.append(build.full(self.shape, 0, torch.float32))
        if any(not each.dtype.is_floating_point or each.dtype == torch.float64 for each in values):
            raise Tangled
        self.matrices: list[Node] = []
        """One for each run of a product's columns that a step reads."""
        self.done: dict[object, Node] = {}
        self.nexts = [self.term(build.reshape(each, self.shape)) for each in values]

    def held(self, number: int) -> Node:
        """A state by its slot; after those, a run of columns."""
        return build.reindex(
            Scores((MAX_NODES, *self.shape), torch.float32), self.space, [expr(number), *own_index(self.space)[1:]]
        )

    def term(self, view: Node) -> Node:
        if (key := _offset(view)) not in self.done:
            self.done[key] = self.new_term(view, *key)
        return self.done[key]

    def new_term(self, view: Node, source: Node, offset: Expr) -> Node:
        if source not in self.body.serial:
            if source in self.body.varying:
                self.body.varying[view] = None
            return self.body.lifted(view)
        if len(self.done) > MAX_NODES:
            raise Tangled
        if isinstance(source, Carried) and offset == self.own:
            return self.held(self.states.index(source))
        if isinstance(source, Map):
            parts = (build.reindex(each, view.shape, viewed(view)[1]) for each in source.arguments)
            return Map(self.space, source.dtype, source.op, tuple(map(self.term, parts)))
        if not isinstance(source, Matmul):
            raise Tangled
        gap = offset - ravel(own_index(self.shape), dense_strides(source.flat_shape))
        if gap.terms or not 0 <= gap.constant <= source.b.shape[1] - self.shape[2]:
            raise Tangled
        self.matrices.append(build.narrow(source.b, 1, gap.constant, self.shape[2]))
        total, column = self.held(len(self.firsts) + len(self.matrices) - 1), own_index(self.space)[3] + gap.constant
        return build.add(total, build.reindex(source.bias, self.space, [column])) if source.bias else total


def without_concatenation(matmul: Matmul) -> Node:
    """A product with `cat([x, state])` is the sum of two, of which the first can be hoisted."""
    (whole, offset), (*rows, depth) = _offset(_past_copies(matmul.a)), matmul.a.shape
    if not isinstance(whole, Assemble) or whole.background or whole.shape[-1] != depth or matmul.hidden:
        return matmul
    is_reshaped = offset == ravel(own_index(matmul.a.shape), dense_strides(matmul.a.shape))
    if not is_reshaped or any(each.node.numel * depth != matmul.a.numel * each.node.shape[-1] for each in whole.pieces):
        return matmul
    is_carried = [any(isinstance(x, Carried) for x in varying([each.node])) for each in whole.pieces]
    if len(set(is_carried)) == 1:
        return matmul
    parts: list[Node] = []
    for piece in whole.pieces:
        width, bias = piece.node.shape[-1], None if parts else matmul.bias
        sides = build.reshape(piece.node, (*rows, width)), build.narrow(matmul.b, 2, piece.start[-1], width)
        parts.append(Matmul(matmul.shape, matmul.dtype, *sides, bias))
    return build.copy(functools.reduce(build.add, parts), matmul.dtype)


def _conversions(node: Node) -> list[Node]:
    """It, and what it only rounds."""
    chain = [node]
    while isinstance(node, Map) and node.op in ("copy", "cast") and node.operands[0].dtype.is_floating_point:
        if node.dtype not in (chain[0].dtype, torch.float32):
            break
        chain.append(node := node.operands[0])
    return chain
