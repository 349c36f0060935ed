"""For one region: the function that checks a call, and fetches its operands."""

import sys

from kernelwright.compiler.codegen.layout import wrapped
from kernelwright.compiler.emit.forward import Forward
from kernelwright.compiler.emit.loops import repeats
from kernelwright.compiler.emit.text import indented, table, tuple_of
from kernelwright.compiler.frontend.guards import Guards
from kernelwright.compiler.ir.graph import Input
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.program import Program
from kernelwright.compiler.ir.sizes import LIMIT, Undecided, at_most, size_hint, varies

# Their `fp32_precision` follows `allow_tf32` too, whereas reading that raises once the two have been mixed.
PRECISIONS = {"cudnn": "torch.backends.cudnn.conv", "matmul": "torch.backends.cuda.matmul"}


def guard(forward: Forward, state: str, ready_check: str) -> str:
    """`state` names the region's `_State`."""
    region, suffix, tensors = forward.region, forward.suffix, forward.tensors
    unchanged = f"(state := {state}.read({', '.join(['model', *region.guards.classes])})) is not None"
    autocast = f", {region.autocast}" * bool(region.autocast)
    mode = f'_plain_call("{region.graph.device.type}"{autocast})'
    facts = [mode if forward.is_opaque else f"{mode} and not torch.compiler.is_compiling()", *region.argument_facts]
    facts += [f"({symbol.name} := {source})" for symbol, source in region.sizes.items()]
    facts += [
        *region.size_facts,
        *(_limits(*forward.programs) if region.sizes else ()),
        unchanged,
        *region.guards.facts,
    ]
    facts += [f'{PRECISIONS[flag]}.fp32_precision == "tf32"' for flag in sorted(forward.precision_flags)]
    kernels = (x for each in forward.programs for kernel in each.all_kernels for x in kernel.members)
    if any(kernel.scatter and kernel.scatter.is_racy for kernel in kernels):
        facts.append("not torch.are_deterministic_algorithms_enabled()")
    fixed = [node for node in tensors if not varies(*node.shape, *(node.strides or ()))]
    checks = [f"_SPECS{suffix}.fit(tensors{f'[:{len(fixed)}]' * (fixed != tensors)})"] * bool(fixed)
    if fixed != tensors:  # with one fixed tensor, which shows that all are on the same device
        first = max(len(fixed) - 1, 0)
        checks.append(f"_fit(tensors[{first}:], {tuple_of([_row(forward, node) for node in tensors[first:]])})")
    if changed := [f"tensors[{at}]" for at, node in enumerate(tensors) if node in region.graph.updates]:
        checks.append(f"_apart({tuple_of(changed)}, tensors)")
    numbers = [*(forward.fetched[node] for node in forward.operands[len(tensors) :]), *forward.sizes]
    numbers += ["state"] * region.guards.keeps_objects
    specs = table(f"_SPECS{suffix}", "_Specs", _repeated([_row(forward, node) for node in fixed])) + "\n\n\n"
    places = [forward.fetched[node] for node in tensors]
    return f'''{specs * bool(fixed)}def _operands{suffix}(model, args, kwargs):
    """What the kernels read, if they were made for this very call; else None."""
    try:
        if not (
{indented([facts[0], *(f"and {fact}" for fact in facts[1:])], 3)}
        ):
            return None
        tensors = {tuple_of(places)}
        if {" and ".join(filter(None, [*checks, ready_check])) or True}:
            return {f"(*tensors, {', '.join(numbers)})" if numbers else "tensors"}
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        pass
    return None'''


def _repeated(rows: list[str]) -> list[str]:
    for start, period, count in reversed(repeats(rows)):
        once = indented(f"{row}," for row in rows[start : start + period])
        rows[start : start + period * count] = [f"*{count} * [\n{once}\n]"]
    return rows


def _row(forward: Forward, node: Input) -> str:
    spec, gradients = forward.region.specs[node], forward.region.gradients
    is_trained = bool(gradients and node in gradients.tracked)
    return f"({spec.shape}, {spec.strides}, {spec.dtype}, {spec.device.type != 'cpu'}, {is_trained})"


def _limits(*programs: Program) -> list[str]:
    """Facts that keep every index within 32 bits."""
    steps = [step for program in programs for step in program.steps if isinstance(step, Kernel) and step.symbols]
    buffers = {buffer for step in steps for buffer in (*step.reads, *step.writes) if buffer.strides is not None}
    spans = [
        1 + sum((n - 1) * step for n, step in zip(each.shape, each.strides or (), strict=True)) for each in buffers
    ]
    counts = {each for each in (*spans, *(n for step in steps for n in (step.rows, step.row_length))) if varies(each)}
    largest: list[int] = []
    for count in sorted(counts, key=lambda each: (-size_hint(each), str(each))):
        if size_hint(count) >= LIMIT:
            raise Undecided(f"a tensor with a dynamic size has over {LIMIT:,} elements")
        largest += [count] * (not any(at_most(count, each) for each in largest))
    return [f"{each} < {LIMIT}" for each in largest]


def state_definition(guards: Guards) -> str:
    """What follows the name of a `_State`."""
    rows = [f"{name!r}: {row!r}," for name, row in guards.rows.items()]
    table_text = f"{{\n{indented(rows)}\n}}, {guards.roots}, {sys.version_info[:2]}"
    settings = [f"lambda: {' and '.join(guards.settings)},"] * bool(guards.settings)
    return wrapped(f" = _State(\n{indented([f'_Table({table_text}),', *settings])}\n)")
