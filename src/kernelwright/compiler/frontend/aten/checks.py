"""The errors that PyTorch raises for values outside an op's domain."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.folding import is_within
from kernelwright.compiler.ir.graph import (
    Assemble,
    Call,
    Constant,
    Gather,
    Graph,
    Input,
    Map,
    Node,
    Position,
    Reindex,
    Scalar,
    dim_axes,
    nodes_in,
    own_index,
)
from kernelwright.compiler.ir.ops import INDEXING
from kernelwright.compiler.ir.sizes import size_hint

OUT_OF_RANGE = "index out of range"


# For ops whose first number has a domain: a comparison of it with zero that must hold.
DOMAINS = {"celu": ("ne", "alpha cannot be 0 for CELU"), "softshrink": ("ge", "lambda must be at least 0")}
# Ops that refuse a number which their type cannot hold.
CONVERTING = """masked_fill fill full full_like new_full scalar_tensor scatter clamp clamp_min clamp_max hardtanh
threshold leaky_relu softshrink hardshrink addcmul addcdiv""".split()  # noqa: SIM905


def _host_call(function: str, *args: Any, **kwargs: Any) -> Call:
    return Call((), torch.bool, function, args, kwargs, None)


def assertion(condition: Node, message: str) -> Call:
    """On a GPU it does not wait for the result, and fails as PyTorch's own kernels do."""
    holds = build.reshape(build.reduce("min", condition, range(len(condition.shape))), ())
    return _host_call("aten._assert_async.msg", holds, message)


def is_equal(number: Node, size: int) -> Call:
    message = "a size that depends on data does not match another"
    return _host_call("aten._assert_scalar.default", _host_call("operator.eq", number, size), message)


def has_its_shape(result: Call) -> Call:
    return _host_call("aten._assert_tensor_metadata.default", result, list(result.shape))


def is_of_sizes(call: Call) -> bool:
    """It may fail where eager does not, since eager broadcasts a size of 1."""
    return call.function in ("aten._assert_scalar.default", "aten._assert_tensor_metadata.default")


def of_numbers(op: str, args: Sequence[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Iterator[Call]:
    """Checks on the host for a lowered op's Python numbers that are known only at run time."""
    converted = (args, kwargs) if op in CONVERTING else kwargs.get("alpha")
    for number in filter(_is_number, nodes_in(converted) if dtype.itemsize < 8 else ()):
        yield _host_call("aten.full.default", [2], number, dtype=dtype, device=torch.device("cpu"))
    if op in DOMAINS and args[1:] and _is_number(args[1]):
        comparison, message = DOMAINS[op]
        yield _host_call("aten._assert_scalar.default", _host_call(f"operator.{comparison}", args[1], 0), message)


def _is_number(value: Any) -> bool:
    return isinstance(value, Input | Call) and value.strides is None


def unread(graph: Graph, values: Iterable[Any]) -> list[Call]:
    """The calls that take indices, and so may raise, though nothing uses their results."""
    calls = [x for x in values if isinstance(x, Call) and not x.aliases and any(w in x.function for w in INDEXING)]
    read = set(graph.nodes() if calls else ())
    return [each for each in dict.fromkeys(calls) if each not in read]


def partly_read(graph: Graph, lookups: Sequence[Gather]) -> list[Gather]:
    """A kernel checks the positions that it looks up. These lookups have positions that no kernel may use."""
    whole = set(nodes_in([graph.outputs, graph.updates, graph.effects]))
    for node in reversed(graph.nodes() if lookups else ()):
        if node in whole:
            whole.update(_read_whole(node))

    @functools.cache
    def reads_along(node: Node, dim: int) -> bool:
        """Whether a kernel would use the position at all."""
        if node.shape[dim] == 1 or isinstance(node, Constant | Scalar):
            return False
        if isinstance(node, Input | Call):
            return bool(graph.strides(node)[dim])
        axis = dim_axes(node.shape)[dim]
        if isinstance(node, Reindex):
            return any(axis in at.axes and reads_along(node.source, inner) for inner, at in enumerate(node.index))
        if isinstance(node, Assemble):  # a view may show any one piece alone
            return all(reads_along(each, dim) for each in node.operands)
        if isinstance(node, Map):
            return any(reads_along(each, dim) for each in sorted(node.arguments, key=lambda x: isinstance(x, Map)))
        return axis in node.index.axes if isinstance(node, Position) else True

    def is_checked(lookup: Gather) -> bool:
        return all(
            (lookup in whole and reads_along(lookup.source, dim)) or is_within(at, lookup.source.shape[dim])
            for dim, at in enumerate(lookup.index)
            if isinstance(at, Node)
        )

    return [each for each in lookups if not is_checked(each)]


def _read_whole(node: Node) -> Sequence[Node]:
    if isinstance(node, Reindex):
        distinct = math.prod(axis.extent for axis in {axis for at in node.index for axis in at.axes})
        spans = zip(node.index, node.source.shape, strict=True)
        reaches_ends = all(at.low == 0 and at.high + 1 == size for at, size in spans)
        return node.operands if reaches_ends and size_hint(distinct) >= size_hint(node.source.numel) else ()
    if isinstance(node, Assemble):
        return [piece.node for piece in node.pieces]
    return node.operands[1:] if isinstance(node, Gather) else node.operands


def is_in_range(lookup: Gather) -> Node:
    """It is itself a lookup, which fails as the one that it stands for would."""
    tests = []
    for positions, size in zip(lookup.index, lookup.source.shape, strict=True):
        if isinstance(positions, Node):
            positions = _unexpanded(positions)
            inside = build.apply("and", build.apply("le", 0, positions), build.less(positions, size))
            tests.append(build.reshape(build.reduce("min", inside, range(len(inside.shape))), ()))
    holds = functools.reduce(functools.partial(build.apply, "and"), tests)
    place = build.where(holds, build.full((), 0, torch.int32), -1)
    return build.apply("eq", Gather((), torch.int32, build.position([2], own_index([2])[0]), (place,)), 0)


def _unexpanded(node: Node) -> Node:
    if isinstance(node, Reindex):
        used = {axis for at in node.index for axis in at.axes}
        return build.reindex(node.source, [x.extent if x in used else 1 for x in dim_axes(node.shape)], node.index)
    return node
