"""The scalar values inside a kernel. Equal values are one object, so common subexpressions cost nothing."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch

from kernelwright.compiler.ir.dtypes import Number, coerce, compute_type
from kernelwright.compiler.ir.graph import Shape, dim_axes
from kernelwright.compiler.ir.index import Axis, Expr, Lookup, Within, open_conditions
from kernelwright.compiler.ir.intervals import Range, held_in, index_range, op_range
from kernelwright.compiler.ir.ops import OPS, REDUCTIONS
from kernelwright.compiler.ir.sizes import size_hint, varies
from kernelwright.compiler.ir.tiling import Role, Tiling

_serials = itertools.count()


@dataclass(frozen=True)
class Indices:
    """What an integer tensor holds: positions below `bound`, or the starts of runs that end there."""

    bound: int
    are_starts: bool = False


@dataclass(frozen=True, eq=False)
class Buffer:
    """A variable of the host program: a tensor, or (without strides) any other Python value."""

    name: str
    shape: Shape
    strides: Shape | None
    dtype: torch.dtype
    indices: Indices | None = None
    """For the tuner, where a step's time depends on them."""
    is_weight: bool = False
    """No step writes it, so a kernel may read it before the one before has ended."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """In the example."""
        return size_hint(self.numel) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class SizeArgument(Buffer):
    """Passes a symbol's value to a kernel. It has the same name on the host."""


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """Make these with the functions below, which intern and simplify."""

    dtype: torch.dtype
    serial: int = field(default_factory=_serials.__next__, kw_only=True)

    @property
    def indices(self) -> tuple[Expr, ...]:
        return ()

    @property
    def arguments(self) -> tuple[Value, ...]:
        return ()

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        """The arguments, and the values that its indices look up."""
        atoms = (atom for index in self.indices for atom in index.atoms())
        return (*self.arguments, *(a.value for a in atoms if isinstance(a, Lookup) and isinstance(a.value, Value)))

    @cached_property
    def axes(self) -> frozenset[Axis]:
        """The axes along which it varies."""
        return frozenset().union(*(each.axes for each in self.indices), *(each.axes for each in self.arguments))


@dataclass(frozen=True, eq=False, repr=False)
class Literal(Value):
    number: Number


@dataclass(frozen=True, eq=False, repr=False)
class Argument(Value):
    """A Python number that is passed to the kernel."""

    buffer: Buffer


@dataclass(frozen=True, eq=False, repr=False)
class Index(Value):
    index: Expr

    @property
    def indices(self) -> tuple[Expr, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False, repr=False)
class Score(Value):
    """An element of an attention's first product, which its printer supplies."""

    at: tuple[Expr, ...]

    @property
    def indices(self) -> tuple[Expr, ...]:
        return self.at


@dataclass(frozen=True, eq=False, repr=False)
class Inside(Value):
    """Whether all the conditions hold."""

    conditions: tuple[Within, ...]

    @property
    def indices(self) -> tuple[Expr, ...]:
        return tuple(condition.index for condition in self.conditions)


@dataclass(frozen=True, eq=False, repr=False)
class Load(Value):
    """Reads only where the conditions hold, and is `fill` elsewhere."""

    buffer: Buffer
    offset: Expr
    conditions: tuple[Within, ...]
    fill: Literal

    @property
    def indices(self) -> tuple[Expr, ...]:
        return (self.offset, *(condition.index for condition in self.conditions))


@dataclass(frozen=True, eq=False, repr=False)
class Computed(Value):
    inputs: tuple[Value, ...]

    @property
    def arguments(self) -> tuple[Value, ...]:
        return self.inputs


@dataclass(frozen=True, eq=False, repr=False)
class Op(Computed):
    op: str


@dataclass(frozen=True, eq=False, repr=False)
class Convert(Computed):
    """Rounds or wraps to `storage`, whose compute type is the result's."""

    storage: torch.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Checked(Computed):
    """An index clamped to [0, extent). One that was outside makes the call fail, as it would in PyTorch."""

    extent: int


@dataclass(frozen=True, eq=False, repr=False)
class ReduceOp(Computed):
    """A reduction over the axes `over`. A positional one has the positions as its second input."""

    kind: str
    over: tuple[Axis, ...]

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(each.axes for each in self.inputs)) - set(self.over)


@dataclass(frozen=True, eq=False, repr=False)
class ScanOp(Computed):
    """An inclusive scan along `over`."""

    kind: str
    over: Axis

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return self.inputs[0].axes | {self.over}


@dataclass(frozen=True, eq=False, repr=False)
class AlongRun(Computed):
    """In an epilogue: its input, reduced over the run of columns that it lies in, or at another column of that run."""

    length: int
    kind: str = ""
    partners: tuple[int, ...] = ()
    """For each of the `held_columns`, which of them it reads."""


@dataclass(frozen=True, eq=False, repr=False)
class OverPatch(Computed):
    """In an epilogue: its input, reduced over the `WARP_ROWS` rows and the few columns that it lies in."""

    columns: int
    kind: str


