"""The warp-specialised GEMM beside cuBLAS, in bf16, on the shapes of 1B and 8B models. It needs Hopper.

python benchmarks/gemm.py [KIND...]

Ours is the best of its seed schedules. cuBLAS has no epilogue, and for SwiGLU gets both weights as one. In fp8
it is `_scaled_mm`, with a scale for each row and column. The two take turns, as CUDA graphs, so that both meet the
same clock. Each row is a line of JSON.
"""

import functools
import itertools
import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F

from kernelwright.compiler.api import Choices, Plan, backend_for, build_step, describe, describe_arguments
from kernelwright.compiler.frontend.capture.inference import capture
from kernelwright.tasks.pickling import FunctionModule
from kernelwright.toolchain.device import exclusive

ROWS, DEVICE = (512, 2048, 16384), "cuda:0"
SHAPES = {
    "none": [(2048, 2048), (8192, 2048), (2048, 8192), (4096, 4096), (14336, 4096), (4096, 14336)],
    "SwiGLU": [(8192, 2048), (14336, 4096)],
    "residual": [(2048, 8192), (4096, 14336)],
    "fp8": [(4096, 4096), (14336, 4096)],
}
FUNCTIONS = {
    "none": lambda x, w: F.linear(x, w),
    "SwiGLU": lambda x, w, v: F.silu(F.linear(x, w)) * F.linear(x, v),
    "residual": lambda x, w, y: F.linear(x, w) + y,
    "fp8": lambda x, w, rows, columns: torch._scaled_mm(x, w.T, rows, columns, out_dtype=torch.bfloat16),
}


def operands(epilogue, m, n, k, device):
    shapes = [(m, k), (n, k), *{"SwiGLU": [(n, k)], "residual": [(m, n)]}.get(epilogue, [])]
    made = tuple(torch.randn(each, dtype=torch.bfloat16, device=device) * k**-0.25 for each in shapes)
    if epilogue != "fp8":
        return made
    return *(each.to(torch.float8_e4m3fn) for each in made), *(torch.rand(x, device=device) for x in ((m, 1), (1, n)))


def built(backend, kinds):
    """For each case, the places of the kernel's operands, and each seed's function."""
    found = {}
    with ThreadPoolExecutor(3) as pool:
        for epilogue, m in itertools.product(kinds, ROWS):
            for n, k in SHAPES[epilogue]:
                arguments = describe_arguments(operands(epilogue, m, n, k, DEVICE), {})
                region = capture(FunctionModule(FUNCTIONS[epilogue]), arguments, torch.device(DEVICE))
                plan = Plan([region], Choices(family="wgmma"), backend)
                (kernel,), inputs = plan.kernels.values(), list(plan.programs[0].inputs.values())
                viewed = {x.writes[0]: x.reads[0] for x in plan.programs[0].steps if x is not kernel}  # fp8 as bytes
                builds = {x: pool.submit(build_step(kernel, x, backend, DEVICE)) for x in backend.seeds(kernel)}
                found[epilogue, m, n, k] = [inputs.index(viewed.get(x, x)) for x in kernel.reads], builds
    return found


def milliseconds(calls, rounds):
    graphs, times = [torch.cuda.CUDAGraph() for _ in calls], [[] for _ in calls]
    for graph, call in zip(graphs, calls, strict=True):
        call()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            graph.capture_begin()
            call(), call()
            graph.capture_end()
    for turn, at in itertools.product(range(rounds), range(len(calls))):
        at = (turn + at) % len(calls)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graphs[at].replay(), start.record(), graphs[at].replay(), end.record(), end.synchronize()
        times[at].append(start.elapsed_time(end) / 2)
    return list(map(statistics.median, times))


def rows(kernels):
    for (epilogue, m, n, k), (places, builds) in kernels.items():
        given, out = operands(epilogue, m, n, k, DEVICE), torch.empty(m, n, dtype=torch.bfloat16, device=DEVICE)
        calls = [functools.partial(x.result().run, *(given[at] for at in places), out) for x in builds.values()]
        _, best = min(zip(milliseconds(calls, 6), itertools.count()))
        weights = torch.cat(given[1:]) if epilogue == "SwiGLU" else given[1]
        library = (FUNCTIONS["fp8"], *given) if epilogue == "fp8" else (F.linear, given[0], weights)
        ours, cublas = milliseconds([calls[best], functools.partial(*library)], 16)
        torch.testing.assert_close(out, FUNCTIONS[epilogue](*given), rtol=0.03, atol=0.1)
        shape, schedule = f"{m} x {n} x {k}", describe(list(builds)[best])
        yield {"epilogue": epilogue, "shape": shape, "ours_ms": ours, "cublas_ms": cublas, "schedule": schedule}


if __name__ == "__main__":
    made = built(backend_for(DEVICE), sys.argv[1:] or SHAPES)
    with exclusive(DEVICE):
        for row in rows(made):
            print(json.dumps(row), flush=True)
