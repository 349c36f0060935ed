"""The steps of a plan by name, and the plan's file with written functions in place of some."""

import math
from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from kernelwright.compiler.codegen.base import Function, Rendered
from kernelwright.compiler.codegen.naming import argument_names
from kernelwright.compiler.emit.host import Built, Host
from kernelwright.compiler.emit.module import WRITTEN, module_source
from kernelwright.compiler.ir.dtypes import short_name
from kernelwright.compiler.ir.index import dense_strides
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.names import Names, short_op
from kernelwright.compiler.ir.program import Library, Step, View
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.ir.text import kernel_lines
from kernelwright.compiler.ir.values import Buffer, SizeArgument
from kernelwright.compiler.pipeline import Plan
from kernelwright.compiler.steps import step_key

REGISTRY = "_REPLACED"
"""A dict that the rest of the file must define, with each written function by its step's name."""


def step_names(plan: Plan) -> dict[str, str]:
    """By key, in running order: the kernels and library calls, without Python's own arithmetic and indexing."""
    names = Names(plan.names.values())
    return {
        key: plan.names[key] if isinstance(step, Kernel) else names.fresh(_title(step))
        for key, step in plan.steps.items()
        if isinstance(step, Kernel) or step.call.function.startswith(("aten.", "torch."))
    }


def _title(step: Library) -> str:
    """An op that the user called by its overload is known by that overload's name, such as `default`."""
    *_, op, overload = step.call.function.split(".")
    return short_op(op if step.op == overload else step.op)


def _form(value: Buffer | View) -> str:
    dtype = short_name((value.buffer if isinstance(value, View) else value).dtype)
    if value.strides is None:
        return f"{dtype} number"
    is_dense = all(
        n == 1 or a == b for n, a, b in zip(value.shape, value.strides, dense_strides(value.shape), strict=True)
    )
    return f"{dtype}{list(value.shape)}" + f" with strides {list(value.strides)}" * (not is_dense)


class _Forms(Host):
    def text(self, value: Any) -> str:
        return _form(value) if isinstance(value, Buffer | View) else super().text(value)


def _results(plan: Plan, step: Library) -> str:
    """Of a tuple, the elements that anything reads."""
    readers = (each for program in plan.programs for each in program.steps if isinstance(each, Library))
    taken = [x for x in readers if x.call.function == "operator.getitem" and x.args[0] is step.result]
    used = ", ".join(f"[{each.args[1]}]: {_form(each.result)}" for each in taken)
    return f"a tuple, of which only these are used: {used}" if used else "what that returns"


def _is_partial(kernel: Kernel, buffer: Buffer) -> bool:
    """Other steps write the rest, as in a concatenation."""
    stores = (each for each in kernel.stores if each.buffer is buffer)
    return sum(math.prod(size_hint(axis.extent) for axis in each.offset.axes) for each in stores) < size_hint(
        buffer.numel
    )


def step_signature(plan: Plan, key: str) -> str:
    """What a function in its place is given, and what it must do."""
    step, homes = plan.steps[key], ChainMap(*(program.homes for program in plan.programs))
    backward = (program for x, program in zip(plan.regions, plan.programs, strict=True) if x.is_backward)
    where = ", in the backward pass" * any(step is each for program in backward for each in program.steps)
    if isinstance(step, Library):
        result = _results(plan, step) if step.result.strides is None else _form(step.result)
        return f"`{_Forms([]).call(step, is_laid_out=False)}`{where}. Returns {result}."
    names = argument_names([step])
    given = [f"{names[each]}: {_form(each)}" for each in (*step.reads, *step.writes)]
    shared = "".join(
        f" `{names[each]}` is the memory of `{names[homes[each]]}`." for each in step.writes if homes.get(each) in names
    )
    parameters = ", ".join([*given, *(f"{each.name}: int" for each in step.symbols)])
    writes = ", ".join(f"{'part of ' * _is_partial(step, each)}`{names[each]}`" for each in step.writes)
    if packed := [x for program in plan.programs for x in program.prepared if x in names]:
        shared += f" `{names[packed[0]]}` holds packed weights, which the family `library` would leave as they are."
    return f"`({parameters})`{where}. Does {', '.join(step.ops) or 'a copy'}, and fills {writes}.{shared}"


def kernel_text(kernel: Kernel) -> str:
    """What it computes, by the names in its signature."""
    names = argument_names([kernel])
    return "\n".join(line for each in kernel.members for line in kernel_lines(each, lambda x: names.get(x, x.name)))


def calling(step: Library, name: str) -> Library:
    return replace(step, call=replace(step.call, function=f"{REGISTRY}[{name!r}]"))


def source_with(plan: Plan, original: str, built: Mapping[str, Built], keys: Collection[str], replay: bool) -> str:
    """As `Plan.source`, but each step with one of these keys is a call of its written function."""
    plan.verify()
    names = step_names(plan)

    def step_of(step: Step) -> Step:
        return calling(step, names[key]) if isinstance(step, Library) and (key := step_key(step)) in keys else step

    def built_for(kernel: Kernel) -> Built:
        if kernel.fingerprint not in keys:
            return built[kernel.fingerprint]
        sizes = (SizeArgument(each.name, (), None, torch.int64) for each in kernel.symbols)
        function = Function(f"{REGISTRY}[{names[kernel.fingerprint]!r}]", "", (*kernel.reads, *kernel.writes, *sizes))
        return Built(kernel, Rendered((function,), language=WRITTEN))

    programs = [replace(program, steps=list(map(step_of, program.steps))) for program in plan.programs]
    by_kernel = {kernel: built_for(kernel) for program in programs for kernel in program.all_kernels}
    return module_source(original, list(zip(plan.regions, programs, strict=True)), by_kernel, plan.backend, replay)
