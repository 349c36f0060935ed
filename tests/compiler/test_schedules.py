"""Every kind of schedule must give eager's answer, and Triton's must compile for real GPUs."""

import math
import os
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, LANGUAGES, assert_builds, check, device_for, moved, plan_for

from kernelwright.compiler.codegen.cpp import schedule as cpp
from kernelwright.compiler.codegen.cpp.backend import CppBackend
from kernelwright.compiler.codegen.row_split import split
from kernelwright.compiler.codegen.triton import schedule as triton_schedule
from kernelwright.compiler.fusion import Choices


def seeded(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def masked_rows():
    x = 30 * seeded(3, 203)
    x[0, :150], x[1, 100:], x[2, 7] = -math.inf, -math.inf, math.nan
    return x


ROWS = {
    "softmax": (lambda x: (x.softmax(1), x.logsumexp(1)), masked_rows),
    "layer_norm": (lambda x: F.layer_norm(x + 50, (203,), x[0], x[1]), lambda: seeded(3, 203)),
    "argmax": (lambda x: x.round().max(1), masked_rows),
    "columns": (lambda x: (x / x.norm(dim=0), x.argmin(0)), lambda: seeded(203, 37)),
    "scan": (lambda x: (x * x).cumsum(1) / x.abs().sum(1, keepdim=True), lambda: seeded(3, 203)),
    "three_phases": (lambda x: (x - x.amax()).abs() / (x - x.mean()).abs().sum(), lambda: seeded(7, 29)),
    "channels": (lambda x: F.batch_norm(x, None, None, training=True), lambda: seeded(6, 3, 34)),
}
GRIDS = {
    "stencil": (
        lambda u: u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] * u[1:-1, :-2] - u[1:-1, 1:-1],
        lambda: seeded(21, 150),
    ),
    "pool": (lambda x: F.max_pool2d(x, 3, 1, 1), lambda: seeded(2, 11, 70)),
    "transpose": (lambda x: x.t().contiguous() + 1, lambda: seeded(37, 70)),
}
CASES = ROWS | GRIDS


def by_hand(language, name):
    """Schedules that the sizes of a quick test would not otherwise reach."""
    if language == "cpp":
        new = cpp.Schedule
        rows = [new(chunk=48), new(chunk=68, vector=1), new(vectors=2, rows=2), new(keep=True, stream=True)]
        return rows if name in ROWS else [new(rows=4), new(vectors=2, stream=True), new(vector=1)]
    new = triton_schedule.Schedule
    held = {"sweep": 64, "chunk": 64, "warps": 1}
    rows = [new(2, 32, 1), new(sweep=16, chunk=64, warps=1), new(2, **held), new(**held, lag=5, evict=True)]
    rows += [new(2, **held, lag=4, narrow=True)] + [new(**held, lag=0)] * GPU  # the interpreter runs programs in turn
    return rows if name in ROWS else [new(128, width=32, unroll=4), new(64, warps=1, width=64, unroll=2), new(256)]


def schedules_of(plan, language, name):
    (key, kernel), *_ = plan.kernels.items()
    backend, chooser = plan.backend, random.Random(name)
    wanted = [
        each
        for each in by_hand(language, name)
        if language == "cpp" or backend.generator(kernel).is_valid(kernel, each)
    ]
    walked = backend.seeds(kernel)[0]
    for _ in range(3):
        walked = chooser.choice(list(backend.neighbours(kernel, walked)) or [walked])
    return [plan.defaults() | {key: schedule} for schedule in dict.fromkeys([*wanted, walked])]


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("name", CASES)
def test_schedules_agree_with_eager(name, language):
    function, make = CASES[name]
    plan = plan_for(function, moved((make(),), device_for(language)), language)
    assert len(plan.kernels) == 1
    schedules = schedules_of(plan, language, name)
    assert len(schedules) >= 2
    for each in schedules:
        check(function, make(), language=language, plan=plan, schedules=each, slack=16 if name == "layer_norm" else 2)


def test_softmax_and_norms_split_into_two_phases():
    for name in ("softmax", "layer_norm"):
        function, make = CASES[name]
        plan = plan_for(function, (make(),), "cpp")
        (kernel,) = plan.kernels.values()
        assert len(plan.backend.render(kernel, cpp.Schedule(chunk=48), "kernel").functions) == 2