@dataclass(frozen=True, eq=False, repr=False)
class Dot(Computed):
    """An element of a tiled product. Its inputs are in the tiling's own axes, and the kernel's are the result's."""

    tiling: Tiling
    roles: tuple[Role, ...]

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset(axis for axis in dim_axes(self.tiling.shape) if axis.extent != 1)

    def __getitem__(self, wanted: Role) -> list[Value]:
        return [each for role, each in zip(self.roles, self.inputs, strict=True) if role == wanted]

    @property
    def may_need_repair(self) -> bool:
        return self.tiling.payload.is_repaired or any(role.startswith("exact") for role in self.roles)


V = TypeVar("V", bound=Value)
_interned: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def _intern(kind: type[V], *fields: Any) -> V:
    key = (kind, *(repr(each) if isinstance(each, float) else each for each in fields))
    if (value := _interned.get(key)) is None:
        value = _interned[key] = kind(*fields)
        _ = value.axes  # cached now, while the operands' are, so that no later read recurses
    return value


def literal(number: Number, dtype: torch.dtype) -> Literal:
    number = coerce(number, dtype)
    if dtype.is_floating_point and dtype != torch.float64:
        number = torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
    return _intern(Literal, compute_type(dtype), number)


def shortest(value: Literal) -> float:
    """The float with the fewest digits that rounds to this finite literal."""
    rounded = (float(f"{value.number:.{digits}g}") for digits in range(1, 18))
    return next(each for each in rounded if literal(each, value.dtype) is value)


def argument(buffer: Buffer, dtype: torch.dtype) -> Value:
    return _intern(Argument, dtype, buffer)


def index(position: Expr, dtype: torch.dtype) -> Value:
    return (
        _intern(Index, dtype, position)
        if position.terms or varies(position.constant)
        else literal(position.constant, dtype)
    )


def inside(conditions: Iterable[Within]) -> Value:
    undecided = open_conditions(conditions)
    if not undecided or any(condition.never for condition in undecided):
        return literal(not undecided, torch.bool)
    return _intern(Inside, torch.bool, undecided)


def load(buffer: Buffer, offset: Expr, conditions: Iterable[Within] = (), fill: Literal | None = None) -> Value:
    dtype, undecided = compute_type(buffer.dtype), open_conditions(conditions)
    fill = fill if fill and undecided else literal(0, dtype)
    if any(condition.never for condition in undecided):
        return fill
    return _intern(Load, dtype, buffer, offset, undecided, fill)


def _is(value: Value, number: Number) -> bool:
    return isinstance(value, Literal) and value.number == number


def stored_byte(value: Value) -> tuple[Value, torch.dtype | None]:
    """If it is an int8 or an fp8 number as it lies in memory, which every float type holds: that load, and its type."""
    is_fp8 = False
    while (isinstance(value, Convert) and value.dtype.is_floating_point) or getattr(value, "op", "") == "from_e4m3":
        value, is_fp8 = value.arguments[0], is_fp8 or isinstance(value, Op)
    is_byte = isinstance(value, Load) and value.buffer.dtype == (torch.uint8 if is_fp8 else torch.int8)
    return value, None if not is_byte else torch.float8_e4m3fn if is_fp8 else torch.int8


def is_negative_zero(value: Literal) -> bool:
    return value.number == 0 and math.copysign(1, value.number) < 0


def _is_widened(value: Value) -> bool:
    """As `arange` is. 64-bit integers halve a CPU's lanes, so they are made as late as can be."""
    return isinstance(value, Convert) and (value.inputs[0].dtype, value.storage) == (torch.int32, torch.int64)


def _has_exact_reciprocal(number: Number) -> bool:
    return abs(math.frexp(number)[0]) == 0.5 and 1e-30 < abs(number) < 1e30


def apply(op: str, *inputs: Value) -> Value:
    if op == "where":
        condition, chosen, otherwise = inputs
        if isinstance(condition, Literal) or chosen is otherwise:
            return otherwise if _is(condition, False) else chosen
        match inputs:
            case Inside(conditions=wanted), Load() as padded, Literal() as fill if padded.conditions == wanted:
                if literal(fill.number, padded.buffer.dtype) is fill and not is_negative_zero(fill):
                    return load(padded.buffer, padded.offset, wanted, fill)
        if _is_widened(chosen) and _is_widened(otherwise):
            return convert(apply(op, condition, chosen.arguments[0], otherwise.arguments[0]), torch.int64)
    if op in ("mul", "div") and _is(inputs[1], 1):
        return inputs[0]
    if op == "div" and isinstance(divisor := inputs[1], Literal) and _has_exact_reciprocal(divisor.number):
        return apply("mul", inputs[0], literal(1 / divisor.number, divisor.dtype))
    return _intern(Op, OPS[op].result_type(inputs[-1].dtype), inputs, op)


def convert(value: Value, storage: torch.dtype) -> Value:
    if value.dtype == storage:
        return value
    if _is_widened(value):
        return convert(value.arguments[0], storage)
    if storage == torch.bool:
        return apply("ne", value, literal(0, value.dtype))
    if isinstance(value, Literal) and (storage.is_floating_point or math.isfinite(value.number)):
        return literal(value.number, storage)
    return _intern(Convert, compute_type(storage), (value,), storage)


