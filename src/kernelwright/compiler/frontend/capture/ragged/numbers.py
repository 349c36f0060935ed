"""What `item` and `tolist` give: Python numbers that stay on the device."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy
import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.ragged.context import refuse, storage_of, tracer

Form = frozenset[tuple[Any, int]]
"""A sum of unknowns with their factors. The unknown None is 1. Equal forms have equal values."""
DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
INDEX = "index"
"""The unknown for the iteration of a vectorised loop."""

_PROTOCOLS = ("__class__", "__torch_function__")
"""`isinstance` and PyTorch look these up, whoever calls them."""
_INTERNALS = ("__dict__", "__doc__", "__module__")


def _is_ours(frame: FrameType) -> bool:
    """The observer's `getattr`, `hasattr` and `setattr` ask for the user's code."""
    home = frame.f_globals.get("__name__") or ""
    return home.startswith("kernelwright.compiler.") and frame.f_code.co_qualname != "Reads.noting.<locals>.ask"


class Symbolic:
    """Python must never see its value, since the trace has none."""

    __slots__ = ()
    EAGER_TYPE: ClassVar[type | None] = None
    PUBLIC: ClassVar[tuple[str, ...]] = ()
    """The attributes that it shares with that type. The user's code sees none of its others."""

    def eager_type(self) -> type:
        return self.EAGER_TYPE or refuse("it asks for the type of a sum")

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            if name not in _PROTOCOLS and name not in type(self).PUBLIC and not _is_ours(sys._getframe(1)):
                kind = type(self).eager_type(self)
                if not hasattr(kind, name) or (name[:2] != "__" and hasattr(type(self), "__getattr__")):
                    raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
                if name[:2] != "__" or name in _INTERNALS or not hasattr(type(self), name):
                    refuse(f"it asks for the {name} of a value that depends on data")
            return object.__getattribute__(self, name)

        def __setattr__(self, name: str, value: Any) -> None:
            if not _is_ours(sys._getframe(1)):
                refuse("it sets an attribute of a value that depends on data")
            object.__setattr__(self, name, value)

    def _unknown(self, *_: Any) -> NoReturn:
        refuse("Python needs a value that is in a tensor")

    __bool__ = __index__ = __int__ = __float__ = __hash__ = __str__ = __format__ = __contains__ = _unknown
    __eq__ = __ne__ = _unknown

    def __len__(self) -> int:
        self._unknown()

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        self._unknown()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return tracer().dispatch(func, args, kwargs or {})


def combined(*terms: tuple[Form, int]) -> Form:
    total: dict[Any, int] = {}
    for form, scale in terms:
        for unknown, factor in form:
            total[unknown] = total.get(unknown, 0) + factor * scale
    return frozenset(each for each in total.items() if each[1])


def unknown(key: Any = None) -> Form:
    return frozenset([(key or object(), 1)])


class Number(Symbolic):
    """`data` has one value, or one for each iteration."""

    __slots__ = ("form", "kind", "most", "origin", "values")

    def __init__(self, data: Tensor, form: Form | None = None, most: int | None = None) -> None:
        self.kind: type = bool if data.dtype == torch.bool else float if data.dtype.is_floating_point else int
        self.values = data if data.dtype == DTYPES[self.kind] else data.to(DTYPES[self.kind])
        self.form, self.most = unknown() if form is None else form, most
        """`most` is a likely bound. Whoever relies on it assumes it."""
        self.origin: tuple[int, int] | None = None
        """It counts up to a size that nothing bounds: the number of that, and a divisor."""

    def eager_type(self) -> type:
        return self.kind

    @property
    def data(self) -> Tensor:
        return tracer().by_iteration(self.values)

    @staticmethod
    def of(value: Any) -> Number:
        if isinstance(value, Number):
            return value
        kind = kind_of(value) or refuse(f"a {type(value).__name__} is used as a number")
        data = torch.full((1,), value, dtype=DTYPES[kind], device=tracer().device)
        return Number(data, *((combined((frozenset([(None, 1)]), value)), value) if type(value) is int else ()))

    def steps(self) -> tuple[int, int] | None:
        """(start, step), if it follows from the loop's index alone."""
        terms = dict(self.form)
        is_affine = self.kind is int and terms.keys() <= {None, INDEX} and terms.get(INDEX, 0) > 0
        is_nested = (loop := tracer().scope.loop) and loop.outer
        return (terms.get(None, 0), terms[INDEX]) if is_affine and not is_nested else None

    def to(self, kind: type) -> Number:
        if kind is int and self.kind is float:
            tracer().assume(self.data.abs() < 2**62)
        return self if kind is self.kind else Number(self.data.to(DTYPES[kind]))

    def __sub__(self, other: Any) -> Any:
        return arithmetic("sub", self, other)

    def __add__(self, other: Any) -> Any:
        return arithmetic("add", self, other)

    def __mul__(self, other: Any) -> Any:
        return arithmetic("mul", self, other)

    def __neg__(self) -> Any:
        return Number(-self.data) if self.kind is float else arithmetic("sub", 0, self)

    def __divmod__(self, other: Any) -> Any:
        return arithmetic("floordiv", self, other), arithmetic("mod", self, other)

    def __abs__(self) -> Number:
        return Number(self.data.abs())


