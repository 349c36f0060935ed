"""Modules that the compiler is shown in another form. The user's model stays as it is."""

import functools
import operator
from typing import Any

from kernelwright.generation.runtime.quantised import _unpacking


def _forward_for(module: Any, decodes: bool) -> dict[str, Any]:
    """Its new `forward` and attributes, if it needs them.

    In decoding, an expert layer takes transformers' own form that indexes the weights by each token's choices.
    """
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
    if decodes and "is_transposed" in vars(module) and implementation in ("auto", "eager", "grouped_mm", "batched_mm"):
        from transformers.integrations.moe import batched_mm_experts_forward

        return {"forward": batched_mm_experts_forward}
    return _unpacking(module)


def _without_recorders(module: Any) -> dict[str, Any]:
    """Once asked for hidden states or attentions, transformers leaves hooks behind. They are idle in our steps."""
    hooks = module._forward_hooks
    kept = {k: x for k, x in hooks.items() if getattr(x, "__module__", "") != "transformers.utils.output_capturing"}
    return {"_forward_hooks": type(hooks)(kept)} if len(kept) < len(hooks) else {}


class _Substituted:
    """A step on shallow copies of those modules and of their parents, made again if one of them changes."""

    def __init__(self, model: Any, step: Any, decodes: bool) -> None:
        self.model, self.step, self.decodes = model, step, decodes
        self.made: Any = None

    def current(self) -> Any:
        if self.made is None or not all(map(self.is_as_copied, self.made[1])):
            copied: list[Any] = []
            self.made = self.step(self.copy(self.model, copied)), copied
        return self.made[0]

    @staticmethod
    def contents(module: Any) -> list[Any]:
        hooks = module._forward_pre_hooks, module._forward_hooks
        held = (vars(module), module._modules, module._parameters, module._buffers, *hooks)
        inner = vars(weight).values() if (weight := module._parameters.get("weight")) is not None else ()
        return [type(module), *(value for each in held for value in each.values()), *inner]

    def is_as_copied(self, record: tuple[Any, list[Any]]) -> bool:
        now = self.contents(record[0])
        return len(now) == len(record[1]) and all(map(operator.is_, now, record[1]))

    def copy(self, module: Any, copied: list[Any]) -> Any:
        children = {name: None if each is None else self.copy(each, copied) for name, each in module._modules.items()}
        members = _forward_for(module, self.decodes) | _without_recorders(module)
        if not members and all(map(operator.is_, children.values(), module._modules.values())):
            return module
        copied.append((module, self.contents(module)))
        forward = members.pop("forward", None)
        kind: Any = type(module)
        made: Any = object.__new__(_with_forward(kind, forward) if forward else kind)
        vars(made).update(vars(module), _modules=children, **members)
        if forward:
            vars(made).pop("forward", None)
        if unpacks := vars(made).get("ct_decompress_hook"):  # it would unpack every weight for good
            hooks = made._forward_pre_hooks.items()
            vars(made)["_forward_pre_hooks"] = {key: hook for key, hook in hooks if key != unpacks.id}
        return made


@functools.cache
def _with_forward(kind: Any, forward: Any) -> Any:
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "forward": forward})
