"""Captures someone's rewrite of a `forward`, under the guards of the original.

The rewrite gives only the graph. It may have built in any value that the original reads, so the original's guards
decide when that graph runs, and every other call runs the original.
"""

import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from kernelwright.compiler.frontend.arguments import Arguments, classes_of, leaves_of
from kernelwright.compiler.frontend.capture.eager_guards import guards_of_eager_call
from kernelwright.compiler.frontend.capture.parts import capture_forms
from kernelwright.compiler.frontend.capture.regions import Region
from kernelwright.compiler.frontend.capture.state_runtime import _identity, _Match, _Table
from kernelwright.compiler.frontend.guards import Guards, NotCapturable, equals
from kernelwright.compiler.frontend.signatures import signature_of
from kernelwright.compiler.frontend.sources import raised_at

ROOT = "Model"
"""Names the whole module, whatever its class is called."""
_PLACE = re.compile(r"\bstate\[(\d+)\]")

Rewrites = Mapping[str, Callable[..., Any]]


def capture_rewritten(
    model: nn.Module,
    forms: Iterable[Arguments],
    rewrites: Rewrites,
    device: torch.device,
    backward: bool,
    example: Callable[[], tuple[Any, Any]],
) -> list[Region]:
    """`rewrites` has a `forward` by the name of a class. Raises NotCapturable if that fails for the first form.

    `example` gives real arguments, on which an original that cannot be traced is watched.
    """
    regions: list[Region] = []
    for form in forms:
        try:
            regions += _captured(model, form, rewrites, device, backward, example)
        except NotCapturable as reason:
            if not regions:
                where = raised_at(reason)
                raise NotCapturable(f"{reason}{f', at {where}' if where else ''}") from None
    return regions


def _captured(
    model: nn.Module, form: Arguments, rewrites: Rewrites, device: torch.device, backward: bool, example: Any
) -> list[Region]:
    try:
        original: Region | None = capture_forms(model, [form], device, backward)[0]
    except NotCapturable:
        original = None
    with _swapped(model, rewrites):
        new, *gradients = capture_forms(model, [original.call if original else form], device, backward)
        values = _values(new, model)
    if original:
        facts, size_facts, stores = original.argument_facts, _size_facts(original, new), _stores(original)
    else:
        facts = [equals(at, leaf) for at, leaf in leaves_of(form)[0].items() if type(leaf) is int]
        size_facts, stores = [], 0
    if original and stores == len(original.changes):
        guards, held, has_effects = original.guards, _values(original, model), False
    else:  # no trace, or one that holds only for some data, and so may not have read all that matters
        with torch.no_grad():
            guards, held, has_effects = guards_of_eager_call(model, *example())
    if has_effects or _stores(new) != stores:
        raise NotCapturable("it does not store what the original and its hooks store in Python objects")
    places = {_identity(each): f"state[{at}]" for at, each in enumerate(held)}

    def is_held(text: str) -> bool:
        return all(_identity(values[int(at)]) in places for at in _PLACE.findall(text))

    def moved(text: str) -> str:
        if not is_held(text):
            raise NotCapturable("it uses a tensor or an object that the original does not: make that inside forward")
        return _PLACE.sub(lambda found: places[_identity(values[int(found[1])])], text)

    own = [moved(each) for each in new.guards.facts if is_held(each) and not each.startswith("_distinct(")]
    new.argument_facts[:] = dict.fromkeys([*new.argument_facts, *facts])
    joined = replace(
        new,
        sources={node: moved(at) if isinstance(at, str) else at for node, at in new.sources.items()},
        guards=_joined(guards, new.guards, own),
        template=moved(new.template),
        changes=list(map(moved, new.changes)),
        size_facts=list(dict.fromkeys([*new.size_facts, *size_facts])),
        fixed_numbers=new.fixed_numbers | (original.fixed_numbers if original else {}),
        signature=signature_of(model),
    )
    return [joined, *gradients]


def _stores(region: Region) -> int:
    """Its statements that change an object. The others give the call up if its data is not as was assumed."""
    return sum(not each.endswith("return _MISSED") for each in region.changes)


@contextlib.contextmanager
def _swapped(model: nn.Module, rewrites: Rewrites) -> Iterator[None]:
    named = [(ROOT if each is model else type(each).__name__, each, type(each)) for each in model.modules()]
    if unknown := rewrites.keys() - {name for name, _, _ in named}:
        known = ", ".join(dict.fromkeys(name for name, _, _ in named))
        raise NotCapturable(f"no module has the class {min(unknown)}. There are: {known}")
    try:
        for name, module, kind in named:
            if name in rewrites:
                members = {"forward": rewrites[name], "__module__": rewrites[name].__module__}
                module.__class__ = type(kind.__name__, (kind,), members)
        yield
    finally:
        for _, module, kind in named:
            module.__class__ = kind


def _values(region: Region, model: nn.Module) -> tuple[Any, ...]:
    """What its guard calls `state`."""
    table = _Table(region.guards.rows, region.guards.roots, sys.version_info[:2])
    if (values := _Match(table, (model, *classes_of(region.call).values())).read(model)) is None:
        raise NotCapturable("the module changes when it is looked at")
    return values


def _joined(original: Guards, new: Guards, facts: list[str]) -> Guards:
    return replace(
        original,
        tensors={},
        settings=list(dict.fromkeys([*original.settings, *new.settings])),
        facts=list(dict.fromkeys([*original.facts, *facts])),
        reads_strides=original.reads_strides or new.reads_strides,
        keeps_objects=new.keeps_objects,
    )


def _size_facts(original: Region, new: Region) -> list[str]:
    """What the original's trace assumed of the sizes, since at others it may compute something else."""
    theirs, ours = ({symbol.name: at for symbol, at in each.sizes.items()} for each in (original, new))
    layouts = [
        {str(each.sources[x]): (each.specs[x].shape, each.specs[x].strides) for x in each.arguments if x in each.specs}
        for each in (original, new)
    ]
    if theirs == ours and str(layouts[0]) == str(layouts[1]):
        return original.size_facts
    facts = [f"({name} := {at})" for name, at in theirs.items()] + original.size_facts
    facts += [f"tuple({at}.shape) == {shape}" for at, (shape, _) in layouts[0].items()]
    return [re.sub(r"\w+", lambda word: f"original_{word[0]}" if word[0] in theirs else word[0], x) for x in facts]
