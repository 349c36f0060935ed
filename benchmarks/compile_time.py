"""Is compile time linear in the size of the graph? CPU time for unrolled loops of growing length.

python benchmarks/compile_time.py [--ops 500,1000,2000,4000] [--only NAME] [--no-build]
"""

import argparse
import itertools
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from kernelwright.compiler.codegen.backends import backend_for
from kernelwright.compiler.codegen.loader import run_source
from kernelwright.compiler.frontend.arguments import describe_arguments
from kernelwright.compiler.frontend.capture.inference import capture
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.pipeline import Plan
from kernelwright.tasks.pickling import FunctionModule

Tensor = torch.Tensor


def unrolled(count: int) -> list[int]:
    """A loop over a `range` would be traced once."""
    return list(range(count))


def pointwise(x: Tensor, ops: int) -> Tensor:
    y = x
    for _ in unrolled(ops // 4):
        y = y + 0.01 * (x - y.tanh())
    return y


def stencil(x: Tensor, ops: int) -> Tensor:
    for _ in unrolled(ops // 5):
        x = 0.5 * F.pad(x[:, 2:] + x[:, :-2], (1, 1))
    return x


def recurrence(x: Tensor, ops: int) -> Tensor:
    y, state = x.new_zeros(len(x), ops // 5), x[:, 0]
    for step in unrolled(ops // 5):
        state = torch.tanh(state + x[:, step])
        y[:, step] = state
    return y


def reductions(x: Tensor, ops: int) -> Tensor:
    for step in unrolled(ops // 3):
        x = x / (x.sum(step % 2, keepdim=True) + 1)
    return x


def cpu_seconds() -> float:
    """Of this process and of the C++ compiler."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def stages(loop: Callable[[Tensor, int], Tensor], ops: int, build: bool) -> list[float]:
    marks = [cpu_seconds()]

    def done(result: Any) -> Any:
        marks.append(cpu_seconds())
        return result

    x, backend = torch.empty(64, 2048), backend_for("cpu")
    region = done(capture(FunctionModule(lambda x: loop(x, ops)), describe_arguments((x,), {}), x.device))
    plan = Plan([region], Choices(), backend)
    source = done(plan.source("", plan.render(plan.defaults())))
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["KERNELWRIGHT_CACHE"] = empty_cache
        done(build and backend.build(run_source(source), []))
    return [after - before for before, after in itertools.pairwise(marks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", default="500,1000,2000,4000")
    parser.add_argument("--only")
    parser.add_argument("--no-build", action="store_true", help="leave out the C++ compiler")
    options = parser.parse_args()
    stages(pointwise, 8, build=False)  # torch.export's imports
    print("loop          ops  capture, s  fuse and emit, s  C++ compiler, s  ms for each op")
    for loop in (pointwise, stencil, recurrence, reductions):
        for ops in map(int, options.ops.split(",")) if options.only in (None, loop.__name__) else ():
            first, second, third = seconds = stages(loop, ops, not options.no_build)
            each = 1e3 * sum(seconds) / ops
            print(f"{loop.__name__:10} {ops:6} {first:11.2f} {second:17.2f} {third:16.2f} {each:15.2f}", flush=True)


if __name__ == "__main__":
    main()
