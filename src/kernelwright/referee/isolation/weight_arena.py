"""One copy of a live module's large parameters, on which the judge and its workers take turns.

Every side can write to it, so the judge checks it after each turn. That finds any fault, but code that meant to cheat
could write while the judge runs. So only a trusted candidate gets it.
"""

import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress

import torch
from torch import Tensor

from kernelwright.core.pages import drop_unwritten
from kernelwright.core.policy import Policy
from kernelwright.referee.calls.execution import weights_of
from kernelwright.referee.isolation.arena import Arena, SharedTensors, lay_out
from kernelwright.referee.isolation.weights import Weights
from kernelwright.tasks.large_parameters import large_parameters, spans_of
from kernelwright.tasks.loading import LoadedTask
from kernelwright.toolchain import paging

LEAST_BYTES = 64 << 20
LEAST_BYTES_TO_COPY_IN_TURN = 256 << 20
"""A CPU is timed in ordinary memory, which has larger pages and tracks writes. A copy for each turn takes time."""
ROW_WORDS = 512


def can_share(policy: Policy, nbytes: int) -> bool:
    least = LEAST_BYTES_TO_COPY_IN_TURN if policy.timing and policy.device == "cpu" else LEAST_BYTES
    return policy.trusted and policy.dtype is None and nbytes >= least


class WeightArena(Arena):
    def __init__(self, device: str, originals: Mapping[str, Tensor]) -> None:
        super().__init__(device)
        slots, end = lay_out(list(originals.values()), [device] * len(originals))
        self._allocate(((end >> 21) + 1) << 21)
        self.shared = SharedTensors(self.handle, slots)
        self.tensors = dict(zip(originals, self.read(self.shared), strict=True))
        self._addresses = {each.data_ptr() for each in self.tensors.values()}
        self._held: weakref.ref[Weights] | None = None
        self._sum, self._is_lent = 0, False
        self.is_written_by_reference = False
        self.unmapper = paging.Unmapper(self._allocations[-1]) if device == "cpu" else None
        for name, tensor in originals.items():
            self._put(name, tensor)
            drop_unwritten(spans_of([tensor]))

    @classmethod
    def of(cls, loaded: LoadedTask) -> "WeightArena | None":
        """From now on, each of the task's modules has its large parameters here."""
        if (module := loaded.pickled_module) is None or not loaded.policy.trusted:
            return None
        saved = weights_of(module)
        originals = {name: each for name, each in large_parameters(module).items() if saved.get(name) is each}
        if can_share(loaded.policy, sum(each.nbytes for each in originals.values())):
            with suppress(OSError, RuntimeError):  # each side then makes its own copy, or says why it cannot
                arena = cls(loaded.policy.device, originals)
                loaded.lend(arena.tensors)
                return arena
        return None

    def contains(self, tensor: Tensor) -> bool:
        return type(tensor) is torch.nn.Parameter and tensor.data_ptr() in self._addresses

    def hold(self, weights: Weights) -> None:
        """Gives it these values, unless it has them."""
        if self._is_lent:
            self.is_intact()
        if self._held is None or self._held() is not weights:
            self._held = None
            for name in self.tensors.keys() & weights.keys():
                self._put(name, weights[name])
                weights.evict([weights[name]])
            self.now_holds(weights)

    def changed_in_place(self, weights: Weights, change: Callable[[Tensor], Tensor]) -> Weights:
        """As `Weights.changed`, with no trip to the host. The set lasts only until the arena holds another."""
        self.hold(weights)
        places = {id(weights[name]): place for name, place in self.tensors.items() if name in weights}
        made: dict[int, Tensor] = {}
        for name, tensor in weights.items():
            if id(tensor) not in made and (place := places.get(id(tensor))) is not None:
                made[id(tensor)] = place.copy_(change(place))
            elif id(tensor) not in made:
                made[id(tensor)] = change(tensor.to(weights.slots[name].device if weights.file else tensor.device))
        self.now_holds(other := Weights({name: made[id(tensor)] for name, tensor in weights.items()}))
        return other

    def lend(self, weights: Weights) -> None:
        """Before a worker's turn."""
        self.hold(weights)
        self._is_lent = True

    def now_holds(self, weights: Weights) -> None:
        self._held, self._sum = weakref.ref(weights), self._checksum()

    def is_intact(self) -> bool:
        """If it is not, the next `hold` writes it again."""
        self._is_lent = False
        if not (intact := self._checksum() == self._sum):
            self._held = None
        return intact

    def _checksum(self) -> int:
        rows = self._bytes(0, self.size).view(torch.int64).view(-1, ROW_WORDS).sum(1)
        return int(rows.mul_(torch.arange(1, 2 * len(rows), 2, device=rows.device)).sum())

    def _put(self, name: str, values: Tensor) -> None:
        place = self.tensors[name]
        if self.descriptor is None:
            place.copy_(values.detach())
            return
        data = values.detach().contiguous().view(-1).view(torch.uint8).numpy().data
        paging.write_at(self.descriptor, data, place.data_ptr() - self._address)  # a fault for each page is slower
        torch.autograd.graph.increment_version(place)

    def _new_file(self, size: int) -> int:
        if (file := paging.file_on_disk(size)) is None:
            descriptor = super()._new_file(size)
        else:
            with file:
                os.posix_fallocate(file.fileno(), 0, size)
                descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        return descriptor
