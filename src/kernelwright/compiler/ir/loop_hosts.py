"""A loop over time whose step is a graph of its own, which the host repeats."""

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.graph import LOOPS, Call, Constant, Graph, Input, Node, Position, Reindex, Scalar
from kernelwright.compiler.ir.index import dense_strides, is_dense
from kernelwright.compiler.ir.loop_body import Body, copied, result_shapes, sunk_outputs
from kernelwright.compiler.ir.loops import Carried, Loop
from kernelwright.compiler.ir.names import short_op


def on_host(graph: Graph, loop: Loop) -> list[Node]:
    """Its results. The step joins the graph's `bodies`."""
    body = Body(graph, loop)
    outputs, step = sunk_outputs(body), Graph(graph.device, count=loop.count)
    roots = [*loop.nexts, *outputs]
    serial = sorted({x for root in roots for x in body.reached(root, loop.states)}, key=lambda node: node.serial)
    given: dict[Node, Node] = {x: Input(x.shape, x.dtype, "state", dense_strides(x.shape)) for x in loop.states}
    views = dict[Node, None]()
    sequences, fixed = dict[Node, Node](), dict[Node, Node]()

    def take(node: Node) -> None:
        """A view is made in the step, so that no broadcast is stored."""
        if node in given or node in views or node in body.serial:
            return
        if isinstance(node, Reindex | Scalar | Constant | Position):
            for each in node.operands:
                take(each)
            views[node] = None
            return
        strides: tuple[int, ...] | None = dense_strides(node.shape)
        if node in body.varying:
            sequences[node] = whole = build.copy(body.lifted(node))
            graph.layouts[whole] = dense_strides(whole.shape)
        else:
            fixed[node] = node
            is_tensor = not isinstance(node, Input | Call) or node.strides is not None
            own = graph.strides(node)
            strides = None if not is_tensor else own if is_dense(node.shape, own) else strides
        name = node.name if isinstance(node, Input) else short_op(graph.origins.get(node) or "operand")
        given[node] = Input(node.shape, node.dtype, name, strides)

    for node in (*(x for each in serial if not isinstance(each, Carried) for x in each.operands), *roots):
        take(node)
    new = copied(graph, [*views, *serial], given, step)
    order = [
        *loop.states,
        *sequences,
        *(x for wanted in (True, False) for x in fixed if _is_tensor(given[x]) == wanted),
    ]
    step.inputs, step.outputs = [x for each in order if isinstance(x := given[each], Input)], [new[x] for x in roots]
    operands = [x.first for x in loop.states], list(sequences.values()), order[len(loop.states) + len(sequences) :]
    call = Call((), torch.bool, f"{LOOPS}[{len(graph.bodies)}]", operands, {}, None)
    graph.bodies.append(step)
    graph.origins[call], shapes = "loop", result_shapes(loop.count, loop.states, outputs)
    results: list[Node] = [
        Call(shape, dtype, "operator.getitem", (call, at), {}, dense_strides(shape))
        for at, (shape, dtype) in enumerate(shapes)
    ]
    body.whole |= zip(outputs, results[len(loop.states) :], strict=True)
    return [*results[: len(loop.states)], *map(body.lifted, loop.outputs)]


def _is_tensor(node: Node) -> bool:
    return getattr(node, "strides", ()) is not None
