"""Cuts a loop that data ends, and its gradient, out of a joint graph. A tape holds what each step saves."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from kernelwright.compiler.frontend import data_loops
from kernelwright.compiler.frontend.capture.effect_tokens import without_tokens
from kernelwright.compiler.frontend.capture.logits import closure
from kernelwright.compiler.frontend.guards import NotCapturable

_CHEAP = "_to_copy clone copy _unsafe_view zeros_like ones_like full_like new_zeros new_ones new_full"


def cut_with_gradients(joint: fx.GraphModule) -> None:
    """Inner loops go first, so that the loops round them see one op in each pass."""
    graph = joint.graph
    backward = {x.args[-1]: x for x in graph.find_nodes(op="call_function", target=data_loops.leave_backward)}
    if not backward:
        return
    data_loops.drop_copies(graph)
    for end in [x for x in graph.nodes if x.target is data_loops.leave and x.args[-1] in backward]:
        without_tokens(graph, {x for x in graph.nodes if x < end and data_loops.is_marked(x, end.args[-1])})
        reverse, saved = _cut_backward(graph, end, backward[end.args[-1]])
        forward = data_loops.cut(graph, end, saved)
        reverse.update_arg(0, _result(forward, len(forward.meta["val"]) - 1))
    joint.recompile()


def _is_cheap(node: fx.Node) -> bool:
    """Whether a step's gradient computes it again."""
    target: Any = node.target
    if target is operator.getitem:
        return _is_cheap(node.all_input_nodes[0])
    if isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool):
        return True
    if getattr(target, "namespace", "") != "aten":
        return False
    return target.is_view or torch.Tag.pointwise in target.tags or target.__name__.partition(".")[0] in _CHEAP.split()


def _is_free(node: fx.Node) -> bool:
    """A view or a constant, which would have to be stored if it were made before the loop."""
    name = getattr(node.target, "__name__", "").partition(".")[0]
    is_view = getattr(node.target, "is_view", False) and isinstance(node.meta.get("val"), torch.Tensor)
    return is_view or name in ("zeros", "full", "scalar_tensor")


def _result(whole: fx.Node, at: int) -> fx.Node:
    with whole.graph.inserting_after(whole):
        node = whole.graph.call_function(operator.getitem, (whole, at))
    node.meta = {key: x for key, x in whole.meta.items() if key != "body"} | {"val": whole.meta["val"][at]}
    return node


def _cut_backward(graph: fx.Graph, forward_end: fx.Node, end: fx.Node) -> tuple[fx.Node, list[fx.Node]]:
    """The loop, as yet with no tape; and what that must hold."""
    arguments: Any = (*end.args, forward_end.args[0])
    carried, new, serial, given = arguments
    begin, sums = carried[0].args[0], defaultdict[Any, list[fx.Node]](list)
    for node in graph.find_nodes(op="call_function", target=data_loops.summed):
        if node.args[1] == serial:
            sums[node.args[2]].append(node)
    marks = [each for group in sums.values() for each in group]
    forward = closure(given, lambda node: [x for x in node.users if x < forward_end])
    bounds = {forward_end, end, graph.output_node(), *marks}
    backward = closure([*forward, *carried], lambda node: node.users.keys() - bounds) - forward
    made = backward - set(carried) | set(filter(_is_cheap, forward))
    made |= set(filter(_is_free, graph.nodes)) - forward
    needed = data_loops.needed([*new, *(each.all_input_nodes[0] for each in marks)], made)
    taken = [each for each in graph.nodes if each in needed and each not in made and each not in carried]
    saved, fixed = [x for x in taken if x in forward], [x for x in taken if x not in forward]
    fixed.sort(key=lambda each: not isinstance(each.meta.get("val"), torch.Tensor))
    firsts = [group[0] for group in sums.values()]
    body, copies = data_loops.copied(
        [*firsts, *carried, *saved, *fixed], [x for x in graph.nodes if x in made and x in needed]
    )
    totals = [copies[each] for each in firsts]
    for at, group in enumerate(sums.values()):
        for each in group:
            totals[at] = body.call_function(torch.ops.aten.add.Tensor, (totals[at], copies[each.all_input_nodes[0]]))
            totals[at].meta["val"] = group[0].meta["val"]
    body.output([*totals, *map(copies.__getitem__, new)])
    with graph.inserting_before(end):
        whole = graph.call_function(data_loops.loop, (None, list(begin.args[0]), fixed), {"serial": serial})
    values = [*(each.meta["val"] for each in firsts), *end.meta["val"]]
    whole.meta = end.meta | {"val": values, "body": data_loops.Body(body, len(firsts), "reads")}
    for each in list(end.users):
        each.args = whole, len(firsts) + each.args[1]  # type: ignore[operator]
    for at, (first, *others) in enumerate(sums.values()):
        first.replace_all_uses_with(total := _result(whole, at))
        graph.erase_node(first)
        for each in others:  # the first has the sum of all
            each.target, each.args = torch.ops.aten.zeros_like.default, (total,)
    for node in (end, *sorted(backward, reverse=True), *begin.users.keys() - backward, begin):
        if node.users:
            raise NotCapturable("a tensor leaves a loop other than in a variable")
        graph.erase_node(node)
    _move_readers_behind(whole)
    return whole, saved


def _move_readers_behind(whole: fx.Node) -> None:
    """Autograd adds a sum to other gradients as soon as it has a step's part of it."""
    early = sorted(x for x in closure([whole], lambda node: node.users) if x < whole)
    results = sorted(whole.users)
    for node in reversed([*results, *early]):
        whole.append(node)
