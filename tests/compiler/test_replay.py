"""Host time on a GPU: CUDA-graph replay, and literals that stay on the device."""

import gc
import random
import threading
import types

import pytest
import torch
from compiling import assert_same, backend_for, check, plan_for
from torch import nn

from kernelwright.compiler.api import Choices, Plan, describe_arguments
from kernelwright.compiler.codegen.loader import run_source
from kernelwright.compiler.emit.module import module_source
from kernelwright.compiler.emit.replay import can_replay
from kernelwright.compiler.frontend.capture.inference import capture

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def no_gradients_or_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = nn.Conv1d(4, 4, 3, padding=1), nn.Linear(16, 8)

    def forward(self, x):
        return self.linear(self.convolution(x).relu()).tanh()


def sample():
    return torch.randn(2, 4, 16, device="cuda")


def replayed_source(target):
    plan = plan_for(target, (sample(),), "triton")
    (region,), (program,), built = plan.regions, plan.programs, plan.render(plan.defaults())
    assert can_replay(region, program)
    by_kernel = {kernel: built[kernel.fingerprint] for kernel in program.kernels}
    return module_source("", [(region, program)], by_kernel, plan.backend, replay=True)


@pytest.fixture(scope="module")
def source():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return replayed_source(Net().cuda())


def loaded(source, target):
    """`runs` grows whenever kernels are launched from Python."""
    namespace, runs = run_source(source), []
    replay, run = namespace["_replay"], namespace["_run"]
    replay.run = lambda *operands: runs.append(1) or run(*operands)
    return types.SimpleNamespace(fast=namespace["ModelNew"](target), model=target, runs=runs, replay=replay)


@pytest.fixture
def net(source):
    return loaded(source, Net().cuda())


def agrees(net, calls):
    """Makes some calls, checks them all afterwards, and returns how often the function itself ran."""
    inputs, before = [sample() for _ in range(calls)], len(net.runs)
    assert_same([net.fast(x) for x in inputs], [net.model(x) for x in inputs], slack=8)
    return len(net.runs) - before


def test_replays_follow_inputs_and_weights(net):
    with torch.inference_mode():
        assert agrees(net, 3) > 0
    assert agrees(net, 3) == 0
    net.model.linear.weight.mul_(2)
    assert agrees(net, 2) == 0
    for _ in range(2):
        net.model.linear.weight = nn.Parameter(torch.randn_like(net.model.linear.weight) / 4)
        assert agrees(net, 3) > 0
        torch.cuda.empty_cache()
        assert agrees(net, 2) == 0
    assert net.replay.problem is None
    del net.fast
    gc.collect()
    assert net.replay.recordings == {}


def test_threads_and_streams(net):
    inputs, results = [[sample() for _ in range(30)] for _ in range(3)], {}
    agrees(net, 3)
    torch.cuda.synchronize()

    def work(at):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream() if at else torch.cuda.default_stream()):
            results[at] = [net.fast(x) for x in inputs[at]]

    threads = [threading.Thread(target=work, args=(at,)) for at in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert_same([results[at] for at in range(3)], [[net.model(x) for x in each] for each in inputs], slack=8)
    assert net.replay.problem is None


def test_inside_the_callers_own_graph(net):
    agrees(net, 3)
    x, graph = sample(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = net.fast(x)
    x.copy_(sample())
    graph.replay()
    assert_same(result, net.model(x), slack=8)


def test_outputs_keep_their_strides_and_sharing():
    def views(x):
        y = x.exp()
        return y, y[:, 1::2], y.transpose(0, 2)

    net = loaded(replayed_source(views), views)
    agrees(net, 3)
    assert agrees(net, 2) == 0
    whole, part, turned = net.fast(sample())
    assert (part.stride(), turned.stride()) == ((64, 32, 1), (1, 16, 64))
    assert part.data_ptr() == whole[0, 1].data_ptr()


def test_what_cannot_be_replayed():
    def allowed(function, *more):
        plan = plan_for(function, (sample(), *more), "triton")
        return can_replay(plan.regions[0], plan.programs[0])

    assert not allowed(lambda x, scale: x * scale, 0.5)
    assert not allowed(lambda x, y: x * y, torch.tensor(0.5))
    assert not allowed(lambda x: x.mul_(2).sum())
    assert not allowed(lambda x: x + torch.rand_like(x))
    assert not allowed(lambda x: x[x > 0].exp())
    assert not allowed(lambda x: (x + 1, x[0]))


def test_literals_stay_on_the_device():
    def with_literals(x):
        scale = torch.tensor([1.0, 2, 3, 4], device=x.device)[:, None]
        return torch.min(x * scale, torch.tensor(0.5))[:, [2, 0, 1]] + torch.arange(16).to(x.device)

    plan = check(with_literals, sample(), language="triton")
    assert plan.left_to_pytorch() == []
    assert can_replay(plan.regions[0], plan.programs[0])


def test_a_failed_capture_spoils_nothing(net):
    run = net.replay.run
    net.replay.run = lambda *operands: (operands[0].sum().item(), run(*operands))[1]
    with pytest.warns(UserWarning, match="no CUDA graph"):
        agrees(net, 3)
    assert agrees(net, 2) == 2
    torch.cuda.empty_cache()
    assert torch.rand(4, device="cuda").isfinite().all()


def test_each_size_that_returns_gets_a_graph_in_the_same_memory():
    model, draw = nn.Sequential(*(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)) * 3).cuda(), random.Random(0)
    x = torch.randn(6, 40, 64, device="cuda")
    arguments = describe_arguments((x,), {}, {id(x): {0: "batch", 1: "length"}})
    plan = Plan([capture(model, arguments, x.device)], Choices(), backend_for("triton"))
    assert plan.is_launch_bound({})
    net = loaded(plan.source("", plan.render(plan.defaults()), replay=True), model)
    shapes = [(draw.randint(2, 30), draw.randint(2, 200), 64) for _ in range(40)]

    def runs():
        inputs, before = [torch.randn(each, device="cuda") for each in draw.sample(shapes, 40)], len(net.runs)
        assert_same([net.fast(each) for each in inputs], [model(each) for each in inputs], slack=8)
        torch.cuda.empty_cache()
        return len(net.runs) - before

    assert [bool(runs()) for _ in range(4)][::3] == [True, False]
    (kept,) = net.replay.recordings.values()
    assert net.replay.problem is None and kept.bytes <= 64 << 20
    kept.MOST = 10
    kept.by_sizes = dict(list(kept.by_sizes.items())[-10:])
    assert runs() and runs() and len(kept.by_sizes) == 10
    kept.bytes, shapes = kept.MOST_BYTES + 1, [(3, 333, 64)] * 40
    assert runs() == 40
