"""Helpers that are copied into generated files with gradients."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._pytree import tree_leaves, tree_map_only


def _tensors_inside(value: Any, seen: dict[int, Any]) -> list[torch.Tensor]:
    """Each once, in the order of a capture's outputs. They may be in objects, such as a cache."""
    if id(value) in seen or callable(value):
        return []
    seen[id(value)] = value
    if isinstance(value, torch.Tensor):
        return [value]
    if dataclasses.is_dataclass(value) and (isinstance(value, dict) or not hasattr(value, "__dict__")):
        value = [getattr(value, each.name) for each in dataclasses.fields(value)]
    holder = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    items = holder.values() if isinstance(holder, dict) else holder
    return [each for item in items for each in _tensors_inside(item, seen)]


class _Recomputation:
    """For what kernels cannot serve, such as `create_graph`: runs the original code again, as a checkpoint would."""

    def __init__(self, settings: Any, operands: Any, original: Any, model: Any, args: Any, kwargs: Any) -> None:
        self.settings, self.operands, self.original = settings, operands, original
        self.model, self.given = model, (args, kwargs)
        self.versions, self.masks = self.current_versions(), dict[int, torch.Tensor]()
        self.random = settings.is_random and self.generator().get_state()

    def generator(self) -> Any:
        device = next(each.device for each in self.operands if each.device.type == self.settings.device)
        return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator

    def current_versions(self) -> list[int]:
        steady = (self.operands[at] for at in self.settings.steady)
        return [0 if each.is_inference() else each._version for each in steady]

    def is_as_it_was(self) -> bool:
        found = self.settings.guard(self.model, *self.given) or ()
        pairs = zip(found, self.operands, strict=False)
        is_same = all(now is then for now, then in pairs if isinstance(then, torch.Tensor))
        return bool(found) and is_same and self.versions == self.current_versions()

    def run(self, stand_ins: dict[int, torch.Tensor]) -> Any:
        """With these for some operands, by id. None unless the call is as it was, and all can be put in."""
        named = [
            *self.model.named_parameters(remove_duplicate=False),
            *self.model.named_buffers(remove_duplicate=False),
        ]
        if not stand_ins.keys() <= {*map(id, tree_leaves(self.given)), *(id(each) for _, each in named)}:
            return None
        args, kwargs = tree_map_only(torch.Tensor, lambda each: stand_ins.get(id(each), each), self.given)
        device, dtype = self.settings.device, self.settings.autocast
        with torch.autocast(device, dtype, enabled=bool(dtype), cache_enabled=False), contextlib.ExitStack() as stack:
            if not self.is_as_it_was():
                return None
            if self.settings.is_random:
                stack.callback(self.generator().set_state, self.generator().get_state())
                self.generator().set_state(self.random)
            with _reparametrize_module(self.model, {at: stand_ins[id(x)] for at, x in named if id(x) in stand_ins}):
                return self.original(*args, **kwargs)

    def as_returned(self, upstream: Any) -> list[Any]:
        """Without the padding of those whose size depends on data."""
        upstream = list(upstream)
        for at, (valid, arranged) in self.settings.selections.items():
            upstream[at] = None if upstream[at] is None else arranged(upstream[at][self.masks[valid]])
        return upstream

    def again(self, trained: Any, shapes: Any) -> Any:
        """The results, and by id a view that stood for each trained operand, as one may come from another. Or None."""
        wanted = [self.operands[at] for at in trained]
        views = {id(each): each.view_as(each) for each in wanted if each.requires_grad}
        copies = {id(self.operands[at]): self.operands[at].clone() for at in self.settings.updated}
        results = _tensors_inside(self.run(views | copies), {})
        for at in self.settings.hidden:  # flags, which only the kernels give
            results.insert(at, torch.empty(shapes[at]))
        others = {*self.settings.lazy, *self.settings.selections}  # the kernels gave hidden states, or padded rows
        if len(results) != len(shapes):
            return None
        if any(each.shape != shapes[at] for at, each in enumerate(results) if at not in others):
            return None
        return results, views

    def gradients(self, trained: Any, upstream: Any, shapes: Any) -> Any:
        """For the operands at `trained`, or None."""
        if not (rerun := self.again(trained, shapes)):
            return None
        (results, views), wanted = rerun, [self.operands[at] for at in trained]
        upstream = self.as_returned(upstream)
        used = [at for at, each in enumerate(results) if each.requires_grad and upstream[at] is not None]
        outputs, given = [results[at] for at in used], [upstream[at] for at in used]
        gradients = (
            torch.autograd.grad(outputs, [*views.values()], given, create_graph=True, allow_unused=True) if used else ()
        )
        by_id = dict(zip(views, gradients, strict=False))
        return [by_id.pop(id(each), None) for each in wanted]  # a tensor that is passed twice gets it once
