"""Where each input of a traced graph comes from, and the region that those and the graph make."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import fx, nn

from kernelwright.compiler.frontend.arguments import Leaf, Repeat, TensorSpec, leaves_of
from kernelwright.compiler.frontend.aten import lower
from kernelwright.compiler.frontend.capture.flat import FlatCall
from kernelwright.compiler.frontend.capture.literals import move_literals, tensors_of
from kernelwright.compiler.frontend.capture.regions import Region
from kernelwright.compiler.frontend.capture.watch import Trace
from kernelwright.compiler.frontend.guards import Guards, NotCapturable, equals, literal
from kernelwright.compiler.frontend.signatures import signature_of
from kernelwright.compiler.frontend.symbolic_sizes import Sizes
from kernelwright.compiler.ir.graph import Call, Graph, Input, Source
from kernelwright.tasks.pickling import parameter_names

MAX_LITERAL_ELEMENTS = 1 << 16


class Operands:
    """The Inputs of a graph, for its arguments and for the real tensors that it reads."""

    def __init__(
        self,
        call: FlatCall,
        traced: fx.Graph,
        arguments: Sequence[fx.Node],
        stored: Mapping[fx.Node, torch.Tensor],
        device: torch.device,
        one: str = "",
    ) -> None:
        self.call, self.traced, self.device = call, traced, device
        self.inputs: dict[fx.Node, Input] = {}
        self.sources: dict[Input, str | torch.Tensor] = {}
        self.specs: dict[Input, TensorSpec] = {}
        self.guards = call.observer.guards
        given = list(zip(call.leaves.items(), arguments, strict=True)) if arguments else []
        self.sizes = Sizes({path: (leaf, node.meta.get("val")) for (path, leaf), node in given}, one)
        self.add_stored(stored)
        for (path, leaf), node in given:
            name = _argument_name(call.model, path)
            if isinstance(leaf, Leaf):
                self.add(node, name, path, self.spec_of(node) if leaf.varying else leaf.spec)
            else:
                number = Input((), torch.float64 if isinstance(leaf, float) else torch.int64, name, None)
                self.inputs[node], self.sources[number] = number, path

    def spec_of(self, node: fx.Node) -> TensorSpec:
        value = node.meta["val"]
        shape, strides = self.sizes.all_of(value.shape), self.sizes.all_of(value.stride())
        if shape is None or strides is None:
            raise NotCapturable("it keeps a tensor whose size depends on data")
        return TensorSpec(shape, strides, value.dtype, value.device)

    def add(self, node: fx.Node, name: str, source: str | torch.Tensor, spec: TensorSpec) -> None:
        self.inputs[node] = made = Input(spec.shape, spec.dtype, name, spec.strides)
        self.sources[made], self.specs[made] = source, spec

    def add_stored(self, stored: Mapping[fx.Node, torch.Tensor]) -> None:
        origins = {node: _origin(tensor, self.guards) for node, tensor in stored.items()}
        paths = {place: path for place, path, _ in self.guards.tensors.values()}
        literals = {node for node, at in origins.items() if not isinstance(at, str)}
        moved = move_literals(self.traced, literals, self.device)
        for node, source in origins.items():
            spec = TensorSpec.of(stored[node])
            name = _words(paths[source]) if isinstance(source, str) else "literal"
            self.add(node, name, source, replace(spec, device=self.device) if node in moved else spec)

    def lower(self) -> tuple[Graph, list[str]]:
        """The graph, with all that the traced one returns as its outputs; and the facts of its sizes."""
        graph, asserted = lower(self.traced, self.inputs, self.sizes, self.device)
        return graph, self.sizes.facts(asserted)

    def tensor_facts(self) -> Iterator[str]:
        """For tensors that are no operands, and for what the code asked that a spec does not hold."""
        asked, stored = self.guards.asked, {place: tensor for place, _, tensor in self.guards.tensors.values()}
        operands = {each for each in self.sources.values() if isinstance(each, str)}
        for place, tensor in ((place, tensor) for place, tensor in stored.items() if place not in operands):
            yield f"({place}.shape, {place}.dtype) == ({literal(tensor.shape)}, {tensor.dtype})"
            yield f"{place}.device.type == {tensor.device.type!r}"
        is_trained = self.call.observer.grad
        given = {
            at: (is_trained and leaf.is_trained, 0) for at, leaf in self.call.leaves.items() if isinstance(leaf, Leaf)
        }
        held = {at: (each.requires_grad, each.storage_offset()) for at, each in stored.items() if asked}
        for at, (requires_grad, offset) in (given | held).items():
            yield from [equals(f"{at}.requires_grad", requires_grad)] * ("requires_grad" in asked)
            yield from [f"{at}.storage_offset() == {offset}"] * ("storage_offset" in asked)
        for at, each in stored.items() if "Parameter" in asked else ():
            yield f"isinstance({at}, torch.nn.Parameter) is {isinstance(each, nn.Parameter)}"
        everything = ", ".join([*given, f"*state[{len(self.call.observer.kept)}:]"])
        for name in sorted(asked - {"requires_grad", "storage_offset", "Parameter"}):
            yield f"not any([hasattr(each, {name!r}) for each in [{everything}]])"
        if self.guards.compares_tensors:
            yield f"_distinct([{', '.join(given)}], state, {len(stored) + len(self.call.observer.kept)})"

    def region(
        self, path: str, graph: Graph, size_facts: list[str], trace: Trace, fixed_at: Mapping[str, Source | None]
    ) -> Region:
        call, kind = self.call, self.device.type
        leaves, facts = leaves_of(call.arguments)
        numbers = [at for at, leaf in leaves.items() if type(leaf) in (int, float)]
        for at, leaf in leaves.items():
            if isinstance(leaf, Repeat):
                facts.append(f"{at} is {leaf.path}")
            elif at not in call.leaves:
                facts.append(equals(at, leaf))
            elif at in numbers:
                facts.append(f"type({at}) is {type(leaf).__name__}")
        signature = signature_of(call.model)
        if len(rest := [name for name in call.arguments[1] if name not in signature.keywords]) > 1:
            facts.append(f"[name for name in kwargs if name in {tuple(rest)}] == {rest}")
        grad_mode = self.guards.grad_mode if trace.grad_mode is None else trace.grad_mode
        facts += [f"{'not ' * (not grad_mode)}torch.is_grad_enabled()"] * (grad_mode is not None)
        on_host = any(value.device.type == "cpu" for node in self.traced.nodes for value in tensors_of(node))
        return Region(
            path,
            graph,
            self.sources,
            self.specs,
            facts,
            replace(self.guards, tensors={}, facts=list(self.tensor_facts())),  # a region holds no weights
            trace.template,
            {_argument_name(call.model, at): fixed_at.get(at) for at in numbers if at not in call.leaves},
            uses_host=on_host or any(map(_needs_host, graph.bodies)) or has_sizes_from_data(self.traced),
            without_gradients=not trace.follows_grad_mode,
            changes=trace.changes,
            sizes=self.sizes.sources,
            size_facts=size_facts,
            traced=self.traced,
            call=call.arguments,
            signature=signature,
            autocast=torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
        )


def _needs_host(body: Graph) -> bool:
    return not body.count or any(isinstance(node, Call) for node in body.nodes())


def has_sizes_from_data(graph: fx.Graph) -> bool:
    counts = (value.numel() for node in graph.nodes for value in tensors_of(node))
    return any(isinstance(count, torch.SymInt) and not count.node.has_hint() for count in counts)


def _argument_name(model: nn.Module, path: str) -> str:
    names = parameter_names(model)

    def named(match: re.Match[str]) -> str:
        return names[int(match[1])] if int(match[1]) < len(names) else f"x{match[1]}"

    return _words(re.sub(r"^args\[(\d+)\]", named, path).removeprefix("kwargs"))


def _words(path: str) -> str:
    noise = ("model", "getattr", "_modules", "_parameters", "_buffers", "__self__", "function")
    return "_".join(word for word in re.findall(r"\w+", path) if word not in noise) or "weight"


def _origin(tensor: torch.Tensor, found: Guards) -> str | torch.Tensor:
    if id(tensor) in found.tensors:
        return found.tensors[id(tensor)][0]
    for place, _, candidate in found.tensors.values():
        if candidate.layout == torch.strided and candidate.device == tensor.device and candidate.is_set_to(tensor):
            return place
    if tensor.numel() > MAX_LITERAL_ELEMENTS:
        raise NotCapturable("it reads a large tensor that is neither an argument nor reachable from the module")
    return tensor
