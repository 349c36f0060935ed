"""Keeps the logits of a large vocabulary, and their gradient, from being saved for the backward pass.

A backward pass is linear in its upstream gradient. Where that is one number, the forward pass computes the head's
gradients for an upstream 1, and the backward pass only scales them. Otherwise the logits can be computed again.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from kernelwright.compiler.frontend.capture.walks import reachable_from
from kernelwright.compiler.frontend.symbolic_sizes import hint
from kernelwright.compiler.ir.contractions import gives_logits

aten = torch.ops.aten
MATMULS = (aten.mm.default, aten.addmm.default)
LINEAR = "alias clone _to_copy view _unsafe_view expand squeeze unsqueeze t permute transpose neg sum div"


def spare_logits(joint: fx.GraphModule, results: int, may_recompute: bool) -> int:
    """The first `results` outputs of `joint` are the forward pass's. Returns how many it adds to those."""
    graph, output = joint.graph, joint.graph.output_node()
    graph.eliminate_dead_code()
    given: Any = output.args[0]
    forward = closure(given[:results], _operands)
    hoisted: list[fx.Node] = []
    for head in [node for node in graph.nodes if node in forward and _is_head(node)]:
        logits = closure([head], lambda node, head=head: [x for x in node.users if _is_as_large(x, head)])  # type: ignore[misc]
        readers = {user for node in logits for user in node.users} - logits
        products = {node for node in readers if node.target in MATMULS}
        if output in readers or not products or not products.isdisjoint(forward):
            continue
        if not any(node.target is aten.exp.default for node in logits):  # it is no softmax
            continue
        needed = closure(products, _operands)
        ends = [x for x in graph.nodes if x in products or (x in readers and x not in needed and x not in forward)]
        if head.meta["val"].dtype != torch.float16 and (found := _hoisted(graph, ends)):  # it needs its loss scaled
            hoisted += found
        elif may_recompute and all(_has_rows_of(node, head) for node in logits & forward):
            for node in logits & forward:
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    output.args = ([*given[:results], *hoisted, *given[results:]],)
    if "desc" in output.meta:
        output.meta["desc"] = [*output.meta["desc"][:results], *[None] * len(hoisted), *output.meta["desc"][results:]]
    return len(hoisted)


def scale_late(backward: fx.Graph) -> None:
    """A weight's scaled gradient is then not made while all activations are still alive."""
    for node in [each for each in backward.nodes if each.meta.get("scales_hoisted")]:
        chain = with_views(node)
        for each in chain:
            min(chain[-1].users).prepend(each)


def with_views(node: fx.Node) -> list[fx.Node]:
    """And what follows from it alone, one after another, as views and casts do."""
    chain = [node]
    while len(users := list(chain[-1].users)) == 1 and users[0].op != "output":
        if any(map(elements, set(users[0].all_input_nodes) - {chain[-1]})):
            break
        chain += users
    return chain


def _operands(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes


def closure(roots: Iterable[Any], step: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    return reachable_from((each for each in roots if isinstance(each, fx.Node)), step)


def elements(node: fx.Node) -> int:
    value = node.meta.get("val")
    return hint(value.numel()) or 0 if isinstance(value, torch.Tensor) else 0


def _is_head(node: fx.Node) -> bool:
    if node.target not in MATMULS or not elements(node):
        return False
    depth = hint(node.args[-1].meta["val"].shape[0])  # type: ignore[union-attr]
    return bool(depth) and gives_logits(*map(hint, node.meta["val"].shape), depth)  # type: ignore[call-arg]


def _is_as_large(node: fx.Node, head: fx.Node) -> bool:
    return node.target not in MATMULS and 2 * elements(node) >= elements(head)


def _has_rows_of(node: fx.Node, head: fx.Node) -> bool:
    """If not, the logits could not be computed again in chunks."""
    return elements(node) == elements(head) and hint(node.meta["val"].shape[-1]) == hint(head.meta["val"].shape[-1])


def _is_zero(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return bool(value == 0)
    name = getattr(value.target, "__name__", "").partition(".")[0]
    return name in ("zeros", "zeros_like", "new_zeros") or (name == "scalar_tensor" and _is_zero(value.args[0]))


def _is_linear(node: fx.Node, scaled: set[fx.Node]) -> bool:
    """In those of its operands that are `scaled`. A custom backward function need not be."""
    name = getattr(node.target, "__name__", "").partition(".")[0]
    places = [at for at, each in enumerate(node.args) if isinstance(each, fx.Node) and each in scaled]
    if not elements(node) or not node.meta["val"].is_floating_point():
        return False
    if terms := {"add": (0, 1), "sub": (0, 1), "where": (1, 2), "scatter_add": (0, 3)}.get(name):
        return set(places) <= set(terms) and all(at in places or _is_zero(node.args[at]) for at in terms)
    if name in ("mul", "mm"):
        return len(places) == 1
    return name in LINEAR.split() and places == [0] and not node.kwargs.get("rounding_mode")


def _hoisted(graph: fx.Graph, ends: list[fx.Node]) -> list[fx.Node]:
    """`ends` for an upstream gradient of 1, which then stand in for them. Empty if that cannot be done."""
    needed = closure(ends, _operands)
    upstream = [each for each in graph.find_nodes(op="placeholder") if each in needed and "tangents" in each.name]
    if len(upstream) != 1 or (like := upstream[0].meta["val"]).dim():
        return []
    scaled = closure(upstream, lambda node: needed.intersection(node.users))
    path = [node for node in graph.nodes if node in scaled][1:]
    if not scaled.issuperset(ends) or not all(_is_linear(node, scaled) for node in path):
        return []
    with graph.inserting_before(path[0]):
        one = graph.call_function(aten.scalar_tensor.default, (1,), {"dtype": like.dtype, "device": like.device})
    with like.fake_mode:
        one.meta["val"] = torch.empty_like(like)
    copies = {upstream[0]: one}
    for node in path:
        with graph.inserting_before(node):
            copies[node] = graph.node_copy(node, lambda each: copies.get(each, each))
        copies[node].meta["partitioner_tag"] = "is_forward"
    for end in ends:
        end.target, end.args, end.kwargs = aten.mul.Tensor, (copies[end], upstream[0]), {}
        end.meta["scales_hoisted"] = True
    return [copies[end] for end in ends]
