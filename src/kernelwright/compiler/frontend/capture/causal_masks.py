"""A library's attention skips half its work if told that it is causal, but not if given a mask that says so.

transformers makes such a mask whenever it is traced.
"""

import functools
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from kernelwright.compiler.frontend.capture.logits import closure, elements

MASKS = ("attn_bias", "attn_mask")
MOST_ELEMENTS = 1 << 28
CUDNN_FILL = -65504.0
"""What PyTorch may make of a boolean mask's False for cuDNN."""


def drop_causal_masks(joint: fx.Graph) -> None:
    """In both passes, where the mask follows from no input."""
    is_causal = functools.cache(_is_causal)
    for node in (each for each in joint.nodes if "_scaled_dot_product" in getattr(each.target, "__name__", "")):
        names = [each.name for each in node.target._schema.arguments]
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        name = next((each for each in MASKS if given.get(each) is not None), None)
        if name and "is_causal" in names and is_causal(given[name]):
            for key, value in ((name, None), ("is_causal", True)):
                at = names.index(key)
                node.update_arg(at, value) if at < len(node.args) else node.update_kwarg(key, value)


def _is_known(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace != "aten":
        return False
    is_arbitrary = torch.Tag.nondeterministic_seeded in node.target.tags or "empty" in node.target.__name__
    return not is_arbitrary and (node.target.is_view or elements(node) <= MOST_ELEMENTS)


def _is_causal(mask: fx.Node) -> bool:
    sources, values = sorted(closure([mask], lambda node: node.all_input_nodes)), dict[fx.Node, Any]()
    if not all(map(_is_known, sources)) or not mask.meta["val"].is_floating_point():
        return False
    with _disable_current_modes():
        for node in sources:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        *_, rows, columns = (bias := values[mask]).shape
        bias = bias[tuple(slice(None) if step else slice(1) for step in bias.stride()[:-2])]
        is_seen = torch.ones(rows, columns, dtype=torch.bool, device=bias.device).tril()
        is_hidden = (bias == -torch.inf) | (bias == bias.new_tensor(CUDNN_FILL))
        return rows == columns > 1 and bool(torch.where(is_seen, bias == 0, is_hidden).all())
