"""Decomposes a block that repeats only once.

The Python of every call has been traced and observed by then. Blocks are compared as graphs, op by op, so nothing is
assumed of their modules. Each repeat is folded into one opaque op, and gets a copy of the first one's decomposition.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from kernelwright.compiler.frontend.capture.lookups import KEEP
from kernelwright.compiler.frontend.sources import source_of

LEAST_NODES, LEAST_SAVED_NODES = 8, 32
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_results: dict[int, list[Tensor]] = {}
"""What each opaque op gives, by its number."""
_numbers = itertools.count()
_library = torch.library.Library("kernelwright_blocks", "DEF")
_library.define("opaque(Tensor[] operands, int number) -> Tensor[]")
torch.library.register_fake(
    f"{_library.ns}::opaque", lambda _, number: [each.detach() for each in _results[number]], lib=_library
)
OPAQUE = fx.node.has_side_effect(torch.ops.kernelwright_blocks.opaque.default)


class NotAlike(Exception):
    """Decomposition has shown something that the first trace did not, such as another layout."""


def _described(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        sizes = (value.shape, value.stride(), value.storage_offset()) if value.layout == torch.strided else id(value)
        flags = value.requires_grad, value.is_conj(), value.is_neg()
        return type(value), value.dtype, value.device, flags, _described(sizes)
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return value.node.expr if isinstance(value, SYMBOLIC) else repr(value)


def _value(node: fx.Node) -> Any:
    return node.meta.get("val")


def _storages(*nodes: fx.Node) -> list[StorageWeakRef]:
    tensors = (each for node in nodes for each in tree_leaves(_value(node)) if isinstance(each, Tensor))
    return [StorageWeakRef(each.untyped_storage()) for each in tensors if each.layout == torch.strided]


def _written(node: fx.Node) -> list[fx.Node]:
    """The operands that it changes. A higher-order op may change any."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        bodies = [getattr(node.graph.owning_module, x.target) for x in node.all_input_nodes if x.op == "get_attr"]  # type: ignore[arg-type]
        only_reads = bodies and all(
            isinstance(x, fx.GraphModule) and not any(map(_written, x.graph.nodes)) for x in bodies
        )
        return [] if only_reads else node.all_input_nodes
    if not isinstance(node.target, torch._ops.OpOverload) or node.target is torch.ops.aten.detach_.default:
        return []
    arguments = node.target._schema.arguments
    given = dict(zip((each.name for each in arguments), node.args, strict=False)) | node.kwargs
    names = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    if given.get("training", given.get("use_input_stats")):  # a norm's schema does not say so
        names += ["running_mean", "running_var"]
    return [each for each in tree_leaves([given.get(name) for name in names]) if isinstance(each, fx.Node)]


def _is_plain(node: fx.Node) -> bool:
    """An op of ATen's or on sizes, whose results' forms do not depend on data."""
    target, value = node.target, _value(node)
    is_known = getattr(target, "namespace", "") == "aten" or target is operator.getitem or isinstance(value, SYMBOLIC)
    return node.op == "call_function" and is_known and not _depends_on_data(value)


def _depends_on_data(value: Any) -> bool:
    leaves = [each for each in tree_leaves(value) if isinstance(each, (Tensor, *SYMBOLIC))]
    is_dense = all(each.layout == torch.strided and not each.is_nested for each in leaves if isinstance(each, Tensor))
    return not is_dense or any(map(free_unbacked_symbols, leaves))


