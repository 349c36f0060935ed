"""The invariants of each stage of the IR. Breaking one is the compiler's fault, so these raise AssertionError."""

from collections.abc import Iterator

import torch

from kernelwright.compiler.ir.contractions import Contraction, Matmul
from kernelwright.compiler.ir.graph import Assemble, Gather, Graph, Input, Map, Node, Reduce, Reindex, Scan, dim_axes
from kernelwright.compiler.ir.index import Expr
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.ops import OPS, REDUCTIONS
from kernelwright.compiler.ir.program import Program
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.ir.values import Op, ReduceOp, ScanOp


def _hints(node: Node) -> list[int]:
    return list(map(size_hint, node.shape))


def _node_faults(node: Node) -> Iterator[tuple[bool, str]]:
    yield all(each.serial < node.serial or isinstance(each, Input) for each in node.operands), "runs before an operand"
    match node:
        case Map():
            yield node.op in OPS or node.op in ("cast", "copy", "stored"), f"has the unknown op {node.op}"
            yield all(_hints(each) == _hints(node) for each in node.arguments), "has an operand of another shape"
        case Reindex() | Gather():
            yield len(node.index) == len(node.source.shape), "has an index of another rank than its source"
            used = {axis.name for each in node.index if isinstance(each, Expr) for axis in each.axes}
            yield used <= {axis.name for axis in dim_axes(node.shape)}, "indexes with an axis that it lacks"
            yield node.dtype == node.source.dtype, "has another dtype than its source"
        case Reduce():
            kept = [1 if dim in node.dims else size for dim, size in enumerate(_hints(node.source))]
            yield node.kind in REDUCTIONS and _hints(node) == kept, "is not its source, collapsed"
        case Scan():
            yield node.kind in REDUCTIONS and _hints(node) == _hints(node.source), "has another shape than its source"
        case Assemble():
            yield all(len(each.shape) == len(node.shape) for each in node.operands), "has a piece of another rank"
        case Matmul():
            yield _hints(node.a)[::2] == _hints(node.b)[::2], "has operands that differ in batch or in K"


def verify_graph(graph: Graph, stage: str, is_expanded: bool = False) -> None:
    inputs = set(graph.inputs)
    for node in graph.nodes():
        faults = [*_node_faults(node), (not isinstance(node, Input) or node in inputs, "is not among the inputs")]
        faults.append((not (is_expanded and isinstance(node, Contraction)), "has no algorithm"))
        for holds, fault in faults:
            assert holds, f"After {stage}, a {type(node).__name__} from {graph.origins.get(node)} {fault}"


def _kernel_faults(kernel: Kernel) -> Iterator[tuple[bool, str]]:
    axes = {*kernel.outer, *kernel.inner}
    yield bool(kernel.stores), "stores nothing"
    yield not kernel.dot or len(kernel.dots) <= kernel.tiling.payload.most_dots, "has too many GEMMs"
    yield (
        all(each.offset.axes | each.value.axes <= axes for each in kernel.stores),
        "stores along an axis that it lacks",
    )
    for value in kernel.values:
        if isinstance(value, Op):
            operands = value.inputs[value.op == "where" :]
            yield len({each.dtype for each in operands}) == 1, f"mixes types in {value.op}"
            yield value.op != "where" or value.inputs[0].dtype == torch.bool, "has a condition that is no bool"
        elif isinstance(value, ReduceOp | ScanOp):
            over = value.over if isinstance(value, ReduceOp) else (value.over,)
            swept = axes if kernel.dot else kernel.inner  # an epilogue reduces within its tile
            yield all(each in swept or each.extent == 1 for each in over), "reduces along an axis that is not swept"


def verify_program(program: Program) -> None:
    written, last = set(program.inputs.values()), program.last_uses()
    for at, step in enumerate(program.steps):
        faults = [(written.issuperset(step.reads), "reads a buffer that nothing has written")]
        homes = [program.homes[each] for each in step.writes if each in program.homes]
        is_dead = all(last.get(each, at) <= at or each in program.updates for each in homes)
        faults += [(is_dead, "overwrites a live buffer")]
        faults += [
            fault for each in (step.members if isinstance(step, Kernel) else ()) for fault in _kernel_faults(each)
        ]
        for holds, fault in faults:
            assert holds, f"The step that writes {step.writes[0].name if step.writes else 'nothing'} {fault}"
        written.update(step.writes)
    assert written >= program.results, "A result is never written"
    if program.preparation:
        verify_program(program.preparation)