@pytest.mark.parametrize("language", LANGUAGES)
def test_swept_windows(language):
    check(lambda x: F.avg_pool2d(x, 3, 2, 1), seeded(2, 3, 9, 40), language=language, choices=Choices(unrolled_taps=0))


def everything(x, half):
    return x.softmax(1).erf().cumsum(1), x.argmax(1), F.max_pool1d(x, 3, 2, 1).tanh(), (half * 2).log(), x.sin() ** x


@pytest.mark.parametrize(("lanes", "flags"), [(8, "-mno-avx512f"), (4, "-mno-avx"), (16, "-mno-avx")])
def test_other_vector_widths(lanes, flags, monkeypatch, tmp_path):
    """Narrower instruction sets take the portable paths, as NEON does."""
    if os.uname().machine == "x86_64":
        (wrapper := tmp_path / "c++").write_text(f'#!/bin/sh\nexec g++ "$@" {flags}\n')
        wrapper.chmod(0o755)
        monkeypatch.setenv("CXX", str(wrapper))
    monkeypatch.setenv("KERNELWRIGHT_CACHE", str(tmp_path))
    args = (seeded(5, 37), seeded(41).half())
    plan = plan_for(everything, args, "cpp", backend=CppBackend(lanes))
    check(everything, *args, language="cpp", plan=plan, slack=2)


def test_triton_compiles_for_nvidia_and_amd():
    plan = plan_for(everything, moved((seeded(5, 37), seeded(41).half()), device_for("triton")), "triton")
    jobs = [(plan, plan.defaults())]
    for name in ("softmax", "argmax", "scan", "pool"):
        plan = plan_for(CASES[name][0], moved((CASES[name][1](),), device_for("triton")), "triton")
        jobs += [(plan, schedules) for schedules in schedules_of(plan, "triton", name)[:4:3]]
    assert_builds(jobs, "sm_90", "gfx942")


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    x = torch.randint(-100, 100, (3, 2**30 + 5), dtype=torch.int8, device="cuda")
    for function in (lambda x: x + 1, lambda x: x.amax(0), lambda x: x.flip(1)[:, -77:].sum(1)):
        check(function, x, language="triton")


def rows_kept(x, ids, flags):
    return torch.where(flags[:, None] >= 0, x[ids], 0)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="builds for AVX-512")
@pytest.mark.parametrize(
    ("lanes", "dtype"), [(16, torch.float32), (16, torch.int32), (8, torch.float64), (8, torch.float32)]
)
def test_a_whole_vector_chosen_by_a_scalar_builds_for_avx512(lanes, dtype, monkeypatch, tmp_path):
    """g++ 12 and 13 crash if they turn that branch into a conditional move."""
    flags = "-march=x86-64-v4 -mprefer-vector-width=512"
    (wrapper := tmp_path / "c++").write_text(
        f'#!/bin/sh\ncat > "$0.cpp" && g++ "$@" {flags} < "$0.cpp" && exec g++ "$@" < "$0.cpp"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    monkeypatch.setenv("KERNELWRIGHT_CACHE", str(tmp_path))
    args = ((seeded(40, lanes) * 9).to(dtype), torch.arange(70) % 40, torch.arange(70) % 5 - 2)
    check(rows_kept, *args, language="cpp", plan=plan_for(rows_kept, args, "cpp", backend=CppBackend(lanes)))


@pytest.mark.parametrize("language", LANGUAGES)
def test_elements_that_need_no_sum_are_stored_with_its_partial_results(language):
    def with_sums(x):
        y = x.sin() * 2
        return y, y.sum(1), y.var(1)

    x = moved(torch.randn(3, 300), device_for(language))
    plan = plan_for(with_sums, (x,), language)
    ((key, kernel),) = plan.kernels.items()
    first, last = split(kernel, 64)
    assert [each.numel for each in last.writes] == [3, 3] and 900 in [each.numel for each in first.writes]
    schedule = cpp.Schedule(chunk=64) if language == "cpp" else replace(plan.defaults()[key], chunk=64, sweep=16)
    check(with_sums, x, language=language, plan=plan, schedules={key: schedule})
