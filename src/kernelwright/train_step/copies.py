"""What a function can reach, and a copy of all that to rehearse on."""

import contextlib
import enum
import io
import pickle
import random
import threading
import types
import warnings
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from kernelwright.core.errors import TaskError
from kernelwright.tasks.copying import deep_copy
from kernelwright.tasks.pickling import Pickler, users_code_by_value

PLAIN = "Pass it a batch and return what you log: leave files, loaders and loggers outside the step."
WRAPPERS = "A wrapper's `__getattr__` must raise AttributeError for `__setstate__`."
PLAIN_TYPES = (int, float, str, types.NoneType)


class _Surveyor(Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, torch.Tensor] = {}
        self.holders: dict[int, nn.Module | Optimizer] = {}
        self.definitions: list[Any] = []
        """Classes, functions and members of enums. A copy has its own of those that are not installed."""

    def reducer_override(self, obj: Any) -> Any:
        if issubclass(type(obj), type | types.FunctionType | enum.Enum):
            self.definitions.append(obj)
        if issubclass(type(obj), Optimizer) and type(obj).__getstate__ is Optimizer.__getstate__:
            # That leaves out a subclass's attributes, with the hooks and a schedule's wrapper of `step`.
            own = {name: x for name, x in vars(obj).items() if name != "step" and not name.startswith("_optimizer_")}
            return object.__new__, (type(obj),), own
        return super().reducer_override(obj)

    def persistent_id(self, value: Any) -> int | None:
        if issubclass(type(value), nn.Module | Optimizer):
            self.holders.setdefault(id(value), value)
        return id(self.tensors.setdefault(id(value), value)) if issubclass(type(value), torch.Tensor) else None


class _Copier(pickle.Unpickler):
    def __init__(self, content: bytes, tensors: dict[int, torch.Tensor]) -> None:
        super().__init__(io.BytesIO(content))
        self.tensors, self.memo_of_copies = tensors, dict[int, Any]()

    def persistent_load(self, number: int) -> torch.Tensor:
        tensor = self.tensors[number]
        is_new = id(tensor) not in self.memo_of_copies
        copy = deep_copy(tensor if tensor.is_leaf else tensor.detach(), self.memo_of_copies)
        if is_new and type(tensor) is nn.Parameter:  # whose own deep copy leaves these out
            copy.grad = deep_copy(None if tensor.grad is None else tensor.grad.detach())
            vars(copy).update({name: each for name, each in vars(tensor).items() if isinstance(each, PLAIN_TYPES)})
        return copy


class Survey:
    """The modules and optimizers that some value can reach, in an order that depends only on its code and structure."""

    def __init__(self, value: Any) -> None:
        self._problem: Exception | None = None
        self._definitions: list[Any] = []
        surveyor = _Surveyor(file := io.BytesIO())
        with users_code_by_value(), warnings.catch_warnings(action="ignore"):
            try:
                surveyor.dump(value)
                self._definitions = list(surveyor.definitions)
                surveyor.dump([list(surveyor.holders.values()), self._definitions])
            except Exception as error:
                self._problem = error
        self._content, self._tensors, self._holders = file.getvalue(), surveyor.tensors, [*surveyor.holders.values()]
        self.modules = [each for each in self._holders if isinstance(each, nn.Module)]
        self.optimizers = [each for each in self._holders if isinstance(each, Optimizer)]
        self.gpus = sorted({each.device.index for each in self._tensors.values() if each.is_cuda})

    @contextlib.contextmanager
    def rehearsal(
        self, originals: dict[int, Any] | None = None
    ) -> Iterator[tuple[Any, list[nn.Module], list[Optimizer]]]:
        """Copies of the value, `modules` and `optimizers`. Nothing is printed, and no random state moves.

        `originals` gets the classes and functions, by the ids that their copies have meanwhile.
        """
        copier = _Copier(self._content, self._tensors)
        try:
            if self._problem:
                raise self._problem
            value, (holders, definitions), thread = copier.load(), copier.load(), threading.get_ident()
        except Exception as error:
            remedy = WRAPPERS if isinstance(error, RecursionError) else PLAIN
            raise TaskError(f"Cannot copy what the training step uses: {error}", remedy) from error
        if originals is not None:
            originals.update(zip(map(id, definitions), self._definitions, strict=True))

        def refuse_original(holder: Any, *_: Any) -> None:
            if not any(holder is each for each in holders) and threading.get_ident() == thread:
                cause = f"The training step uses a {type(holder).__name__} that is not copied with it"
                raise TaskError(
                    cause, "Make it beforehand, and refer to it directly: not through a library or an import."
                )

        with contextlib.ExitStack() as stack:
            stack.callback(register_optimizer_step_pre_hook(refuse_original).remove)
            stack.enter_context(torch.random.fork_rng(self.gpus))
            stack.callback(random.setstate, random.getstate())
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            yield value, *([x for x in holders if isinstance(x, kind)] for kind in (nn.Module, Optimizer))  # type: ignore[misc]
