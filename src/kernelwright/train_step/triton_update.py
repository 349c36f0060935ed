"""One launch that clips and updates any number of tensors, which it finds through a table of their addresses."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

BLOCK, BLOCKS = 1024, 8
TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def _bias_correction(x):
    """1 - exp(x), without its cancellation near 0."""
    return tl.where(x > -0.1, -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5)))), 1 - tl.exp(x))


@triton.jit
def _tensor(row, column: tl.constexpr, TYPE: tl.constexpr):
    return tl.multiple_of(tl.load(row + column).to(tl.pointer_type(TYPE)), 16)


@triton.jit
def _update_block(
    row, at, mask, factor, lr, decay, beta1, rest1, beta2, rest2, eps, root2,
    TYPE: tl.constexpr, STATES: tl.constexpr, ADAM: tl.constexpr, CLIPS: tl.constexpr, MAXIMIZES: tl.constexpr,
    COUPLED: tl.constexpr, NESTEROV: tl.constexpr,
):  # fmt: skip
    """`row` has the addresses of a weight, its gradient, and STATES more tensors."""
    weight = tl.load(_tensor(row, 0, TYPE) + at, mask).to(tl.float32)
    gradient = tl.load(_tensor(row, 1, TYPE) + at, mask).to(tl.float32)
    if STATES > 0:
        mean = tl.load(_tensor(row, 2, TYPE) + at, mask).to(tl.float32)
    if STATES > 1:
        square = tl.load(_tensor(row, 3, TYPE) + at, mask).to(tl.float32)
    if CLIPS:
        clipped = (gradient * factor).to(TYPE)
        if factor != 1:
            tl.store(_tensor(row, 1, TYPE) + at, clipped, mask)
        gradient = clipped.to(tl.float32)
    if MAXIMIZES:
        gradient = -gradient
    if COUPLED:
        gradient += decay * weight
    else:
        weight *= 1 - decay  # which leaves an infinite weight as it is
    direction = gradient
    if STATES > 0:
        direction = beta1 * mean + rest1 * gradient
        tl.store(_tensor(row, 2, TYPE) + at, direction.to(TYPE), mask)
    if NESTEROV:
        direction = gradient + beta1 * direction
    if ADAM:
        square = beta2 * square + rest2 * gradient * gradient
        tl.store(_tensor(row, 3, TYPE) + at, square.to(TYPE), mask)
        if STATES > 2:
            largest = tl.load(_tensor(row, 4, TYPE) + at, mask).to(tl.float32)
            square = tl.maximum(square, largest, propagate_nan=tl.PropagateNan.ALL)
            tl.store(_tensor(row, 4, TYPE) + at, square.to(TYPE), mask)
        direction = direction / (tl.sqrt_rn(square) * root2 + eps)
    tl.store(_tensor(row, 0, TYPE) + at, (weight - lr * direction).to(TYPE), mask)


@triton.jit
def update_kernel(
    addresses, sizes, owners, factor, lr, decay, beta1, rest1, beta2, rest2, eps, log_beta1, log_beta2, step,
    TYPE: tl.constexpr, STATES: tl.constexpr, ADAM: tl.constexpr, CLIPS: tl.constexpr, MAXIMIZES: tl.constexpr,
    COUPLED: tl.constexpr, NESTEROV: tl.constexpr, READS_STEP: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """`owners` has each program's tensor, and `sizes` each tensor's first program and its length."""
    owner = tl.load(owners + tl.program_id(0))
    row = addresses + owner * (2 + STATES + READS_STEP)
    start = (tl.program_id(0) - tl.load(sizes + 2 * owner)) * (BLOCK * BLOCKS)
    length = tl.load(sizes + 2 * owner + 1)
    if CLIPS:
        factor = tl.load(factor).to(tl.float32)
    if READS_STEP:
        step = tl.load(tl.load(row + 2 + STATES).to(tl.pointer_type(tl.float32)))
    root2 = 1.0
    if ADAM:
        lr = lr / _bias_correction(step * log_beta1)
        root2 = 1 / tl.sqrt_rn(_bias_correction(step * log_beta2))
    for block in range(BLOCKS):
        first = start + block * BLOCK
        at = first + tl.arange(0, BLOCK)
        if first + BLOCK <= length:  # a mask would rule out vectors
            _update_block(
                row, at, None, factor, lr, decay, beta1, rest1, beta2, rest2, eps, root2,
                TYPE, STATES, ADAM, CLIPS, MAXIMIZES, COUPLED, NESTEROV,
            )  # fmt: skip
        elif first < length:
            _update_block(
                row, at, at < length, factor, lr, decay, beta1, rest1, beta2, rest2, eps, root2,
                TYPE, STATES, ADAM, CLIPS, MAXIMIZES, COUPLED, NESTEROV,
            )  # fmt: skip


def _uploaded(numbers: Sequence[Any], device: torch.device) -> torch.Tensor:
    """Without waiting for the device."""
    return torch.tensor(numbers, device="cpu", pin_memory=device.type == "cuda").to(device, non_blocking=True)


@functools.lru_cache(64)
def _programs(lengths: tuple[int, ...], device: torch.device, stream: int) -> tuple[torch.Tensor, torch.Tensor]:
    counts = (sizes := torch.tensor(lengths, device="cpu")).add(BLOCK * BLOCKS - 1) // (BLOCK * BLOCKS)
    firsts = counts.cumsum(0) - counts
    return torch.stack([firsts, sizes], 1).to(device), torch.repeat_interleave(counts).int().to(device)


@functools.lru_cache(64)
def _table(addresses: tuple[int, ...], device: torch.device, stream: int) -> torch.Tensor:
    return _uploaded(addresses, device)


def launch(rows: Sequence[Sequence[torch.Tensor]], factor: torch.Tensor | None, **settings: Any) -> None:
    """Each row has a weight, its gradient, its states and, with READS_STEP, its count of steps."""
    first = rows[0][0]
    place = first.device, torch._C._cuda_getCurrentRawStream(first.device.index) if first.is_cuda else 0
    table = _table(tuple([each.data_ptr() for row in rows for each in row]), *place)
    sizes, owners = _programs(tuple([row[0].numel() for row in rows]), *place)
    fixed = {"TYPE": TYPES[first.dtype], "CLIPS": factor is not None, "BLOCK": BLOCK, "BLOCKS": BLOCKS}
    with torch.cuda.device(first.device.index if first.is_cuda else -1):
        update_kernel[(len(owners),)](table, sizes, owners, 1.0 if factor is None else factor, **settings, **fixed)
