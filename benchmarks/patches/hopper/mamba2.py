"""Model-written. A program walks one head's chunks in order, so that its state never leaves the registers."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

BLOCK = 64  # tune: 64, 128
COLUMNS = 64  # tune: 32, 64
WARPS = 4  # tune: 4, 8
STAGES = 3  # tune: 2, 3, 4


@triton.jit
def decays(step, totals, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """The base-2 logarithm of the decay since the start of each block."""
    at = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * BLOCK + tl.arange(0, BLOCK)
    raw = tl.load(step + at).to(tl.float32)
    tl.store(totals + at, tl.cumsum(tl.where(raw > 20, raw, libdevice.log1p(tl.exp(raw))), 1) * -1.4426950408889634)


@triton.jit
def scan(
    x, totals, b, c, out, HEADS: tl.constexpr, LENGTH: tl.constexpr, DIM: tl.constexpr, STATE: tl.constexpr,
    BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    head, rows = tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK)
    own = rows[:, None] * DIM + tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    shared = rows[:, None] * STATE + tl.arange(0, STATE)
    x, out, totals = x + head * LENGTH * DIM, out + head * LENGTH * DIM, totals + head * LENGTH
    b, c = b + head // HEADS * LENGTH * STATE, c + head // HEADS * LENGTH * STATE
    state = tl.zeros((STATE, COLUMNS), tl.float32)
    next_total, next_last = tl.load(totals + rows), tl.load(totals + BLOCK - 1)
    for start in range(0, LENGTH, BLOCK):
        total, last, ahead = next_total, next_last, tl.minimum(start + BLOCK, LENGTH - BLOCK)
        next_total, next_last = tl.load(totals + ahead + rows), tl.load(totals + ahead + BLOCK - 1)
        values = tl.load(x + start * DIM + own)
        keys, queries = tl.trans(tl.load(b + start * STATE + shared)), tl.load(c + start * STATE + shared)
        fading = tl.where(rows[:, None] >= rows, tl.exp2(total[:, None] - total), 0)
        scores = (tl.dot(queries, keys) * fading).to(values.dtype)
        entering = tl.dot(queries, state.to(values.dtype)) * tl.exp2(total)[:, None]
        tl.store(out + start * DIM + own, tl.dot(scores, values, entering))
        state = tl.dot(keys, (values * tl.exp2(last - total)[:, None]).to(values.dtype), state * tl.exp2(last))


class ModelNew(Model):
    def forward(self, x, step, b, c):
        batch, heads, chunks, chunk, dim = x.shape
        out, totals = torch.empty_like(x), torch.empty_like(step, dtype=torch.float32)
        decays[(step.numel() // (8 * BLOCK),)](step, totals, BLOCK, 8)
        sizes = (heads, chunks * chunk, dim, b.shape[-1], BLOCK, COLUMNS)
        scan[dim // COLUMNS, batch * heads](x, totals, b, c, out, *sizes, num_warps=WARPS, num_stages=STAGES)
        return out
