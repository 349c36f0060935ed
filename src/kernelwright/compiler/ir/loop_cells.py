"""A loop's step as a recurrent cell: one product of a state with a fixed matrix, and arithmetic on its columns."""

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul, Scores
from kernelwright.compiler.ir.graph import Map, Node, own_index
from kernelwright.compiler.ir.index import Expr, dense_strides, expr, ravel
from kernelwright.compiler.ir.loop_axes import MAX_NODES, Tangled
from kernelwright.compiler.ir.loop_body import Body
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
    """Its tensors are (step, batch, row, column). The first state is the product's. Raises Tangled."""

    def __init__(self, body: Body, outputs: tuple[Node, ...]) -> None:
        self.body, loop = body, body.loop
        needed = dict.fromkeys(x for root in (*loop.nexts, *outputs) for x in body.reached(root, ()))
        matmuls = [each for each in needed if isinstance(each, Matmul)]
        if len(matmuls) != 1 or len(needed) > MAX_NODES:
            raise Tangled
        (self.matmul,) = (matmul,) = matmuls
        self.shape, hidden = matmul.a.shape, _offset(_past_copies(matmul.a))
        self.space, self.own = (loop.count, *self.shape), ravel(own_index(self.shape), dense_strides(self.shape))
        is_fixed = body.varying.keys().isdisjoint(matmul.operands[1:]) and not matmul.hidden
        if not is_fixed or matmul.b.nbytes > MAX_MATRIX_BYTES * self.shape[0] or hidden[1] != self.own:
            raise Tangled
        if hidden[0] not in loop.states or any(each.numel != matmul.a.numel for each in (*loop.states, *outputs)):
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
        self.columns: list[int] = []
        """The first of each run of the product's columns that a step reads."""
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
        matmul = self.matmul
        gap = offset - ravel(own_index(self.shape), dense_strides(matmul.flat_shape))
        if source is not matmul or gap.terms or not 0 <= gap.constant <= matmul.b.shape[1] - self.shape[2]:
            raise Tangled
        self.columns.append(gap.constant)
        total, column = self.held(len(self.firsts) + len(self.columns) - 1), own_index(self.space)[3] + gap.constant
        return build.add(total, build.reindex(matmul.bias, self.space, [column])) if matmul.bias else total


def _conversions(node: Node) -> list[Node]:
    """It, and what it only rounds."""
    chain = [node]
    while isinstance(node, Map) and node.op in ("copy", "cast") and node.operands[0].dtype.is_floating_point:
        if node.dtype not in (chain[0].dtype, torch.float32):
            break
        chain.append(node := node.operands[0])
    return chain
