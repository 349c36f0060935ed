"""Helpers that are copied into generated files in which one result follows from another, as a loss does from logits."""

import collections
import sys
import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


class _Chain:
    """The kernels give no gradient from a later result to an earlier one. If the caller watches for one, by a hook,
    `retain_grad` or `autograd.grad`, that backward pass runs the original code."""

    def __init__(self, passes: Any, recomputation: Any, results: Any) -> None:
        self.passes, self.recomputation, self.shapes = passes, recomputation, [each.shape for each in results]
        self.rerun: Any
        self.watches: dict[int, Any] = {}
        self.circular: dict[int, set[int]] = {}
        """For an output, the results before it in the chain that follow from it for some data."""
        self.forget()

    def forget(self, task: int = -1) -> None:
        self.task, self.rerun = task, None
        self.given: dict[int, Any] = {}
        """By result, in this backward pass, after its hooks."""

    def linked(self, outputs: Any) -> Any:
        """Each then has an edge to the one before it, so autograd visits them in order."""
        outputs, before, earlier = list(outputs), None, set[int]()
        for at, place, fed in self.passes.chain:
            if self.recomputation and (old := outputs[at]).requires_grad:
                new = _Link.apply(self, place, before and before[0], old, before and before[1])
                outputs, before = [new if each is old else each for each in outputs], (at, new)
            if fed and (output := outputs[at]).grad_fn:
                if output._backward_hooks is None:
                    output._backward_hooks = collections.OrderedDict()
                    output.grad_fn._register_hook_dict(output)
                self.watches[at] = (weakref.ref(output), output._backward_hooks, place, fed)
                self.circular[at] = earlier.intersection(fed)
            earlier.add(place)
        return outputs

    def is_watched(self, at: int) -> bool:
        reference, hooks, *_ = self.watches[at]
        homes = (getattr(getattr(each, "func", each), "__module__", None) or "" for each in hooks.values())
        if not all(each.startswith("torch.distributed.") for each in homes):  # FSDP's only fetch weights
            return True
        if (output := reference()) is None or output.retains_grad:
            return output is not None
        for frame in () if torch.autograd._is_checkpoint_valid() else sys._current_frames().values():
            while frame.f_back and frame.f_code is not torch.autograd.grad.__code__:
                frame = frame.f_back
            inputs = frame.f_locals["inputs"] if frame.f_code is torch.autograd.grad.__code__ else ()
            if any(each is output or each is output.grad_fn for each in tree_leaves(inputs)):
                return True
        return False

    def is_owed(self, at: int, given: dict[int, Any]) -> bool:
        is_reached = at in self.watches and any(given.get(each) is not None for each in self.watches[at][3])
        return is_reached and self.is_watched(at)

    def passed_back(self, place: int, gradient: Any, before: int | None) -> Any:
        """Notes a result's gradient. Gives what all so far add to that of the output `before`, if that is watched."""
        if self.task != (task := torch._C._current_graph_task_id()):
            self.forget(task)
        self.given[place] = gradient
        if before is None or not self.is_owed(before, self.given):
            return None
        if not self.rerun:
            with torch.enable_grad():
                self.rerun = self.recomputation and self.recomputation.again(self.passes.trained, self.shapes)
        if not self.rerun:
            self.refuse()
        return self.gradients(self.given, [self.rerun[0][self.watches[before][2]]], True)[0]

    def gradients(self, given: dict[int, Any], wanted: list[Any], keeps_graph: bool) -> Any:
        """A watched result's gradient has the later ones' share already, and what its hooks made of that."""
        results, is_kept = self.rerun[0], torch.is_grad_enabled()
        used = {at: each for at, each in given.items() if each is not None and results[at].requires_grad}
        totals = {watch[2] for at, watch in self.watches.items() if watch[2] in used and self.is_watched(at)}
        handles = [results[at].register_hook(lambda _, at=at: used[at]) for at in totals]
        settings = {"retain_graph": keeps_graph or is_kept, "create_graph": is_kept, "allow_unused": True}
        found = torch.autograd.grad([results[at] for at in used], wanted, [*used.values()], **settings)
        for each in handles:
            each.remove()
        return found

    def finish(self, upstream: Any, is_last: bool) -> Any:
        """The gradients of the trained operands, or None if the kernels are to give them."""
        given, found = dict(enumerate(upstream)), None
        is_current = self.task == torch._C._current_graph_task_id()
        used = {at for at, each in (given | (self.given if is_current else {})).items() if each is not None}
        if any(used & places and self.is_watched(at) for at, places in self.circular.items()):
            self.refuse("data decides which of them follows from which")
        if self.rerun and is_current:
            given, views = dict(enumerate(self.recomputation.as_returned(upstream))), self.rerun[1]
            by_id = dict(zip(views, self.gradients(given | self.given, [*views.values()], False), strict=True))
            found = [by_id.pop(id(self.recomputation.operands[at]), None) for at in self.passes.trained]
        elif not self.recomputation and any(self.is_owed(at, given) for at in self.watches):
            self.refuse()
        self.forget()
        self.recomputation = None if is_last else self.recomputation
        return found

    @staticmethod
    def refuse(reason: str = "this call cannot be run again") -> None:
        raise RuntimeError(
            f"The kernels give no gradient from one result to another, and {reason}. "
            "Use the original module for hooks or retain_grad on its results."
        )


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Any, place: int, before: int | None, result: Any, earlier: Any) -> Any:
        ctx.chain, ctx.place, ctx.before = chain, place, before
        ctx.set_materialize_grads(False)
        if type(result) is torch.Tensor:
            return result.detach()
        return type(result)(result._make, result.shape, result.dtype, result.device)  # lazy logits

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        earlier = ctx.chain.passed_back(ctx.place, gradient, ctx.before)
        return None, None, None, None if ctx.chain.rerun else gradient, earlier
