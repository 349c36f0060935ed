"""What an eager call reads, for the guard of kernels that someone wrote from its source."""

from typing import Any, NamedTuple

from torch import nn

from kernelwright.compiler.capture.observer import Observer
from kernelwright.compiler.capture.reads import key_of
from kernelwright.compiler.capture.state import HOOKS, State
from kernelwright.compiler.capture.survey import Survey, literal


class Findings(NamedTuple):
    survey: Survey
    state: tuple[Any, ...]
    """The tensors that its `_State` reads."""
    has_effects: bool
    """Hooks, which no source shows, ran in a call that did more than compute."""


def survey_eagerly(model: nn.Module, args: Any, kwargs: Any) -> Findings:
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
    return Findings(*observer.surveyed(state), is_hooked and is_acting)
