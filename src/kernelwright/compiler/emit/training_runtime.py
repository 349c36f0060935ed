"""Helpers that are copied into generated files with gradients. The package reads this file and never imports it."""

from typing import Any

import torch


class _Differentiable(torch.autograd.Function):
    """A forward pass that also gives what to save, and a backward pass that takes that and the gradients."""

    @staticmethod
    def forward(ctx: Any, passes: Any, *operands: Any) -> Any:
        outputs = passes.forward(*operands)
        results = outputs[: passes.results]
        ctx.passes, ctx.count, ctx.sizes = passes, len(operands), operands[len(operands) - passes.sizes :]
        ctx.save_for_backward(*outputs[passes.results :])
        ctx.mark_non_differentiable(*(each for at, each in enumerate(results) if at not in passes.differentiable))
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("These kernels have no second derivative. Use the original module with create_graph.")
        passes, gradients = ctx.passes, [None] * ctx.count
        given = [*ctx.saved_tensors, *(upstream[at] for at in passes.differentiable)]
        given = list(map(_laid_out, given, passes.strides(*ctx.sizes)))  # type: ignore[name-defined]  # noqa: F821
        ctx.maybe_clear_saved_tensors()
        with torch._C._DisableAutocast():
            for at, gradient in zip(passes.trained, passes.backward(given, *ctx.sizes), strict=True):
                gradients[at] = gradient
        return None, *gradients
