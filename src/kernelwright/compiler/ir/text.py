"""Each stage of the IR as text, for people."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from typing import Any

import torch

from kernelwright.compiler.ir.contractions import Read
from kernelwright.compiler.ir.dtypes import short_name
from kernelwright.compiler.ir.graph import Graph, Node, Piece
from kernelwright.compiler.ir.index import Atom, Axis, Capped, Digit, Expr, Within
from kernelwright.compiler.ir.kernel import Kernel, ScatterStore
from kernelwright.compiler.ir.names import Names
from kernelwright.compiler.ir.program import Library, Program, View
from kernelwright.compiler.ir.tiling import Tiling
from kernelwright.compiler.ir.values import Buffer, Literal, Value

Namer = Callable[[Any], str]


def _atom(atom: Atom, name: Namer) -> str:
    match atom:
        case Axis():
            return atom.name
        case Digit(inner, divisor, modulus):
            steps = [f"// {divisor}"] if divisor != 1 else []
            return f"({' '.join([f'({_text(inner, name)})', *steps, *([f'% {modulus}'] if modulus else [])])})"
        case Capped(inner, cap):
            return f"min({_text(inner, name)}, {cap})"
    return name(atom.value)


def _text(part: Any, name: Namer) -> str:
    match part:
        case Literal():
            return repr(part.number)
        case Node() | Value() | Buffer():
            return name(part)
        case Axis():
            return f"{part.name}<{part.extent}"
        case Expr():
            terms = [_atom(atom, name) if by == 1 else f"{by}*{_atom(atom, name)}" for atom, by in part.terms]
            return " + ".join([*terms, str(part.constant)] if part.constant or not terms else terms)
        case Within():
            return f"0 <= {_text(part.index, name)} < {part.size}"
        case Piece():
            return f"{name(part.node)} at {list(part.start)}"
        case Read():
            return f"{part.role}: {name(part.node)}{_text(part.index, name)}"
        case View():
            return f"{name(part.buffer)}.view({list(part.shape)}, {list(part.strides)}, {part.offset})"
        case Tiling():
            axes = (part.batch, part.rows, part.planes, part.columns, part.phases, part.k)
            return f"{part.format} {type(part.payload).__name__}{_text([x for x in axes if x.extent != 1], name)}"
        case tuple() | list():
            return f"[{', '.join(_text(each, name) for each in part)}]"
        case dict():
            return f"{{{', '.join(f'{_text(key, name)}: {_text(each, name)}' for key, each in part.items())}}}"
    return short_name(part) if isinstance(part, torch.dtype) else str(part)


def _definition(thing: Node | Value, name: Namer) -> str:
    """Its fields, but for those that are empty or have their defaults."""
    own = ((x, getattr(thing, x.name)) for x in fields(thing) if x.name not in ("shape", "dtype", "serial"))
    shown = (f"{x.name}={_text(value, name)}" for x, value in own if value not in (x.default, (), {}, None))
    shape = list(thing.shape) if isinstance(thing, Node) else ""
    return f"{name(thing)}: {short_name(thing.dtype)}{shape} = {type(thing).__name__}({', '.join(shown)})"


def _numbered(things: Iterable[Any]) -> dict[Any, str]:
    return {each: f"%{at}" for at, each in enumerate(things)}


def graph_text(graph: Graph) -> str:
    names = _numbered(dict.fromkeys([*graph.inputs, *graph.nodes()]))
    lines = []
    for node in names:
        remark = ", ".join(map(str, filter(None, [graph.origins.get(node), graph.sources.get(node)])))
        lines.append(_definition(node, names.__getitem__) + (f"  # {remark}" if remark else ""))
    ends = {"update": graph.updates, "check": graph.effects, "return": graph.outputs}
    return "\n".join([*lines, *(f"{word} {_text(x, names.__getitem__)}" for word, x in ends.items() if x)])


def kernel_lines(kernel: Kernel, buffer_name: Namer) -> Iterator[str]:
    names = _numbered(each for each in kernel.values if not isinstance(each, Literal))

    def name(thing: Any) -> str:
        return buffer_name(thing) if isinstance(thing, Buffer) else names[thing]

    sweep = f" sweep {_text(kernel.inner, name)}" if kernel.inner else ""
    yield f"for {_text(kernel.outer, name)}{sweep}:  # {', '.join([*kernel.ops, *map(str, kernel.sources)])}"
    yield from (f"    {_definition(each, name)}" for each in names)
    for store in kernel.stores:
        condition = f" if {_text(store.conditions, name)}" if store.conditions else ""
        sign = "="
        if isinstance(store, ScatterStore):
            sign, condition = f"{store.combine}=", f" if {_text(store.when, name)}"
        yield f"    {name(store.buffer)}[{_text(store.offset, name)}] {sign} {_text(store.value, name)}{condition}"


def buffer_namer() -> Namer:
    names, known = Names(), dict[Buffer, str]()
    return lambda buffer: known.get(buffer) or known.setdefault(buffer, names.fresh(buffer.name))


def program_text(program: Program, name: Namer) -> str:
    def declared(buffer: Buffer) -> str:
        home = f", over {name(program.homes[buffer])}" if buffer in program.homes else ""
        return f"{name(buffer)}: {short_name(buffer.dtype)}{list(buffer.shape)}, strides {buffer.strides}{home}"

    lines = [f"input {declared(each)}" for each in program.inputs.values()]
    for step in program.steps:
        lines += ["", *map(declared, step.writes)]
        if isinstance(step, Library):
            call = f"{step.call.function}{_text([*step.args, *([step.kwargs] if step.kwargs else [])], name)}"
            lines.append(f"{name(step.result)} = {call}" + (f"  # {step.source}" if step.source else ""))
        else:
            lines += (line for each in step.members for line in kernel_lines(each, name))
    lines += ["", *([f"update {_text(program.updates, name)}"] if program.updates else [])]
    return "\n".join([*lines, f"return {_text(program.outputs, name)}"])
