"""Runs functions through the compiler, on each back end, and compares them with eager PyTorch."""

import copy
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import interpreted_triton
import numpy
import torch
from torch.utils._pytree import tree_flatten, tree_map

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    interpreted_triton.install()

from kernelwright.compiler.codegen.cpp.backend import CppBackend  # noqa: E402
from kernelwright.compiler.codegen.loader import run_source  # noqa: E402
from kernelwright.compiler.codegen.triton.backend import TritonBackend  # noqa: E402
from kernelwright.compiler.frontend.arguments import describe_arguments  # noqa: E402
from kernelwright.compiler.frontend.capture.inference import capture  # noqa: E402
from kernelwright.compiler.fusion import Choices  # noqa: E402
from kernelwright.compiler.pipeline import Plan  # noqa: E402
from kernelwright.compiler.target import gpu_target, target_of  # noqa: E402
from kernelwright.tasks.pickling import FunctionModule  # noqa: E402

LANGUAGES = ["cpp", "triton"]


def device_for(language):
    return torch.device("cuda", 0) if GPU and language == "triton" else torch.device("cpu")


def backend_for(language):
    if language == "cpp":
        return CppBackend()
    return TritonBackend(target_of("cuda:0") if GPU else hopper(4))


def hopper(sm_count):
    return gpu_target((9, 0), sm_count, 227 << 10)


def moved(value, device):
    def move(tensor):
        if not isinstance(tensor, torch.Tensor):
            return tensor
        storage = tensor.untyped_storage().clone().to(device=device)
        empty = torch.empty(0, dtype=tensor.dtype, device=device)
        return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    return tree_map(move, value)


def plan_for(target, args, language, kwargs=None, choices=None, backend=None):
    module = target if isinstance(target, torch.nn.Module) else FunctionModule(target)
    arguments = describe_arguments(args, kwargs or {})
    return Plan(
        [capture(module, arguments, device_for(language))], choices or Choices(), backend or backend_for(language)
    )


def load(plan, target, schedules=None):
    """The fast module, and a list that grows each time that the kernels run."""
    source = plan.source("", plan.render(schedules or plan.defaults()))
    namespace = run_source(source)
    if not GPU and "libdevice" in namespace:
        namespace["libdevice"] = interpreted_triton.InterpretedLibdevice()
    if "_library" in namespace:
        plan.backend.build(namespace, [])
    runs = []

    def counted(guard):
        def operands(*call):
            runs.extend([1] * ((found := guard(*call)) is not None))
            return found

        return operands

    namespace.update({name: counted(each) for name, each in namespace.items() if name.startswith("_operands")})
    return types.SimpleNamespace(
        fast=namespace["ModelNew"](target), make=namespace["ModelNew"], runs=runs, source=source
    )


def build_offline(jobs, *flags):
    """What offline_triton.py says of each function of each (back end, functions, targets), for each target."""
    short = {torch.float32: "fp32", torch.float16: "fp16", torch.int32: "i32", torch.int64: "i64", torch.bool: "i1"}
    short |= {torch.bfloat16: "bf16", torch.int8: "i8", torch.uint8: "u8", torch.float64: "fp64"}
    sections = [
        [backend.section(functions), [[f.name, [f"*{short[b.dtype]}" for b in f.buffers]] for f in functions], targets]
        for backend, functions, targets in jobs
    ]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("offline_triton.py"), *flags]
    done = subprocess.run(command, input=json.dumps(sections), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    found = list(map(json.loads, done.stdout.splitlines()))
    assert len(found) == sum(len(functions) * len(targets) for _, functions, targets in sections)
    return found


def assert_builds(jobs, *targets):
    """Compiles the Triton kernels of each (plan, schedules) for GPUs that need not be here."""
    jobs = [
        (plan.backend, [f for built in plan.render(schedules).values() for f in built.rendered.functions], targets)
        for plan, schedules in jobs
    ]
    assert min(build_offline(jobs)) > 1000


def assert_same(actual, expected, slack=1):
    (actual, actual_tree), (expected, expected_tree) = tree_flatten(actual), tree_flatten(expected)
    assert actual_tree == expected_tree
    for ours, theirs in zip(actual, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs
        elif not (theirs.is_floating_point() or theirs.is_complex()):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        else:
            tolerance = torch.finfo(theirs.dtype).eps * (16 if theirs.dtype.itemsize > 2 else 4) * slack
            finite = theirs[theirs.isfinite()].abs().double()
            scale = finite.median().item() + finite.mean().clamp(max=10).item() if finite.numel() else 0
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def check(target, *args, language, kwargs=None, choices=None, schedules=None, slack=1, plan=None):
    """Compile and run; results, strides and changed arguments must be eager's. Returns the plan."""
    device = device_for(language)
    args, kwargs = moved((args, kwargs or {}), device)
    reference = target
    if isinstance(target, torch.nn.Module):
        target = copy.deepcopy(target).to(device)
        reference = copy.deepcopy(target)
    plan = plan or plan_for(target, args, language, kwargs, choices)
    loaded = load(plan, target, schedules)
    their_args, their_kwargs = moved((args, kwargs), device)
    with torch.no_grad(), numpy.errstate(all="ignore"):
        expected, actual = reference(*their_args, **their_kwargs), loaded.fast(*args, **kwargs)
    assert loaded.runs == [1], "the guards refused the example"
    assert_same(actual, expected, slack)
    assert_same((args, kwargs), (their_args, their_kwargs), slack)
    if reference is not target:
        assert_same(dict(target.state_dict()), dict(reference.state_dict()), slack)
    return plan