@dataclass
class _Block:
    """The nodes of one call of a submodule."""

    nodes: list[fx.Node]
    inputs: list[fx.Node] = field(default_factory=list)
    outputs: list[fx.Node] = field(default_factory=list)
    updated: list[fx.Node] = field(default_factory=list)
    """Inputs of the graph that it changes in place."""
    same_as: dict[fx.Node, fx.Node] = field(default_factory=dict)
    """For each of those changes, the input."""
    start: int = -1
    end: int = -1
    """The numbers of its opaque ops."""

    def signature(self, writers: Mapping[StorageWeakRef, list[fx.Node]]) -> Hashable | None:
        """Equal for blocks that decompose alike. None if an opaque op could not stand for it."""
        own = {node: at for at, node in enumerate(self.nodes)}
        outside = list(dict.fromkeys(x for node in self.nodes for x in node.all_input_nodes if x not in own))
        self.inputs = [each for each in outside if isinstance(_value(each), Tensor)]
        if not all(map(_is_plain, self.nodes)) or any(_depends_on_data(_value(each)) for each in self.inputs):
            return None
        if not all(isinstance(_value(each), (Tensor, *SYMBOLIC)) for each in outside) or not self._finds_updates():
            return None
        self.outputs = [x for x in self.nodes if x not in self.same_as and not own.keys() >= x.users.keys()]
        if not self.inputs or not self.outputs or not all(isinstance(_value(x), Tensor) for x in self.outputs):
            return None
        # An opaque op's results are new tensors, so none may be written through another name.
        given, made = _storages(*self.inputs), _storages(*self.outputs)
        if any(each in given or node not in own for each in made for node in writers.get(each, ())):
            return None
        places = {node: ("input", at) for at, node in enumerate(self.inputs)} | own

        def argument(value: Any) -> Hashable:
            if isinstance(value, fx.Node):
                return places.get(value, value)
            if isinstance(value, dict):
                return tuple((key, argument(each)) for key, each in value.items())
            return ("list", *map(argument, value)) if isinstance(value, list | tuple) else repr(value)

        def labels(node: fx.Node) -> Hashable:
            """An assertion has its operand's, and makes no kernel."""
            return None if node.target is KEEP else (source_of(node), node.meta.get("torch_fn", ("", ""))[1])

        ops = tuple((x.target, argument(x.args), argument(x.kwargs), labels(x)) for x in self.nodes)
        forms = _described([_value(each) for each in (*self.inputs, *self.nodes)])
        return ops, forms, argument(self.outputs), argument(self.updated)

    def _finds_updates(self) -> bool:
        """Whether all that it changes outside itself is inputs of the graph, which it knows by one name each."""
        given, self.updated, self.same_as = _storages(*self.inputs), [], {}
        for node in self.nodes:
            for storage in set(_storages(*_written(node))).intersection(given):
                target = self.inputs[given.index(storage)]
                is_restrided = torch.Tag.inplace_view in node.target.tags  # type: ignore[union-attr]
                if target.op != "placeholder" or given.count(storage) > 1 or is_restrided:
                    return False
                self.updated += [target] * (target not in self.updated)
                is_whole = self.same_as.get(node.args[0], node.args[0]) is target  # type: ignore[arg-type]
                if is_whole and _storages(node) == [storage] and _described(_value(node)) == _described(_value(target)):
                    self.same_as[node] = target
        return True


def _calls(nodes: Sequence[fx.Node], depth: int) -> Iterator[list[fx.Node]]:
    """The runs of nodes that lie in one submodule, that far down."""

    def submodule(node: fx.Node) -> str | None:
        return next(itertools.islice(node.meta.get("nn_module_stack", ()), depth, None), None)

    return (list(run) for name, run in itertools.groupby(nodes, submodule) if name is not None)


def _repeats(graph: fx.Graph) -> list[list[_Block]]:
    """Groups of equal blocks, the outermost that there are."""
    writers = defaultdict(list)
    for node in graph.nodes:
        for storage in _storages(*_written(node)):
            writers[storage].append(node)
    runs, found = [[node for node in graph.nodes if node.op not in ("placeholder", "output")]], []
    for depth in itertools.count():
        groups: dict[Hashable, list[_Block]] = defaultdict(list)
        blocks = [_Block(each) for run in runs for each in _calls(run, depth) if len(each) >= LEAST_NODES]
        lengths = [len(each.nodes) for each in blocks]
        for block in blocks:
            signature = block.signature(writers) if lengths.count(len(block.nodes)) > 1 else None
            groups[signature or id(block)].append(block)
        found += [each for each in groups.values() if len(each) > 1]
        if not (runs := [each[0].nodes for each in groups.values() if len(each) == 1]):
            break
    return found if sum(len(block.nodes) for group in found for block in group[1:]) >= LEAST_SAVED_NODES else []


def _share_sizes(graph: fx.Graph) -> None:
    """Leaves one node for each size, so that later blocks need not work it out again."""
    first: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        is_size = isinstance(value := _value(node), torch.SymInt) and _is_plain(node)
        if is_size and (earlier := first.setdefault(_described(value), node)) is not node:
            node.replace_all_uses_with(earlier, lambda user: user.op != "output")
            if not node.users:
                graph.erase_node(node)


