"""The `forward` that tries each of a module's regions, and else runs the original."""

from collections.abc import Mapping, Sequence
from typing import Any

from kernelwright.compiler.emit.forward import Forward
from kernelwright.compiler.emit.text import indented, table
from kernelwright.compiler.frontend.arguments import Leaf
from kernelwright.compiler.frontend.aten.checks import is_of_sizes
from kernelwright.compiler.frontend.guards import literal
from kernelwright.compiler.ir.graph import Input, Node, Reindex
from kernelwright.compiler.ir.index import dense_strides

FIX_THEIR_LAYOUT = ("linear", "embedding")
"""Ops whose result is contiguous, however their operands lie."""


def dispatch(forms: Sequence[Forward], states: Mapping[Forward, str], suffix: str) -> list[str]:
    attempts = [*(line for each in forms for line in _attempt(each)), "return _MISSED"]
    calls = dict.fromkeys(_call(each, states[each]) for each in forms)
    return [
        f"def _attempt{suffix}(model, original, args, kwargs):\n{indented(attempts)}",
        table(f"_dispatch{suffix}", "_Dispatch", [f"_attempt{suffix}", "_USAGE", *calls]),
    ]


def method(suffix: str) -> str:
    body = f"    return _dispatch{suffix}(model, super().forward, args, kwargs)"
    return indented(["_runs_kernels = True", "", "def forward(model, /, *args, **kwargs):", body])


def _call(forward: Forward, state: str) -> str:
    region, signature = forward.region, forward.region.signature
    args, kwargs = region.call
    names = [*signature.names, *(f"/args[{at}]" for at in range(len(signature.names), len(args)))]
    given = [(name, f"args[{at}]", value) for at, (name, value) in enumerate(zip(names, args, strict=False))]
    given += [(name, f"kwargs[{name!r}]", value) for name, value in kwargs.items()]
    rows = ", ".join(f"{name!r}: {_argument(forward, path, value)}" for name, path, value in given)
    defaults = ", ".join(f"{name!r}: {literal(value)}" for name, value in signature.defaults.items())
    settings = [f"{{{rows}}}", str(len(args)), str(signature.names), f"{{{defaults}}}"]
    settings += [repr(region.graph.device.type), state, *(["gradients=True"] if forward.follows_gradients else [])]
    settings += [f"implied={signature.implied}"] if signature.implied else []
    return f"_Call({', '.join([*settings, *([f'autocast={region.autocast}'] if region.autocast else [])])})"


def _argument(forward: Forward, path: str, value: Any) -> str:
    node = next((node for node, source in forward.fetched.items() if source == path), None)
    if not isinstance(value, Leaf):
        return "..." if node or isinstance(value, tuple | list) else literal(value) or "..."
    spec = value.spec
    shape = tuple(None if dim in value.varying else size for dim, size in enumerate(spec.shape))
    pairs = zip(spec.shape, spec.strides, dense_strides(spec.shape), strict=True)
    is_contiguous, gradients = all(size == 1 or a == b for size, a, b in pairs), forward.region.gradients
    more = {"contiguous": is_contiguous, "copied": node and is_contiguous and _copied(forward, node, path)}
    more["trained"] = bool(gradients and node in gradients.tracked)
    settings = "".join(f", {name}={each!r}" for name, each in more.items() if each)
    return f"_Given({shape}, {spec.dtype}, {spec.device.type!r}{settings})"


def _copied(forward: Forward, node: Input, path: str) -> str:
    """Nothing may show that the kernels read a copy: no write, no alias, and no stride of a result."""
    region, graph, guards = forward.region, forward.region.graph, forward.region.guards
    is_returned = region.gradients and any(whole is node for whole, _ in region.gradients.returned)
    escapes = is_returned or region.changes or path in region.template or guards.has_effects
    if escapes or guards.reads_strides or guards.compares_tensors or graph.updates:
        return ""
    if not region.gradients and forward.program.shares_inputs():
        return ""
    readers, waiting = forward.readers, list[Node | None](forward.readers[node])
    while waiting:
        if (reader := waiting.pop()) is not None and graph.origins.get(reader) in FIX_THEIR_LAYOUT:
            continue
        if not isinstance(reader, Reindex) or reader in graph.origins:
            return "sliced"
        waiting += readers[reader]
    return "any"


def _may_give_up(forward: Forward) -> bool:
    """Whether it checks sizes, and has changed nothing if that fails."""
    graph = forward.region.graph
    return any(map(is_of_sizes, graph.effects)) and forward.program.writes_inputs_last and not forward.is_random


def _attempt(forward: Forward) -> list[str]:
    region, suffix = forward.region, forward.suffix
    fields = [f"results[{at}]" for at in range(forward.output_count)]
    call = f"_replay{suffix}(model, operands)" if forward.replay else f"_run{suffix}(*operands)"
    if region.gradients:
        call = f"_with_gradients(_PASSES{suffix}, operands, original, model, args, kwargs)"
    elif forward.is_opaque:
        call = f"_opaque{suffix}(operands) if torch.compiler.is_compiling() else {call}"
    work = [f"results = {call}"]
    if region.autocast:
        work = [
            f'with torch.autocast("{region.graph.device.type}", enabled=False):  # the kernels cast',
            indented(work),
        ]
    program, has_effects = forward.program, region.graph.updates or region.changes or region.guards.has_effects
    if _may_give_up(forward):
        work = [
            "try:",
            indented(work),
            "except RuntimeError:  # a size from data has another value",
            "    return _MISSED",
        ]
    elif has_effects and region.graph.device.type == "cpu" and program.checking and program.writes_inputs_last:
        again = ["original(*args, **kwargs)  # which fails too, after the effects that come first", "raise"]
        work = ["try:", indented(work), "except (IndexError, RuntimeError):", indented(again)]
    work = ["*operands, state = operands"] * region.guards.keeps_objects + work
    work += [each.format(*fields) for each in (*forward.changes, f"return {region.template}")]
    lines = [f"operands = _operands{suffix}(model, args, kwargs)", "if operands is not None:", indented(work)]
    return ["with torch.no_grad():  # as in the original", indented(lines)] if region.without_gradients else lines
