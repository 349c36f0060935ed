"""A backward graph in which a result that gets no gradient adds nothing. Zeros in its place could give 0 * inf."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten


def skip_unused(graph: fx.Graph, upstream: Sequence[fx.Node]) -> tuple[fx.Node | None, list[tuple[int, ...]]]:
    """Where gradients from different results meet, each counts only if one of its own was given.

    Returns a new input with a flag for each such set of results, and the sets, as positions in `upstream`.
    """
    sources = {node: frozenset([at]) for at, node in enumerate(upstream)}
    for node in graph.nodes:
        sources.setdefault(node, frozenset().union(*(sources[each] for each in node.all_input_nodes)))

    def meets_others(node: fx.Node) -> bool:
        value = node.meta.get("val")
        is_gradient = isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
        readers = (user for user in node.users if user.op != "output")
        return is_gradient and node not in upstream and any(frozenset() < sources[node] < sources[x] for x in readers)

    if not (masked := list(filter(meets_others, graph.nodes))):
        return None, []
    sets = list(dict.fromkeys(tuple(sorted(sources[node])) for node in masked))
    like = upstream[0].meta["val"]

    def call(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = graph.call_function(op, args, kwargs)
        node.meta["val"] = op(*fx.map_arg(args, lambda each: each.meta["val"]), **kwargs)
        return node

    with like.fake_mode:
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            flags = graph.placeholder("is_given")
            flags.meta["val"] = torch.empty(len(sets), dtype=torch.bool, device=like.device)
        for node in masked:
            value, readers = (
                node.meta["val"],
                [x for x in node.users if x.op != "output" and sources[node] < sources[x]],
            )
            with graph.inserting_before(node.next):
                flag = call(aten.select.int, flags, 0, sets.index(tuple(sorted(sources[node]))))
                zero = call(aten.scalar_tensor.default, 0, dtype=value.dtype, device=value.device)
                kept = call(aten.where.self, flag, node, zero)
            for reader in readers:
                reader.replace_input_with(node, kept)
    return flags, sets
