"""Rules for ops on each element, for casts, and for new tensors."""

import functools
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_unflatten

from kernelwright.compiler.frontend.capture.ragged.batched import (
    Batched,
    Scores,
    Size,
    aligned,
    as_number,
    dim_of,
    extent,
    is_ragged,
    lifted,
    live,
    needs_gradient,
    positions,
    rule,
    shielded,
    with_rank,
)
from kernelwright.compiler.frontend.capture.ragged.context import Unsupported, tracer
from kernelwright.compiler.frontend.capture.ragged.dims import Dim, Padded, known_dim
from kernelwright.compiler.frontend.capture.ragged.numbers import Listed, Number, Symbolic, kind_of
from kernelwright.compiler.ir.dtypes import HALVES

DIVISIONS = ("floordiv", "mod", "div", "remainder", "fmod", "floor_divide")
_MORE = """truediv floordiv mod and or xor invert rsub rdiv rtruediv rpow radd rmul gelu silu relu relu6 elu selu celu
mish softplus leaky_relu hardtanh hardswish hardsigmoid logsigmoid log_sigmoid softsign square isfinite isclose
floor_divide clip multiply divide subtract negative true_divide special_expit zeros_like ones_like"""
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS |= {"long": torch.int64, "int": torch.int32, "short": torch.int16, "bool": torch.bool, "byte": torch.uint8}


@functools.cache
def is_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    tags = [tag for each in (packet.overloads() if packet else ()) for tag in getattr(packet, each).tags]
    return name in _MORE.split() or (torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags)


def _promoted(func: Any, leaves: list[Any], structure: Any) -> tuple[torch.dtype, torch.dtype]:
    """The types of the operands and of the result, where numbers and tensors with no dimension count for less."""
    forms = [(x.ndim, x.dtype) if isinstance(x, Tensor | Batched) else None for x in leaves]
    with _disable_current_modes(), torch._C.DisableTorchFunction(), no_python_dispatcher():
        ones = [
            torch.ones([1] * form[0], dtype=form[1], device="cpu") if form else kind(1) if (kind := kind_of(x)) else x
            for x, form in zip(leaves, forms, strict=True)
        ]
        args, kwargs = tree_unflatten(ones, structure)
        operands = [each for each in ones if isinstance(each, Tensor | int | float)]
        common = functools.reduce(operator.mul, sorted(operands, key=lambda x: not isinstance(x, Tensor)))
        return torch.as_tensor(common).dtype, func(*args, **kwargs).dtype


def pointwise(func: Any, *args: Any, **kwargs: Any) -> Batched:
    name, (leaves, structure) = func.__name__.strip("_"), tree_flatten((args, kwargs))
    places = [at for at, x in enumerate(leaves) if isinstance(x, Symbolic) or (isinstance(x, Tensor) and x.dim())]
    places = places or [next(at for at, x in enumerate(leaves) if isinstance(x, Tensor))]
    operands, wanted = [lifted(leaves[at]) for at in places], None
    tensors, sizes = aligned(operands)
    if not all(each.ndim for each in operands):
        common, wanted = _promoted(func, leaves, structure)
        exact = common if wanted == torch.bool else torch.promote_types(common, torch.float32)
        for at, each in enumerate(operands):
            if not each.ndim and common.is_floating_point and each.dtype != torch.bool:
                tensors[at] = tensors[at].to(exact if sizes or isinstance(leaves[places[at]], Number) else common)
    filled = list(leaves)
    for at, data in zip(places, tensors, strict=True):
        if tracer().scope.loop and needs_gradient(data):  # so that each iteration's gradient can be masked
            data = data.expand(max(len(each) for each in tensors), *data.shape[1:])
        filled[at] = shielded(data, sizes)
    if name in DIVISIONS and isinstance(filled[1], Tensor) and (mask := live(sizes)) is not None:
        filled[1] = filled[1] if filled[1].is_floating_point() else torch.where(mask, filled[1], 1)
    new_args, new_kwargs = tree_unflatten(filled, structure)
    data = func(*new_args, **new_kwargs)
    return _with_facts(Batched(data.to(wanted or data.dtype), sizes), name, leaves, operands)


