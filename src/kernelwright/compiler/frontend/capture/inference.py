"""A call that needs no gradients, as a region."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental import _config as size_settings

from kernelwright.compiler.frontend.arguments import Arguments, Leaf, leaves_of, with_size_one
from kernelwright.compiler.frontend.capture.aliasing import in_sizes
from kernelwright.compiler.frontend.capture.export import Memory, export
from kernelwright.compiler.frontend.capture.flat import FlatCall
from kernelwright.compiler.frontend.capture.literals import tensors_of
from kernelwright.compiler.frontend.capture.operands import Operands, has_sizes_from_data
from kernelwright.compiler.frontend.capture.ragged.tracing import following_data
from kernelwright.compiler.frontend.capture.regions import Region
from kernelwright.compiler.frontend.capture.watch import Trace
from kernelwright.compiler.frontend.guards import NotCapturable
from kernelwright.compiler.frontend.sources import raised_at
from kernelwright.compiler.ir.graph import Graph, Input, Node, Source

MAX_SCALAR_RETRIES = 8


def capture(model: nn.Module, arguments: Arguments, device: torch.device, path: str = "") -> Region:
    """`arguments` come from `describe_arguments`. Raises NotCapturable."""
    return following_data(lambda *call: _traced(*call)(""), model, arguments, device, path, rolls=True)


def capture_with_one(model: nn.Module, arguments: Arguments, device: torch.device, name: str) -> list[Region]:
    """A region in which the dynamic size `name` is 1, and one for its other values. One trace nearly always does."""
    with size_settings.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        region_of = _traced(model, arguments, device, "")
    try:
        return [region_of(name), region_of("")]
    except NotCapturable:
        return [capture(model, with_size_one(arguments, [name]), device), region_of("")]


def _traced(model: nn.Module, arguments: Arguments, device: torch.device, path: str) -> Callable[[str], Region]:
    leaves = leaves_of(arguments)[0]

    @functools.cache
    def attempt(free: tuple[str, ...]) -> tuple[torch.export.ExportedProgram, Trace, Memory, FlatCall]:
        given = {at: leaf for at, leaf in leaves.items() if isinstance(leaf, Leaf) or at in free}
        program, trace, memory = export(call := FlatCall(model, arguments, given))
        if free and has_sizes_from_data(program.graph) and not has_sizes_from_data(attempt(())[0].graph):
            raise NotCapturable("a number sets a size")
        if _fixed_numbers(program) and free and _fixed_numbers(program) > _fixed_numbers(attempt(())[0]):
            raise NotCapturable("a number must equal a size")
        # Code that asks for the type of a traced integer may have taken another branch.
        if any(type(leaves[at]) is int for at in free) and _ranks(program) != _ranks(attempt(())[0]):
            raise NotCapturable("control flow depends on a number")
        return program, trace, memory, call

    numbers = [at for at, leaf in leaves.items() if type(leaf) in (int, float)]
    traced = _with_most_numbers_free(attempt, numbers, fixed_at := dict[str, Source | None]())
    return functools.partial(_region, traced, fixed_at, device, path)


def _region(traced: Any, fixed_at: dict[str, Source | None], device: torch.device, path: str, one: str) -> Region:
    program, trace, memory, call = traced
    signature, tensors = program.graph_signature, {**program.state_dict, **program.constants}
    nodes = list(zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True))
    tokens = [node for spec, node in nodes if spec.kind == InputKind.TOKEN]
    nodes = [(spec, node) for spec, node in nodes if node not in tokens]
    given = [node for spec, node in nodes if spec.kind == InputKind.USER_INPUT]
    stored = {node: tensors.get(spec.target) for spec, node in nodes if spec.kind != InputKind.USER_INPUT}
    if not all(isinstance(each, torch.Tensor) for each in stored.values()):
        raise NotCapturable("it uses a script object or an op with hidden effects")
    operands = Operands(call, program.graph, given, stored, device, one)  # type: ignore[arg-type]
    graph, size_facts = operands.lower()
    targets = {spec.target or spec.arg.name: operands.inputs[node] for spec, node in nodes}
    results, graph.outputs = graph.outputs, []
    for spec, result in zip(signature.output_specs, results, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            graph.outputs.append(result)
        elif spec.target in targets:
            graph.updates[targets[spec.target]] = result
        elif spec.kind != OutputKind.TOKEN:
            raise NotCapturable("it uses an op with hidden effects")
    inputs = _place_outputs(graph, memory, operands)
    region = operands.region(path, graph, size_facts, trace, fixed_at)
    region.guards.facts += memory.eager.conditions(map(region.sources.get, inputs), bool(graph.updates))
    return region


def _place_outputs(graph: Graph, memory: Memory, operands: Operands) -> list[Any]:
    """Leaves the graph with the call's own outputs. Returns the inputs whose storage offsets count."""
    targets = {value: target for target, value in graph.updates.items()}
    traced, graph.outputs = graph.outputs, graph.outputs[: memory.outputs]
    traced = [targets.get(each, each) if isinstance(each, Node) else each for each in traced]
    for at, placement in in_sizes(memory.placements, operands.sizes).items():
        if placement.order is not None or isinstance(traced[placement.owner], Input):
            graph.outputs[at], graph.placements[at] = traced[placement.owner], placement
    return traced[len(traced) - len(memory.eager.offsets) :]


def _fixed_numbers(program: torch.export.ExportedProgram) -> int:
    """Those that are read at run time, though the trace has one value for them."""
    values = (x.meta.get("val") for x in program.graph.nodes if "item" in x.name or "local_scalar" in x.name)
    return sum(type(x) is int or (isinstance(x, torch.SymInt) and x.node.expr.is_number) for x in values)


def _ranks(program: torch.export.ExportedProgram) -> list[int]:
    return [each.dim() for node in program.graph.output_node().all_input_nodes for each in tensors_of(node)]


def _with_most_numbers_free(
    attempt: Callable[[tuple[str, ...]], Any], numbers: list[str], fixed_at: dict[str, Source | None]
) -> Any:
    """`fixed_at` gets the line that needs the value of each of the others."""
    try:
        return attempt(tuple(numbers))
    except NotCapturable as reason:
        if not numbers:
            raise
        fixed_at |= {} if numbers[1:] else {numbers[0]: raised_at(reason)}
    best, free = attempt(()), list[str]()
    for number in numbers[:MAX_SCALAR_RETRIES] if len(numbers) > 1 else ():
        try:
            best = attempt((*free, number))
        except NotCapturable as reason:
            fixed_at[number] = raised_at(reason)
            continue
        free.append(number)
    return best
