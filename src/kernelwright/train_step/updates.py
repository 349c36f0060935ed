"""Stand-ins for the functions in which SGD, Adam and AdamW do their arithmetic.

The optimizer's own `step` still gathers the tensors and settings on each call, so there is no state here to go stale.
"""

import importlib.util
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelwright.train_step.clipping import Clipping

Tensors = Sequence[torch.Tensor]
KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)
CPU_TYPES = (torch.float32, torch.float64)
HAS_TRITON = importlib.util.find_spec("triton") is not None
KNOWN = """foreach fused capturable differentiable grad_scale found_inf has_complex has_sparse_grad maximize lr
weight_decay momentum dampening nesterov amsgrad beta1 beta2 eps decoupled_weight_decay"""


def uses_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and HAS_TRITON and not torch.cuda.is_current_stream_capturing()


def _is_plain(settings: dict[str, Any]) -> bool:
    is_special = any(settings.get(name) for name in ("differentiable", "has_complex", "has_sparse_grad"))
    are_numbers = all(each is None or isinstance(each, int | float) for each in settings.values())
    return are_numbers and not is_special and settings.keys() <= set(KNOWN.split())


def _can_fuse(columns: Sequence[Sequence[Any]]) -> bool:
    """Whether each weight's tensors are alike, and can be taken as aligned vectors."""
    if not columns[0] or any(type(each) not in (torch.Tensor, torch.nn.Parameter) for x in columns for each in x):
        return False
    device, weights = columns[0][0].device, columns[0]
    dtypes = KERNEL_TYPES if uses_kernel(device) else CPU_TYPES if device.type == "cpu" else ()
    if not all(
        x.dtype in dtypes and x.device == device and x.layout == torch.strided and _is_dense(x) for x in weights
    ):
        return False
    forms = [[(x.dtype, x.shape, _strides(x), x.get_device(), x.data_ptr() % 16) for x in each] for each in columns]
    is_shared = len({each.data_ptr() for each in weights}) < len(weights)
    return not is_shared and not any(form[-1] for form in forms[0]) and all(each == forms[0] for each in forms[1:])


def _strides(tensor: torch.Tensor) -> list[int] | None:
    """Those that matter. The gradient of a 1x1 filter has others than its weight along the sizes of 1."""
    if tensor.is_contiguous():
        return None
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def _is_dense(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel()) and (tensor.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(tensor))


def _logarithm(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


class Updates:
    def __init__(self, clipping: Clipping) -> None:
        self.clipping = clipping
        self.fused = self.plain = 0
        """How often a group of parameters was updated in each way."""

    def adam(self, original: Callable[..., None], *columns: Tensors, **settings: Any) -> None:
        *tensors, steps = columns
        tensors = tensors[: 4 + bool(settings.get("amsgrad"))]
        if not (len(columns) == 6 and _is_plain(settings) and _can_fuse(tensors) and self.can_count(steps, tensors[0])):
            return self.unfused(original, columns, settings)
        if not uses_kernel(tensors[0][0].device):
            return self.on_cpu(original, columns, settings)
        torch._foreach_add_(list(steps), 1)
        is_on_device, (beta1, beta2) = steps[0].is_cuda, (settings["beta1"], settings["beta2"])
        is_coupled = not settings["decoupled_weight_decay"] and settings["weight_decay"] != 0
        numbers = {"lr": settings["lr"], "decay": settings["weight_decay"] * (1 if is_coupled else settings["lr"])}
        numbers |= {"beta1": beta1, "rest1": 1 - beta1, "beta2": beta2, "rest2": 1 - beta2, "eps": settings["eps"]}
        numbers |= {"log_beta1": _logarithm(beta1), "log_beta2": _logarithm(beta2)}
        flags = {"ADAM": True, "COUPLED": is_coupled, "NESTEROV": False, "MAXIMIZES": bool(settings["maximize"])}
        counts = None if is_on_device else torch.stack(list(steps)).tolist()
        return self.launch([*tensors, *[steps] * is_on_device], counts, numbers, STATES=len(tensors) - 2, **flags)

    def sgd(self, original: Callable[..., None], *columns: Tensors, **settings: Any) -> None:
        tensors = columns[: 2 + bool(settings.get("momentum"))]
        if not (len(columns) == 3 and _is_plain(settings) and _can_fuse(tensors)):  # as when momentum is still None
            return self.unfused(original, columns, settings)
        if not uses_kernel(tensors[0][0].device):
            return self.on_cpu(original, columns, settings)
        numbers = dict.fromkeys(["beta2", "rest2", "eps", "log_beta1", "log_beta2"], 0.0)
        numbers |= {"lr": settings["lr"], "decay": settings["weight_decay"]}
        numbers |= {"beta1": settings["momentum"], "rest1": 1 - settings["dampening"]}
        flags = {"ADAM": False, "COUPLED": settings["weight_decay"] != 0, "MAXIMIZES": bool(settings["maximize"])}
        flags["NESTEROV"] = bool(settings["nesterov"] and settings["momentum"])
        return self.launch(tensors, [0] * len(tensors[0]), numbers, STATES=len(tensors) - 2, **flags)

    @staticmethod
    def can_count(steps: Tensors, weights: Tensors) -> bool:
        forms = {(each.dtype, each.device, each.dim()) for each in steps}
        return forms in ({(torch.float32, device, 0)} for device in (torch.device("cpu"), weights[0].device))

    def unfused(self, original: Callable[..., None], columns: Sequence[Tensors], settings: dict[str, Any]) -> None:
        self.clipping.settle()
        self.plain += bool(columns and columns[0])
        original(*columns, **settings)

    def on_cpu(self, original: Callable[..., None], columns: Sequence[Tensors], settings: dict[str, Any]) -> None:
        """PyTorch has a fused update there, which can divide the gradients as it reads them."""
        gradients, clipping = columns[1], self.clipping
        if clipping.factor.dtype == torch.float32 and all(id(each) in clipping.waiting for each in gradients):
            clipping.taken(gradients)
            settings["grad_scale"] = 1 / clipping.factor
        clipping.scale(gradients)
        original(*columns, **settings | {"fused": True, "foreach": False})
        torch.autograd.graph.increment_version(columns[0])
        self.fused += 1

    def launch(self, columns: Sequence[Tensors], counts: list[float] | None, numbers: Any, **flags: Any) -> None:
        """`counts` are of each weight's steps, unless the last column has them on the device."""
        from kernelwright.train_step.triton_update import launch

        batches, waited = defaultdict(list), self.clipping.taken(columns[1])
        for at, row in enumerate(zip(*columns, strict=True)):
            batches[row[0].dtype, waited[at], counts[at] if counts else 0].append(row)
        numbers = {name: float(each) for name, each in numbers.items()}
        for (_, is_clipped, step), rows in batches.items():
            factor = self.clipping.factor if is_clipped else None
            launch(rows, factor, **numbers, step=float(step), READS_STEP=counts is None, **flags)
        torch.autograd.graph.increment_version(columns[0])
        self.fused += 1
