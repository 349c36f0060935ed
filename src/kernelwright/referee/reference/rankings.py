"""Indices from argmax, topk or sort are judged by the values that they point at."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelwright.referee.calls.inputs import sample
from kernelwright.referee.reference.modes import OpMode, rank_keys, ranked_dim, rounds_to_whole, tensors_in
from kernelwright.referee.reference.traits import STEPS


@dataclass(frozen=True)
class Ranking:
    keys: Tensor
    """What was ranked."""
    dim: int
    shape: torch.Size
    """Of the indices, with `dim` kept."""
    is_stable: bool
    follows_jump: bool
    """An earlier tie or threshold may have given the candidate quite other keys."""

    @property
    def typical_key(self) -> float:
        return float(sample(self.keys.contiguous()).double().abs().nanmedian().nan_to_num(0.0, 0.0))

    def keys_at(self, indices: Tensor, positions: Tensor) -> Tensor:
        """For `indices` that stand at these positions of the output. NaN for one that is out of range."""
        place = list(torch.unravel_index(positions, self.shape))
        place[self.dim] = indices.long().clamp(0, self.keys.shape[self.dim] - 1)
        return rank_keys(self.keys[tuple(place)]).masked_fill_(place[self.dim] != indices, torch.nan)

    def repeats(self, indices: Tensor, positions: Tensor) -> Tensor:
        """Whether the whole output `indices` has each of its elements at `positions` twice in one ranking."""
        ordered, order = indices.view(self.shape).movedim(self.dim, -1).sort()
        equal, twice = ordered[..., 1:] == ordered[..., :-1], torch.zeros_like(ordered, dtype=torch.bool)
        twice[..., 1:] |= equal
        twice[..., :-1] |= equal
        return torch.empty_like(twice).scatter_(-1, order, twice).movedim(-1, self.dim).take(positions)


class FindRanking(OpMode):
    """Looks for the op whose indices, or the first few of each ranking, are the flat tensor `output`."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self._output, self._has_jumped = output, False
        self.found: list[Ranking] = []

    def on_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        dim = ranked_dim(name, op, args, kwargs)
        follows_jump = self._has_jumped
        is_step = name.removesuffix("_") in STEPS and any(each.is_floating_point() for each in tensors_in(args))
        self._has_jumped |= is_step or dim is not None or rounds_to_whole(name, args, kwargs)
        if dim is None or args[0].device != self._output.device or not args[0].numel():
            return result
        keys, indices = args[0], result if isinstance(result, Tensor) else result[1]
        keys, indices, dim = (keys.flatten(), indices.view(1), 0) if dim == "all" else (keys, indices, dim % keys.dim())
        indices = indices if indices.dim() == keys.dim() else indices.unsqueeze(dim)
        first = indices.narrow(dim, 0, min(indices.shape[dim], len(self._output) * keys.shape[dim] // keys.numel()))
        if torch.equal(first.flatten(), self._output.long()):
            self.found.append(Ranking(keys.clone(), dim, first.shape, bool(kwargs.get("stable")), follows_jump))
        return result
