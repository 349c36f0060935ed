"""A tensor that differs between a loop's iterations, or has a size that depends on data."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelwright.compiler.frontend.capture.followers import stands_for
from kernelwright.compiler.frontend.capture.ragged.context import Unsupported, refuse, spread, storage_of, tracer
from kernelwright.compiler.frontend.capture.ragged.dims import Dim, Padded
from kernelwright.compiler.frontend.capture.ragged.numbers import COMPARISONS, Form, Number, Symbolic
from kernelwright.compiler.frontend.capture.results import Selected

Size = int | Dim | Padded
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
"""By an op's name. Each gets the op, and then its arguments."""


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def is_ragged(size: Any) -> bool:
    return isinstance(size, Dim | Padded)


def dim_of(size: Any) -> Dim:
    return size.dim if isinstance(size, Padded) else size


def extent(size: Size) -> int:
    return size.rows if isinstance(size, Dim) else size.width if isinstance(size, Padded) else size


@dataclass
class Memory:
    """What a tensor shares with its views in eager. Here they are copies, so a write outdates all but one."""

    storage: int | None = None
    """If it is an ordinary tensor's."""
    writes: int = 0
    is_callers: bool = True
    """With a storage: whether the caller could tell a copy from it."""

    @property
    def version(self) -> int:
        return self.writes if self.storage is None else tracer().versions[self.storage]


@dataclass(frozen=True)
class Scores:
    """A tensor follows, element by element, from a product that may be attention's first."""

    operands: tuple[tuple[Batched, str], ...]
    """With their labels, as in an einsum."""
    labels: str
    product: Tensor
    is_uniform: bool = True
    """By arithmetic that is the same for all rows, keys and iterations."""
    softmax: tuple[Batched, int] | None = None
    """Or it is the softmax of such a tensor, along this axis."""


class Batched(Symbolic):
    """`data` has a first dimension for the tiles of its Dim, or else for the iterations, or else of size 1."""

    EAGER_TYPE, PUBLIC = Tensor, ("ndim", "shape")
    __slots__ = (
        "coordinate",
        "data",
        "form",
        "is_exclusive",
        "is_transposed",
        "is_zero_padded",
        "lies_by_rows",
        "memory",
        "origin",
        "real",
        "scope",
        "scores",
        "sizes",
        "version",
    )

    def __init__(self, data: Tensor, sizes: Sequence[Size] | None = None) -> None:
        given = data.shape[1:] if sizes is None else sizes
        self.sizes = tuple(size if is_ragged(size) else n for size, n in zip(given, data.shape[1:], strict=True))
        whole = (self.tiled.tiles if self.tiled else data.shape[0], *map(extent, self.sizes))
        self.data = data if data.shape == whole else data.expand(whole)
        self.scope, self.memory, self.version = tracer().scope, Memory(), 0
        self.is_transposed = False
        """In eager it is a matrix that lies column by column."""
        self.lies_by_rows = False
        """In eager its ragged dimension has the greatest stride."""
        self.real: Tensor | None = None
        """The ordinary tensor that has taken its place."""
        self.forget()

    def forget(self) -> None:
        """What is known of its values."""
        self.form: Form | None = None
        self.coordinate: tuple[Any, int] | None = None
        """It is this column of `nonzero` of that selection."""
        self.origin: tuple[int, int] | None = None
        """It counts up to a size that nothing bounds: the number of that, and a divisor."""
        self.is_exclusive = False
        """It is a mask, and at each place true in one iteration at most."""
        self.is_zero_padded = False
        self.scores: Scores | None = None

    @property
    def axis(self) -> int | None:
        return next((at for at, size in enumerate(self.sizes) if isinstance(size, Dim)), None)

    @property
    def tiled(self) -> Dim | None:
        return next((size for size in self.sizes if isinstance(size, Dim)), None)

    @property
    def ragged(self) -> list[int]:
        return [at for at, size in enumerate(self.sizes) if is_ragged(size)]

    @property
    def shape(self) -> tuple[Any, ...]:
        sizes: Any = tuple(dim_of(size).length if is_ragged(size) else size for size in self.sizes)
        return sizes if self.ragged else torch.Size(sizes)

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    def __len__(self) -> int:
        return refuse("Python needs a size that depends on data") if is_ragged(self.sizes[0]) else self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name == "data":
            return self.detach()
        if name == "real" and not self.dtype.is_complex:
            return self
        if name in ("dtype", "device", "is_cuda", "is_cpu", "layout", "is_nested", "is_sparse"):
            return getattr(self.data, name)
        if name in ("T", "mT"):
            return self.permute(*range(self.ndim)[::-1]) if name == "T" else self.transpose(-2, -1)
        if name[:2] == "__" or not hasattr(Tensor, name):
            raise AttributeError(name)
        if not callable(method := getattr(Tensor, name)):
            refuse(f"it asks for the {name} of a ragged tensor")
        return lambda *args, **kwargs: tracer().dispatch(method, (self, *args), kwargs)

    def live(self) -> Tensor | None:
        """Where `data` holds elements that exist; None if that is everywhere."""
        return live(self.sizes)

    def filled(self, value: Any) -> Tensor:
        """`data`, with this value where there is no element."""
        return self.data if (mask := self.live()) is None else _noted(torch.where(mask, self.data, value), self.sizes)

    def rows(self) -> Tensor:
        """The rows of all its tiles, along the first dimension."""
        assert self.axis is not None
        return self.data.movedim(self.axis + 1, 1).flatten(0, 1)

    def at(self, iteration: Tensor, position: Tensor, axis: int = 0) -> Tensor:
        """Rows along its ragged dimension or else along `axis`, in the shape of these indices."""
        if not self.tiled:
            source = self.data.movedim(axis + 1, 1)
            return source[iteration * (source.shape[0] > 1), position.clamp(0, source.shape[1] - 1)]
        slots = self.tiled.slots(iteration, position)
        return self.rows().index_select(0, slots.flatten()).unflatten(0, slots.shape)


