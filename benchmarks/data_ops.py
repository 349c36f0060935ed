"""Scatters, sorts, 8-bit matmuls, small solves and recurrent layers, optimised and timed against PyTorch."""

import argparse
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import kernelwright

E4 = torch.float8_e4m3fn


def combine(x: Any, gates: Any, rows: Any) -> Any:
    return x.new_zeros(len(x) // 4, x.shape[1]).index_add_(0, rows, F.silu(x) * gates)


def write_cache(cache: Any, keys: Any, slots: Any) -> Any:
    cache.view(-1, keys.shape[1])[slots] = (keys * 0.5).to(E4)
    return keys.amax(1)


def top_p(logits: Any) -> Any:
    ordered, places = logits.sort(descending=True)
    is_out = (chances := ordered.softmax(-1)).cumsum(-1) - chances > 0.9
    return logits.masked_fill(is_out.scatter(1, places, is_out), -math.inf)


def median(x: Any) -> Any:
    return (x - x.mean(1, True)).abs().median(1).values


def fp8_linear(x: Any, w: Any, w_scale: Any) -> Any:
    scale = x.abs().amax(1, keepdim=True).float() / 448
    return F.gelu(torch._scaled_mm((x / scale).to(E4), w.t(), scale, w_scale, out_dtype=torch.bfloat16))


def int8_linear(x: Any, w: Any, scale: Any) -> Any:
    return (torch._int_mm(x, w.t()) * scale).bfloat16()


def solve(a: Any, b: Any) -> Any:
    return torch.linalg.solve(a + 8 * torch.eye(4, device=a.device), b)


def codes(*shape: int) -> Any:
    return torch.randint(-127, 128, shape, dtype=torch.int8)


CASES: dict[str, Callable[[int], tuple[Any, ...]]] = {
    "combine": lambda n: (combine, torch.randn(8 * n, 1024), torch.rand(8 * n, 1), torch.randint(2 * n, (8 * n,))),
    "write_cache": lambda n: (write_cache, torch.zeros(n, 16, 1024).to(E4), torch.randn(n, 1024), torch.randperm(n)),
    "top_p": lambda n: (top_p, torch.randn(n, 4096)),
    "median": lambda n: (median, torch.randn(16 * n, 101)),
    "fp8_linear": lambda n: (fp8_linear, torch.randn(n, n).bfloat16(), torch.randn(n, n).to(E4), torch.rand(1, n)),
    "int8_linear": lambda n: (int8_linear, codes(n, n), codes(n, n), torch.rand(n)),
    "solve": lambda n: (solve, torch.randn(128 * n, 4, 4), torch.randn(128 * n, 4)),
    "lstm": lambda n: (nn.LSTM(64, 64, 2).eval(), torch.randn(128, n // 16, 64)),
    "gru": lambda n: (nn.GRU(64, 64, 2).eval(), torch.randn(128, n // 16, 64)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"among {', '.join(CASES)}")
    parser.add_argument("--budget", type=float, default=20, help="seconds of tuning for each")
    parser.add_argument("--baselines", default="eager,compile")
    parser.add_argument("--size", type=int, help="a multiple of 16; by default 4096 on a GPU and 256 on a CPU")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    for name in options.cases:
        torch.manual_seed(0)
        made = CASES[name](options.size or (4096 if device == "cuda" else 256))
        target, *args = (each.to(device) if hasattr(each, "to") else each for each in made)
        with torch.no_grad():
            fast = kernelwright.optimize(
                target, tuple(args), budget=options.budget, baselines=options.baselines.split(",")
            )
        report = fast.kernelwright.report
        left = ", ".join(each["op"] for each in report.left_to_pytorch) or "nothing"
        print(
            f"{name}: {report.verdict}, {report.speedup or 0:.2f}x, {left} left to PyTorch. {report.reason}", flush=True
        )


if __name__ == "__main__":
    main()
