"""Clipping and the optimizers' updates in a step, against PyTorch's own."""

import copy
import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import interpreted_triton
import numpy
import pytest
import torch
from compiling import device_for
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, Adam, AdamW

from kernelwright.train_step import triton_update, updates
from kernelwright.train_step.clipping import Clipping
from kernelwright.train_step.step import Step

OPTIMIZERS = {
    "plain SGD": lambda groups: SGD(groups, 0.1, maximize=True),
    "momentum": lambda groups: SGD(groups, 0.1, 0.9, dampening=0.2, weight_decay=0.1),
    "Nesterov": lambda groups: SGD(groups, 0.1, 0.8, nesterov=True),
    "Adam": lambda groups: Adam(groups, 0.01, (0.0, 0.9), weight_decay=0.1, amsgrad=True, maximize=True),
    "AdamW": lambda groups: AdamW(groups, 0.01, weight_decay=0.1),
    "fused AdamW": lambda groups: AdamW(groups, 0.01, fused=True),
}


@pytest.fixture(params=["cpp", "triton"])
def device(request, monkeypatch):
    if request.param == "triton" and not torch.cuda.is_available():
        monkeypatch.setattr(updates, "uses_kernel", lambda device: True)
        launch = triton_update.launch

        def within_bounds(rows, *rest, **settings):
            monkeypatch.setattr(interpreted_triton, "BY_ADDRESS", [each for row in rows for each in row])
            launch(rows, *rest, **settings)

        monkeypatch.setattr(triton_update, "launch", within_bounds)
    with numpy.errstate(all="ignore"):
        yield device_for(request.param)


def weights_on(device, dtype=torch.float32):
    torch.manual_seed(0)
    tensors = [torch.randn(shape, device=device, dtype=dtype) for shape in [(), (5,), (90, 100), (3, 4, 2, 2), (1024,)]]
    tensors[3] = tensors[3].contiguous(memory_format=torch.channels_last)
    return list(map(nn.Parameter, tensors))


def trained(make, weights, fast, between=None, steps=4):
    """All that can be seen of some steps. The second weight misses one, and only the later ones are clipped."""
    optimizer = make([{"params": weights[:3]}, {"params": weights[3:], "lr": 0.03}])
    schedule, seen = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7), []

    def step(number):
        optimizer.zero_grad()
        used = [each for at, each in enumerate(weights) if (at, number) != (1, 1)]
        (sum((each * (2 + number)).sin().sum() for each in used) * 10.0 ** (number - 3)).backward()
        if between:
            norm = clip_grad_norm_(weights, 2.0)
            seen.append(between(weights))
        else:
            norm = clip_grad_norm_(weights, 2.0)
        optimizer.step()
        seen.append(norm)
        schedule.step()

    step = Step(step, [], True) if fast else step
    for number in range(steps):
        step(number)
        seen.append([each.grad if each.grad is None else each.grad.clone() for each in weights])
        if number == 2:
            state = copy.deepcopy(optimizer.state_dict())
            state["param_groups"][0]["lr"] = 0.05
            optimizer.load_state_dict(state)
    return (weights, optimizer.state_dict()["state"], seen), step


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_state_and_gradients_are_pytorchs(name, device):
    with mock.patch.object(Clipping, "settle_after", autospec=True, side_effect=Clipping.settle_after) as deferring:
        (ours, step), (theirs, _) = (trained(OPTIMIZERS[name], weights_on(device), fast) for fast in (True, False))
    assert deferring.call_count == 4
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5)
    assert step.usage.fused_updates == 8 - step.usage.plain_updates >= 6
    assert sys.modules["torch.optim.adam"].adam.__name__ == "adam" and not torch._C._len_torch_function_stack()


def test_sixteen_bits_round_as_pytorchs_fused_update_does(device):
    make = OPTIMIZERS["fused AdamW"]
    ours, theirs = (trained(make, weights_on(device, torch.bfloat16), fast, steps=1)[0] for fast in (True, False))
    torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=1e-6)


def with_hook(groups):
    optimizer = AdamW(groups, 0.01)
    optimizer.register_step_pre_hook(lambda *_: groups[0]["params"][2].grad.add_(0.01) is None or None)
    return optimizer


