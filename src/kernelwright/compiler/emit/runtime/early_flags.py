"""Helpers that are copied into generated files whose kernels assume something of the data, on a GPU."""

import functools

import torch


def _mark_ready(flag: torch.Tensor) -> None:
    """Its kernel has been launched, and the long ones are yet to be."""
    vars(flag)["ready"] = torch.cuda.current_stream(flag.device).record_event()


@functools.cache
def _flag_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _holds(flag: torch.Tensor) -> bool:
    """It waits for no later kernel, so the host can go on while they run."""
    if torch.compiler.is_compiling() or (ready := vars(flag).get("ready")) is None:
        return bool(flag)
    (stream := _flag_stream(flag.device)).wait_event(ready)
    with torch.cuda.stream(stream):
        return bool(flag)
