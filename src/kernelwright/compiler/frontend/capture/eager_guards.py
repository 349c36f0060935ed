"""What an eager call reads, for the guard of kernels that someone wrote from its source."""

from typing import Any, NamedTuple

from torch import nn

from kernelwright.compiler.frontend.capture.observer import Observer
from kernelwright.compiler.frontend.capture.reads import key_of
from kernelwright.compiler.frontend.capture.state import HOOKS, State
from kernelwright.compiler.frontend.guards import Guards, literal


class Findings(NamedTuple):
    guards: Guards
    state: tuple[Any, ...]
    """The tensors that its `_State` reads."""
    has_effects: bool
    """Hooks, which no source shows, ran in a call that did more than compute."""


def guards_of_eager_call(model: nn.Module, args: Any, kwargs: Any) -> Findings:
    """What the call changes is state that the written code must advance too, so it is not guarded."""
    observer, forward = Observer(model, {}), model.forward
    with observer.reads.recording(model, forward):
        forward(*args, **kwargs)
    writes = observer.reads.snapshots.writes()
    varying = {(id(each.holder), key) for each in writes for key in (*each.keys, ...)}
    state = State(model, [], observer.reads, varying, False, varying)
    is_hooked = any(vars(each)[name] for each in model.modules() if each is not model for name in HOOKS)
    is_acting = bool(state.refusals) or any(id(each.holder) in state.owners for each in writes)
    for module in model.modules():  # written code may take branches that this call did not
        settings = (name for name, each in vars(module).items() if name[:1] != "_" and literal(each))
        observer.reads.attributes[key_of(module)].update(settings, ["_modules"], HOOKS * (module is not model))
    state = State(model, [], observer.reads, varying, False, varying)
    return Findings(*observer.guards_with_values(state), is_hooked and is_acting)
