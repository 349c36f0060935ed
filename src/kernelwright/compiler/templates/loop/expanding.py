"""Replaces each `Loop`: with one kernel, round which the rest of its body runs for all steps at once; or unrolled."""

import contextlib
from collections.abc import Callable

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Read
from kernelwright.compiler.ir.graph import Graph, Node
from kernelwright.compiler.ir.loop_axes import Axes, Tangled
from kernelwright.compiler.ir.loop_body import Body, at_step, sunk_outputs, unrolled
from kernelwright.compiler.ir.loop_cells import Cell
from kernelwright.compiler.ir.loops import FEW_STEPS, Loop, LoopResult
from kernelwright.compiler.ir.rebuild import Rebuilder
from kernelwright.compiler.passes.base import Context, graph_pass
from kernelwright.compiler.target import Target
from kernelwright.compiler.templates.gemm.tiler import Nest, read_through_view
from kernelwright.compiler.templates.loop.routine import Routine
from kernelwright.compiler.templates.recurrent.rolling import NOTE, Recurrence, stays_on_chip


@graph_pass("long loops over time")
def keep_long_loops_on_chip(graph: Graph, context: Context) -> Graph:
    return _replaced(graph, context.target, lambda loop: loop.count > FEW_STEPS)


@graph_pass("short loops over time", measured=True)
def keep_short_loops_on_chip(graph: Graph, context: Context) -> Graph:
    return _replaced(graph, context.target, lambda loop: loop.count <= FEW_STEPS)


@graph_pass("unrolling", exact=True)
def unroll_loops(graph: Graph, context: Context) -> Graph:
    return _replaced(graph, None, lambda loop: True)


def _replaced(graph: Graph, target: Target | None, is_wanted: Callable[[Loop], bool]) -> Graph:
    has_some = any(isinstance(node, Loop) and is_wanted(node) for node in graph.nodes())
    return _Expanding(graph, target, is_wanted).run() if has_some else graph


class _Expanding(Rebuilder):
    def __init__(self, old: Graph, target: Target | None, is_wanted: Callable[[Loop], bool]) -> None:
        """With no target, they are unrolled."""
        super().__init__(old)
        self.target, self.is_wanted, self.readers = target, is_wanted, old.readers()
        self.results: dict[Node, list[Node]] = {}

    def replace(self, old: Node, copy: Node) -> Node:
        if isinstance(copy, LoopResult) and copy.loop in self.results:
            return self.results[copy.loop][copy.result]
        if isinstance(copy, Loop) and not self.target:
            self.results[copy] = unrolled(self.graph, copy)
        elif isinstance(copy, Loop) and self.is_wanted(copy):
            wanted = {each.result for each in self.readers[old] if isinstance(each, LoopResult)}
            for form in (self.stepped, self.recurrent):
                with contextlib.suppress(Tangled):
                    self.results[copy] = form(Body(self.graph, copy), wanted)
                    self.note(NOTE)
                    break
        return copy

    def finished(self, body: Body, lasts: list[Node], outputs: dict[Node, Node]) -> list[Node]:
        body.whole |= outputs
        return [*lasts, *map(body.lifted, body.loop.outputs)]

    def label(self, kernels: list[Node], body: Body) -> None:
        line = next(filter(None, map(self.graph.sources.get, body.loop.nexts)), None)
        self.graph.origins |= dict.fromkeys(kernels, "loop")
        self.graph.sources |= dict.fromkeys(kernels, line) if line else {}

    def stepped(self, body: Body, wanted: set[int]) -> list[Node]:
        outputs, count = sunk_outputs(body), len(body.loop.states)
        self.label(results := Routine(Axes(body, outputs), outputs).results(), body)
        return self.finished(body, results[:count], dict(zip(outputs, results[count:], strict=True)))

    def recurrent(self, body: Body, wanted: set[int]) -> list[Node]:
        assert self.target
        loop, cell = body.loop, Cell(body, outputs := sunk_outputs(body, sinks_all=True))
        batch, rows, width = cell.shape
        lasts = {each: cell.states.index(each) for at, each in enumerate(loop.states) if at in wanted}
        kept = sorted({*lasts.values(), *(cell.slots[each] for each in outputs)})
        if not kept or len({each.dtype for each in cell.matrices}) != 1:
            raise Tangled
        matrix = build.full((len(cell.matrices) * width, width), 0, cell.matrices[0].dtype)
        if not stays_on_chip(matrix, batch * rows, self.target):
            raise Tangled
        nest = Nest(batch, rows, loop.count, width, len(kept), width)
        at = (nest.batch, nest.row, nest.column)
        inlined = [Read("next", each, (nest.plane, *at)) for each in cell.nexts]
        inlined += [Read("first", each, at) for each in cell.firsts]
        stored = [read_through_view("b", each, (nest.batch, nest.column, nest.k)) for each in cell.matrices]
        shape, payload = (len(kept), *cell.space), Recurrence(tuple(kept))
        self.label([states := nest.result(shape, (nest.phase, nest.plane, *at), payload, stored, inlined)], body)

        def steps(slot: int, like: Node) -> Node:
            return build.copy(build.reshape(at_step(states, kept.index(slot)), (loop.count, *like.shape)), like.dtype)

        finals = [at_step(steps(lasts[x], x), loop.count - 1) if x in lasts else x for x in loop.states]
        return self.finished(body, finals, {each: steps(cell.slots[each], each) for each in outputs})
