"""Tensors that `forward` writes out on the host and then uses on a GPU are moved there, once and for all."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
COPIES = (aten._to_copy.default, aten.copy.default, aten.index.Tensor, aten.index_put.default)


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]


def move_literals(graph: fx.Graph, literals: Collection[fx.Node], device: torch.device) -> set[fx.Node]:
    """Relabel as on `device` all host work that needs only `literals` and feeds only the device. Returns that work."""
    movable: set[fx.Node] = set()
    for node in graph.nodes:
        value = node.meta.get("val")
        on_host = isinstance(value, torch.Tensor) and value.device.type == "cpu" != device.type
        if on_host and (node in literals or (_is_pure(node) and movable.issuperset(node.all_input_nodes))):
            movable.add(node)
    stuck = [node for node in movable if not all(each in movable or _accepts(each, node) for each in node.users)]
    while stuck:
        if (node := stuck.pop()) in movable:
            movable.remove(node)
            stuck += [*node.all_input_nodes, *node.users]
    for node in movable:
        old, node.meta["is_moved"] = node.meta["val"], True
        with old.fake_mode:
            node.meta["val"] = torch.empty_strided(old.shape, old.stride(), dtype=old.dtype, device=device)
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
    return {node for node in graph.nodes if node.meta.get("is_moved")}


def _is_pure(node: fx.Node) -> bool:
    target: Any = node.target
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
        return False
    placed = bool(node.all_input_nodes) or "device" in node.kwargs
    is_static = all(type(size) is int for size in node.meta["val"].shape)
    return placed and is_static and torch.Tag.nondeterministic_seeded not in target.tags


def _accepts(user: fx.Node, operand: fx.Node) -> bool:
    """Whether `user` does the same if `operand` is on the device already."""
    if user.target is aten._assert_tensor_metadata.default:
        return True
    results = tensors_of(user)
    if not results or any(value.device.type == "cpu" for value in results):
        return False
    is_pointwise = torch.Tag.pointwise in getattr(user.target, "tags", ())
    return user.target in COPIES or (is_pointwise and not operand.meta["val"].dim())
