"""A call's arguments without their data, and the calls that one with dynamic sizes stands for."""

import dataclasses
import itertools
import types
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch

from kernelwright.compiler.frontend.guards import NotCapturable, attribute, equals, is_record, literal
from kernelwright.compiler.frontend.sparse import Csr, is_csr
from kernelwright.compiler.ir.index import dense_strides, is_dense, memory_order
from kernelwright.tasks.objects import MAX_DEPTH, is_plain_object, with_state

Arguments = tuple[Any, Any]
"""Positional and keyword arguments, with a Leaf for each tensor."""
MAX_FORMS = 4
"""Of one module's calls."""
OTHER_HINT = 4
"""Stands for the values of a dynamic size that is 1 in the example."""


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """A tensor without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorSpec":
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise NotCapturable("it takes a sparse, nested or quantised tensor")
        return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


class Leaf:
    """Stands for a tensor argument. Dimensions of one name vary together."""

    def __init__(
        self, spec: TensorSpec, varying: Mapping[int, str] | None = None, is_trained: bool = True, first: str = ""
    ) -> None:
        """`first` is the path of an earlier argument that is this very tensor."""
        self.spec, self.varying, self.first = spec, dict(varying or {}), first
        self.is_trained = is_trained and spec.dtype.is_floating_point


class Repeat:
    """Stands for the tensor at another path."""

    __slots__ = ("path",)

    def __init__(self, path: str) -> None:
        self.path = path


class Facts(list[str]):
    """About the structure of some arguments."""

    def __init__(self) -> None:
        self.classes: dict[type, str] = {}
        """Those that have code or settings of their own, each with an expression that gives it."""

    def add_class(self, kind: type, expression: str) -> None:
        if kind in (tuple, list, types.SimpleNamespace, torch.Size):
            self.append(f"{expression} is {kind.__module__}.{kind.__name__}".replace("builtins.", ""))
        elif (first := self.classes.setdefault(kind, expression)) != expression:
            self.append(f"{expression} is {first}")


def map_leaves(value: Any, path: str, visit: Callable[[Any, str], Any], facts: Facts, depth: int = 0) -> Any:
    """Rebuild nested arguments with each leaf visited, noting their structure in `facts`.

    The settings of a plain object count as structure.
    """

    def inner(item: Any, step: str, deeper: int = 0) -> Any:
        return map_leaves(item, step, visit, facts, depth + deeper)

    if is_csr(value):
        return Csr.visited(value, path, visit, facts)
    if isinstance(value, tuple | list):
        if path != "args":
            facts.add_class(type(value), f"type({path})")
        facts.append(f"len({path}) == {len(value)}")
        items = [inner(item, f"{path}[{at}]") for at, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if type(value) is dict and (keys := literal(list(value))):
        facts += [f"type({path}) is dict"] * (path != "kwargs")
        same_keys = f"kwargs.keys() == {{{keys[1:-1]}}}" if path == "kwargs" else f"list({path}) == {keys}"
        facts.append(same_keys if value else f"not {path}")
        return {key: inner(item, f"{path}[{key!r}]") for key, item in value.items()}
    if is_record(value) and not is_plain_object(value):
        facts.add_class(type(value), f"type({path})")
        names = [each.name for each in dataclasses.fields(value) if each.init]
        return type(value)(**{name: inner(getattr(value, name), f"{path}.{name}") for name in names})
    if is_plain_object(value) and not isinstance(value, Leaf) and depth < MAX_DEPTH:
        facts.add_class(type(value), f"type({path})")
        facts.append(f"list({path}.__dict__) == {list(vars(value))}")
        deeper = not is_record(value)
        return with_state(type(value), {k: inner(item, attribute(path, k), deeper) for k, item in vars(value).items()})
    if depth and (isinstance(value, type) or literal(value) is not None):
        facts.add_class(value, path) if isinstance(value, type) else facts.append(equals(path, value))
        return value
    return visit(value, path)


def map_arguments(arguments: Arguments, visit: Callable[[Any, str], Any], facts: Facts | None = None) -> Arguments:
    facts = Facts() if facts is None else facts
    return map_leaves(tuple(arguments[0]), "args", visit, facts), map_leaves(dict(arguments[1]), "kwargs", visit, facts)


def leaves_of(arguments: Arguments) -> tuple[dict[str, Any], Facts]:
    """By path; and the facts of their structure."""
    leaves: dict[str, Any] = {}
    facts = Facts()
    map_arguments(arguments, lambda leaf, path: leaves.setdefault(path, leaf), facts)
    return leaves, facts


def classes_of(arguments: Arguments) -> dict[str, type]:
    return {expression: kind for kind, expression in leaves_of(arguments)[1].classes.items()}


def with_repeats(arguments: Arguments) -> Arguments | None:
    """With one operand for a tensor that is given twice; None if there is no such tensor."""
    if not any(getattr(leaf, "first", "") for leaf in leaves_of(arguments)[0].values()):
        return None
    return map_arguments(arguments, lambda leaf, _: Repeat(leaf.first) if getattr(leaf, "first", "") else leaf)


def describe_arguments(
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    varying: Mapping[int, Mapping[int, str]] | None = None,
    untrained: Container[int] = (),
) -> Arguments:
    """With specs in place of tensors, so that capture holds no memory. The last two go by tensors' ids."""
    firsts: dict[int, tuple[str, torch.Tensor]] = {}

    def describe(value: Any, path: str) -> Any:
        if isinstance(value, torch.Tensor):
            first = firsts.setdefault(id(value), (path, value))[0]
            dims = (varying or {}).get(id(value))
            return Leaf(TensorSpec.of(value), dims, id(value) not in untrained, first * (first != path))
        if literal(value) is None:
            raise NotCapturable(f"{path} is a {type(value).__name__}, which is no tensor, number or container of them")
        return value

    return map_arguments((args, kwargs), describe)


