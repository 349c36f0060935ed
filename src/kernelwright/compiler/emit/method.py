"""The `forward` that tries each of a module's regions, and else runs the original."""

from collections.abc import Sequence

from kernelwright.compiler.emit.forward import Forward
from kernelwright.compiler.emit.text import indented


def method(forms: Sequence[Forward]) -> str:
    body = [line for each in forms for line in _attempt(each)]
    body.append("return super().forward(*args, **kwargs)")
    return indented(["_runs_kernels = True", "", "def forward(model, *args, **kwargs):", indented(body)])


def _attempt(forward: Forward) -> list[str]:
    region, suffix = forward.region, forward.suffix
    fields = [f"results[{at}]" for at in range(forward.output_count)]
    call = f"_replay{suffix}(model, operands)" if forward.replay else f"_run{suffix}(*operands)"
    if region.gradients:
        call = f"_with_gradients(_PASSES{suffix}, operands, super().forward, model, args, kwargs)"
    elif forward.is_opaque:
        call = f"_opaque{suffix}(operands) if torch.compiler.is_compiling() else {call}"
    work = [f"results = {call}"]
    if region.autocast:
        work = [
            f'with torch.autocast("{region.graph.device.type}", enabled=False):  # the kernels cast',
            indented(work),
        ]
    work = ["*operands, state = operands"] * region.guards.keeps_objects + work
    work += [each.format(*fields) for each in (*region.changes, f"return {region.template}")]
    lines = [f"operands = _operands{suffix}(model, args, kwargs)", "if operands is not None:", indented(work)]
    return ["with torch.no_grad():  # as in the original", indented(lines)] if region.without_gradients else lines
