"""One step of a program as a function of its own, so that it can be timed."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kernelwright.compiler.codegen.base import Backend
from kernelwright.compiler.codegen.loader import run_source
from kernelwright.compiler.emit.host import Built, Host
from kernelwright.compiler.emit.text import indented
from kernelwright.compiler.ir.kernel import Kernel
from kernelwright.compiler.ir.program import Step
from kernelwright.core.record import digest_of
from kernelwright.core.report import Resources


@functools.lru_cache(maxsize=4096)
def step_key(step: Step) -> str:
    """Equal for steps that do the same work on different buffers."""
    if isinstance(step, Kernel):
        return step.fingerprint
    host = Host([])
    host.variables = {buffer: f"{buffer.shape}{buffer.strides}{buffer.dtype}" for buffer in step.reads}
    return digest_of(host.call(step, is_laid_out=False), repr(step.symbols))


class BuiltStep(NamedTuple):
    run: Callable[..., object]
    """Takes its buffers and sizes."""
    resources: tuple[Resources, ...]


def build_step(step: Step, schedule: Any, backend: Backend, device: str) -> Callable[[], BuiltStep]:
    """Renders now. What it returns compiles, on any thread."""
    sizes = [symbol.name for symbol in step.symbols]
    host = Host(["torch", "aten", "run", "kernel", *sizes])
    if isinstance(step, Kernel):
        rendered = backend.render(step, schedule, "kernel", checks=False)
        functions, buffers = rendered.functions, [*step.reads, *step.writes]
        section, lines = backend.section(functions), list(host.launch(step, Built(step, rendered)))
    else:
        functions, buffers = (), list(dict.fromkeys(step.reads))
        section, lines = "", [f"return {host.call(step, is_laid_out=False)}"]
    source = f"{section}\n\n\ndef run({', '.join([*map(host.name, buffers), *sizes])}):\n{indented(lines)}\n"

    def finish() -> BuiltStep:
        namespace = run_source(source)
        namespace.update(torch=torch, aten=torch.ops.aten, device=torch.device(device))
        if functions:
            backend.build(namespace, functions)
        return BuiltStep(namespace["run"], backend.resources(namespace, functions))

    return finish