class Folding:
    """Changes a graph in place. Call `unfold` on what decomposition makes of it."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self.groups: list[list[_Block]] = []
        self.is_whole = False
        """It has been seen to have nothing to fold."""
        self._numbers: list[int] = []

    def __enter__(self) -> "Folding":
        return self

    def __exit__(self, *_: object) -> None:
        for number in self._numbers:
            del _results[number]

    def fold(self) -> None:
        _share_sizes(self._graph)
        self.groups, renamed = _repeats(self._graph), dict[fx.Node, fx.Node]()
        self.is_whole = not self.groups
        order = {node: at for at, node in enumerate(self._graph.nodes)}
        blocks = [(block, block is group[0]) for group in self.groups for block in group]
        for block, is_first in sorted(blocks, key=lambda pair: order[pair[0].nodes[0]]):
            self._fold(block, renamed, is_first)

    def _fold(self, block: _Block, renamed: dict[fx.Node, fx.Node], is_first: bool) -> None:
        """The first block stays, between two opaque ops. The second of them is also given its inputs."""
        graph, own, meta, end = self._graph, set(block.nodes), block.nodes[-1].meta, block.nodes[-1].next
        operands = inputs = [renamed.get(each, each) for each in block.inputs]
        if is_first:
            with graph.inserting_before(block.nodes[0]):
                block.start, parts = self._opaque(inputs, inputs, meta)
            entered = dict(zip(block.inputs, parts, strict=True))
            for old, new in zip(inputs, parts, strict=True):
                old.replace_all_uses_with(new, own.__contains__)
            others = (each for each in block.inputs if each not in block.updated)
            operands = [*block.outputs, *map(entered.__getitem__, (*block.updated, *others))]
        with graph.inserting_before(end):
            block.end, made = self._opaque(operands, [*block.outputs, *block.updated], meta)
            for target, values in zip(block.updated, made[len(block.outputs) :], strict=True):
                graph.call_function(torch.ops.aten.copy_.default, (target, values)).meta = _meta(meta, _value(target))
        own.update(made[0].all_input_nodes)
        for old, new in [*zip(block.outputs, made, strict=False), *block.same_as.items()]:
            old.replace_all_uses_with(new, lambda user: user not in own)
            renamed[old] = new
        for node in () if is_first else reversed(block.nodes):
            graph.erase_node(node)

    def _opaque(self, operands: list[fx.Node], like: list[fx.Node], meta: dict[str, Any]) -> tuple[int, list[fx.Node]]:
        self._numbers.append(number := next(_numbers))
        _results[number] = values = list(map(_value, like))
        (call := self._graph.call_function(OPAQUE, (operands, number))).meta = _meta(meta, values)
        parts = [self._graph.call_function(operator.getitem, (call, at)) for at in range(len(values))]
        for part, value in zip(parts, values, strict=True):
            part.meta = _meta(meta, value)
        return number, parts

    def unfold(self, graph: fx.Graph) -> None:
        """Raises NotAlike."""
        calls: dict[Any, Any] = {node.args[1]: node for node in graph.find_nodes(op="call_function", target=OPAQUE)}
        for first, *others in self.groups:
            start, end = calls[first.start], calls[first.end]
            if not start.users.keys() >= set(end.args[0][len(first.outputs) + len(first.updated) :]):
                raise NotAlike  # an op has changed an input, and its schema does not say so
            body = [each for each in _between(start, end) if each not in start.users]
            for call in (calls[each.end] for each in others):
                _replace(call, _copied(body, start, end, call), len(first.outputs))
            _replace(end, end.args[0], len(first.outputs))
            _replace(start, start.args[0], len(first.inputs))
        if self.groups:
            graph.eliminate_dead_code(lambda node: node.is_impure() or bool(node.meta.get("has_effect")))


def _copied(body: list[fx.Node], start: Any, end: Any, call: Any) -> list[fx.Node]:
    """The results of a copy of `body` that takes the operands of `call`."""
    copies = {part: call.args[0][part.args[1]] for part in start.users}
    for part, given in copies.items():
        _require_alike(part, given)
    with call.graph.inserting_before(call):
        for node in body:
            copies[node] = call.graph.node_copy(node, lambda each: copies.get(each, each))
    return [copies.get(each, each) for each in end.args[0]]


def _meta(of_block: dict[str, Any], value: Any) -> dict[str, Any]:
    return {"nn_module_stack": of_block["nn_module_stack"], "val": value}


def _between(node: fx.Node, end: fx.Node) -> Iterator[fx.Node]:
    while (node := node.next) is not end:
        yield node


def _require_alike(ours: fx.Node, theirs: fx.Node) -> None:
    """But for gradients, which are off."""

    def form(node: fx.Node) -> Hashable:
        value = _value(node)
        return value.dtype, value.device, _described((value.shape, value.stride(), value.storage_offset()))

    if form(ours) != form(theirs):
        raise NotAlike


def _replace(call: fx.Node, results: Sequence[fx.Node], first_update: int) -> None:
    """An opaque op by `results`. From `first_update` on they were copied into inputs, whose new values they now are."""
    for part in list(call.users):
        at: Any = part.args[1]
        _require_alike(part, results[at])
        for user in list(part.users) if at >= first_update else ():
            if user.target is torch.ops.aten.copy.default and user.args[1] is part:
                user.replace_all_uses_with(results[at])
                call.graph.erase_node(user)
        part.replace_all_uses_with(results[at])
        call.graph.erase_node(part)
    call.graph.erase_node(call)
