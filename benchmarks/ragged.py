"""Plain loops over sequences and experts, compiled, beside PyTorch's specialised kernels and the copy bandwidth.

python benchmarks/ragged.py [--device cpu] [--budget 20] [--only packed_attention]

Times are whole calls. A CPU gets small sizes, and has no specialised kernels.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.benchmark import Timer

import kernelwright
from kernelwright.toolchain.device import exclusive

Problem = tuple[tuple[Tensor, ...], str, Callable[[], Any]]
"""Arguments, and a yardstick with its name."""
PAGE = 16


def packed_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor) -> Tensor:
    out = torch.empty_like(q)
    for start, end in itertools.pairwise(starts.tolist()):
        parts = (each[None, start:end].transpose(1, 2) for each in (q, k, v))
        out[start:end] = F.scaled_dot_product_attention(*parts, is_causal=True)[0].transpose(0, 1)
    return out


def expert_layer(x: Tensor, up: Tensor, down: Tensor, gates: Tensor, ids: Tensor) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(up)):
        token, choice = torch.where(ids == expert)
        gate, value = F.linear(x[token], up[expert]).chunk(2, -1)
        out.index_add_(0, token, F.linear(F.silu(gate) * value, down[expert]) * gates[token, choice, None])
    return out


def paged_decoding(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    out = torch.empty_like(q)
    for at, length in enumerate(lengths.tolist()):
        pages = table[at, : (length + PAGE - 1) // PAGE]
        k, v = (each[pages].flatten(0, 1)[:length].transpose(0, 1) for each in (keys, values))
        out[at] = F.scaled_dot_product_attention(q[at, :, None], k, v, enable_gqa=True)[:, 0]
    return out


def sequences(scale: int, dtype: torch.dtype) -> Problem:
    lengths = torch.randint(16 * scale, 256 * scale, (32,))
    starts, longest = F.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
    q, k, v = (torch.randn(int(starts[-1]), 2 * scale, 128, dtype=dtype) for _ in range(3))
    settings = (starts, starts, longest, longest, 0.0, True, False)
    return (
        (q, k, v, starts),
        "variable-length flash",
        lambda: torch.ops.aten._flash_attention_forward(q, k, v, *settings),
    )


def experts(scale: int, dtype: torch.dtype) -> Problem:
    count, width, inner, choices = 8 * scale, 256 * scale, 128 * scale, max(scale // 2, 2)
    x = torch.randn(512 * scale, width, dtype=dtype)
    up, down = (torch.randn(count, *size, dtype=dtype) / 32 for size in ((2 * inner, width), (width, inner)))
    gates, ids = torch.randn(len(x), count).softmax(-1).topk(choices)

    def grouped() -> Tensor:
        chosen, order = ids.flatten().sort()
        ends, token = torch.searchsorted(chosen, torch.arange(count), right=True).int(), order // choices
        gate, value = torch._grouped_mm(x[token], up.mT, ends).chunk(2, -1)
        rows = torch._grouped_mm(F.silu(gate) * value, down.mT, ends) * gates.flatten()[order, None]
        return torch.zeros_like(x, dtype=torch.float32).index_add_(0, token, rows)

    return (x, up, down, gates, ids), "torch._grouped_mm", grouped


def pages(scale: int, dtype: torch.dtype) -> Problem:
    batch, width = 8 * scale, 16 * scale
    keys, values = (torch.randn(batch * width, PAGE, 8, 128, dtype=dtype) for _ in range(2))
    table, lengths = torch.randperm(batch * width).view(batch, width), torch.full((batch,), width * PAGE - 3)
    args = (torch.randn(batch, 32, 128, dtype=dtype), keys, values, table, lengths)
    return args, "a copy of as many bytes", keys.clone


def milliseconds(call: Callable[[], Any]) -> float:
    timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
    return 1e3 * timer.blocked_autorange(min_run_time=0.5).median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--budget", type=float, default=20)
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    is_gpu = options.device != "cpu"
    problems = {packed_attention: sequences, expert_layer: experts, paged_decoding: pages}
    for function, problem in ((each, made) for each, made in problems.items() if options.only in each.__name__):
        with torch.device(options.device):
            torch.manual_seed(0)
            args, name, yardstick = problem(8, torch.bfloat16) if is_gpu else problem(1, torch.float32)
        fast = kernelwright.optimize(function, args, budget=options.budget, baselines=["eager"])
        with torch.no_grad(), exclusive(f"{options.device}:0" if options.device == "cuda" else options.device):
            with torch.device(options.device):
                theirs = f", {name} {milliseconds(yardstick):.3f} ms" if is_gpu else ""
            eager, ours = (milliseconds(lambda each=each, args=args: each(*args)) for each in (function, fast))  # type: ignore[misc]
        print(f"{function.__name__}: eager {eager:.3f} ms, ours {ours:.3f} ms{theirs}. {fast.usage}", flush=True)


if __name__ == "__main__":
    main()
