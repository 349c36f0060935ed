"""In a large model, the backward pass computes a matmul's input again if that follows from what it has anyway.

That is a third of a transformer's saved activations, for one more store in a kernel that runs in any case.
"""

import contextlib
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from kernelwright.compiler.frontend.capture.logits import MATMULS, closure, elements, with_views

LARGE = 1 << 29
"""Elements in the results of all the matmuls, forward and backward."""


def recomputing_inputs(joint: fx.Graph) -> contextlib.AbstractContextManager[Any]:
    """For the minimum cut. Before a convolution's gradient, the arithmetic would be a pass of its own."""
    convolves = any(node.target is torch.ops.aten.convolution.default for node in joint.nodes)
    if convolves or sum(elements(node) for node in joint.nodes if node.target in MATMULS) < LARGE:
        return contextlib.nullcontext()
    return torch._functorch.config.patch(ban_recompute_materialized_backward=False)


def save_narrow(joint: fx.Graph) -> None:
    """A matmul's operand that has been widened is saved as it was before."""
    for node in joint.find_nodes(op="call_function", target=torch.ops.aten._to_copy.default):
        if node.meta["val"].itemsize > node.all_input_nodes[0].meta["val"].itemsize and not _is_gradient(node):
            views = closure([node], lambda each: [x for x in each.users if getattr(x.target, "is_view", False)])
            if any(user.target in MATMULS for each in views for user in each.users):
                for each in views:
                    each.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def _is_gradient(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def delay_weight_gradients(backward: fx.Graph) -> None:
    """One whose input is computed again waits for the gradient that reads the same tensors, to share its kernel."""
    given = backward.find_nodes(op="placeholder")
    flowing = closure([each for each in given if "tangents" in each.name], lambda node: node.users)
    products = [node for node in backward.nodes if node.target in MATMULS and node in flowing]
    waiting = {node: found for node in products if (found := _awaited(node, flowing))}
    for product, awaited in waiting.items():
        if later := next((each for each in products if each not in waiting and each > awaited > product), None):
            for node in with_views(product):
                later.prepend(node)
    for node in reversed(list(backward.nodes) if waiting else []):
        if node.op == "call_function" and node not in flowing and node.users and not node.is_impure():
            min(node.users).prepend(node)


def _awaited(product: fx.Node, flowing: set[fx.Node]) -> fx.Node | None:
    """The first arithmetic on a gradient that reads what the product's other operand is computed from."""
    sources = closure([x for x in product.all_input_nodes if x not in flowing], lambda node: node.all_input_nodes)
    if all(each.op == "placeholder" or getattr(each.target, "is_view", False) for each in sources):
        return None
    if [each.op for each in with_views(product)[-1].users] != ["output"]:
        return None
    saved = max(sorted(each for each in sources if each.op == "placeholder"), key=elements, default=None)
    readers = closure([saved], lambda node: () if node in flowing else node.users) & flowing
    return min((each for each in readers if each.target not in MATMULS and each.op != "output"), default=None)
