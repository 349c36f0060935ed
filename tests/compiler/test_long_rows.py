"""Long rows in CUDA C++: on a Hopper if it is here, and otherwise emulated."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, check, device_for, moved, plan_for
from emulated_hopper import hopper_backend

from kernelwright.compiler.codegen.cuda import cluster_rows
from kernelwright.compiler.codegen.cuda.backend import CudaBackend
from kernelwright.compiler.codegen.cuda.cluster_rows import Cluster
from kernelwright.compiler.codegen.loader import run_source
from kernelwright.search.autotune import winners
from kernelwright.store import Store

pytestmark = pytest.mark.skipif(GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper, or no GPU")


def normed(x, residual, weight):
    total = x + residual
    return F.rms_norm(total, weight.shape, weight), total.amax(-1)


def with_specials(*shape):
    x = torch.randn(shape)
    x[0, -1], x[1, 7], x[2, :300] = math.nan, math.inf, -math.inf
    return x


CASES = {
    "softmax": (lambda x: x.softmax(1), lambda: [with_specials(4, 1204)], Cluster(4, 64)),
    "odd length": (lambda x: x / x.abs().mean(1, keepdim=True), lambda: [torch.randn(3, 1001)], Cluster(8, 64)),
    "one row, one block": (lambda x: x.log_softmax(0), lambda: [torch.randn(2002)], Cluster(1, 128)),
    "two tensors": (
        normed,
        lambda: [torch.randn(3, 1016).bfloat16(), torch.randn(3, 1016), torch.randn(1016)],
        Cluster(2, 64),
    ),
    "groups": (
        lambda x, w: F.group_norm(x, 2, w, w).relu(),
        lambda: [torch.randn(2, 6, 10, 28).half(), torch.randn(6).half()],
        Cluster(2, 128),
    ),
    "in place, unaligned": (
        lambda x: x.sub_(x.amax(1, keepdim=True)),
        lambda: [torch.randn(1 + 3 * 800)[1:].view(3, 800)],
        Cluster(2, 64),
    ),
    "a loss": (lambda x: x[:, 2:].logsumexp(1), lambda: [torch.randn(3, 1004)], Cluster(4, 64)),
    "cumsum": (
        lambda x, m: (x * m).cumsum(1) + x,
        lambda: [torch.rand(2, 1204), torch.rand(2, 1204) > 0.5],
        Cluster(1, 64),
    ),
    "reversed": (lambda x: x.flip(1).cumsum(1).flip(1), lambda: [with_specials(4, 1200)], Cluster(1, 128)),
    "cumprod": (lambda x: x.cumprod(1), lambda: [1 + torch.randn(2, 777) / 50], Cluster(1, 64)),
}


@pytest.fixture
def short_rows_count(monkeypatch):
    monkeypatch.setattr(cluster_rows, "LONG_ROW", 500)


def planned(function, args):
    return plan_for(function, moved(args, device_for("triton")), "triton", backend=hopper_backend())


@pytest.mark.parametrize("name", CASES)
def test_they_are_right_and_nvrtc_builds_them(name, short_rows_count):
    torch.manual_seed(0)
    function, inputs, cluster = CASES[name]
    plan = planned(function, args := tuple(inputs()))
    ((key, kernel),) = plan.kernels.items()
    assert plan.backend.generator(kernel).clusters.is_valid(kernel, cluster)
    check(function, *args, language="triton", plan=plan, schedules={key: cluster}, slack=4)
    functions = plan.render({key: cluster})[key].rendered.functions
    assert run_source(CudaBackend.cuda_section(plan.backend, functions))["_cuda"].compile().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("function", "shape", "blocks"),
    [
        (lambda x: x.softmax(1), (2, 393216), [8]),
        (lambda x: x.softmax(1), (2, 50257), [4, 2]),
        (lambda x: x.softmax(1), (2, 1 << 20), []),
        (lambda x: x.softmax(0), (20000, 2), []),
        (lambda x: x.sum(1), (2, 20000), []),
        (lambda x: x.cumsum(1), (2, 20000), [1, 1]),
    ],
)
def test_they_are_offered_beside_triton_where_a_row_fits_and_lies_in_order(function, shape, blocks):
    plan = planned(function, (torch.empty(shape),))
    first, *others = plan.backend.seeds(*plan.kernels.values())
    assert not isinstance(first, Cluster)
    assert [each.blocks for each in others if isinstance(each, Cluster)] == blocks


def test_a_winner_in_either_language_is_remembered(short_rows_count, tmp_path):
    plan, store = planned(lambda x: x.softmax(1), (torch.empty(2, 1000),)), Store(tmp_path / "timings.sqlite")
    for schedules in (plan.defaults(), dict.fromkeys(plan.kernels, Cluster(2, 64))):
        winners.keep(store, plan, plan, schedules, {})
        assert winners.recall(store, plan)[1] == schedules
