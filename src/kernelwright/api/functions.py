"""An author's plain functions and inputs, as tasks and candidates."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from kernelwright import tasks
from kernelwright.api import live
from kernelwright.api.options import policy_from
from kernelwright.core.errors import UsageError
from kernelwright.core.policy import Policy, dtype_name
from kernelwright.core.task import Candidate, Task
from kernelwright.referee.entry import warm_up
from kernelwright.tasks import functions
from kernelwright.tasks.objects import tensors_in
from kernelwright.toolchain import workers

Function = Callable[..., Any]
_SLOW_IMPORTS = (
    *("torch._dynamo", "torch.distributed.tensor", "triton.runtime.interpreter", "transformers.modeling_utils", "peft"),
    *("_pytest.assertion.rewrite", "kernelwright.tasks.functions"),
)
"""If the caller has needed one of these, its workers may too. They are imported once for all."""
_CANDIDATE = """\
from kernelwright.tasks import functions
{triton}

def ModelNew(reference):
    return functions.unpack({data!r})
"""
_WITH_TRITON = "from triton import language"
"""Tells the referee that it may need the interpreter."""


class Functions:
    """A reference and its kernels, packed once for any number of calls."""

    def __init__(self, reference: Function, kernels: Mapping[str, Function], caller: Mapping[str, Any]) -> None:
        """`caller` holds the globals of the code that asks."""
        for role, function in (("reference", reference), *(("kernel", each) for each in kernels.values())):
            if isinstance(function, type) or not callable(function):
                raise UsageError(f"The {role} is not a function", "Pass a function, such as `MyFunction.apply`.")
        file = caller.get("__file__") or ""
        can_run = caller.get("__name__") != "__main__" and file.endswith(".py") and os.path.isfile(file)
        theirs, *ours = (
            functions.pack(each, file * can_run) for each in _with_like_weights(reference, *kernels.values())
        )
        triton = _WITH_TRITON * ("triton" in sys.modules)
        self.candidates = [
            Candidate(name=name, source=_CANDIDATE.format(data=packed.data, triton=triton))
            for name, packed in zip(kernels, ours, strict=True)
        ]
        self._reference, self._module = reference, functions.PackedModule(name_of(reference, "reference"), theirs)
        self._files = sorted(theirs.files.union(*(each.files for each in ours)))

    def case(self, call: Any, dtype: Any, options: dict[str, Any]) -> tuple[Task, Policy]:
        device, terms = live.terms(self._reference, call, options)
        policy = policy_from(None, device, terms | {"dtype": dtype})
        policy = policy.with_(allow_read=(*policy.allow_read, *self._files))
        env = warm_up([each.source for each in self.candidates], policy)
        workers.preload(*filter(sys.modules.__contains__, _SLOW_IMPORTS), env=env)
        return tasks.pickle_task(self._module, *live.call_of(call, None)), policy


def _with_like_weights(*sides: Function) -> Sequence[Function]:
    """A function cannot be given other weights. Beside one, a module is called as a function too, and keeps its own."""
    if all(isinstance(each, torch.nn.Module) for each in sides):
        return sides
    return [partial(each) if isinstance(each, torch.nn.Module) else each for each in sides]


def calls_in(inputs: Any) -> Sequence[Any]:
    """A list that holds anything but tuples and dicts is the arguments of one call."""
    if isinstance(inputs, tuple | Mapping | torch.Tensor):
        return [inputs]
    if not isinstance(inputs, Iterable) or isinstance(inputs, str) or not (listed := list(inputs)):
        raise UsageError("There are no inputs", "Pass a tuple of arguments, or a list of such tuples.")
    return listed if all(isinstance(each, tuple | Mapping) for each in listed) else [tuple(listed)]


def name_of(function: object, otherwise: str) -> str:
    """How its author would write it."""
    if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return f"torch.ops.{function}"
    if isinstance(function, torch.library.CustomOpDef):
        function = function._init_fn
    name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    if vars(torch).get(name) is function:
        return f"torch.{name}"
    if isinstance(owner, type):
        return f"{owner.__name__}.{name}"
    return name if name.isidentifier() and inspect.isfunction(function) else otherwise


def forms_of(call: Any, dtype: str | None) -> str:
    return ", ".join(
        f"{dtype if dtype and each.is_floating_point() else dtype_name(each.dtype)}{list(each.shape)}"
        for each in tensors_in(call)
    )
