"""Default schedules fit each kind of GPU, by Triton's own allocators and with no GPU here."""

import torch
import torch.nn.functional as F
from compiling import build_offline, device_for, moved, plan_for

from kernelwright.compiler.codegen.triton.backend import TritonBackend
from kernelwright.compiler.fusion import Choices
from kernelwright.compiler.pipeline import Plan
from kernelwright.compiler.target import gpu_target

GPUS = {"sm_80": (108, 163), "sm_89": (58, 99), "sm_90": (132, 227), "sm_100": (148, 227), "sm_120": (170, 99)}
"""Multiprocessors, and the kB of shared memory that a block can have."""


def attention(query, keys, values):
    return torch.softmax(query @ keys.mT, -1) @ values


def gated_loop(gates, matrix, hidden):
    for given in gates:
        keep, new, show = torch.baddbmm(given, hidden, matrix).chunk(3, -1)
        hidden = keep.sigmoid() * hidden + new.tanh() * show
    return hidden


CASES = {
    "matmul": (lambda a, b: (a @ b).relu(), torch.float32, (1024, 2048), (2048, 2048)),
    "half matmul": (lambda a, b: (a @ b).relu(), torch.bfloat16, (4096, 2048), (2048, 4096)),
    "convolution": (lambda a, b: F.conv2d(a, b, padding=1), torch.float32, (8, 64, 56, 56), (128, 64, 3, 3)),
    "attention": (attention, torch.float32, *[(8, 1024, 128)] * 3),
    "wide attention": (attention, torch.float32, *[(8, 1024, 256)] * 3),
    "half attention": (attention, torch.bfloat16, *[(8, 1024, 128)] * 3),
    "loop": (gated_loop, torch.bfloat16, (6, 2, 19, 384), (2, 128, 384), (2, 19, 128)),
    "padded loop": (gated_loop, torch.float32, (6, 2, 19, 210), (2, 70, 210), (2, 19, 70)),
    "long rows": (lambda x: x.softmax(-1), torch.float32, (16, 393216)),
    "transpose": (lambda x: x.t().contiguous(), torch.float64, (512, 512)),
}


def backend_for(gpu):
    return TritonBackend(gpu_target((int(gpu[3:-1]), int(gpu[-1])), GPUS[gpu][0], GPUS[gpu][1] << 10))


def test_default_schedules_fit_in_shared_and_tensor_memory():
    jobs, labels, stages = [], [], {}
    for name, (function, dtype, *shapes) in CASES.items():
        args = moved([torch.empty(shape, dtype=dtype) for shape in shapes], device_for("triton"))
        regions = plan_for(function, args, "triton").regions
        for gpu in GPUS:
            first = Plan(regions, Choices(), backend := backend_for(gpu))
            kernels = {key: each for plan in (first, *first.by_family()) for key, each in plan.kernels.items()}
            for kernel in (each for each in kernels.values() if each.dot or len(shapes) == 1):
                functions = backend.render(kernel, schedule := backend.seeds(kernel)[0], "kernel").functions
                jobs.append((backend, functions, [gpu]))
                labels += [(name, gpu, schedule)] * len(functions)
                stages[name, gpu] = min(getattr(schedule, "stages", 0), stages.get((name, gpu), 9))
    assert {name for name, *_ in labels} == set(CASES)
    for (name, gpu, schedule), (shared, tensor) in zip(labels, build_offline(jobs, "--memory"), strict=True):
        assert shared <= GPUS[gpu][1] << 10 and (tensor or 0) <= 512, (name, gpu, schedule)
    assert all(stages[name, gpu] > 1 for name in ("matmul", "half matmul", "half attention") for gpu in GPUS)
