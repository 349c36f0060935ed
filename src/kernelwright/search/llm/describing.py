"""Runs the reference once, in a worker, to learn what a writer of kernels needs to know."""

import inspect
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from kernelwright import tasks
from kernelwright.compiler.api import guards_of_eager_call, state_definition, with_helpers
from kernelwright.core.errors import UsageError
from kernelwright.core.plurals import counted
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress
from kernelwright.core.task import Task
from kernelwright.core.verdict import Target
from kernelwright.languages.loaders.guards import _form_of
from kernelwright.search.llm.briefing import mode_of
from kernelwright.search.llm.facts import Facts
from kernelwright.toolchain import device

MOST_LISTED = 40


class _Ops(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: dict[str, None] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not op.is_view:
            self.names[op.overloadpacket.__name__.strip("_")] = None
        return op(*args, **(kwargs or {}))


def describe_task(task: Task, policy: Policy, progress: Progress) -> Facts:
    if policy.device != "cpu":
        torch.cuda.set_device(policy.device)
    loaded, target = tasks.load(task, policy), device.describe(policy.device)
    with device.exclusive(policy.device), tasks.task_code(task, "the reference"), torch.no_grad():
        model, (args, kwargs) = loaded.reference(0), loaded.inputs(0)
        call = _form_of((args, kwargs), False)
        set_up = _set_up(model, *loaded.inputs(0), is_live=bool(task.pickle_path))
        given = list(_listed(_named_arguments(model, args, kwargs)))
        with _Ops() as ops:
            result = model(*args, **kwargs)
        sections = {
            "Arguments": given,
            "Weights": list(_listed({f"self.{name}": value for name, value in _weights(model).items()})),
            "Result": list(_listed({"output": result})),
        }
        return Facts(
            reference="\n\n".join([*task.siblings.values(), task.source]),
            signature="\n".join([*(_section(*item) for item in sections.items() if item[1]), mode_of(policy)]),
            device=_device_facts(target),
            device_type=policy.device.partition(":")[0],
            hardware=target.hardware,
            ops=tuple(ops.names),
            call=repr(call),
            set_up=set_up,
            terms=f"{None if policy.dynamic else call}, {policy.train}, {policy.backward}, {policy.autocast!r}",
        )


def _weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def _set_up(model: torch.nn.Module, args: Any, kwargs: Any, is_live: bool) -> str:
    found = guards_of_eager_call(model, args, kwargs)
    if is_live and found.has_effects:
        raise UsageError(
            "The module has hooks, and its call has effects that written kernels would not repeat",
            "Remove the hooks while you optimise it, or leave the language model out.",
        )
    weights = _form_of(found.state, False)
    return f"{with_helpers('_STATE' + state_definition(found.guards))}\n_WEIGHTS = {weights!r}"


def _named_arguments(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(inspect.signature(_entry(model)).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {"args": args, **kwargs}


def _entry(model: torch.nn.Module) -> Any:
    return model.function if type(model).__name__ == "FunctionModule" else model.forward


def _listed(values: dict[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        for path, leaf in pytree.tree_flatten_with_path(value)[0]:
            yield f"{name}{pytree.keystr(path)}: {_described(leaf)}"


def _described(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)[:80]
    strided = value.layout == torch.strided
    layout = (
        str(value.layout) if not strided else "contiguous" if value.is_contiguous() else f"strides {value.stride()}"
    )
    return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}, {layout}"


def _section(heading: str, lines: list[str]) -> str:
    more = [f"and {len(lines) - MOST_LISTED} more"] * (len(lines) > MOST_LISTED)
    return "\n- ".join([f"{heading}:", *lines[:MOST_LISTED], *more])


def _device_facts(target: Target) -> str:
    rates = ", ".join(f"{rate:.3g} in {kind}" for kind, rate in target.flops_tf_s.items())
    measured = f"Measured: {target.bandwidth_gb_s or 0:.0f} GB/s from memory; matmul TFLOP/s: {rates}."
    return f"{target.name}: {_cpu_facts(target) if target.device == 'cpu' else _gpu_facts(target)}. {measured}"


def _gpu_facts(target: Target) -> str:
    gpu = torch.cuda.get_device_properties(target.device)
    shared = getattr(gpu, "shared_memory_per_block_optin", 48 << 10)
    return (
        f"compute capability {gpu.major}.{gpu.minor}, {gpu.multi_processor_count} multiprocessors, warps of "
        f"{gpu.warp_size}, {shared >> 10} KiB of shared memory for a block, {gpu.L2_cache_size >> 20} MiB of L2"
    )


def _cpu_facts(target: Target) -> str:
    facts = [counted(target.threads or 1, "thread"), os.uname().machine]
    with suppress(OSError):
        vectors = r"\b(?:avx2|fma|f16c|avx512(?:f|bw|dq|vl|_bf16|_fp16)|amx_bf16|asimd|sve2?)\b"
        facts.append(" ".join(dict.fromkeys(re.findall(vectors, Path("/proc/cpuinfo").read_text()))))
        for cache in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            facts += [f"{size} of L{level}"] * (kind != "Instruction")
    return ", ".join(filter(None, facts))
