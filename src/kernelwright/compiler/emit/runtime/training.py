"""Helpers that are copied into generated files with gradients."""

import functools
from typing import Any

import torch


class _Differentiable(torch.autograd.Function):
    """A forward pass that also gives what to save, and a backward pass that takes that and the gradients."""

    @staticmethod
    def forward(ctx: Any, passes: Any, recomputation: Any, *operands: Any) -> Any:
        outputs = passes.forward(*operands)
        # Autograd forbids the caller to change a view in place, even one of memory that nothing else holds.
        results = tuple(each.detach() if each._is_view() else each for each in outputs[: passes.results])
        ctx.passes, ctx.count, ctx.sizes = passes, len(operands), operands[len(operands) - passes.sizes :]
        ctx.recomputation, ctx.logit_gradients, ctx.chain = recomputation, {}, None
        saved, ctx.nesting = outputs[passes.results :], None
        if passes.has_tapes:
            ctx.nesting = _flattened(list(saved), saved := [])
        ctx.save_for_backward(*saved)
        needs = ctx.needs_input_grad[2:].__getitem__
        live = [at for at in passes.differentiable if at not in passes.roots or any(map(needs, passes.roots[at]))]
        ctx.mark_non_differentiable(*(each for at, each in enumerate(results) if at not in live))
        ctx.set_materialize_grads(False)
        ctx.forms = [(each.shape, {"dtype": each.dtype, "device": each.device}) for each in results]
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        passes, gradients, recomputation = ctx.passes, [None] * ctx.count, ctx.recomputation
        if is_last := not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.recomputation = None  # it holds the arguments
        found = ctx.chain and ctx.chain.finish(upstream, is_last)
        if found is None and torch.is_grad_enabled():
            given = [ctx.logit_gradients.pop(at, each) for at, each in enumerate(upstream)]  # left by lazy logits
            found = recomputation and recomputation.gradients(passes.trained, given, [x for x, _ in ctx.forms])
            if found is None:
                raise RuntimeError("This call has no second derivative. Use the original module with create_graph.")
        if found is not None:
            by_place = dict(zip(passes.trained, found, strict=True))
            return None, None, *map(by_place.get, range(ctx.count))
        saved, given = list(ctx.saved_tensors), []
        saved = saved if ctx.nesting is None else _nested(ctx.nesting, saved)
        for at in passes.differentiable:
            given.append(torch.zeros(ctx.forms[at][0], **ctx.forms[at][1]) if upstream[at] is None else upstream[at])
        if passes.flagged:
            are_given = tuple(any(upstream[at] is not None for at in results) for results in passes.flagged)
            given.append(_flags(are_given, given[0].device))
        ctx.maybe_clear_saved_tensors()
        if all(map(torch._C._has_storage, given)):
            found = _backward(passes, saved, given, ctx.sizes, is_last)
        else:
            found = _backward_of_batch(passes, saved, given, ctx.sizes)
        for at, gradient in zip(passes.trained, found, strict=True):
            gradients[at] = gradient
        for at, results in zip(passes.trained, passes.through, strict=False):
            if all(upstream[each] is None for each in results):  # an optimiser tells no gradient from zeros
                gradients[at] = None
        return None, None, *gradients


def _flattened(values: list[Any], tensors: list[Any]) -> list[Any]:
    """A loop saves a list for each step. Moves the tensors to `tensors`, and leaves their places there."""
    for at, each in enumerate(values):
        values[at] = _flattened(each, tensors) if isinstance(each, list) else len(tensors)
        tensors += [] if isinstance(each, list) else [each]
    return values


def _nested(places: list[Any], tensors: list[Any]) -> list[Any]:
    return [_nested(each, tensors) if isinstance(each, list) else tensors[each] for each in places]


def _with_gradients(passes: Any, operands: tuple[Any, ...], *call: Any) -> Any:
    """`call` has the original forward, the module and its arguments."""
    settings, recomputation = passes.recomputation, None
    # Holding the arguments would undo a checkpoint's saving, and a CUDA graph's capture hides the random state.
    if settings and torch.is_grad_enabled() and not torch._C._autograd._top_saved_tensors_default_hooks(True):
        is_hidden = settings.is_random and settings.device == "cuda" and torch.cuda.is_current_stream_capturing()
        recomputation = None if is_hidden else _Recomputation(settings, operands, *call)  # type: ignore[name-defined]  # noqa: F821
    results = _Differentiable.apply(passes.replay(operands) if passes.replay else passes, recomputation, *operands)
    outputs = passes.returned(results, operands, *operands[len(operands) - passes.sizes :])
    if recomputation and settings.selections:
        recomputation.masks = {valid: results[valid] for valid, _ in settings.selections.values()}
    if passes.chain and (node := next((each.grad_fn for each in results if each.grad_fn), None)):
        node.chain = passes.chained(passes, recomputation, results)
        return node.chain.linked(outputs)
    return outputs


@functools.lru_cache(256)
def _flags(values: tuple[bool, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, device=device)


def _backward(passes: Any, saved: list[Any], given: list[Any], sizes: Any, is_last: bool = False) -> Any:
    """Empties `saved`, so that each is freed after its last use. Only the last pass may overwrite them."""
    operands = list(map(_operand, saved + given, passes.strides(*sizes)))  # type: ignore[name-defined]  # noqa: F821
    saved.clear()
    with torch._C._DisableAutocast():
        return ((is_last and getattr(passes, "last_backward", None)) or passes.backward)(operands, *sizes)


def _backward_of_batch(passes: Any, saved: list[Any], given: list[Any], sizes: Any) -> Any:
    """vmap runs an op that it does not know once for each sample."""

    def of_sample(*sample: Any) -> Any:
        found = tuple(each.clone() for each in _backward(passes, list(saved), list(sample), sizes))
        return found if found[1:] else found[0]

    arguments = ", ".join(f"Tensor gradient_{at}" for at in range(len(given)))
    with torch.library._scoped_library(f"kernelwright_batch_{id(of_sample):x}", "FRAGMENT") as library:
        library.define(f"backward({arguments}) -> ({', '.join(['Tensor'] * len(passes.trained))})")
        library.impl("backward", of_sample, "CompositeExplicitAutograd")
        found = getattr(torch.ops, library.ns).backward(*given)
    return found if passes.trained[1:] else (found,)
