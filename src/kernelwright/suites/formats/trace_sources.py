"""A definition with one workload becomes a task, and a solution becomes a candidate for it."""

import ast
import math
import re
from pathlib import Path

from kernelwright import tasks
from kernelwright.core.errors import TaskError, UsageError
from kernelwright.core.task import Candidate, Task
from kernelwright.suites.formats.pasting import kernel_loader, variable_names, with_helpers
from kernelwright.suites.formats.trace_schema import Definition, Input, Solution, Source, Tensor, Workload
from kernelwright.tasks.sizing import evaluate
from kernelwright.tasks.text import read_text

_DOMAINS = {
    "binary": r"(x|text|drop|aspect_ratio|attention)_mask",
    "wave": r"(rope_)?(cos|sin)(_cached)?",
    "positive": r"(.*_)?(r?std|var|variance)\d*",
    "decay": r"A|A_log|g",
    "running decay": r"A_cumsum",
    "probabilities": r"probs|(attn|attention|routing)_weights",
    "matrix": r"(.*_)?(weights?|projs?|weight_matrix)\d*",
}
"""A definition does not state what values a random input may take, so, as in SOL-ExecBench, its name and
description decide."""
LONGEST_EXPRESSION = 300
"""So that none is nested too deeply to evaluate."""


def task_for(definition: Definition, workload: Workload, name: str, folder: Path) -> Task:
    """Variable axes become module-level sizes, unless stored inputs or constraints tie them down."""
    values = _axis_values(definition, workload)
    tied = definition.constraints or any(spec.type == "safetensors" for spec in workload.inputs.values())
    free = [axis for axis, spec in definition.axes.items() if spec.type == "var" and not tied]
    variables = variable_names(free, definition.reference)
    axes = _axis_code(definition, values, variables)
    specs = {key: workload.inputs.get(key, Input()) for key in definition.inputs}
    lines = [f"{variables[axis]} = {values[axis]}" for axis in free]
    setup = ""
    if any(spec.type == "custom" for spec in specs.values()):
        if not definition.custom_inputs_entrypoint:
            raise TaskError(f"{name} has custom inputs", "Give its definition a custom_inputs_entrypoint.")
        lines.append(f"_custom_inputs = {definition.custom_inputs_entrypoint}")
        known = axes | {key: _literal(spec.value) for key, spec in specs.items() if spec.type == "scalar"}
        setup = f"    _custom = _custom_inputs({_dictionary(known)}, torch.get_default_device())\n"
    inputs = "".join(f"        {_input_code(key, definition, spec, axes, folder)},\n" for key, spec in specs.items())
    lines += [
        "\n\nclass Model(torch.nn.Module):\n    def forward(self, *inputs):",
        f"        return _in_order(run(*_dense(inputs)), {_output_types(definition)})",
        f"\n\ndef get_inputs():\n{setup}    return [\n{inputs}    ]\n",
    ]
    return tasks.task_from_source(f"{definition.reference.rstrip()}\n\n\n{with_helpers(chr(10).join(lines))}", name)


def candidate_for(solution: Solution, definition: Definition, workload: Workload, folder: Path) -> Candidate:
    spec = solution.spec
    entry, function = spec.entry_point.split("::")
    files = {source.path: _content(source, folder) for source in solution.sources}
    if entry not in files:
        raise UsageError(f"The entry point of {solution.name} is in {entry}", "List that file under `sources`.")
    binding = "python" if entry.endswith(".py") else spec.binding or ("tvm-ffi" if spec.language else "torch")
    options = spec.compile_options
    flags = (
        {"cflags": options.cflags, "cuda_cflags": options.cuda_cflags, "ldflags": options.ld_flags} if options else {}
    )
    lines = [
        kernel_loader(files, binding, entry, flags) + f"_run = getattr(_kernel, {function!r})",
        "\n\nclass ModelNew(torch.nn.Module):\n    def forward(self, *inputs):",
    ]
    if spec.destination_passing_style:
        lines += [f"        {line}" for line in _allocation(definition, workload)]
        lines.append("        _run(*_dense(inputs), *outputs)")
    else:
        lines.append("        outputs = _run(*_dense(inputs))")
    lines.append(f"        return _in_order(outputs, {_output_types(definition)})\n")
    return Candidate(name=solution.name, source=with_helpers("\n".join(lines)))


def _content(source: Source, folder: Path) -> str:
    if Path(source.path).is_absolute() or ".." in Path(source.path).parts:
        raise UsageError(f"The source path {source.path} leads out of its folder", "Use a relative path without `..`.")
    return read_text(folder / source.path, "source file", UsageError) if source.content is None else source.content


def _allocation(definition: Definition, workload: Workload) -> list[str]:
    """Statements that make empty outputs, sized from the inputs of each call."""
    seen = {
        str(axis): f"inputs[{index}].shape[{dimension}]"
        for index, tensor in enumerate(definition.inputs.values())
        for dimension, axis in enumerate(tensor.shape or ())
        if axis in workload.axes and "float4" not in tensor.dtype
    }
    axes = _axis_code(definition, _axis_values(definition, workload), seen)
    empty = [
        f"torch.empty({_shape(tensor, axes)}, dtype={tensor.torch_dtype}, device=device)"
        for tensor in definition.outputs.values()
    ]
    return [
        "device = next((value.device for value in inputs if isinstance(value, torch.Tensor)), None)",
        f"outputs = [{', '.join(empty)}]",
    ]


