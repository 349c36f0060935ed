"""What a call costs on the host: the guards of a 32-layer Llama, and on a GPU, replay against launching.

python benchmarks/host_time.py [--device cuda]
"""

import argparse
import time

import torch
import transformers

from kernelwright.compiler.codegen.backends import backend_for
from kernelwright.compiler.codegen.loader import run_source
from kernelwright.compiler.emit.module import module_source
from kernelwright.compiler.frontend.arguments import describe_arguments
from kernelwright.compiler.frontend.capture.inference import capture
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.pipeline import Plan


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
    x = torch.randint(50, (1, 8), device=parser.parse_args().device)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=32, use_cache=False)
    model = transformers.LlamaModel(config).to(x.device).eval()
    region = capture(model, describe_arguments((x,), {}), x.device)
    plan = Plan([region], Choices(), backend_for(str(x.device), None))
    (program,), built = plan.programs, plan.render(plan.defaults())
    by_kernel = {kernel: built[kernel.fingerprint] for kernel in program.all_kernels}
    generated = run_source(module_source("", [(region, program)], by_kernel, plan.backend, replay=True))

    fast, run = generated["ModelNew"](model), generated["_run"]
    if x.is_cuda:
        print(f"eager: {microseconds(lambda: model(x), torch.cuda.synchronize):.0f} us")
        print(f"replayed: {microseconds(lambda: fast(x), torch.cuda.synchronize):.0f} us")
        generated["_replay"] = lambda model, operands: generated["_run"](*operands)
        print(f"launched one by one: {microseconds(lambda: fast(x), torch.cuda.synchronize):.0f} us")
    kept = []

    def run_once(*operands):
        kept[:] = kept or [run(*operands)]
        return kept[0]

    generated["_run"] = run_once
    print(f"a call less its kernels, with {len(list(model.modules()))} modules: {microseconds(lambda: fast(x)):.0f} us")
    assert kept, "the guards refused the call"


if __name__ == "__main__":
    with torch.no_grad():
        main()
