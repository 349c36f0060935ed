"""A submodule's call as a task file that needs nothing but torch. Its values are drawn to resemble the real ones."""

import operator
from typing import Any

import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind, OutputKind

from kernelwright.compiler.api import (
    REDUNDANT,
    FlatCall,
    Leaf,
    Names,
    NotCapturable,
    describe_arguments,
    export,
    indented,
    leaves_of,
    literal,
    map_arguments,
)
from kernelwright.tasks.loading import Inputs
from kernelwright.tasks.pickling import parameter_names

TEMPLATE = """import torch
import torch.nn as nn

aten = torch.ops.aten


class Model(nn.Module):
    {about!r}

    def __init__(self):
        super().__init__()
{weights}

    def forward(self, {parameters}):
{body}


def get_inputs():
    return [
{inputs}
    ]
"""


def task_source(module: nn.Module, call: Inputs, about: str) -> str:
    """Raises NotCapturable."""
    arguments, real = describe_arguments(*call), dict[str, Any]()
    map_arguments(call, lambda leaf, path: real.setdefault(path, leaf))
    leaves = {path: leaf for path, leaf in leaves_of(arguments)[0].items() if isinstance(leaf, Leaf)}
    if not leaves:
        raise NotCapturable("it takes no tensor")
    program = export(FlatCall(module, arguments, leaves))[0]
    names, texts = Names(["self", "torch", "nn", "aten", "device", *dir(nn.Module)]), dict[fx.Node, str]()
    stored, paths = {**program.state_dict, **program.constants}, iter(leaves)
    hints = {f"args[{at}]": name for at, name in enumerate(parameter_names(module))}
    weights, parameters, inputs = [], [], []
    for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind == InputKind.USER_INPUT:
            texts[node] = names.fresh(hints.get(path := next(paths), path.removeprefix("kwargs")))
            parameters.append(texts[node])
            inputs.append(f"{_drawn(real[path])},")
        elif node.users:
            name, drawn = names.fresh(str(spec.target).removeprefix("model.")), _drawn(stored[spec.target])
            is_trained = spec.kind == InputKind.PARAMETER and stored[spec.target].is_floating_point()
            weights.append(
                f"self.{name} = nn.Parameter({drawn})" if is_trained else f"self.register_buffer({name!r}, {drawn})"
            )
            texts[node] = f"self.{name}"
    body = _statements(program, texts, names, f"{parameters[0]}.device")
    parts = {"weights": indented(weights, 2), "body": indented(body, 2), "inputs": indented(inputs, 2)}
    return TEMPLATE.format(about=about, parameters=", ".join(parameters), **parts)


def _statements(
    program: torch.export.ExportedProgram, texts: dict[fx.Node, str], names: Names, device: str
) -> list[str]:
    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        found = (
            texts.get(value)
            if isinstance(value, fx.Node)
            else device
            if isinstance(value, torch.device)
            else literal(value)
        )
        if found is None:
            raise NotCapturable(f"an op takes a {type(value).__name__}")
        return found

    lines = []
    for node in (each for each in program.graph.nodes if each.op == "call_function"):
        name = node.target.__name__
        if name.partition(".")[0] in REDUNDANT:
            continue
        if node.target is operator.getitem:
            texts[node] = f"{text(node.args[0])}[{node.args[1]}]"
            continue
        if getattr(node.target, "namespace", "") != "aten":
            raise NotCapturable(f"it calls {name}, which is not one of PyTorch's own ops")
        given = [*map(text, node.args), *(f"{key}={text(value)}" for key, value in node.kwargs.items())]
        texts[node] = names.fresh(node.name)
        lines.append(f"{texts[node]} = aten.{name.removesuffix('.default')}({', '.join(given)})")
    results = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    return [*lines, f"return {', '.join(text(each) for spec, each in results if spec.kind == OutputKind.USER_OUTPUT)}"]


def _drawn(tensor: Any) -> str:
    shape, values = tuple(tensor.shape), tensor.detach().flatten()
    if not values.numel():
        return f"torch.empty({shape}, dtype={tensor.dtype})"
    if tensor.dtype == torch.bool:
        return f"torch.rand({shape}) < {values.double().mean():.3g}"
    if not tensor.is_floating_point():
        return f"torch.randint({values.min()}, {values.max() + 1}, {shape}, dtype={tensor.dtype})"
    finite = values.double().nan_to_num(0.0, 0.0, 0.0).clamp(-1e4, 1e4)
    if (least := finite.min()) > 0:  # such as a variance, which must stay positive
        text = f"{least:.3g} + {finite.max() - least:.3g} * torch.rand({shape})"
    else:
        text = f"{finite.mean():.3g} + {finite.std(correction=0):.3g} * torch.randn({shape})"
    return text if tensor.dtype == torch.float32 else f"({text}).to({tensor.dtype})"
