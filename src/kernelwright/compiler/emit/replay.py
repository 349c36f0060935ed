"""Which programs can be replayed as a CUDA graph."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from kernelwright.compiler.frontend.capture.regions import Region
from kernelwright.compiler.ir.graph import LOOPS, Input
from kernelwright.compiler.ir.program import Library, Program, Step
from kernelwright.compiler.ir.sizes import size_hint

LIBRARY_HOST_MS, KERNEL_HOST_MS, BYTES_PER_MS = 0.02, 0.012, 2e9
"""Rough, and only for deciding what to put before the referee."""
RECURRENT = ("aten.lstm.", "aten.gru.", "aten.rnn_tanh.", "aten.rnn_relu.")
# These read results on the host, or plan their work there on each call.
HOST_OPS: tuple[str, ...] = (
    "linalg",
    "ctc_loss",
    "embedding_bag",
    "unique",
    "nonzero",
    "hist",
    "bincount",
    "istft",
    "_assert",
    "svd",
)
HOST_OPS += ("cov", "corrcoef", "combinations")


def can_replay(region: Region, program: Program) -> bool:
    """Whether a recording of one call's launches serves every call."""
    if program.updates or region.gradients or not _has_fixed_operands(region):
        return False
    returns_tensors = all(getattr(output, "strides", None) is not None for output in program.outputs)
    return (
        bool(program.outputs)
        and returns_tensors
        and not program.shares_inputs()
        and not region.uses_host
        and stays_on_device(program)
    )


def can_replay_passes(region: Region, forward: Program, backward: Program) -> bool:
    """The same for a training step, in which PyTorch's generator gives each replay new random numbers."""
    assert region.gradients
    steps = [step for each in (forward, backward) for step in each.steps if isinstance(step, Library)]
    results = forward.outputs[: region.gradients.results]
    return (
        _has_fixed_operands(region)
        and not region.uses_host
        and region.graph.updates.keys().isdisjoint(region.arguments)
        and all(getattr(each, "strides", None) is not None for each in results)
        and all(_stays_on_device(step, may_draw=True) for step in steps)
    )


def _has_fixed_operands(region: Region) -> bool:
    """Whether all are tensors on the GPU, and the arguments can be copied to fixed places."""
    fetched = [node for node, source in region.sources.items() if isinstance(source, str)]
    if region.graph.device.type != "cuda" or torch.version.hip or not fetched:
        return False
    are_on_gpu = all(node in region.specs and region.specs[node].device.type == "cuda" for node in fetched)
    return are_on_gpu and all(map(_can_be_copied_into, region.arguments))


def host_ms(program: Program) -> float:
    """Roughly what launching its steps one by one takes."""
    return sum(LIBRARY_HOST_MS if isinstance(step, Library) else KERNEL_HOST_MS for step in program.steps)


def is_worth_replaying(parts: Sequence[tuple[Region, Program]], measured_ms: Callable[[Step], float | None]) -> bool:
    steps = [step for _, program in parts for step in program.steps]
    if any(isinstance(step, Library) and step.call.function.startswith((*RECURRENT, LOOPS)) for step in steps):
        return True  # cuDNN, or our own loop, launches kernels for each step of time
    if any(region.sizes and len(program.steps) > 3 for region, program in parts):
        return True  # at its smaller sizes
    device_ms = sum(measured_ms(step) or _bytes(step.reads, step.writes) / BYTES_PER_MS for step in steps)
    copies_ms = 2 * sum(_bytes(region.arguments, program.results) for region, program in parts) / BYTES_PER_MS
    return len(steps) > 3 and sum(host_ms(program) for _, program in parts) > 0.3 * device_ms + copies_ms


def _bytes(*groups: Iterable[Any]) -> int:
    return sum(size_hint(each.nbytes) for group in groups for each in group)


def most_copied(program: Program) -> int:
    """The bytes of arguments and results whose copies would cost a tenth of that."""
    return round(host_ms(program) * BYTES_PER_MS / 20)


def stays_on_device(program: Program) -> bool:
    return all(_stays_on_device(step) for step in program.steps if isinstance(step, Library))


def _can_be_copied_into(node: Input) -> bool:
    """Whether it has elements, and no two share an address."""
    reach = 0
    for stride, size in sorted(zip(map(size_hint, node.strides or ()), map(size_hint, node.shape), strict=True)):
        if not size or (size > 1 and stride <= reach):
            return False
        reach += (size - 1) * stride
    return True


def _stays_on_device(step: Library, may_draw: bool = False) -> bool:
    namespace, *names = step.call.function.split(".")
    if namespace != "aten":
        return namespace != "torch" or names[0] != "ops"  # what a custom op does is unknown
    op = getattr(getattr(torch.ops.aten, names[0]), names[1])
    if names[0] == "_assert_async":
        return True
    if "index_put" in names[0] or names[0] == "index":  # a mask is turned into indices, whose number the host reads
        return not any(buffer.dtype in (torch.bool, torch.uint8) for buffer in step.reads)
    if may_draw and any(word in names[0] for word in ("attention", "dropout", "bernoulli", "rand", "uniform")):
        return True
    if torch.Tag.nondeterministic_seeded in op.tags:  # attention and RNNs draw numbers only for dropout
        given = dict(zip((each.name for each in op._schema.arguments), step.args, strict=False)) | step.kwargs
        if "attention" in names[0]:
            return not given.get("dropout_p")
        return "dropout" in given and not (given["dropout"] and given["train"])
    return torch.Tag.data_dependent_output not in op.tags and not any(word in names[0] for word in HOST_OPS)
