"""Deep copies of modules and inputs."""

import copy
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

Copied = TypeVar("Copied")


class _CloningSparse(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_copy = func is torch.Tensor.__deepcopy__ or func is torch.Tensor.clone  # a Parameter clones its data
        if is_copy and args[0].layout != torch.strided:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return func(*args, **(kwargs or {}))


def deep_copy(value: Copied, memo: dict[int, Any] | None = None) -> Copied:
    """`copy.deepcopy`, which PyTorch lacks for CSR tensors, their kin, and sparse parameters."""
    with _CloningSparse():
        return copy.deepcopy(value, memo)
