"""Gives a candidate the reference's weights, whatever it calls its own."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernelwright.core.pages import Span
from kernelwright.referee.calls.execution import loose_tensors, weights_of
from kernelwright.referee.calls.inputs import same_bits
from kernelwright.referee.isolation.jobs import Binding
from kernelwright.tasks.large_parameters import spans_of
from kernelwright.toolchain import paging


class _EvictingSources(TorchFunctionMode):
    """Weights come as a mapped file, of which only the part that is being copied need be in memory."""

    def __init__(self, sources: dict[str, Tensor]) -> None:
        super().__init__()
        self._spans, self._recent = dict(spans_of(sources.values())), list[Span]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.copy_ and type(args[-1]) is Tensor and (at := args[-1].data_ptr()) in self._spans:
            self._recent = [*self._recent[-2:], (at, self._spans[at])]  # a read maps its neighbours' ends too
            paging.drop_clean(self._recent)
        return result


class BoundModule:
    def __init__(self, module: torch.nn.Module, reference: dict[str, Tensor], devices: dict[str, str]) -> None:
        """Weights may come on the host. Any code of the candidate's own is given them on their `devices`."""
        self.module, self._devices = module, devices
        own = weights_of(module)
        named = [name for name in reference if name in own and own[name].shape == reference[name].shape]
        same_scheme = len(named) in (len(reference), len(own))
        self._names = {name: name for name in named} if same_scheme else _match_values(reference, own)
        """The candidate's name for each of the reference's weights."""
        taken = set(self._names.values())
        self._names |= {name: name for name in named if name not in self._names and name not in taken}
        self._converts = len(self._names) < len(reference) and self._takes_whole_state(reference)
        matched = {id(own[name]) for name in self._names.values()}
        self.binding = Binding(
            by_name=[name for name, ours in self._names.items() if name == ours],
            by_value=[name for name, ours in self._names.items() if name != ours],
            converts=self._converts,
            has_others=any(id(tensor) not in matched for tensor in (*own.values(), *loose_tensors(module))),
        )
        self.load(reference, in_place=False)

    def weights(self) -> dict[str, Tensor]:
        """Under the reference's names."""
        own = weights_of(self.module) if self._names else {}
        return {name: own[ours] for name, ours in self._names.items() if ours in own}

    def load(self, weights: dict[str, Tensor], in_place: bool) -> None:
        if self._converts:
            self.module.load_state_dict(self._copies(weights))
        elif in_place:
            own = self.weights()
            with _EvictingSources(weights):
                for name, tensor in own.items():
                    tensor.copy_(weights[name].view(tensor.shape))
        elif self._names:
            if not (only_copies := _loads_by_copying(self.module)):
                weights = {name: tensor.to(self._devices[name]) for name, tensor in weights.items()}
            state = self.module.state_dict()
            state.update({self._names[name]: weights[name].view(own.shape) for name, own in self.weights().items()})
            with _EvictingSources(weights) if only_copies else nullcontext():
                self.module.load_state_dict(state, strict=False)

    def _copies(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.to(self._devices[name], copy=True) for name, tensor in weights.items()}

    def _takes_whole_state(self, reference: dict[str, Tensor]) -> bool:
        before = {name: tensor.clone() for name, tensor in weights_of(self.module).items()}
        try:
            self.module.load_state_dict(self._copies(reference))
        except Exception:
            for name, tensor in weights_of(self.module).items():
                tensor.copy_(before[name])
            return False
        return True


def _loads_by_copying(module: torch.nn.Module) -> bool:
    """Whether only PyTorch's own code sees the tensors that `load_state_dict` is given."""
    loaders = [module.load_state_dict, *(part._load_from_state_dict for part in module.modules())]
    has_hooks = any(part._load_state_dict_pre_hooks for part in module.modules())
    return not has_hooks and all(str(getattr(each, "__module__", "")).startswith("torch.nn.") for each in loaders)


def _match_values(reference: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, str]:
    """Pair weights that equal seeding made equal: by name where that agrees, otherwise in order."""

    def equal(name: str, ours: str) -> bool:
        theirs, tensor = reference[name], own[ours].detach()
        theirs, tensor = theirs.squeeze(), tensor.squeeze()
        return theirs.shape == tensor.shape and same_bits(theirs.to(tensor.device), tensor)

    names = {name: name for name in reference if name in own and equal(name, name)}
    free = [ours for ours in own if ours not in names]
    for name in reference:
        if name not in names and (ours := next((ours for ours in free if equal(name, ours)), None)):
            names[name] = ours
            free.remove(ours)
    return names
