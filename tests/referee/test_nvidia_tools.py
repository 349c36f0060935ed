"""Each of these starts a new interpreter under one of NVIDIA's tools, which is slow."""

import shutil

import pytest
from referee.judged import candidate, judge, task
from referee.test_gpu import SCALE, TRITON, launching, scale_kernel

from kernelwright import profile, referee
from kernelwright.core.policy import Policy

pytestmark = pytest.mark.gpu

RELU_IN_PLACE = f"""{TRITON}
@triton.jit
def relu(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.maximum(tl.load(x + at, at < n), 0.0), at < n)

def relu_(x):
    relu[(triton.cdiv(x.numel(), 1024),)](x, x.numel(), BLOCK=1024)
    return x
"""


def test_profile_names_the_kernel():
    found = referee.profile(SCALE, launching(scale_kernel()), Policy(device="cuda:0", timeout_s=20))
    assert (found.kernels[0].name, found.kernels[0].own) == ("scale", True), found
    assert found.kernels[0].counters or found.warnings or not shutil.which("ncu")
    print(found.warnings, found.kernels[0])


def test_a_profile_of_plain_pytorch_has_no_kernels_of_its_own():
    found = profile(SCALE, device="cuda:0")
    assert found.kernels
    assert not any(each.own for each in found.kernels)


@pytest.mark.parametrize(("forward", "own"), [("x: relu_(x @ x)", ["relu"]), ("x: relu_((x @ x).relu())", [])])
def test_a_profile_counts_a_kernel_in_place_if_it_changes_anything_on_large_values(forward, own):
    positive = task("x: (x @ x).relu()", "torch.rand(512, 512)")
    found = profile(positive, candidate(forward, top=RELU_IN_PLACE), device="cuda:0")
    assert [each.name for each in found.kernels if each.own] == own


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_the_sanitizer_finds_a_stray_read():
    stray = scale_kernel().replace("tl.load(x + at, at < n)", "tl.load(x + at, at < n + 64)")
    verdict = judge(SCALE, launching(stray), device="cuda:0", sanitize=True, timeout_s=20)
    assert "Invalid __global__ read" in verdict.reason, verdict.warnings
