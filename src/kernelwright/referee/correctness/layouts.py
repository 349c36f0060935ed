"""Cases at other strides and sizes. A candidate may refuse these, but not answer them wrongly."""

import dis
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from kernelwright import tasks
from kernelwright.core.errors import KernelwrightError, TaskError
from kernelwright.referee.calls.inputs import Inputs, padded, transposed
from kernelwright.referee.correctness.probes import Probes
from kernelwright.referee.reference.oracle import Case, Oracle, OutsideDomain
from kernelwright.tasks.dynamic import at_other_sizes
from kernelwright.tasks.loading import LoadedTask

MOST_SIZES, MOST_TRIED_ALONE = 16, 4


class Layouts:
    def __init__(self, oracle: Oracle, probes: Probes) -> None:
        self.oracle, self.probes = oracle, probes
        self._named = tasks.sizes(oracle.loaded.task) if oracle.loaded.task.source else {}

    def strided(self, transpose: bool) -> Case:
        def change(tensor: Tensor) -> Tensor:
            return transposed(tensor) if transpose and tensor.dim() > 1 else padded(tensor)

        return replace(self._changed("transposed inputs" if transpose else "sliced inputs", change), restrided=True)

    def resized(self, grow: bool) -> Iterator[Callable[[], Case]]:
        """Cases that the same module can take, to try until one is in the domain."""
        resize, free = _larger if grow else _smaller, self._free_sizes
        for names in dict.fromkeys([tuple(free), *((name,) for name in [*free][:MOST_TRIED_ALONE])]) if free else ():
            yield partial(self._with_sizes, {name: _each(resize, free[name]) for name in names}, grow)
        meta_inputs = self.oracle.meta_inputs
        extents = [extent for view in meta_inputs.views for extent in view.shape if extent > 2]
        if not grow and extents:
            has_no_indices = len(meta_inputs.floating()) == len(meta_inputs.buffers)  # which could go out of range
            if not self._named and has_no_indices:
                yield partial(self._changed, "smaller sizes", partial(_cut, extents))
            yield partial(self._changed, "smaller sizes", partial(_cut, extents[:1]))

    def dynamic(self) -> Iterator[tuple[str, Callable[[], Case]]]:
        """At values of the dynamic sizes that no search has timed. A candidate must take these."""
        draw, wanted = random.Random(self.oracle.seed), self.oracle.loaded.policy.dynamic
        ways: dict[str, Callable[[int, int], int]] = {
            "smaller dynamic sizes": lambda at, size: max(2, draw.randint(size * 5 // 8, size * 15 // 16) - at),
            "larger dynamic sizes": lambda at, size: size + 1 + at + draw.randint(0, size // 4),
            "a dynamic size of 1": lambda at, size: size if at else 1,
            "dynamic sizes of 1": lambda at, size: 1,
        }

        def case(name: str) -> Case:
            try:
                return self.oracle.case(
                    name, Inputs.of(at_other_sizes(self.oracle.loaded, self.oracle.seed, ways[name]))
                )
            except TaskError as error:
                self.oracle.short_of_memory |= error.short_of_memory
                raise OutsideDomain(error.cause) from None

        yield from ((name, partial(case, name)) for name in (ways if wanted else ()))

    @cached_property
    def _free_sizes(self) -> dict[str, Any]:
        """The task's sizes that reach its model only through the inputs."""
        loaded = self.oracle.loaded
        if not self._named:
            return {}
        used = sorted(_globals_read(compile(loaded.task.source, "task", "exec", dont_inherit=True)))

        def model_of(task: LoadedTask) -> str:
            constants = (task.namespace.get(name) for name in used)
            return repr([task.init_args(0), *(value for value in constants if not callable(value))])

        free, own = {}, model_of(loaded)
        for name, size in [*self._named.items()][:MOST_SIZES]:
            try:
                if (smaller := _each(_smaller, size)) != size and model_of(self._load({name: smaller})) == own:
                    free[name] = size
            except KernelwrightError:
                continue
        return free

    def _load(self, sizes: dict[str, Any]) -> LoadedTask:
        return tasks.load(tasks.resized(self.oracle.loaded.task, sizes), self.oracle.loaded.policy)

    def _with_sizes(self, sizes: dict[str, Any], grow: bool) -> Case:
        try:
            inputs = Inputs.of(self._load(sizes).inputs(self.oracle.seed))
        except KernelwrightError as error:
            self.oracle.require_sound_device()
            self.oracle.short_of_memory |= error.short_of_memory
            raise OutsideDomain(error.cause) from None
        if [view.shape for view in inputs.views] == [view.shape for view in self.oracle.meta_inputs.views]:
            raise OutsideDomain("the task's sizes do not change its inputs")
        return replace(self.oracle.case("larger sizes" if grow else "smaller sizes", inputs), may_refuse=True)

    def _changed(self, name: str, change: Callable[[Tensor], Tensor]) -> Case:
        inputs = self.probes.fresh(1)
        values = [
            change(value)
            if isinstance(value, Tensor) and value.layout == torch.strided and value.numel() > 1
            else value
            for value in inputs.values()
        ]
        return replace(self.oracle.case(name, Inputs.of(inputs.arguments(values))), may_refuse=True)


def _globals_read(code: CodeType) -> set[str]:
    """By the methods of the classes in a module's code."""
    names = set()
    if "." in code.co_qualname and not code.co_qualname.startswith("get_"):
        names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return names.union(*(_globals_read(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _cut(extents: list[int], tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(_smaller(extent) if extent in extents else None) for extent in tensor.shape)].clone()


def _smaller(extent: int) -> int:
    return extent if extent <= 2 else min(extent - 1, extent * 5 // 8 | 1)


def _larger(extent: int) -> int:
    return extent if extent <= 2 else extent + extent // 16 + 1 | 1


def _each(resize: Callable[[int], int], size: Any) -> Any:
    return tuple(map(resize, size)) if isinstance(size, tuple) else resize(size)
