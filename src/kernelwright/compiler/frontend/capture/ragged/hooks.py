"""What rewritten code calls. Functions that it reaches are rewritten in turn, for the length of the trace."""

import builtins
import contextlib
import functools
import itertools
import math
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kernelwright.compiler.frontend.capture.bytecode import nested
from kernelwright.compiler.frontend.capture.ragged import branches, packing
from kernelwright.compiler.frontend.capture.ragged.batched import Batched, as_number
from kernelwright.compiler.frontend.capture.ragged.conditions import taken_in
from kernelwright.compiler.frontend.capture.ragged.context import refuse, storage_of, tracer
from kernelwright.compiler.frontend.capture.ragged.dispatch import dispatch, leaves, mapped, real
from kernelwright.compiler.frontend.capture.ragged.loops import Count, Loop, Walk, counted
from kernelwright.compiler.frontend.capture.ragged.numbers import Listed, Number, Symbolic, extreme, kind_of
from kernelwright.compiler.frontend.capture.ragged.rewriting import rewritten
from kernelwright.compiler.frontend.capture.ragged.rolled import Rolled
from kernelwright.compiler.frontend.capture.ragged.sequences import Appended
from kernelwright.compiler.frontend.capture.ragged.stacking import element_of
from kernelwright.compiler.frontend.capture.ragged.stopping import Stopping
from kernelwright.compiler.frontend.capture.ragged.writes import add_at
from kernelwright.compiler.frontend.capture.reads import is_followed
from kernelwright.tasks.pickling import FunctionModule

_CONTAINERS = (list, dict, set)
_LOOKS = ("get", "items", "keys", "values", "copy", "index", "count")
_PURE = (
    range,
    zip,
    enumerate,
    reversed,
    tuple,
    list,
    dict,
    slice,
    abs,
    callable,
    divmod,
    itertools.pairwise,
    math.prod,
)
"""They do nothing to their arguments that a symbolic one would not refuse."""
_OF_PLAIN_VALUES = (str, sorted, round, all, any, repr, torch.Size, torch.finfo, torch.iinfo, torch.device)
_MATHS = (
    "sqrt",
    "log",
    "log2",
    "exp",
    "ceil",
    "floor",
    "log10",
    "log1p",
    "tanh",
    "sin",
    "cos",
    "isnan",
    "isinf",
    "isfinite",
)


def _is_symbolic(*values: Any) -> bool:
    return any(isinstance(each, Symbolic) for each in leaves(values))


def _converted(kind: type, *args: Any) -> Any:
    if len(args) != 1 or not isinstance(args[0], Tensor | Symbolic):
        return kind(*args)
    with tracer().inside():
        return branches.truth(args[0]) if kind is bool else as_number(args[0]).to(kind)


def _length(value: Any) -> Any:
    with tracer().inside():
        if isinstance(value, Appended):
            return value.length()
        tensor = value.tensor if isinstance(value, Listed) else value
        if isinstance(tensor, Batched):
            return tensor.shape[0]
    return len(value)


def _extreme(name: str, *args: Any, **kwargs: Any) -> Any:
    vector = args[0].tensor if len(args) == 1 and isinstance(args[0], Listed) and not kwargs else None
    if vector is not None and vector.ndim == 1 and not vector.dtype.is_floating_point:
        return getattr(vector, f"a{name}")().item()
    values = list(args[0]) if len(args) == 1 and isinstance(args[0], tuple | list) else list(args)
    if kwargs or not any(isinstance(each, Number) for each in values):
        return getattr(builtins, name)(*args, **kwargs)
    with tracer().inside():
        return extreme(operator.lt if name == "min" else operator.gt, values)


def _sum(values: Any, start: Any = 0) -> Any:
    if isinstance(values, Listed) and values.tensor.ndim == 1:
        return start + values.tensor.sum(dtype=torch.float64 if values.tensor.dtype.is_floating_point else None).item()
    if not isinstance(values, Appended):
        return sum(values, start)
    with tracer().inside():
        values.assume_some()
        parts = values.stacked()
    total = dispatch(torch.sum, (parts, 0), {})
    return start + (total.item() if kind_of(values.value) else total)


def _maths(name: str, *args: Any) -> Any:
    if len(args) != 1 or not isinstance(args[0], Number):
        return getattr(math, name)(*args)
    with tracer().inside():
        data = getattr(torch, name)(args[0].to(float).data)
        if name.startswith("is"):
            return Number(data)
        tracer().assume(data.isfinite())
        return Number(data).to(int if name in ("ceil", "floor") else float)


def _type(*args: Any) -> Any:
    return args[0].eager_type() if len(args) == 1 and isinstance(args[0], Symbolic) else type(*args)


def _is_instance(value: Any, kinds: Any) -> bool:
    return issubclass(_type(value), kinds) if isinstance(value, Symbolic) else isinstance(value, kinds)


