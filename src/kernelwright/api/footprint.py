"""The memory that optimising a live module needs."""

from collections.abc import Sequence
from typing import Any

import torch

from kernelwright.api import live
from kernelwright.core.errors import JudgeError
from kernelwright.core.policy import Policy
from kernelwright.referee.isolation.module_worker import memory_limit
from kernelwright.referee.isolation.weight_arena import can_share
from kernelwright.tasks.large_parameters import is_large_parameter
from kernelwright.toolchain import limits

GRADIENT_COPIES = 3
"""The reference's, the candidate's, and the shared memory that they are compared in."""


def least_bytes(module: Any, policy: Policy) -> int:
    """Of the policy's device, the module included. Activations and packed copies, unknown yet, come on top."""
    weights = _weights_on(module, policy.device)
    copies = 2 if policy.device == "cpu" else 3  # the user's and the candidate's; on a GPU also the judge's
    gradients = sum(each.nbytes for each in weights if each.requires_grad) * policy.backward
    copies += len({"eager", *policy.baselines}) * policy.timing
    large = sum(each.nbytes for each in weights if is_large_parameter(each))
    spared = (copies - 2) * large * can_share(policy, large)
    return copies * sum(each.nbytes for each in weights) - spared + GRADIENT_COPIES * gradients


def require_room(module: Any, policies: Sequence[Policy]) -> None:
    """Refuses at once what could only run out of memory later."""
    weights, limit = sum(each.nbytes for each in _weights_on(module, "cpu")), memory_limit(policies[0])
    policy = max(policies, key=lambda each: least_bytes(module, each))
    needed, room = least_bytes(module, policy), _room(module, policy.device)
    if needed <= room:
        if weights > limit:
            cause = f"The weights take {weights / 1e9:.3g} GB, and a candidate's process may use {limit / 1e9:.3g} GB"
            raise JudgeError(cause, "Raise memory_limit_gb.", short_of_memory=True)
        return
    remedies = ["optimise one of its repeated blocks", "use a narrower dtype or a device with more memory"]
    smaller = {
        'pass baselines=("eager",)': policy.with_(baselines=("eager",)),
        "pass timing=False, which loads no baseline": policy.with_(timing=False),
        "optimise it for inference only, with timing=False": policy.with_(timing=False, backward=False),
    }
    fitting = [text for text, each in smaller.items() if least_bytes(module, each) <= room]
    remedy = "; or ".join([*fitting[:1], *remedies])
    raise JudgeError(
        f"Optimising this module needs at least {needed / 1e9:.3g} GB on {policy.device}, "
        f"and there is room for {room / 1e9:.3g} GB",
        f"{remedy[0].upper()}{remedy[1:]}.",
        short_of_memory=True,
    )


def _room(module: Any, device: str) -> int:
    """Other work may end, or be waited for, so only this process's other tensors count against a device."""
    if device == "cpu":
        return limits.memory_bytes()
    others = torch.cuda.memory_allocated(device) - sum(each.nbytes for each in _weights_on(module, device))
    return torch.cuda.get_device_properties(device).total_memory - max(others, 0)


def _weights_on(module: Any, device: str) -> list[torch.Tensor]:
    plain = (each for each in live.weights_of(module) if type(each) in (torch.Tensor, torch.nn.Parameter))
    there = (each for each in plain if each.is_cpu == (device == "cpu") and each.layout == torch.strided)
    return list({each.data_ptr(): each for each in there if 0 not in each.stride()}.values())