def _operator(name: str, is_reflected: bool = False) -> Any:
    function = getattr(Tensor if "item" in name else operator, f"__{name}__")
    return lambda *args: tracer().dispatch(function, args[::-1] if is_reflected else args, {})


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "matmul"):
    setattr(Batched, f"__{_name}__", _operator(_name))
    setattr(Batched, f"__r{_name}__", _operator(_name, is_reflected=True))
    setattr(Batched, f"__i{_name}__", _operator(f"i{_name}"))
for _name in (*COMPARISONS, "neg", "abs", "invert", "getitem", "setitem"):
    setattr(Batched, f"__{_name}__", _operator(_name))


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """From (tiles, elements), with the elements along an axis of a tensor of this rank."""
    return values.reshape(values.shape[0], *(values.shape[1] if at == axis else 1 for at in range(rank)))


def live(sizes: Sequence[Size]) -> Tensor | None:
    scope, rank = tracer().scope, len(sizes)
    tiled = next((size for size in sizes if isinstance(size, Dim)), None)
    masks = []
    if scope.active is not None:
        masks.append(spread(tiled.by_tile(scope.active) if tiled else scope.active, rank + 1))
    for at, size in enumerate(sizes):
        if tiled and isinstance(size, Dim | Padded):
            masks.append(along(size.valid if isinstance(size, Dim) else size.valid(tiled), at, rank))
    return functools.reduce(operator.and_, masks) if masks else None


def lifted(value: Any) -> Batched:
    if isinstance(value, Batched):
        return value
    if isinstance(value, Tensor):
        if loop := tracer().scope.loop:
            loop.read.add(storage_of(value))
            tracer().kept.append(value)
        return Batched((value if value.dim() or value.device == tracer().device else value.to(tracer().device))[None])
    result = Batched((number := Number.of(value)).data)
    result.origin = number.origin
    return result


