"""A region is one module's `forward` as a graph, with the conditions under which that graph is the truth."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.export.graph_signature import InputKind

from kernelwright.compiler.capture.export import Leaf, TensorSpec, describe_arguments, export
from kernelwright.compiler.capture.literals import move_literals, tensors_of
from kernelwright.compiler.capture.survey import NotCapturable, Survey, equals, map_leaves, survey
from kernelwright.compiler.capture.watch import Trace
from kernelwright.compiler.graph import Graph, Input
from kernelwright.compiler.lowering import lower
from kernelwright.core.report import LeftOp

MAX_LITERAL_ELEMENTS = 1 << 16
MAX_SCALAR_RETRIES = 8


@dataclass
class Region:
    path: str
    """Of the module within the model; empty for the model itself."""
    graph: Graph
    sources: dict[Input, str | torch.Tensor]
    """Where each input comes from: an expression, or a tensor that was written out in `forward`."""
    specs: dict[Input, TensorSpec]
    argument_facts: list[str]
    survey: Survey
    template: str
    fixed_numbers: list[str]
    """Arguments whose value steers the computation, so that other values run the original."""
    uses_host: bool = False
    """Whether it has work for the CPU, beside launches on a GPU."""
    without_gradients: bool = False
    """All of it is under `no_grad`, whatever the caller's mode."""

    @property
    def arguments(self) -> list[Input]:
        """The inputs that come with the call. The others are weights and literals."""
        fetched = ((node, source) for node, source in self.sources.items() if isinstance(source, str))
        return [node for node, source in fetched if source.startswith(("args", "kwargs"))]

    @property
    def weights(self) -> set[Input]:
        """The tensors that are fetched from the model."""
        return {node for node in self.specs if isinstance(self.sources[node], str)}.difference(self.arguments)


def capture(model: nn.Module, arguments: tuple[Any, Any], device: torch.device, path: str = "") -> Region:
    """`arguments` come from `describe_arguments`. Raises NotCapturable."""
    leaves: dict[str, Any] = {}
    facts: list[str] = []
    for value, name in zip(arguments, ("args", "kwargs"), strict=True):
        map_leaves(value, name, lambda leaf, at: leaves.setdefault(at, leaf), facts)
    found = survey(model)
    numbers = [at for at, leaf in leaves.items() if type(leaf) in (int, float)]

    def attempt(free: Sequence[str]) -> tuple[torch.export.ExportedProgram, Trace, dict[str, Any]]:
        given = {at: leaf for at, leaf in leaves.items() if isinstance(leaf, Leaf) or at in free}
        program, trace = export(model, arguments, given, found.classes)
        if free and _has_varying_sizes(program) and not _has_varying_sizes(attempt([])[0]):
            raise NotCapturable("a number sets a size")
        return program, trace, given

    program, trace, given = _with_most_numbers_free(attempt, numbers)
    for at, leaf in leaves.items():
        facts += [f"type({at}) is {type(leaf).__name__}"] * (at in numbers)
        facts += [equals(at, leaf)] * (at not in given)
    found.forget_unread(trace.reads)
    names = _argument_names(model, list(leaves))
    inputs, sources, specs = _bind_inputs(program, given, names, found, device)
    found.tensors.clear()  # a region holds no weights
    graph = lower(program, inputs, device)
    fixed = [names[at] for at in numbers if at not in given]
    without_gradients = not trace.follows_grad_mode
    return Region(
        path, graph, sources, specs, facts, found, trace.template, fixed, _uses_host(program), without_gradients
    )


def _with_most_numbers_free(attempt: Callable[[Sequence[str]], Any], numbers: list[str]) -> Any:
    try:
        return attempt(numbers)
    except NotCapturable:
        if not numbers:
            raise
    best, free = attempt([]), list[str]()
    for number in numbers[:MAX_SCALAR_RETRIES] if len(numbers) > 1 else ():
        try:
            best = attempt([*free, number])
        except NotCapturable:
            continue
        free.append(number)
    return best


def _has_varying_sizes(program: torch.export.ExportedProgram) -> bool:
    values = (node.meta.get("val") for node in program.graph.nodes)
    return any(isinstance(value, torch.Tensor) and isinstance(value.numel(), torch.SymInt) for value in values)


def _uses_host(program: torch.export.ExportedProgram) -> bool:
    on_host = any(value.device.type == "cpu" for node in program.graph.nodes for value in tensors_of(node))
    return on_host or _has_varying_sizes(program)