def _expressions(definition: Definition) -> dict[str, ast.expr]:
    derived = {axis: spec for axis, spec in definition.axes.items() if spec.type == "expr"}
    if any(len(spec.expression) > LONGEST_EXPRESSION for spec in derived.values()):
        cause = f"An axis of {definition.name} has an expression past the limit of {LONGEST_EXPRESSION} characters"
        raise TaskError(cause, "Split it among more axes.")
    try:
        return {axis: ast.parse(spec.expression.strip(), mode="eval").body for axis, spec in derived.items()}
    except (SyntaxError, ValueError) as error:
        raise TaskError(f"An axis of {definition.name} has a bad expression: {error}", "Correct it.") from None


def _axis_values(definition: Definition, workload: Workload) -> dict[str, int]:
    """Every axis, each after those that it is derived from."""
    values = {
        axis: spec.value for axis, spec in definition.axes.items() if spec.type == "const" and spec.value is not None
    }
    values |= {axis: value for axis, value in workload.axes.items() if axis in definition.axes and axis not in values}
    pending = _expressions(definition)
    while True:
        for axis, node in pending.items():
            try:
                values.setdefault(axis, int(evaluate(node, values)))
            except (ValueError, TypeError, OverflowError):
                continue
        if pending.keys().isdisjoint(values):
            break
        pending = {axis: node for axis, node in pending.items() if axis not in values}
    if missing := [axis for axis in definition.axes if axis not in values]:
        raise TaskError(
            f"The axis {missing[0]} of {definition.name} has no value in the workload {workload.uuid}",
            "Give it one, or an arithmetic expression of other axes.",
        )
    return values


def _axis_code(definition: Definition, values: dict[str, int], variables: dict[str, str]) -> dict[str, str]:
    """A Python expression for each axis."""
    code = {axis: variables.get(axis) or str(value) for axis, value in values.items()}
    for axis in values:
        if axis not in variables and definition.axes[axis].type == "expr":
            text = ast.unparse(_expressions(definition)[axis])
            code[axis] = "int(" + re.sub(r"\b[^\W\d]\w*", lambda match: code.get(match[0], match[0]), text) + ")"
            if len(code[axis]) > 1000:
                code[axis] = str(values[axis])
    return code


def _shape(tensor: Tensor, axes: dict[str, str]) -> str:
    for axis in tensor.shape or ():
        if axis not in axes and not str(axis).isdecimal():
            raise TaskError(f"A shape uses the unknown axis {axis}", "Declare it under `axes`.")
    return "[" + ", ".join(axes.get(str(axis)) or str(int(axis)) for axis in tensor.shape or ()) + "]"


def _input_code(name: str, definition: Definition, spec: Input, axes: dict[str, str], folder: Path) -> str:
    tensor = definition.inputs[name]
    if spec.type == "scalar":
        return _literal(spec.value)
    if spec.type == "custom":
        return f"_custom[{name!r}]"
    if spec.type == "safetensors":
        return f"_stored({str(_blob(spec.path, folder))!r}, {spec.tensor_key!r})"
    drawn = f"_draw({_shape(tensor, axes)}, {tensor.torch_dtype}, {_domain(name, tensor, axes)!r})"
    return drawn + ".item()" * (tensor.shape is None)


def _domain(name: str, tensor: Tensor, axes: dict[str, str]) -> str:
    shape, about = [axes.get(str(axis)) for axis in tensor.shape or ()], (tensor.description or "").lower()
    if (
        len(shape) > 1
        and shape[-1] == shape[-2]
        and (name in ("attention_mask", "causal_mask") or ("causal" in about and "mask" in about))
    ):
        return "causal"
    if name.endswith("_mask") and re.search(r"binary|0 or 1|\{0, 1\}|for valid|for masked", about):
        return "binary"
    kind = next((kind for kind, pattern in _DOMAINS.items() if re.fullmatch(pattern, name)), "normal")
    if kind in ("normal", "matrix") and "softmax" in about and "output" in about:
        kind = "probabilities"
    return "normal" if not shape or (kind == "matrix" and len(shape) < 2) else kind


def _blob(path: str, folder: Path) -> Path:
    """Stored inputs are named relative to the root of their data set, which may lie anywhere above."""
    parts = Path(path).parts
    for root in (folder.resolve(), *folder.resolve().parents, Path.cwd()):
        for start in range(len(parts)):
            if (found := root.joinpath(*parts[start:])).is_file():
                return found
    raise TaskError(f"The stored input {path} is missing", f"Download it into {folder} or a folder above.")


def _literal(value: bool | int | float | None) -> str:
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _dictionary(code: dict[str, str]) -> str:
    return "{" + ", ".join(f"{key!r}: {value}" for key, value in code.items()) + "}"


def _output_types(definition: Definition) -> str:
    return _dictionary({name: tensor.torch_dtype for name, tensor in definition.outputs.items()})