def with_rank(value: Batched, rank: int) -> Batched:
    if (missing := rank - value.ndim) <= 0:
        return value
    return Batched(value.data[(slice(None), *[None] * missing)], (*[1] * missing, *value.sizes))


def positions(size: Size) -> Batched:
    return Batched(dim_of(size).position, [dim_of(size)]) if is_ragged(size) else lifted(tracer().arange(extent(size)))


def assume_equal(first: Any, second: Any) -> None:
    a, b = (dim_of(each).length if is_ragged(each) else Number.of(each) for each in (first, second))
    if a.form != b.form:
        tracer().assume(a.data == b.data)
    for dim, other in ((first, second), (second, first)):
        size = other.fixed if isinstance(other, Dim) else other
        if isinstance(dim, Dim) and isinstance(size, int | torch.SymInt) and not tracer().is_conditional:
            dim.fixed = size
            if dim.origin is not None and type(size) is int:
                tracer().note_limit(dim.origin, size)


def retiled(value: Batched, axis: int, dim: Dim) -> Batched:
    """With this axis in the tiles of `dim`, whose size it is assumed to have."""
    size = value.sizes[axis]
    if size is dim:
        return value
    if set(value.ragged) - {axis}:
        raise Unsupported("two ragged sizes must be equal")
    assume_equal(size, dim)
    rows = value.at(dim.iteration[:, None], dim.position, axis)
    return Batched(rows.movedim(1, axis + 1), (*value.sizes[:axis], dim, *value.sizes[axis + 1 :]))


def windows(value: Batched, tiled: Dim, is_summed: bool = False) -> Tensor:
    """For each tile of `tiled`, all the rows of its iteration, padded.

    Other iterations' rows may pad them. A sum then gives those the weight 0, so they are assumed to be finite.
    """
    dim, axis, has_gradient = value.tiled, value.axis, needs_gradient(value)
    assert dim and axis is not None
    if is_summed or has_gradient:
        value = Batched(value.filled(0), value.sizes)
    elif dim.first is not None and storage_of(value.data) == storage_of(dim.position):
        places = along(tracer().arange(Padded(dim).width)[None], axis, value.ndim)
        return places.expand(1, *(-1 if at == axis else extent(size) for at, size in enumerate(value.sizes)))
    if dim.owner is None:
        return tiled.by_tile(value.data)
    width, rows = Padded(dim).width, value.rows()
    if is_summed or has_gradient:
        tracer().assume(rows.isfinite(), is_masked=True)
    assert dim.first is not None
    rows, first = torch.cat([rows, rows.new_zeros(width, *rows.shape[1:])]), tiled.by_tile(dim.first)
    if has_gradient:  # zeros pad it, or a NaN would reach a neighbour's gradient
        places = torch.where(Padded(dim).valid(tiled), first[:, None] + tracer().arange(width), -1)
        return rows[places].movedim(1, axis + 1)
    return rows.unfold(0, width, 1).movedim(-1, axis + 1).index_select(0, first)


def needs_gradient(*values: Any) -> bool:
    tensors = (each.data if isinstance(each, Batched) else each for each in values)
    return torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in tensors)


def aligned(values: Sequence[Batched]) -> tuple[list[Tensor], list[Size]]:
    """Their data, in one layout in which it broadcasts; and the sizes of the result."""
    rank = max(each.ndim for each in values)
    values = [with_rank(each, rank) for each in values]
    leader = max(values, key=lambda each: (len(each.ragged), -(each.axis or 0)))
    sizes: list[Size] = [max((x.sizes[at] for x in values), key=_breadth) for at in range(rank)]
    if not (tiled := leader.tiled):
        return [each.data for each in values], sizes
    for at in (at for at in range(rank) if is_ragged(sizes[at])):
        sizes[at] = leader.sizes[at] if at in leader.ragged else Padded(dim_of(sizes[at]))

    def laid_out(value: Batched) -> Tensor:
        wide = [at for at, size in enumerate(value.sizes) if is_ragged(sizes[at]) and _breadth(size) > 0]
        if len(wide) > 1:
            if value.tiled is not tiled or any(value.sizes[at] != sizes[at] for at in wide):
                raise Unsupported("it has two ragged sizes, laid out in two ways")
            return value.data
        if not wide:
            return tiled.by_tile(value.data)
        value = retiled(value, wide[0], dim_of(sizes[wide[0]]))
        return value.data if wide[0] == leader.axis else windows(value, tiled)

    return list(map(laid_out, values)), sizes