_SUBSTITUTES: dict[int, Callable[..., Any]] = {
    **{id(each): functools.partial(_converted, each) for each in (int, float, bool)},
    **packing.SUBSTITUTES,
    id(len): _length,
    id(sum): _sum,
    id(type): _type,
    id(isinstance): _is_instance,
    id(torch.is_tensor): lambda value: _is_instance(value, Tensor),
}


def _passed_on(function: Any, unbound: Any, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's parser of arguments would refuse symbolic ones. The observer looks past this frame."""
    if _is_symbolic(args, kwargs):
        return dispatch(unbound[0], (*unbound[1:], *args), kwargs)
    return function(*args, **kwargs)


class _Elements:
    def __init__(self, items: Any) -> None:
        self.items = items

    def __getitem__(self, index: Any) -> Any:
        return element_of(self.items, index) if isinstance(index, Number | Batched) else self.items[index]


class _Increments:
    """For `tensor[index] += value` in a vectorised loop or at a number from data, where it is no read of the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __getitem__(self, index: Any) -> Any:
        self.index, items = index, index if isinstance(index, tuple) else [index]
        if tracer().scope.loop:
            return self
        if not any(isinstance(x, Number) for x in items) or not all(kind_of(x) is int for x in items):
            return self.tensor[index]
        tracer().depends_on_data()
        return self

    def __iadd__(self, value: Any) -> "_Increments":
        for each in leaves((self.index, value)):  # they count as read
            dispatch(Tensor.detach, (each,), {}) if isinstance(each, Tensor | Batched) else None
        with tracer().inside():
            is_optional = tracer().scope.active is not None
            add_at(self.tensor, self.index, taken_in(tracer().scope, value) if is_optional else value)
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        if value is not self:
            self.tensor[index] = value


class _Part:
    """For `tensor[index].copy_(value)` and its kin, as a statement under a condition. It is an assignment."""

    def __init__(self, tensor: Tensor, index: Any = None) -> None:
        self.tensor, self.index = tensor, index

    def __getitem__(self, index: Any) -> Any:
        items = index if isinstance(index, tuple) else [index]
        is_view = not any(isinstance(x, list | Listed) or getattr(x, "ndim", 0) for x in items)
        return _Part(self.tensor, index) if is_view else self.tensor[index]

    def copy_(self, value: Any = 0) -> None:
        dispatch(Tensor.__setitem__, (self.tensor, self.index, value), {})

    fill_ = zero_ = copy_


class Hooks:
    """Each method is named in `rewriting.py`."""

    both = staticmethod(functools.partial(branches.short_circuit, False))
    either = staticmethod(functools.partial(branches.short_circuit, True))

    def follow(self, function: Any) -> bool:
        """Whether a call of it will run rewritten code."""
        trace = tracer()
        if isinstance(owner := getattr(function, "__self__", function), FunctionModule):
            return self.follow(owner.function)
        if isinstance(function, nn.Module):
            is_hooked = function._forward_hooks or function._forward_pre_hooks
            self.follow(type(function).__call__)
            return self.follow(function.forward) and not is_hooked
        if isinstance(function, types.MethodType | functools.partial):
            return self.follow(function.__func__ if isinstance(function, types.MethodType) else function.func)
        if not isinstance(function, types.FunctionType):
            return False
        if function.__globals__.get("__name__") == "torch.utils._contextlib":  # as from torch.no_grad()
            return self.follow(getattr(function, "__wrapped__", None))
        if id(function.__code__) in trace.rewritten:
            return True
        if not is_followed(str(function.__globals__.get("__name__"))) or not (code := rewritten(function, self)):
            return False
        trace.originals[function], function.__code__ = function.__code__, code
        trace.rewritten.update(map(id, nested(code)))
        return True

    def callee(self, function: Any) -> Any:
        if tracer().observed is not None:
            self.follow(function)
            return function
        if substitute := _SUBSTITUTES.get(id(function)):
            return substitute
        for space, names, substitute in ((math, _MATHS, _maths), (builtins, ("min", "max"), _extreme)):
            if name := next((each for each in names if function is getattr(space, each)), None):  # tracers patch these
                return functools.partial(substitute, name)
        bound = getattr(function, "__self__", None)
        if isinstance(function, types.BuiltinMethodType) and isinstance(bound, (*_CONTAINERS, str, tuple)):
            if isinstance(bound, _CONTAINERS) and function.__name__ not in _LOOKS:
                tracer().changes(bound)
            return function
        if isinstance(bound, tuple) and (function.__module__, function.__name__) == ("collections", "_replace"):
            return function
        if function is contextlib.suppress:
            refuse("it catches errors that may come from tracing")
        if function is list or function is dict:
            return lambda *args, **kwargs: self.fresh(function(*args, **kwargs))
        if any(function is each for each in _PURE) or self.follow(function):
            return function
        if isinstance(bound, Tensor) and function.__name__ == "tolist":  # a traced tensor's own reads each element
            return lambda: dispatch(Tensor.tolist, (bound,), {})
        if isinstance(bound, Tensor):
            return functools.partial(_passed_on, function, (getattr(Tensor, function.__name__, function), bound))
        home = str(getattr(getattr(function, "__objclass__", function), "__module__", ""))
        if isinstance(bound, Symbolic) or home.startswith("kernelwright.compiler."):
            return function
        if home.partition(".")[0] == "torch" and not isinstance(function, nn.Module) and not isinstance(bound, type):
            return functools.partial(_passed_on, function, (function,))
        if tracer().is_conditional and home != "math" and not any(function is each for each in _OF_PLAIN_VALUES):
            refuse(f"it calls {getattr(function, '__name__', type(function).__name__)} under a condition on data")
        return functools.partial(self.foreign, function)

    @staticmethod
    def foreign(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, Symbolic) and not isinstance(x, Batched) for x in leaves((args, kwargs))):
            refuse("it hands a number from a tensor to code that cannot be followed")
        with tracer().inside():
            args, kwargs = mapped(real, (args, kwargs))
        return function(*args, **kwargs)

    @staticmethod
    def branch(*args: Any) -> Any:
        return branches.branch(sys._getframe(1), *args)

    @staticmethod
    def choice(*args: Any) -> Any:
        return branches.choice(sys._getframe(1), *args)

    @staticmethod
    def negated(value: Any) -> Any:
        return branches.opposite(x) if isinstance(x := branches.truth(value), Number) else not x

    @staticmethod
    def asserted(value: Any) -> bool:
        if isinstance(condition := branches.truth(value), Number):
            branches.assume(condition, True)
        return condition is not False

    @staticmethod
    def loop(source: Any, site: str, facts: Any, stop: str) -> Loop | Rolled | Stopping:
        frame = sys._getframe(1)
        site = f"{frame.f_code.co_filename}:{site}"
        if stop or (isinstance(source, Count) and site in tracer().strategy.unrolled):
            return Stopping(frame, source, site, facts, stop)
        return Rolled.of(frame, source, site, facts) or Loop(frame, source, site, facts)

    def walking(self, function: Any) -> Any:
        if function is range and tracer().observed is None:
            return counted
        if function is reversed:
            return lambda items: items[::-1] if type(items) is range else reversed(items)
        if any(function is each for each in (zip, enumerate, itertools.pairwise)):
            return lambda *args, **kwargs: Walk(function, args, kwargs)
        return self.callee(function)

    @staticmethod
    def comprehension(source: Any, site: str) -> Iterator[Any]:
        loop, trace = Loop(None, source, site, ((),) * 5), tracer()
        trace.comprehensions.append(Appended() if loop.is_vectorised else None)
        return iter(loop)

    @staticmethod
    def keeps(value: Any) -> bool:
        if not isinstance(condition := branches.truth(value), Number):
            return condition
        if tracer().comprehensions[-1] is None:
            tracer().depends_on_data()
            refuse("the length of a list depends on data")
        branches.enter(condition.data)
        return True

    @staticmethod
    def element(value: Any) -> Any:
        if (appended := tracer().comprehensions[-1]) is not None:
            appended.append(value)
        return value

    def collected(self, values: list[Any]) -> Any:
        return self.fresh(values) if (appended := tracer().comprehensions.pop()) is None else appended

    @staticmethod
    def fresh(holder: Any) -> Any:
        tracer().scope.fresh[id(holder)] = tracer().containers[id(holder)] = holder
        return holder

    @staticmethod
    def changes(holder: Any) -> None:
        tracer().changes(holder)

    def changing(self, function: Any) -> Any:
        self.changes(None)
        return function

    @staticmethod
    def identified(value: Any) -> Any:
        """For `is` and `match`."""
        is_merged = isinstance(value, Tensor) and tracer().merged and storage_of(value) in tracer().merged
        return refuse("it asks what a value from a tensor is") if is_merged or isinstance(value, Symbolic) else value

    def updated(self, value: Any) -> None:
        if not isinstance(value, Tensor | Symbolic | tuple | str) and not kind_of(value):
            self.changes(value)

    @staticmethod
    def indexed(holder: Any) -> Any:
        return _Elements(holder) if tracer().scope.loop and isinstance(holder, list | tuple | nn.ModuleList) else holder

    @staticmethod
    def owner(holder: Any) -> Any:
        """Of a `__class__`."""
        return refuse("it asks what a value from a tensor is") if isinstance(holder, Symbolic) else holder

    def assigned(self, holder: Any) -> Any:
        self.updated(holder)
        return holder

    @staticmethod
    def added_to(holder: Any) -> Any:
        return (
            _Increments(holder) if (tracer().scope.loop or tracer().has_data) and isinstance(holder, Tensor) else holder
        )

    @staticmethod
    def overwritten(holder: Any) -> Any:
        return _Part(holder) if tracer().scope.loop and isinstance(holder, Tensor) else holder

    @staticmethod
    def caught() -> None:
        if tracer().has_data or tracer().is_conditional:
            refuse("it catches an error that may come from tracing")


HOOKS = Hooks()
