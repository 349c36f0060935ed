"""The referee's own figures. Run them on a quiet machine.

python benchmarks/referee_figures.py fairness|latency|repeat|large [--device cuda]
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from kernelwright import referee, tasks
from kernelwright.core.policy import Policy
from kernelwright.core.task import Candidate, Task
from kernelwright.toolchain.device import resolve_device

CORPUS = Path(__file__).parents[1] / "tests" / "corpus"
CLOSE_CALLS = ("summation-order", "welford", "precision-drop", "naive-variance")
BALLAST = """
import sys, torch
spare = torch.cuda.mem_get_info(sys.argv[1])[1] - (81559 << 20)  # what an H100 of 80 GB has
held = torch.empty(max(0, spare), dtype=torch.uint8, device=sys.argv[1])
print(f"{torch.cuda.mem_get_info(sys.argv[1])[0] / 2**30:.1f} GiB of GPU memory are free", flush=True)
sys.stdin.read()
"""
TASK = """
import torch

rows = {rows}

class Model(torch.nn.Module):
    def forward(self, x):
        return x.relu() * 1.5

def get_inputs():
    return [torch.rand(rows, {columns})]
"""
TRITON = """
import triton
import triton.language as tl

@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n)
    tl.store(out + at, tl.where(values < 0, 0.0, values) * 1.5, at < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        kernel[(triton.cdiv(x.numel(), 2048),)](x, out, x.numel(), BLOCK=2048)
        return out
"""
CPP = """
import ctypes
import subprocess

SOURCE = b'extern "C" void f(float* x, float* y, long n) { for (long i = 0; i < n; i++) y[i] = (x[i] < 0 ? 0 : x[i]) * 1.5f; }'
subprocess.run("g++ -O3 -march=native -shared -fPIC -x c++ - -o f.so".split(), input=SOURCE, check=True)
kernel = ctypes.CDLL("./f.so").f

class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        kernel(*map(ctypes.c_void_p, (x.data_ptr(), out.data_ptr(), x.numel())))
        return out
"""  # noqa: E501


def relu_task(rows: int, columns: int) -> Task:
    return tasks.task_from_source(TASK.format(rows=rows, columns=columns), "scaled_relu")


def kernel_for(policy: Policy) -> Candidate:
    return Candidate(name="kernel", source=CPP if policy.device == "cpu" else TRITON)


def fairness(policy: Policy) -> None:
    """The reference as its own candidate, 20 times. On a GPU, four verdicts are in flight, as in a suite."""
    on_cpu = policy.device == "cpu"
    task = relu_task(1024 if on_cpu else 16384, 1024 if on_cpu else 4096)
    with ThreadPoolExecutor(1 if on_cpu else 4) as pool:
        verdicts = list(
            pool.map(lambda _: referee.judge(task, referee.reference_as_candidate(task), policy), range(20))
        )
    assert all(verdict.accepted for verdict in verdicts), [verdict.reason for verdict in verdicts]
    ratios = sorted(verdict.baselines_ms["eager"] / verdict.time_ms for verdict in verdicts)
    print(f"{verdicts[0].target.name}, {verdicts[0].time_ms:.3f} ms a call:", *(f"{ratio:.3f}" for ratio in ratios))
    print(sum(abs(ratio - 1) <= 0.02 for ratio in ratios), "of 20 within 2%")


def latency(policy: Policy) -> None:
    """A full verdict on a small kernel, its build included, once the fork server is up."""
    seconds = []
    for _ in range(4):
        started = time.monotonic()
        verdict = referee.judge(relu_task(256, 1024), kernel_for(policy), policy)
        seconds.append(time.monotonic() - started)
        assert verdict.accepted, verdict.reason
    print(f"{verdict.target.name}: first {seconds[0]:.2f} s, then a median of {statistics.median(seconds[1:]):.2f} s")


def repeat(policy: Policy) -> None:
    """The corpus five times, with new seeds each time. A GPU gets the cases that are nearest to the tolerance."""

    def is_wrong(case: dict) -> bool:
        terms = policy.with_(timing=False, backward=case.get("backward", False))
        terms = terms.with_(timeout_s=3) if case["kind"] == "hang" else terms
        task, candidate = tasks.read_task(CORPUS / case["task"]), tasks.read_candidate(CORPUS / case["candidate"])
        if (verdict := referee.judge(task, candidate, terms)).verdict != f"{case['expect']}ed":
            print(case["kind"], verdict.seed, verdict.reason)
        return verdict.verdict != f"{case['expect']}ed"

    on_cpu = policy.device == "cpu"
    cases = [case for case in json.loads((CORPUS / "cases.json").read_text()) if on_cpu or case["kind"] in CLOSE_CALLS]
    with ThreadPoolExecutor(1 if on_cpu else 6) as pool:
        print(f"{sum(pool.map(is_wrong, cases * 5))} wrong verdicts in {5 * len(cases)}")


@contextmanager
def at_most_80_gb(device: str) -> Iterator[None]:
    """On a larger card, another process holds the rest of its memory."""
    with subprocess.Popen(
        [sys.executable, "-c", BALLAST, device], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        task = relu_task(8, 8)
        referee.judge(task, referee.reference_as_candidate(task), Policy(device=device, timing=False))
        print(holder.stdout.readline().decode().strip())
        yield


def large(policy: Policy) -> None:
    """A 6.4 GB input on a GPU of 80 GB, with the time at which each step began."""
    with at_most_80_gb(policy.device):
        started = time.monotonic()

        def show(line: str) -> None:
            print(f"{time.monotonic() - started:6.2f} s  {line}")

        verdict = referee.judge(relu_task(4096, 393216), kernel_for(policy), policy.with_(baselines=("compile",)), show)
        show(verdict.with_(probes=[probe for probe in verdict.probes if probe.outcome != "passed"]).model_dump_json())


FIGURES = {figure.__name__: figure for figure in (fairness, latency, repeat, large)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", nargs="+", choices=FIGURES)
    parser.add_argument("--device")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in options.figures:
        print(f"-- {name}, at {time.strftime('%X')}")
        FIGURES[name](Policy(device=resolve_device(options.device), baselines=("eager",)))
