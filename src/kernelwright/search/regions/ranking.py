"""Runs a model with a hook on each submodule, to find its repeated blocks and the time that each could give up."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from kernelwright.compiler.api import Names
from kernelwright.core.region import Region, Regions
from kernelwright.core.verdict import Target
from kernelwright.referee.timing.roofline import roofline
from kernelwright.tasks.loading import Inputs
from kernelwright.tasks.objects import map_tensors, tensors_in

MAX_OPS = 24
"""In a region: few enough for one piece of written code."""
RUNS = 3


@dataclass
class _Seen:
    form: str = ""
    calls: int = 0
    ops: int = 0
    flops: int = 0
    bytes_moved: int = 0
    seconds: list[float] = field(default_factory=list)


class _Counter(TorchDispatchMode):
    ops = flops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.ops += not op.is_view
        if formula := flop_registry.get(op.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result


@contextlib.contextmanager
def _hooked(model: nn.Module, before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(after))
        yield


def rank(model: nn.Module, inputs: Callable[[], Inputs], target: Target) -> Regions:
    seen = _count(model, inputs())
    for _ in range(RUNS):
        _time(model, inputs(), seen, target.device)
    groups: dict[str, list[tuple[str, _Seen]]] = defaultdict(list)
    kinds: dict[str, nn.Module] = {}
    for path, module in _largest_small(model, seen):
        groups[seen[module].form].append((path, seen[module]))
        kinds[seen[module].form] = module
    whole, names, regions = min(seen[model].seconds), Names(), []
    precision = str(next((each.dtype for each in model.parameters()), torch.float32)).removeprefix("torch.")
    for form, group in groups.items():
        seconds = sum(min(each.seconds) for _, each in group)
        work = sum(each.bytes_moved for _, each in group), {precision: sum(each.flops for _, each in group)}
        floor = roofline(*work, target, seconds)
        regions.append(
            Region(
                name=names.fresh(type(kinds[form]).__name__),
                paths=tuple(path for path, _ in group),
                calls=sum(each.calls for _, each in group),
                time_ms=1e3 * seconds,
                floor_ms=floor.floor_ms if floor else 0.0,
                share=seconds / whole,
            )
        )
    return Regions(time_ms=1e3 * whole, ops=seen[model].ops, regions=tuple(sorted(regions, key=lambda x: -x.room_ms)))


def _largest_small(module: nn.Module, seen: dict[nn.Module, _Seen], path: str = "") -> Iterator[tuple[str, nn.Module]]:
    own = seen.get(module)
    if path and own and own.ops and (own.ops <= MAX_OPS * own.calls or not any(module.children())):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _largest_small(child, seen, f"{path}.{name}".lstrip("."))


def _count(model: nn.Module, inputs: Inputs) -> dict[nn.Module, _Seen]:
    seen: dict[nn.Module, _Seen] = defaultdict(_Seen)

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        own, tensors = seen[module], [*tensors_in((args, kwargs)), *module.parameters(), *module.buffers()]
        own.form = own.form or repr([type(module), repr(module), [(each.shape, each.dtype) for each in tensors]])
        own.calls, own.ops, own.flops = own.calls + 1, own.ops - counter.ops, own.flops - counter.flops
        own.bytes_moved += sum(each.nbytes for each in tensors if each.layout == torch.strided)

    def after(module: nn.Module, args: Any, result: Any) -> None:
        own = seen[module]
        own.ops, own.flops = own.ops + counter.ops, own.flops + counter.flops
        own.bytes_moved += sum(each.nbytes for each in tensors_in(result) if each.layout == torch.strided)

    with _hooked(model, before, after), _Counter() as counter:
        model(*inputs[0], **inputs[1])
    return dict(seen)


def _time(model: nn.Module, inputs: Inputs, seen: dict[nn.Module, _Seen], device: str) -> None:
    def mark(sign: int) -> Callable[..., None]:
        def hook(module: nn.Module, *_: Any) -> None:
            if device != "cpu":
                torch.cuda.synchronize()
            spent[module] += sign * time.perf_counter()

        return hook

    spent: dict[nn.Module, float] = defaultdict(float)
    with _hooked(model, mark(-1), mark(1)):
        model(*inputs[0], **inputs[1])
    for module, own in seen.items():
        own.seconds.append(max(spent[module], 1e-9))


def first_call(model: nn.Module, path: str, inputs: Inputs) -> Inputs:
    """A copy of the arguments that a submodule gets."""
    calls: list[Inputs] = []

    def keep(module: nn.Module, *call: Any) -> None:
        calls.extend([map_tensors(torch.clone, call)] if not calls else [])

    with model.get_submodule(path).register_forward_pre_hook(keep, with_kwargs=True), torch.no_grad():
        model(*inputs[0], **inputs[1])
    return calls[0]
