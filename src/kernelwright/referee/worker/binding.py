"""Gives a candidate the reference's weights, whatever it calls its own."""

import torch
from torch import Tensor

from kernelwright.referee.calls.execution import loose_tensors, weights_of
from kernelwright.referee.calls.inputs import same_bits
from kernelwright.referee.isolation.jobs import Binding


class BoundModule:
    def __init__(self, module: torch.nn.Module, reference: dict[str, Tensor]) -> None:
        self.module = module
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
            self.module.load_state_dict({name: tensor.clone() for name, tensor in weights.items()})
        elif in_place:
            for name, tensor in self.weights().items():
                tensor.copy_(weights[name].view(tensor.shape))
        elif self._names:
            state = self.module.state_dict()
            state.update({self._names[name]: weights[name].view(own.shape) for name, own in self.weights().items()})
            self.module.load_state_dict(state, strict=False)

    def _takes_whole_state(self, reference: dict[str, Tensor]) -> bool:
        before = {name: tensor.clone() for name, tensor in weights_of(self.module).items()}
        try:
            self.module.load_state_dict({name: tensor.clone() for name, tensor in reference.items()})
        except Exception:
            for name, tensor in weights_of(self.module).items():
                tensor.copy_(before[name])
            return False
        return True


def _match_values(reference: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, str]:
    """Pair weights that equal seeding made equal: by name where that agrees, otherwise in order."""

    def equal(name: str, ours: str) -> bool:
        theirs, tensor = reference[name], own[ours].detach()
        return theirs.squeeze().shape == tensor.squeeze().shape and same_bits(theirs.squeeze(), tensor.squeeze())

    names = {name: name for name in reference if name in own and equal(name, name)}
    free = [ours for ours in own if ours not in names]
    for name in reference:
        if name not in names and (ours := next((ours for ours in free if equal(name, ours)), None)):
            names[name] = ours
            free.remove(ours)
    return names