def kind_of(value: Any) -> type | None:
    if isinstance(value, Number):
        return value.kind
    return {bool: bool, int: int, float: float, torch.SymInt: int, torch.SymFloat: float}.get(type(value))


_OPERATORS = "add sub mul truediv floordiv mod pow and or xor"
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def arithmetic(name: str, left: Any, right: Any) -> Any:
    """As Python does it. What would raise there is assumed not to happen."""
    if name == "mul" and type(left) is list and len(left) == 1 and kind_of(left[0]):
        return Listed(tracer().dispatch(torch.full, ([right], left[0]), {"device": tracer().device}))
    if not (kind_of(left) and kind_of(right)):
        if any(isinstance(each, Tensor | Symbolic) and not kind_of(each) for each in (left, right)):
            return tracer().dispatch(getattr(operator, f"__{name}__"), (left, right), {})
        return NotImplemented
    with tracer().inside():
        kinds = {kind_of(left), kind_of(right)}
        is_logical = kinds == {bool} and name in ("and", "or", "xor")
        kind = bool if is_logical else float if float in kinds or name == "truediv" else int
        a, b = (Number.of(each).to(kind) for each in (left, right))
        divisor = b.data
        if name in ("truediv", "floordiv", "mod") and (isinstance(right, Number) or not right):
            tracer().assume(divisor != 0)
            divisor = torch.where(divisor == 0, 1, divisor)
        if name == "pow" and not (type(right) is int and 0 <= right <= 3):
            tracer().assume(a.data > 0) if kind is float else refuse("a power may need more than 64 bits")
        is_plain = not isinstance(right, Number) and type(right) is kind and bool(right)
        data = getattr(operator, f"__{name}__")(a.data, right if is_plain else divisor)
        form = None
        if kind is int and name in ("add", "sub"):
            form = combined((a.form, 1), (b.form, 1 if name == "add" else -1))
        elif kind is int and name == "mul" and int in (type(left), type(right)):
            form = combined((b.form, left) if type(left) is int else (a.form, right))
        result = Number(data, form or unknown((name, a.form, b.form)))
        if kind is int and is_plain and right > 0 and name in ("mod", "floordiv"):
            result.most = right - 1 if name == "mod" else a.most // right if a.most else None
            result.origin = (a.origin[0], a.origin[1] * right) if name == "floordiv" and a.origin else None
        elif name in ("add", "mul") and a.most is not None and b.most is not None and min(a.most, b.most) >= 0:
            result.most = getattr(operator, name)(a.most, b.most)
        return result


for _name in (*_OPERATORS.split()[3:], *COMPARISONS):
    setattr(Number, f"__{_name}__", functools.partialmethod(lambda x, name, y: arithmetic(name, x, y), _name))
for _name in _OPERATORS.split():
    setattr(Number, f"__r{_name}__", functools.partialmethod(lambda x, name, y: arithmetic(name, y, x), _name))


def chosen(condition: Tensor, first: Any, second: Any) -> Number:
    a, b = Number.of(first), Number.of(second)
    if a.kind is not b.kind:
        refuse("the type of a number depends on data")
    return Number(torch.where(condition, a.data, b.data), a.form & b.form | unknown() if a.kind is int else None)


def extreme(wins: Callable[[Any, Any], Any], values: list[Any]) -> Number:
    """`min` or `max`, which keep the first of equal values."""
    kind = float if any(kind_of(each) is float for each in values) else int
    best, *rest = numbers = [Number.of(each).to(kind) for each in values]
    for each in rest:
        best = chosen(wins(each.data, best.data), each, best)
    best.form = unknown((wins, *(each.form for each in numbers)))
    best.most = min((x.most for x in numbers if x.most is not None), default=None) if wins is operator.lt else None
    return best


def element_form(tensor: Any, index: Any) -> Form | None:
    """For an element of a vector, however often and in whichever way it is read."""
    if not isinstance(tensor, Tensor) or tensor.dim() != 1 or kind_of(index) is not int:
        return None
    tracer().kept.append(tensor)
    place = index.form if isinstance(index, Number) else repr(index)
    return unknown((id(tensor), tracer().versions[storage_of(tensor)], place))


class Listed(Symbolic):
    """What `tolist` gave. It cannot be changed."""

    EAGER_TYPE: ClassVar[type] = list
    __slots__ = ("tensor",)

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, index: Any) -> Any:
        part = tracer().dispatch(Tensor.__getitem__, (self.tensor, index), {})
        if part.ndim:
            return type(self)(part)
        number = tracer().dispatch(Tensor.item, (part,), {})
        number.form = element_form(self.tensor, index) or number.form
        return number


class Array(Listed):
    """What `numpy` gave for indices. It can be indexed and walked through."""

    EAGER_TYPE, PUBLIC = numpy.ndarray, ("shape", "tolist")
    __slots__ = ()

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.tensor.shape)

    def tolist(self) -> Listed:
        return Listed(self.tensor)