def _least_sizes(arguments: Arguments) -> dict[str, int]:
    least: dict[str, int] = {}
    for leaf in leaves_of(arguments)[0].values():
        for dim, name in leaf.varying.items() if isinstance(leaf, Leaf) else ():
            least[name] = min(least.get(name, leaf.spec.shape[dim]), leaf.spec.shape[dim])
    return least


def with_size_one(arguments: Arguments, ones: Sequence[str]) -> Arguments:
    """The dynamic sizes of these names are 1, and no other is."""
    least = _least_sizes(arguments)

    def resized(leaf: Any, _: str) -> Any:
        if not isinstance(leaf, Leaf) or not leaf.varying:
            return leaf
        spec, shape = leaf.spec, list(leaf.spec.shape)
        for dim, name in leaf.varying.items():
            shape[dim] += (1 if name in ones else OTHER_HINT if least[name] < 2 else least[name]) - least[name]
        if tuple(shape) != spec.shape:
            is_turned = is_dense(spec.shape, spec.strides) and not _is_contiguous(spec)
            strides = dense_strides(shape, memory_order(spec.strides) if is_turned else None)
            spec = dataclasses.replace(spec, shape=tuple(shape), strides=strides)
        varying = {dim: name for dim, name in leaf.varying.items() if name not in ones}
        return Leaf(spec, varying, leaf.is_trained, leaf.first)

    return map_arguments(arguments, resized)


def with_ones(arguments: Arguments) -> Iterator[Arguments]:
    """Code and broadcasts treat a size of 1 apart, so each such case is a call of its own. The example's is first."""
    least = _least_sizes(arguments)
    own = tuple(name for name, size in least.items() if size == 1)
    for ones in dict.fromkeys([own, (), *((name,) for name in least), tuple(least)]):
        yield with_size_one(arguments, ones)


def _is_contiguous(spec: TensorSpec) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(spec.shape, spec.strides, dense_strides(spec.shape), strict=True))


def generalised(calls: Sequence[Arguments]) -> list[Arguments]:
    """A module's calls by their form, the commonest first. Dimensions that differ within a form vary."""
    forms: dict[str, list[tuple[Arguments, dict[str, Any]]]] = defaultdict(list)
    for call in calls:
        leaves, facts = leaves_of(call)
        forms[repr([facts, facts.classes, *map(_form, leaves.values())])].append((call, leaves))
    return [_covering(group) for group in sorted(forms.values(), key=len, reverse=True)[:MAX_FORMS]]


def _form(leaf: Any) -> Any:
    if not isinstance(leaf, Leaf):
        return type(leaf) if type(leaf) in (int, float) else leaf
    spec = leaf.spec
    order = [dim for dim in memory_order(spec.strides) if spec.shape[dim] > 1]
    return spec.dtype, spec.device, [min(size, 2) for size in spec.shape], order


def _covering(group: Sequence[tuple[Arguments, dict[str, Any]]]) -> Arguments:
    names: dict[tuple[int, ...], str] = defaultdict(map("size{}".format, itertools.count(1)).__next__)

    def widened(leaf: Any, path: str) -> Any:
        if not isinstance(leaf, Leaf):
            return leaf
        columns = zip(*(leaves[path].spec.shape for _, leaves in group), strict=True)
        moves = {dim: tuple(size - sizes[0] for size in sizes) for dim, sizes in enumerate(columns)}
        varying = {dim: names[move] for dim, move in moves.items() if any(move)}
        return Leaf(leaf.spec, varying, leaf.is_trained, leaf.first)

    return map_arguments(group[0][0], widened)


def form_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Equal for calls that differ only in sizes, strides and values. Raises NotCapturable."""
    leaves, facts = leaves_of(describe_arguments(args, kwargs))
    forms = (
        (x.spec.dtype, x.spec.device, len(x.spec.shape)) if isinstance(x, Leaf) else _form(x) for x in leaves.values()
    )
    return repr([facts, facts.classes, *forms])
