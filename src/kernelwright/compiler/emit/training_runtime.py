"""Helpers that are copied into generated files with gradients. The package reads this file and never imports it."""

from typing import Any

import torch


def _allocator() -> Any:
    """For the current GPU. It skips the dispatcher, unless a mode is watching that."""
    if torch._C._len_torch_dispatch_stack():
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
    return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


class _Differentiable(torch.autograd.Function):
    """A forward pass that also gives what to save, and a backward pass that takes that and the gradients."""

    @staticmethod
    def forward(ctx: Any, passes: Any, *operands: Any) -> Any:
        outputs = passes.forward(*operands)
        # Autograd forbids the caller to change a view in place, even one of memory that nothing else holds.
        results = tuple(each.detach() if each._is_view() else each for each in outputs[: passes.results])
        ctx.passes, ctx.count, ctx.sizes = passes, len(operands), operands[len(operands) - passes.sizes :]
        ctx.save_for_backward(*outputs[passes.results :])
        ctx.mark_non_differentiable(*(each for at, each in enumerate(results) if at not in passes.differentiable))
        ctx.set_materialize_grads(False)
        ctx.forms = [(each.shape, {"dtype": each.dtype, "device": each.device}) for each in results]
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("These kernels have no second derivative. Use the original module with create_graph.")
        passes, gradients = ctx.passes, [None] * ctx.count
        given = list(ctx.saved_tensors)
        for at in passes.differentiable:
            given.append(torch.zeros(ctx.forms[at][0], **ctx.forms[at][1]) if upstream[at] is None else upstream[at])
        given = list(map(_laid_out, given, passes.strides(*ctx.sizes)))  # type: ignore[name-defined]  # noqa: F821
        ctx.maybe_clear_saved_tensors()
        with torch._C._DisableAutocast():
            for at, gradient in zip(passes.trained, passes.backward(given, *ctx.sizes), strict=True):
                gradients[at] = gradient
        for at, results in zip(passes.trained, passes.through, strict=False):
            if all(upstream[each] is None for each in results):  # an optimiser tells no gradient from zeros
                gradients[at] = None
        return None, *gradients