def _with_facts(result: Batched, name: str, leaves: list[Any], operands: list[Batched]) -> Batched:
    if scored := [each for each in operands if each.scores]:
        result.scores = _followed(result, scored, operands)
    if name == "eq" and tracer().scope.loop:
        table, index = sorted(leaves[:2], key=lambda each: not isinstance(each, Tensor))
        index = as_number(index) if isinstance(index, Batched) and index.form is not None else index
        if isinstance(table, Tensor) and isinstance(index, Number) and index.steps():
            result.is_exclusive, tracer().routes = not table.is_floating_point(), table.numel()
    elif name in ("and", "logical_and", "bitwise_and") and result.dtype == torch.bool:
        result.is_exclusive = any(each.is_exclusive for each in operands)
    elif name in ("floordiv", "div") and type(leaves[1]) is int and leaves[1] > 0 and operands[0].origin:
        result.origin = operands[0].origin[0], operands[0].origin[1] * leaves[1]
    return result


def _followed(result: Batched, scored: list[Batched], operands: list[Batched]) -> Scores | None:
    def is_alike(x: Batched) -> bool:
        sizes = with_rank(x, result.ndim).sizes
        return x.data.shape[0] == 1 and all(sizes[at] == 1 for at in result.ragged)

    first = (found := [each.scores for each in scored if each.scores])[0]
    if any(x.softmax or x.product is not first.product for x in found) or any(x.sizes != result.sizes for x in scored):
        return None
    return replace(first, is_uniform=all(x.scores.is_uniform if x.scores else is_alike(x) for x in operands))


@rule("masked_fill")
def masked_fill(func: Any, x: Any, mask: Any, value: Any) -> Any:
    value = int(value) if type(value) is float and not x.dtype.is_floating_point else value
    return cast(Tensor.to, pointwise(torch.where, mask, value, x), x.dtype)


@rule(f"to type_as type contiguous detach {' '.join(_CASTS)}")
def cast(func: Any, x: Any, *args: Any, **kwargs: Any) -> Batched:
    x, given = lifted(x), [each.data if isinstance(each, Batched) else each for each in args]
    data = func(x.data, *given, **kwargs) if func.__name__ != "contiguous" else x.data
    if not isinstance(data, Tensor) or data.device != x.device:
        raise Unsupported("it moves a ragged tensor")
    result = Batched(data, x.sizes)
    result.is_zero_padded = x.is_zero_padded
    result.scores = x.scores if data.dtype in (torch.float32, *HALVES) else None
    if data.dtype == x.dtype or (data.dtype, x.dtype) in ((torch.int64, torch.int32), (torch.int32, torch.int64)):
        result.coordinate, result.origin = x.coordinate, x.origin
        result.form = x.form if data.dtype.itemsize >= x.dtype.itemsize else None
    if data.dtype == x.dtype and not kwargs.get("copy"):
        result.memory, result.version = x.memory, x.version
    return result


