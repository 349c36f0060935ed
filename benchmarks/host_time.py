"""What a call costs on the host: the guards of a model with some 300 weights, and on a GPU, replay against launching.

python benchmarks/host_time.py [--device cuda]
"""

import argparse
import time

import torch
from torch import nn

from kernelwright.compiler import backends
from kernelwright.compiler.capture.arguments import describe_arguments
from kernelwright.compiler.capture.inference import capture
from kernelwright.compiler.emit.module import module_source
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.loader import run_source
from kernelwright.compiler.plan import Plan


def microseconds(call, wait=lambda: None):
    """The median, from an idle device to an idle device."""
    times = []
    for _ in range(100):
        wait()
        started = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - started)
    return sorted(times)[len(times) // 2] * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    x = torch.randn(1, 8, 16, 16, device=parser.parse_args().device)
    blocks = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(50))
    model = nn.Sequential(*blocks).to(x.device).eval()
    region = capture(model, describe_arguments((x,), {}), x.device)
    plan = Plan([region], Choices(), backends.for_device(str(x.device), None))
    (program,), built = plan.programs, plan.render(plan.defaults())
    by_kernel = {kernel: built[kernel.fingerprint] for kernel in program.kernels}
    generated = run_source(module_source("", [(region, program)], by_kernel, plan.backend, replay=True))

    def guards():
        return generated["_operands"](model, (x,), {})

    operands = guards()
    print(f"guards of {len(list(model.modules()))} modules and {len(operands)} tensors: {microseconds(guards):.0f} us")
    if x.is_cuda:
        fast = generated["ModelNew"](model)
        calls = {
            "eager": lambda: model(x),
            "launched one by one": lambda: generated["_run"](*guards()),
            "replayed": lambda: fast(x),
        }
        for name, call in calls.items():
            print(f"{name}: {microseconds(call, torch.cuda.synchronize):.0f} us")


if __name__ == "__main__":
    with torch.no_grad():
        main()
