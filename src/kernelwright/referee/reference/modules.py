"""Holds the reference's modules, as written and in float64, and puts a set of weights into them."""

import torch
from torch import Tensor

from kernelwright.referee.calls.execution import weights_of
from kernelwright.referee.isolation.machine import Machine
from kernelwright.referee.isolation.weight_arena import WeightArena
from kernelwright.referee.isolation.weights import Weights
from kernelwright.referee.reference import float64
from kernelwright.tasks.large_parameters import has_no_views, is_large_parameter, large_parameters
from kernelwright.tasks.loading import LoadedTask
from kernelwright.toolchain import malloc


class Modules:
    def __init__(self, loaded: LoadedTask, machine: Machine, seed: int) -> None:
        self.loaded, self.machine, self.seed = loaded, machine, seed
        self.arena = WeightArena.of(loaded)
        with malloc.large_blocks_returned():  # its weights may be given up for shared ones
            self.own = loaded.reference(seed)
        self.wide: torch.nn.Module | None = None
        self._installed: dict[bool, Weights] = {}
        live = weights_of(self.own)
        can_move = bool(loaded.task.pickle_path) and any(map(is_large_parameter, live.values()))
        self.weights = Weights.copy_of(live, machine.device, are_large=can_move)
        """As constructed."""
        if self.arena:
            self.arena.now_holds(self.weights)
        self.can_share = can_move and self.weights.file is not None
        """A task file's module may have kept the addresses of its weights."""
        self.maps_weights = self.can_share and not (machine.is_gpu or self.arena)
        """Whether its modules take a set's memory for their own. On a GPU, the two share the memory of one."""
        self.has_hidden_state = self.widens_at_use = False

    def holding(self, weights: Weights, wide: bool, rewrite: bool) -> torch.nn.Module:
        """`rewrite` says that the last call may have changed them."""
        module = self.wide if wide else self.own
        lent = self._lent(weights, rewrite) if wide else {}
        if self.arena:
            self.arena.hold(weights)
        if module is None or self.has_hidden_state:
            module = self.loaded.reference(self.seed, mapped=self.maps_weights, lent=lent)
            self._installed.pop(wide, None)
            if wide:
                self.wide = self._widened(module)
        if self._installed.get(wide) is not weights or rewrite:
            live = weights_of(module)
            shared = _share(live, weights) if self.maps_weights else set()
            shared |= {name for name in lent if name in live and live[name].is_set_to(lent[name])}
            shared |= {name for name, each in live.items() if self.arena and self.arena.contains(each)}
            for name in (weights.keys() & self.weights.keys()) - shared:
                live[name].copy_(weights[name])
            self._installed[wide] = weights
        return module

    def return_to_own_weights(self) -> None:
        if self.maps_weights:
            for module in (self.own, self.wide):
                if module is not None:
                    _share(weights_of(module), self.weights)
            self._installed.clear()
        if self.can_share and not self.machine.is_gpu:
            self.weights.evict(self.weights.values())
            malloc.release_freed_memory()

    def note_writes(self) -> None:
        """The reference may write to a weight on some inputs alone."""
        if self.arena and not self.machine.is_broken() and not self.arena.is_intact():
            self.arena.is_written_by_reference = True

    def _lent(self, weights: Weights, rewrite: bool) -> dict[str, Tensor]:
        """On a GPU, the large parameters that a float64 run reads from the other module, which is given `weights`."""
        if self.maps_weights or not self.widens_at_use or self.has_hidden_state:
            return {}
        large = large_parameters(self.holding(weights, False, rewrite))
        return {name: each for name, each in large.items() if each.dtype in float64.WIDER}

    def _widened(self, module: torch.nn.Module) -> torch.nn.Module:
        narrow = {id(each) for each in self.narrow_weights(module)}
        module._apply(lambda tensor: tensor if id(tensor) in narrow else float64.widened(tensor))
        for part in module.modules():
            vars(part).update({k: float64.widened(v) for k, v in vars(part).items() if isinstance(v, Tensor)})
        return module

    def narrow_weights(self, module: torch.nn.Module) -> list[Tensor]:
        """Those that a float64 run widens only as it uses them."""
        large = large_parameters(module).values() if self.widens_at_use else ()
        return [each for each in large if each.dtype in float64.WIDER]


def _share(live: dict[str, Tensor], weights: Weights) -> set[str]:
    """Gives large parameters these values in place of their memory, where nothing can tell that from a copy."""
    shared: set[int] = set()
    for name, values in weights.mapped().items():
        if (own := live.get(name)) is None or id(own) in shared or not is_large_parameter(own):
            continue
        if (own.shape, own.stride(), own.dtype) == (values.shape, values.stride(), values.dtype) and has_no_views(own):
            own.data = values
            shared.add(id(own))
            torch.autograd.graph.increment_version(own)
    return {name for name, own in live.items() if id(own) in shared}
