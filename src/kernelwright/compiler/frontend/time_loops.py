"""Two ops stand round the body of a loop over time in a trace. Once that is lowered, they become a `Loop`."""

from collections.abc import Sequence
from typing import Any

import torch

from kernelwright.compiler.frontend.guards import NotCapturable
from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.contractions import Matmul
from kernelwright.compiler.ir.dtypes import HALVES
from kernelwright.compiler.ir.graph import Call, Graph, Input, Node, nodes_in, reachable
from kernelwright.compiler.ir.loop_axes import Axes, Tangled
from kernelwright.compiler.ir.loop_body import Body, at_step, results_of, sunk_outputs, varying
from kernelwright.compiler.ir.loop_cells import Cell, without_concatenation
from kernelwright.compiler.ir.loop_hosts import on_host
from kernelwright.compiler.ir.loops import FEW_STEPS, Carried, Loop, Sliced
from kernelwright.compiler.ir.rebuild import Rebuilder, viewed
from kernelwright.compiler.ir.sizes import varies

_library = torch.library.Library("kernelwright_time", "DEF")
_library.define("enter(Tensor source, int[] shape, int[] strides, int slot) -> Tensor")
_library.define("leave(int[] slots, Tensor[] nexts, Tensor[] lasts, Tensor[] outputs, int count) -> Tensor[]")
_ENTER, _LEAVE = (f"torch.ops.{_library.ns}.{name}.default" for name in ("enter", "leave"))


def _entered(source: torch.Tensor, shape: Sequence[int], strides: Sequence[int], slot: int) -> torch.Tensor:
    """A state, from its first value; or one step's part of a tensor that has a first dimension for time."""
    return source.new_empty_strided(shape, strides)


def _left(slots: Any, nexts: Any, lasts: Any, outputs: Any, count: int) -> list[torch.Tensor]:
    """Each of `lasts` in the last step, and each of `outputs` in all. The states of `slots` go on with `nexts`."""
    runs = (x.new_empty_strided((count, *x.shape), (x.numel(), *torch.empty_like(x).stride())) for x in outputs)
    return [*map(torch.empty_like, lasts), *runs]


torch.library.register_fake(f"{_library.ns}::enter", _entered, lib=_library)
torch.library.register_fake(f"{_library.ns}::leave", _left, lib=_library)
enter, leave = torch.ops.kernelwright_time.enter.default, torch.ops.kernelwright_time.leave.default


def with_loops(graph: Graph) -> Graph:
    """Raises NotCapturable for a loop that is better traced step by step."""
    if not any(isinstance(node, Call) and node.function in (_ENTER, _LEAVE) for node in graph.nodes()):
        return graph
    if any(varies(*node.shape) for node in graph.nodes()):
        raise NotCapturable("a loop over time needs fixed sizes")
    graph = _Loops(graph).run()
    if varying(list(nodes_in([graph.outputs, graph.effects]))):
        raise NotCapturable("a step has a check or an effect, or a tensor leaves it unseen")
    return graph


def _exact(node: Node) -> Node:
    """What read it took it for a tensor in memory, whose 16-bit floats are rounded."""
    is_exact = node.dtype not in HALVES or isinstance(viewed(node)[0], Input | Call)
    return node if is_exact else build.cast(build.widen(node), node.dtype)


def _fits_one_kernel(graph: Graph, loop: Loop) -> bool:
    for form, sinks_all in ((Axes, False), (Cell, True)):
        try:
            form(body := Body(graph, loop), sunk_outputs(body, sinks_all))
        except Tangled:
            continue
        return True
    return False


class _Loops(Rebuilder):
    def __init__(self, old: Graph) -> None:
        super().__init__(old)
        self.readers, ends = old.readers(), [x for x in old.nodes() if isinstance(x, Call) and x.function == _LEAVE]
        self.state_slots = {slot for each in ends for slot in each.args[0]}
        for call in (x for x in old.nodes() if isinstance(x, Call) and x.function in (_ENTER, _LEAVE)):
            old.origins |= dict.fromkeys([call, *filter(None, self.readers[call] if call in ends else ())], "")
        self.graph.bodies = list(old.bodies)
        self.entered: dict[int, Node] = {}
        self.results: dict[Node, dict[int, Node]] = {}

    def replace(self, old: Node, copy: Node) -> Node:
        if not isinstance(copy, Call):
            return without_concatenation(copy) if isinstance(copy, Matmul) else copy
        if copy.function == _ENTER:
            source, shape, _, slot = copy.args
            if varying([source]):
                raise NotCapturable("a step's number picks from a tensor that the step has made")
            if copy.strides is None:
                return copy
            source, moves = _exact(source), len(source.shape) > len(shape)
            if slot in self.state_slots or not moves:
                made: Node = Carried(copy.shape, copy.dtype, at_step(source, 0) if moves else source)
            else:
                made = Sliced(copy.shape, copy.dtype, source)
            return self.entered.setdefault(slot, made)
        if copy.function == _LEAVE:
            wanted = sorted({each.args[1] for each in self.readers[old] if isinstance(each, Call)})
            self.results[copy] = dict(zip(wanted, self.loop(wanted, *copy.args), strict=True))
        elif copy.function == "operator.getitem" and copy.args[0] in self.results:
            if copy.strides is None:
                raise NotCapturable("a loop gives a tensor that kernels do not handle")
            return self.laid_out(self.results[copy.args[0]][copy.args[1]], copy.strides)
        return copy

    def repeated(self, loop: Loop) -> list[Node]:
        """With no state, its steps can all run at once."""
        if not (body := Body(self.graph, loop)).serial:
            return list(map(body.lifted, loop.outputs))
        if loop.count <= FEW_STEPS:
            raise NotCapturable("a short loop's steps do not fit one kernel")
        self.note("the host repeats the kernels of a loop's step")
        return on_host(self.graph, loop)

    def loop(self, wanted: list[int], slots: Any, nexts: Any, lasts: Any, outputs: Any, count: int) -> list[Node]:
        """The results that something reads."""
        known = {self.entered[slot]: new for slot, new in zip(slots, nexts, strict=True) if slot in self.entered}
        roots, states = [[*lasts, *outputs][at] for at in wanted], dict[Node, Node]()
        while more := [x for x in varying([*roots, *states.values()]) if isinstance(x, Carried) and x not in states]:
            if not known.keys() >= set(more):
                raise NotCapturable("a step reads a state that it does not carry")
            states |= {each: known[each] for each in more}
        for last in (lasts[at] for at in wanted if at < len(lasts) and lasts[at] not in states.values()):
            states[Carried(last.shape, last.dtype, build.full(last.shape, 0, last.dtype))] = last
        each = tuple(outputs[at - len(lasts)] for at in wanted if at >= len(lasts))
        loop = Loop((), torch.bool, count, tuple(states), tuple(map(_exact, states.values())), each)  # type: ignore[arg-type]
        if any(isinstance(x, Call) and x.function == _ENTER for x in reachable(loop.operands)):
            raise NotCapturable("a step reads a tensor that kernels do not handle")
        results = results_of(loop) if _fits_one_kernel(self.graph, loop) else self.repeated(loop)
        finals = [results[list(states.values()).index(lasts[at])] for at in wanted if at < len(lasts)]
        return [*finals, *results[len(states) :]]