@rule("dropout")
def dropout(func: Any, x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if training and p:
        raise Unsupported("it draws random numbers for a ragged tensor")
    return x


@rule("empty_like full_like")
def filled_like(func: Any, x: Batched, fill_value: Any = 0, **options: Any) -> Batched:
    if isinstance(fill_value, Symbolic):
        raise Unsupported("it fills a tensor with a number from data")
    return Batched(torch.full_like(x.data, fill_value, **options), x.sizes)


def size_from(value: Any) -> Size:
    value = as_number(value)
    if not isinstance(value, Number):
        return value
    if dim := known_dim(value):
        return dim
    if value.most is None or value.most < 1:
        raise Unsupported("nothing bounds a size that depends on data")
    tracer().assume((value.data >= 0) & (value.data <= value.most))
    return Dim.dense(value, value.most)


def sizes_from(args: Any) -> list[Size]:
    return [size_from(each) for each in (args[0] if args[1:] == () and isinstance(args[0], tuple | list) else args)]


@rule("zeros ones empty full new_zeros new_ones new_empty new_full")
def filled(func: Any, *args: Any, **options: Any) -> Batched:
    name = func.__name__
    if name.startswith("new_"):
        options, args = {"dtype": args[0].dtype, "device": args[0].device} | options, args[1:]
    value: Any = float("ones" in name)
    if "full" in name:
        value, args = args[1] if args[1:] else options.pop("fill_value"), args[:1]
    sizes = sizes_from(args)
    for at in [at for at, size in enumerate(sizes) if is_ragged(size)][1:]:
        sizes[at] = Padded(dim_of(sizes[at]))
    tiled = next((size for size in sizes if isinstance(size, Dim)), None)
    like = kind(0) if isinstance(value, Number) and (kind := kind_of(value)) else value
    data = torch.full((1, *map(extent, sizes)), like, **options)
    if isinstance(value, Number):
        values = with_rank(lifted(value), len(sizes)).data.to(data.dtype)
        data = (tiled.by_tile(values) if tiled else values).expand(-1, *data.shape[1:])
    return Batched(_on_device(data), sizes)


def _on_device(data: Tensor) -> Tensor:
    if data.device != tracer().device:
        raise Unsupported(f"it makes a tensor on {data.device} from numbers in another")
    return data


@rule("arange")
def arange(func: Any, *bounds: Any, **options: Any) -> Batched:
    start, end, *step = map(as_number, bounds if bounds[1:] else (0, *bounds))
    if step not in ([], [1]) or {kind_of(start), kind_of(end)} != {int}:
        raise Unsupported("it is a range with a step")
    length, trace, origin = Number.of(end - start), tracer(), None
    if not (dim := known_dim(length)):
        number, limit = trace.next_limit()
        trace.assume((length.data >= 0) & (length.data <= limit))
        capacity = trace.strategy.limits.get(~number)
        dim, origin = Dim.dense(length, limit, capacity), (number, 1)
        dim.origin = number
        if capacity:
            trace.assume(dim.counts.sum() <= capacity, is_masked=True)
    values = positions(dim) if type(start) is int and not start else pointwise(torch.add, positions(dim), start)
    result = Batched(values.data.to(_on_device(torch.arange(1, **options)).dtype), values.sizes)
    result.origin = origin
    return result


@rule("tensor as_tensor new_tensor")
def from_numbers(func: Any, *args: Any, **options: Any) -> Batched:
    if func.__name__ == "new_tensor":
        options, args = {"dtype": args[0].dtype, "device": args[0].device} | options, args[1:]
    (given,) = args

    def stacked(value: Any) -> Batched:
        if isinstance(value, Listed):
            return lifted(value.tensor)
        if isinstance(value, list | tuple):
            return lifted(tracer().dispatch(torch.stack, ([stacked(each) for each in value],), {}))
        return lifted(as_number(value))

    source = given if isinstance(given, Batched) else stacked(given)
    like = False if source.dtype == torch.bool else 0.0 if source.dtype.is_floating_point else 0
    options = {"dtype": source.dtype, "device": source.device} | options if source is given else options
    return Batched(source.data.to(_on_device(torch.full((1,), like, **options)).dtype, copy=True), source.sizes)


@rule("tril triu")
def triangle(func: Any, x: Batched, diagonal: Any = 0) -> Batched:
    row, column = (positions(size) for size in x.sizes[-2:])
    limit = pointwise(torch.add, Batched(row.data[..., None], (*row.sizes, 1)), diagonal)
    compare = torch.le if func.__name__ == "tril" else torch.ge
    return pointwise(torch.where, pointwise(compare, column, limit), x, x.data.new_zeros(()))
