"""Tracers drop an op whose result nothing uses. One must stay if it may raise, or draws random numbers."""

from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

KEEP = torch.ops.aten._assert_tensor_metadata.default
FUNCTIONS = """gather index_select embedding embedding_bag take take_along_dim put scatter scatter_add scatter_reduce
index_add index_copy index_fill index_put index_reduce nll_loss cross_entropy binary_cross_entropy multi_margin_loss
multilabel_margin_loss ctc_loss gaussian_nll_loss bincount rand rand_like randn randn_like randint randint_like randperm
bernoulli multinomial normal poisson uniform exponential gumbel_softmax""".split()  # noqa: SIM905


def may_raise(func: Any, args: Any) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0].strip("_")
    if name in ("getitem", "setitem"):
        return any(isinstance(each, torch.Tensor) and each.dtype != torch.bool for each in tree_leaves(args[1]))
    return name in FUNCTIONS


def keep(result: Any) -> None:
    """With an assertion that says nothing, and that lowering leaves out."""
    if isinstance(result, torch.Tensor):
        KEEP(result)


def release(backward: fx.Graph) -> None:
    """The partitioner also copies these assertions to the backward pass, wherever it has what they read."""
    for node in backward.find_nodes(op="call_function", target=KEEP):
        backward.erase_node(node)
    backward.eliminate_dead_code()