def _argument_names(model: nn.Module, paths: Sequence[str]) -> dict[str, str]:
    """Names for the leaves, taken from the signature of `forward`."""
    function = getattr(model, "function", None) if type(model).__name__ == "FunctionModule" else model.forward
    try:
        parameters = inspect.signature(function or model.forward).parameters.values()
    except (TypeError, ValueError):
        return dict.fromkeys(paths, "x")
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]

    def named(match: re.Match[str]) -> str:
        return names[int(match[1])] if int(match[1]) < len(names) else f"x{match[1]}"

    return {path: _words(re.sub(r"^args\[(\d+)\]", named, path).removeprefix("kwargs")) for path in paths}


def _words(path: str) -> str:
    noise = ("model", "original", "getattr", "_modules", "__globals__", "__closure__", "cell_contents", "function")
    return "_".join(word for word in re.findall(r"\w+", path) if word not in noise) or "weight"


def _bind_inputs(
    program: torch.export.ExportedProgram,
    given: Mapping[str, Any],
    names: Mapping[str, str],
    found: Survey,
    device: torch.device,
) -> tuple[list[Input], dict[Input, str | torch.Tensor], dict[Input, TensorSpec]]:
    """An Input for each placeholder, in order."""
    inputs, sources, specs = [], dict[Input, str | torch.Tensor](), {}
    arguments = iter(given.items())
    stored = {**program.state_dict, **program.constants}
    placeholders = list(
        zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    )
    origins = {
        node: _origin(tensor, found)
        for placeholder, node in placeholders
        if isinstance(tensor := stored.get(placeholder.target or ""), torch.Tensor)
    }
    moved = move_literals(program.graph, {node for node, at in origins.items() if not isinstance(at, str)}, device)
    for placeholder, traced in placeholders:
        source: str | torch.Tensor
        if placeholder.kind == InputKind.USER_INPUT:
            source, leaf = next(arguments)
            name, spec = names[source], leaf.spec if isinstance(leaf, Leaf) else None
        elif traced in origins:
            source, spec = origins[traced], TensorSpec.of(stored[placeholder.target or ""])
            spec = replace(spec, device=device) if traced in moved else spec
            name = _words(source) if isinstance(source, str) else "literal"
        else:
            raise NotCapturable("it uses a script object or an op with hidden effects")
        if spec is None:
            node = Input((), torch.float64 if isinstance(leaf, float) else torch.int64, name, None)
        else:
            specs[node := Input(spec.shape, spec.dtype, name, spec.strides)] = spec
        inputs.append(node)
        sources[node] = source
    return inputs, sources, specs


def _origin(tensor: torch.Tensor, found: Survey) -> str | torch.Tensor:
    if id(tensor) in found.tensors:
        return found.tensors[id(tensor)][0]
    for path, candidate in found.tensors.values():
        if candidate.layout == torch.strided and candidate.device == tensor.device and candidate.is_set_to(tensor):
            return path
    if tensor.numel() > MAX_LITERAL_ELEMENTS:
        raise NotCapturable("it reads a large tensor that is neither an argument nor reachable from the module")
    return tensor


def record_calls(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Run the model, and give the described arguments of each submodule's first call."""
    calls: dict[str, Any] = {}

    def recorder(path: str) -> Callable[..., None]:
        def record(module: nn.Module, args: Any, kwargs: Any) -> None:
            try:
                calls.setdefault(path, describe_arguments(args, kwargs))
            except NotCapturable as reason:
                calls.setdefault(path, reason)

        return record

    modules = model.named_modules()
    handles = [each.register_forward_pre_hook(recorder(path), with_kwargs=True) for path, each in modules]
    try:
        with torch.no_grad():
            model(*args, **kwargs)
    finally:
        for handle in handles:
            handle.remove()
    return calls


def capture_parts(
    model: nn.Module, calls: Mapping[str, Any], device: torch.device, path: str = ""
) -> Iterator[Region | LeftOp]:
    """The largest regions that can be captured, and why the modules above them cannot."""
    if path in calls:
        try:
            if isinstance(calls[path], NotCapturable):
                raise calls[path]
            yield capture(model, calls[path], device, path)
            return
        except NotCapturable as reason:
            yield LeftOp(op=f"{path or 'the model'} ({type(model).__name__}.forward)", reason=str(reason))
    for name, child in model.named_children():
        yield from capture_parts(child, calls, device, f"{path}.{name}".lstrip("."))