@pytest.mark.parametrize(
    ("make", "between"),
    [
        (OPTIMIZERS["momentum"], lambda weights: weights[2].grad.sum()),
        (OPTIMIZERS["momentum"], lambda weights: in_thread(lambda: weights[2].grad.sum())),
        (OPTIMIZERS["momentum"], lambda weights: weights[2].cos().sum().backward()),
        (OPTIMIZERS["momentum"], lambda weights: clip_grad_norm_(weights[2:], 0.5)),
        (lambda groups: SGD(groups[:1], 0.1), None),
        (lambda groups: torch.optim.RMSprop(groups), None),
        (with_hook, None),
    ],
)
def test_whatever_could_see_the_gradients_sees_them_clipped(make, between, device):
    ours, theirs = (trained(make, weights_on(device), fast, between)[0] for fast in (True, False))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5)


class Passing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def under(context):
    def run(work):
        with context():
            return work()

    return run


def in_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


PLACES = {
    "a mode": under(Passing),
    "a device": under(lambda: torch.device("cpu")),
    "a thread": in_thread,
    "torch.compile": lambda work: torch.compile(work, backend="eager")(),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("part", ["clipping", "update"])
def test_clipping_and_the_update_may_each_run_in_a_context_of_their_own(part, place):
    optimizer = SGD([weight := nn.Parameter(torch.zeros(4))], 1.0)

    def clip():
        return clip_grad_norm_(weight, 2.0)

    def step():
        weight.grad = torch.full((4,), 3.0)
        if part == "clipping":
            PLACES[place](clip)
            assert weight.grad.tolist() == pytest.approx([1] * 4)
            optimizer.step()
        else:
            clip()
            PLACES[place](optimizer.step)

    Step(step, [], True)()
    assert weight.tolist() == pytest.approx([-1] * 4) and not torch._C._len_torch_function_stack()


@pytest.mark.parametrize("reader", ["the step", "a wrapper", "a property", "a handler"])
def test_a_numpy_view_from_earlier_is_clipped_wherever_it_is_read(reader):
    optimizer = AdamW([weight := nn.Parameter(torch.zeros(4))], 1.0)
    weight.grad = torch.full((4,), 3.0)
    view, seen, update = weight.grad.numpy(), [], optimizer.step

    class Trainer:
        @property
        def optimizer(self):
            seen.append(view[0])
            return optimizer

    def in_the_step():
        clip_grad_norm_(weight, 2.0)
        first = view[0]
        optimizer.step()
        seen.append(first)

    def plainly():
        try:
            clip_grad_norm_(weight, 2.0)
            optimizer.step()
        except KeyError:
            seen.append(view[0])

    def by_a_property(trainer):
        clip_grad_norm_(weight, 2.0)
        trainer.optimizer.step()

    if reader == "a wrapper":
        optimizer.step = functools.wraps(update)(lambda: [seen.append(view[0]), update()])
    elif reader == "a handler":
        del optimizer.param_groups[0]["betas"]
    step = {"the step": in_the_step, "a property": lambda: by_a_property(Trainer())}.get(reader, plainly)
    Step(step, [], True)()
    assert seen == pytest.approx([1]) and ("step" in vars(optimizer)) == (reader == "a wrapper")


def test_a_hook_of_autograd_may_clip():
    weight = nn.Parameter(torch.zeros(4))
    weight.register_post_accumulate_grad_hook(lambda each: clip_grad_norm_(each, 2.0) is None or None)
    step = Step(lambda: [(3 * weight).sum().backward(), weight.grad.tolist()][1], [], True)
    assert step() == pytest.approx([1] * 4)


@pytest.mark.parametrize("name", ["plain SGD", "AdamW"])
def test_a_pointwise_filter_with_an_infinite_weight_is_updated_as_by_pytorch(name, device):
    def run(wrap):
        weight = nn.Parameter(torch.arange(12.0, device=device).log().view(3, 4, 1, 1))
        weight.grad = weight.detach().exp().as_strided(weight.shape, (4, 1, 4, 4))  # as from channels-last
        (step := wrap(OPTIMIZERS[name]([weight]).step))()
        return weight, step

    (ours, step), (theirs, _) = run(lambda step: Step(step, [], True)), run(lambda step: step)
    torch.testing.assert_close(ours, theirs)
    assert ours[0, 0].item() == -torch.inf and step.usage.fused_updates == 1