def _range_of(root: Value) -> Range:
    """Of an integer. It trusts nothing that is in memory."""

    def is_opaque(value: Value) -> bool:
        return not isinstance(value, Op | Convert) or any(each.dtype.is_floating_point for each in value.arguments)

    known: dict[Value, Range] = {}
    for value in walk([root], is_opaque):
        found, dtype = None, value.storage if isinstance(value, Convert) else value.dtype
        if isinstance(value, Literal):
            found = int(value.number), int(value.number)
        elif isinstance(value, Index):
            found = index_range(value.index)
        elif not is_opaque(value):
            operands = [known[each] for each in value.arguments]
            found = op_range(value.op, operands, dtype) if isinstance(value, Op) else operands[0]
        known[value] = held_in(found, dtype)
    return known[root]


def checked(position: Value, extent: int) -> Value:
    """What arithmetic keeps inside needs no check."""
    if isinstance(position, Op | Convert) and not varies(extent):
        low, high = _range_of(position)
        if low >= 0 and high < extent:
            return position
    return _intern(Checked, position.dtype, (position,), extent)


def fold(kind: str, inputs: Sequence[Value], over: Iterable[Axis]) -> Value:
    return _intern(ReduceOp, inputs[-1].dtype, tuple(inputs), kind, tuple(sorted(over)))


def running(kind: str, value: Value, over: Axis) -> Value:
    return _intern(ScanOp, value.dtype, (value,), kind, over)


def along_run(value: Value, length: int, kind: str, partners: tuple[int, ...] = ()) -> Value:
    is_own = not kind and partners == tuple(range(len(partners)))
    return value if is_own else _intern(AlongRun, value.dtype, (value,), length, kind, partners)


def over_patch(value: Value, columns: int, kind: str) -> Value:
    return _intern(OverPatch, value.dtype, (value,), columns, kind)


def dot(tiling: Tiling, inputs: Sequence[tuple[Role, Value]]) -> Value:
    roles, operands = zip(*inputs, strict=True)
    return _intern(Dot, torch.float32, operands, tiling, roles)


def score(at: Sequence[Expr]) -> Value:
    return _intern(Score, torch.float32, tuple(at))


def identity(kind: str, dtype: torch.dtype) -> Literal:
    return literal(REDUCTIONS[kind].identity(dtype), dtype)


def fills(fold: ReduceOp) -> list[Literal]:
    """For each input of a fold, a value that cannot change its result."""
    return [identity(fold.kind if at == 0 else "min", each.dtype) for at, each in enumerate(fold.inputs)]


def walk(roots: Iterable[Value], stop: Callable[[Value], bool] = lambda value: False) -> Iterator[Value]:
    """Each value once, after its operands. Values that `stop` picks are given without theirs."""
    seen: set[Value] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, ready = stack.pop()
        if ready:
            yield value
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            if not stop(value):
                stack += [(operand, False) for operand in reversed(value.operands)]


class Rewriter:
    """Rebuilds values with axes substituted. `replace` sees each old value and its rebuilt form."""

    def __init__(
        self, axes: Mapping[Axis, Expr] | None = None, replace: Callable[[Value, Value], Value] | None = None
    ) -> None:
        self.axes = axes or {}
        self.replace = replace
        self.done: dict[Value, Value] = {}

    def __call__(self, root: Any) -> Value:
        if root not in self.done:
            for value in walk([root], self.done.__contains__):
                if value not in self.done:
                    new = self._rebuild(value)
                    self.done[value] = self.replace(value, new) if self.replace else new
        return self.done[root]

    def expr(self, position: Expr) -> Expr:
        return position.substitute(self.axes, self)

    def conditions(self, conditions: Iterable[Within]) -> tuple[Within, ...]:
        return open_conditions(Within(self.expr(each.index), each.size) for each in conditions)

    def _new_axes(self, old: Iterable[Axis]) -> set[Axis]:
        return {new for axis in old for new in (self.axes[axis].axes if axis in self.axes else [axis])}

    def _rebuild(self, value: Value) -> Value:
        inputs = [self.done[each] for each in value.arguments]
        match value:
            case Index():
                return index(self.expr(value.index), value.dtype)
            case Inside():
                return inside(self.conditions(value.conditions))
            case Load():
                return load(value.buffer, self.expr(value.offset), self.conditions(value.conditions), value.fill)
            case Op():
                return apply(value.op, *inputs)
            case Convert():
                return convert(inputs[0], value.storage)
            case Checked():
                return checked(inputs[0], value.extent)
            case OverPatch():
                return over_patch(inputs[0], value.columns, value.kind)
            case AlongRun():
                return along_run(inputs[0], value.length, value.kind, value.partners)
            case ReduceOp():
                return fold(value.kind, inputs, self._new_axes(value.over))
            case ScanOp():
                return running(value.kind, inputs[0], max(self._new_axes([value.over]), key=lambda axis: axis.name))
        return value
