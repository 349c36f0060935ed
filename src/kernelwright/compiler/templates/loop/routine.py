"""A loop's body as a kernel's values."""

from collections.abc import Mapping, Sequence

import torch

from kernelwright.compiler.ir import build, values
from kernelwright.compiler.ir.contractions import Matmul, Read
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Map, Node, Reduce, Reindex, reachable
from kernelwright.compiler.ir.index import Axis, Expr, expr, ravel
from kernelwright.compiler.ir.kernel import Store
from kernelwright.compiler.ir.loop_axes import Axes
from kernelwright.compiler.ir.loop_body import result_shapes
from kernelwright.compiler.ir.loops import Carried, LoopKernel, State, Stepped
from kernelwright.compiler.ir.rebuild import viewed
from kernelwright.compiler.ir.values import Buffer, Convert, Load, Rewriter, Value

At = tuple[Expr, ...]
_FREE = ("cast", "copy")


def half_type(value: Value) -> torch.dtype | None:
    """The 16-bit type that holds it exactly."""
    if isinstance(value, Convert) and value.storage in HALVES:
        return value.storage
    return value.buffer.dtype if isinstance(value, Load) and value.buffer.dtype in HALVES else None


def _without_idle_rounding(old: Value, new: Value) -> Value:
    return new.inputs[0] if isinstance(new, Convert) and new.storage == half_type(new.inputs[0]) else new


class Routine:
    """Its results are the last states, and then `outputs` in every step."""

    def __init__(self, axes: Axes, outputs: Sequence[Node]) -> None:
        self.axes, self.body, self.loop, self.outputs = axes, axes.body, axes.loop, outputs
        self.time, self.reads = Axis("t", axes.loop.count), dict[tuple[Node, At], Read]()
        self.stored: dict[Node, Node] = {}
        for node in axes.nodes:
            for operand, at in self.operands(node):
                if operand not in self.body.serial:
                    self.reads[operand, at] = self.read(operand, at)

    def __repr__(self) -> str:
        return f"<{self.loop.count} steps>"

    def results(self) -> list[Node]:
        shapes = result_shapes(self.loop.count, self.loop.states, self.outputs)
        return [Stepped(*each, tuple(self.reads.values()), self, at) for at, each in enumerate(shapes)]

    def operands(self, node: Node) -> list[tuple[Node, At]]:
        """Each with its position, which counts only if the steps do not compute it."""
        at = self.axes.index[node]
        if isinstance(node, Carried):
            return [(node.first, at), (self.loop.nexts[self.loop.states.index(node)], at)]
        return [(each, at) for each in ([self.axes.sums[node]] if isinstance(node, Matmul) else node.operands)]

    def read(self, node: Node, at: At) -> Read:
        """Arithmetic is stored if several threads or programs would repeat it."""
        if node in self.body.varying:
            node, at = self.body.lifted(node), (expr(self.time), *at)
        source, index = viewed(node)
        work = (each for each in self.between(source) if not isinstance(each, Reindex))
        is_repeated = source.numel < self.time.extent * max(each.numel for each in self.loop.states)
        if is_repeated and any(each.op not in _FREE for each in work if isinstance(each, Map)):
            if source not in self.stored:
                self.stored[source] = build.stored(source)
            node = build.reindex(self.stored[source], node.shape, index)
        return Read("step", node, at)

    @staticmethod
    def between(root: Node) -> list[Node]:
        """What fusion may compute where it is read."""
        return reachable([root], {each for each in reachable([root]) if not isinstance(each, Map | Reindex)})

    def __call__(self, given: Sequence[Value], buffers: Mapping[int, Buffer]) -> LoopKernel:
        loop, index, known = self.loop, self.axes.index, dict[Node, Value]()
        loaded = dict(zip(self.reads, given, strict=True))

        def operands(node: Node) -> list[Value]:
            return [known[each] if each in known else loaded[each, at] for each, at in self.operands(node)]

        for node in self.axes.nodes:
            match node:
                case Carried():
                    known[node] = values.score([expr(loop.states.index(node)), *index[node]])
                case Reduce():
                    over = {axis for dim in node.dims for axis in index[node.source][dim].axes}
                    known[node] = values.fold(node.kind, operands(node), over)
                case Map(op="cast"):
                    known[node] = values.convert(operands(node)[0], node.dtype)
                case Map() if node.op not in ("copy", "stored"):
                    known[node] = values.apply(node.op, *operands(node))
                case _:
                    (known[node],) = operands(node)
        places = [*((x, index[x]) for x in loop.states), *((x, (expr(self.time), *index[x])) for x in self.outputs)]
        stores = (Store(x, ravel(places[at][1], x.strides or ()), known[places[at][0]]) for at, x in buffers.items())
        tidy, inner = Rewriter(replace=_without_idle_rounding), (self.time, *self.axes.inner)
        states = tuple(State(known[each], *map(tidy, operands(each))) for each in loop.states)
        return LoopKernel(self.axes.outer, inner, tuple(each.rewritten(tidy) for each in stores), states=states)