def _breadth(size: Size) -> float:
    return float("inf") if is_ragged(size) else 0 if size == 1 else 1


def shielded(data: Tensor, sizes: Sequence[Size]) -> Tensor:
    """An operand that gets no gradient from elements that do not exist, whose derivative may be NaN."""
    if not needs_gradient(data):
        return data
    if (mask := live(sizes)) is None and not tracer().scope.loop:
        return data
    return _noted(data.view_as(data) if mask is None else torch.where(mask, data, 0), sizes)


def _noted(operand: Tensor, sizes: Sequence[Size]) -> Tensor:
    """Only one op reads it. Its gradient can then be masked in the iterations that do not use that op's result."""
    if (loop := (trace := tracer()).scope.loop) and operand.grad_fn is not None:
        number = operand.grad_fn._sequence_nr()
        trace.operands[number] = loop, next((size for size in sizes if isinstance(size, Dim)), None)
        trace.note_conditional([number], trace.scopes)
    return operand


def as_number(value: Any) -> Any:
    """A tensor of one element as a Number. Anything else stays."""
    if not isinstance(value, Tensor | Batched):
        return value
    tensor = lifted(value)
    if any(_breadth(size) for size in tensor.sizes) or tensor.data.is_complex():
        raise Unsupported("a tensor of many elements is used as a number")
    data = tensor.data.detach().reshape(-1).to(tracer().device)
    number = Number(data.clone(), tensor.form)
    number.origin = tensor.origin
    return number


def _ragged_axis(value: Batched) -> tuple[Dim, int]:
    dim, axis = value.tiled, value.axis
    if dim is None or axis is None or len(value.ragged) > 1 or (value.memory.storage and value.memory.is_callers):
        refuse("PyTorch would need a ragged view, or two ragged sizes")
    return dim, axis


def selected(value: Batched) -> Selected:
    """The same as `materialised`, for a result."""
    dim, axis = _ragged_axis(value)
    layout = ".t().contiguous().t()" * value.is_transposed + f".movedim(0, {axis})" * bool(axis)
    layout += ".contiguous()" * (bool(axis) and not value.lies_by_rows)
    rows = stands_for(value.rows().clone(memory_format=torch.contiguous_format), value.data)
    return Selected(rows, dim.valid.flatten().clone(), layout)


def materialised(value: Batched) -> Tensor:
    """An ordinary tensor, whose size the host must read. Only outside loops and branches."""
    if tracer().ignores_gradients:
        with tracer().keeping_gradients():
            return materialised(value)
    if value.real is None:
        dim, axis = _ragged_axis(value)
        if dim.fixed is not None:
            rows = value.at(dim.iteration[:1], tracer().arange(dim.fixed))
        elif dim.first is None:
            rows = value.rows()[dim.valid.flatten()]
        else:
            count: Any = dim.counts[0].item()
            torch._check(count >= 0)
            torch._check(count <= dim.rows)
            rows = value.rows().narrow(0, 0, count).clone(memory_format=torch.contiguous_format)
        rows = rows.t().contiguous().t() if value.is_transposed else rows
        value.real = rows.movedim(0, axis)
        value.real = value.real.contiguous() if axis and not value.lies_by_rows else value.real
        stands_for(value.real, value.data)
        value.memory.writes += 1
    return value.real
