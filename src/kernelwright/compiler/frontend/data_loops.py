"""Two ops stand round the body of a loop in a trace. Afterwards that body is cut out, as a graph of its own."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kernelwright.compiler.frontend.guards import NotCapturable
from kernelwright.compiler.ir.graph import Tape

_library = torch.library.Library("kernelwright_data_loops", "DEF")
_library.define("enter(Tensor[] state, int serial) -> Tensor[]")
_library.define(
    "leave(Tensor[] given, Tensor[] new, Tensor entered, Tensor goes_on, int[] written, int serial) -> Tensor[]"
)
_library.define("enter_backward(Tensor[] gradients, int serial) -> Tensor[]")
_library.define("leave_backward(Tensor[] given, Tensor[] new, int serial) -> Tensor[]")
_library.define("summed(Tensor gradient, int serial, int key) -> Tensor")
torch.library.register_fake(f"{_library.ns}::summed", lambda x, *_: torch.empty_like(x), lib=_library)
for _name, _at in (("enter", 0), ("leave", 1), ("enter_backward", 0), ("leave_backward", 0)):
    torch.library.register_fake(
        f"{_library.ns}::{_name}", lambda *args, at=_at: list(map(torch.empty_like, args[at])), lib=_library
    )
_ops = torch.ops.kernelwright_data_loops
enter, leave, summed = _ops.enter.default, _ops.leave.default, _ops.summed.default
enter_backward, leave_backward = _ops.enter_backward.default, _ops.leave_backward.default
fx.node.has_side_effect(leave_backward)  # only the sums may be used


@dataclass
class Body:
    """It takes the state and then the fixed operands, and gives whether to go on and then the next state."""

    graph: fx.Graph
    in_place: int
    """So many come first in the state, which it changes where they lie."""
    tape: Tape = ""


def loop(entered: Any, state: Any, fixed: Any, serial: int) -> None:
    """Stands for a whole loop, whose node has its `body`. For a gradient, the tape takes the place of `entered`."""


def nodes_of(traced: fx.Graph) -> Iterator[fx.Node]:
    for node in traced.nodes:
        yield node
        yield from nodes_of(node.meta["body"].graph) if node.target is loop else ()


def cut_bodies(traced: fx.Graph) -> None:
    """Of the outermost loops. Those inside them go with their bodies."""
    drop_copies(traced)
    while ends := traced.find_nodes(op="call_function", target=leave):
        cut(traced, max(ends))
    if traced.find_nodes(op="call_function", target=enter):
        raise NotCapturable("nothing uses what a loop gives")


def drop_copies(traced: fx.Graph) -> None:
    for node in traced.find_nodes(op="call_function", target=torch.ops.aten.copy.default):
        source: Any = node.args[1]
        is_carried = getattr(source, "target", None) is operator.getitem and source.args[0].target in (enter, leave)
        if is_carried and _layout(node) == _layout(source):  # it would still name the tensor that it overwrites
            node.replace_all_uses_with(source)
            traced.erase_node(node)


def _layout(node: fx.Node) -> str:
    value = node.meta["val"]
    return str((value.shape, value.stride(), value.dtype, value.device))


def needed(roots: Iterable[fx.Node], inside: Any) -> dict[fx.Node, None]:
    found, pending = dict[fx.Node, None](), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += node.all_input_nodes if node in inside else []
    return found


def is_marked(node: fx.Node, serial: Any) -> bool:
    return serial in node.meta.get("custom", {}).get("loops", ())


def copied(inputs: Iterable[fx.Node], nodes: Iterable[fx.Node]) -> tuple[fx.Graph, dict[fx.Node, fx.Node]]:
    body, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in inputs:
        copies[node] = body.placeholder(node.name)
        copies[node].meta["val"] = node.meta["val"]
    for node in nodes:
        copies[node] = body.node_copy(node, copies.__getitem__)
    return body, copies


def cut(traced: fx.Graph, end: fx.Node, saved: Sequence[fx.Node] | None = None) -> fx.Node:
    """With `saved`, the loop's last result is a tape of these. In a graph an empty tensor stands for it."""
    arguments: Any = end.args
    given, new, entered, goes_on, written, serial = arguments
    begin, varying, inside = given[0].args[0], set(given), dict[fx.Node, None]()
    for node in (each for each in traced.nodes if each.op == "call_function" and each is not end and each not in given):
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
        if node in varying or (is_marked(node, serial) and node < end):
            inside[node] = None
    checks = [each for each in inside if each.meta.get("has_effect") or _is_assertion(each)]
    results = {each.args[1]: each for each in end.users if each.users}
    live = set(results)
    while True:
        used = needed([goes_on, *checks, *(saved or ()), *(new[at] for at in live)], inside)
        if not (more := {at for at, each in enumerate(given) if each in used} - live):
            break
        live |= more
    slots: list[Any] = sorted(live, key=lambda at: (at not in written, at))
    fixed = [each for each in traced.nodes if each in used and each not in inside and each not in varying]
    fixed.sort(key=lambda each: not isinstance(each.meta.get("val"), torch.Tensor))
    body, copies = copied([*(given[at] for at in slots), *fixed], (each for each in inside if each in used))
    body.output([copies[each] for each in (goes_on, *(new[at] for at in slots), *(saved or ()))])
    with traced.inserting_before(end):
        whole = traced.call_function(loop, (entered, [begin.args[0][at] for at in slots], fixed), {"serial": serial})
    whole.meta = end.meta | {"val": [end.meta["val"][at] for at in slots], "body": Body(body, len(live & set(written)))}
    if saved is not None:
        with (flag := entered.meta["val"]).fake_mode:
            whole.meta |= {"val": [*whole.meta["val"], flag.new_empty(0)], "body": Body(body, 0, "writes")}
    for at, result in results.items():
        result.args = whole, slots.index(at)
    for node in (*end.users, end, *reversed(inside), *begin.users, begin):
        if node.users and (node in varying or node is begin):
            raise NotCapturable("a tensor leaves a loop other than in a variable")
        if not node.users:
            traced.erase_node(node)
    return whole


def _is_assertion(node: fx.Node) -> bool:
    return node.target is not operator.getitem and not node.users and node.meta.get("val") is None
