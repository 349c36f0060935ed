"""Which programs can be replayed as a CUDA graph."""

import torch

from kernelwright.compiler.frontend.capture.regions import Region
from kernelwright.compiler.ir.program import Library, Program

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
    if region.graph.device.type != "cuda" or torch.version.hip or program.updates or region.gradients:
        return False
    fetched = [node for node, source in region.sources.items() if isinstance(source, str)]
    if not fetched or any(node not in region.specs or region.specs[node].device.type != "cuda" for node in fetched):
        return False
    if not all(node.numel and _can_be_copied_into(node.shape, node.strides or ()) for node in region.arguments):
        return False
    returns_tensors = all(getattr(output, "strides", None) is not None for output in program.outputs)
    return (
        bool(program.outputs)
        and returns_tensors
        and not program.shares_inputs()
        and not region.uses_host
        and stays_on_device(program)
    )


def stays_on_device(program: Program) -> bool:
    return all(_stays_on_device(step) for step in program.steps if isinstance(step, Library))


def _can_be_copied_into(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether no two elements share an address."""
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += (size - 1) * stride
    return True


def _stays_on_device(step: Library) -> bool:
    namespace, *names = step.call.function.split(".")
    if namespace != "aten":
        return namespace != "torch" or names[0] != "ops"  # what a custom op does is unknown
    op = getattr(getattr(torch.ops.aten, names[0]), names[1])
    if names[0] == "_assert_async":
        return True
    if "index_put" in names[0] or names[0] == "index":  # a mask is turned into indices, whose number the host reads
        return not any(buffer.dtype in (torch.bool, torch.uint8) for buffer in step.reads)
    if torch.Tag.nondeterministic_seeded in op.tags:  # attention and RNNs draw numbers only for dropout
        given = dict(zip((each.name for each in op._schema.arguments), step.args, strict=False)) | step.kwargs
        if "attention" in names[0]:
            return not given.get("dropout_p")
        return "dropout" in given and not (given["dropout"] and given["train"])
    return torch.Tag.data_dependent_output not in op.tags and not any(word in names[0] for word in HOST_OPS)
