"""A loss over a large vocabulary, in training."""

import copy
import pickle
import types
from contextlib import nullcontext

import numpy
import pytest
import torch
import torch.nn.functional as F
import transformers
from compiling import backend_for, device_for, load
from products import Net
from torch import nn

from kernelwright.compiler.api import Choices, Plan, capture_forms, describe_arguments, with_lazy_logits
from kernelwright.compiler.frontend.capture import recomputation
from kernelwright.compiler.ir import contractions
from kernelwright.compiler.ir.sizes import size_hint
from kernelwright.compiler.passes import row_chunks

WIDTH, WORDS = 16, 200


@pytest.fixture(autouse=True)
def small_vocabularies(monkeypatch):
    monkeypatch.setattr(contractions, "VOCABULARY", WORDS)
    monkeypatch.setattr(contractions, "MANY_LOGITS", 1)
    monkeypatch.setattr(recomputation, "LARGE", 1)
    monkeypatch.setattr(row_chunks, "LEAST_ROWS", 24)


class Clipping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-2, 2)


class Head(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.head, self.loss = nn.Linear(WIDTH, WORDS), loss

    def forward(self, hidden, target):
        return self.loss(self.head(hidden.sin()).float().flatten(0, 1), target.flatten())


def by_hand(logits, target):
    chosen = (30 * (logits / 30).tanh()).log_softmax(-1).gather(-1, target.clamp(min=0)[:, None])[:, 0]
    return -(chosen * (target >= 0)).sum() / 7 + 1e-2 * logits.logsumexp(-1).square().mean()


def with_accuracy(logits, target):
    return F.cross_entropy(logits, target, label_smoothing=0.1) + (logits.argmax(-1) == target).float().mean()


LOSSES = {
    "mean": F.cross_entropy,
    "by hand": by_hand,
    "smoothed, with an accuracy": with_accuracy,
    "for each token": lambda logits, target: F.cross_entropy(logits, target, reduction="none"),
    "not linear in its gradient": lambda logits, target: Clipping.apply(F.cross_entropy(logits, target)),
}


def batch(rows, length, device="cpu", dtype=torch.float32):
    target = torch.randint(WORDS, (rows, length), device=device)
    target[0, 1::3] = -100
    return torch.randn(rows, length, WIDTH, device=device, dtype=dtype, requires_grad=True), target


def compiled(model, args, kwargs=None, language="cpp", dims=None):
    form = describe_arguments(args, kwargs or {}, dims and {id(each): dims for each in args})
    with with_lazy_logits(True):
        plan = Plan(capture_forms(model, [form], device_for(language), True), Choices(), backend_for(language))
    return plan, load(plan, model)


def largest(plan):
    """Of the tensors that its steps make."""
    return max(size_hint(each.numel) for step in plan.steps.values() for each in step.writes)


def gradients(model, args):
    loss = model(*args)
    upstream = 3 + torch.arange(loss.numel(), device=loss.device).cos().view(loss.shape)
    return loss, *torch.autograd.grad(loss, [args[0], *model.parameters()], upstream)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_and_its_gradients_are_eagers_with_a_quarter_of_the_logits(name):
    torch.manual_seed(0)
    plan, loaded = compiled(model := Head(LOSSES[name]), args := batch(3, 33))
    torch.testing.assert_close(gradients(loaded.fast, args), gradients(model, args), rtol=1e-4, atol=1e-5)
    assert loaded.runs == [1] and largest(plan) == 25 * WORDS


def test_a_scalar_loss_takes_only_three_matmuls():
    plan = compiled(Head(F.cross_entropy), batch(4, 24))[0]
    products = [node for graph in plan.simplified for node in graph.nodes() if isinstance(node, contractions.Matmul)]
    assert sum(each.multiplications for each in products) == 3 * 96 * WIDTH * WORDS


def test_dynamic_sizes_may_leave_chunks_short_or_empty():
    torch.manual_seed(0)
    plan, loaded = compiled(model := Head(F.cross_entropy), batch(4, 50), dims={0: "batch", 1: "length"})
    for args in (batch(4, 50), batch(3, 17), batch(2, 2), batch(3, 3)):
        torch.testing.assert_close(gradients(loaded.fast, args), gradients(model, args), rtol=1e-4, atol=1e-5)
    assert len(loaded.runs) == 4 and largest(plan) == 25 * WORDS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_on_a_gpu_accumulate_in_place(dtype):
    torch.manual_seed(0)
    device = device_for("triton")
    model, args = Head(F.cross_entropy).to(device, dtype), batch(2, 24, device, dtype)
    loaded = compiled(model, args, language="triton")[1]
    exact = gradients(copy.deepcopy(model).float(), (args[0].detach().float().requires_grad_(), args[1]))
    with numpy.errstate(all="ignore"):
        for ours, theirs in zip(gradients(loaded.fast, args), exact, strict=True):
            assert (ours - theirs).norm() < 2 * torch.finfo(dtype).eps * theirs.norm()
    assert loaded.runs == [1] and "addmm_" in loaded.source


def test_a_loss_that_mixes_rows_keeps_its_logits():
    torch.manual_seed(0)
    model = Head(lambda logits, target: F.cross_entropy(logits - logits.mean(0), target))
    loaded = compiled(model, args := batch(2, 24))[1]
    torch.testing.assert_close(gradients(loaded.fast, args), gradients(model, args), rtol=1e-4, atol=1e-5)


class Shifting(Head):
    def forward(self, hidden, target):
        logits = self.head(hidden).tanh() * 5
        shifted = self.loss(logits[..., :-1, :])
        return F.cross_entropy(shifted.reshape(-1, WORDS), target[:, 1:].flatten()), logits


@pytest.mark.parametrize(("change", "rows"), [(torch.Tensor.contiguous, 24), (lambda view: view.mul_(2), 100)])
def test_logits_that_are_shifted_are_not_stored_unless_the_view_is_written_to(change, rows):
    torch.manual_seed(0)
    plan, loaded = compiled(model := Shifting(change), args := batch(4, 25))
    ours, theirs = ([*each, *torch.autograd.grad(each[0], args[0])] for each in (loaded.fast(*args), model(*args)))
    torch.testing.assert_close([each + 0 for each in ours], theirs, rtol=1e-4, atol=1e-5)
    assert loaded.runs == [1] and largest(plan) == rows * WORDS


@pytest.fixture(scope="module")
def decoder():
    torch.manual_seed(0)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.Gemma2Config(
        vocab_size=WORDS, hidden_size=WIDTH, intermediate_size=40, num_hidden_layers=1, use_cache=False, **heads
    )
    model, ids = transformers.Gemma2ForCausalLM(config), torch.randint(WORDS, (4, 24))
    with pytest.MonkeyPatch.context() as patch:
        small_vocabularies.__wrapped__(patch)
        plan, loaded = compiled(model, (), call := {"input_ids": ids, "labels": ids.clone()})
    return model, call, plan, loaded


@pytest.mark.parametrize("loss_of", [lambda x: x.loss, lambda x: x.loss / 3 + x.logits.sin().mean()])
def test_a_decoder_with_labels_stores_no_logits_but_their_gradient_counts(decoder, loss_of):
    model, call, plan, loaded = decoder
    ours, theirs = (torch.autograd.grad(loss_of(x(**call)), list(model.parameters())) for x in (loaded.fast, model))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    assert loaded.runs and largest(plan) == 24 * WORDS


def test_a_gated_layer_saves_two_wide_tensors_and_one_kernel_makes_the_third_with_their_gradients(decoder):
    forward, backward = decoder[2].programs
    assert sum(each.numel == 96 * 40 for each in forward.results) == 2
    assert [wide for x in backward.kernels if (wide := sum(each.numel == 96 * 40 for each in x.writes))] == [3]


def test_logits_that_are_read_after_an_update_are_those_of_the_call(decoder):
    model, call, _, loaded = decoder
    ours, theirs = loaded.fast(**call).logits, model(**call).logits
    model.lm_head.weight.data.neg_()
    assert (ours.shape, ours.dtype, ours.requires_grad, ours._value) == (theirs.shape, theirs.dtype, True, None)
    torch.testing.assert_close(ours.double(), theirs.double(), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(pickle.loads(pickle.dumps(ours)), theirs)
    torch.testing.assert_close(torch.tensor(ours.tolist()), theirs)
    with torch.no_grad():
        ours[:, 0] = 5
    assert ours[0, 0, 0] == ours.detach().numpy()[1, 0, 1] == 5


def second_derivative(output, weights):
    first = torch.autograd.grad(output.loss + output.logits[..., 0].sin().mean(), weights, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), weights)


def with_other_data(output, weights):
    output.logits.data = output.logits.data[1:] * 2
    return output.logits + 0


def retained(output, weights):
    output.logits.retain_grad()
    (output.loss + output.logits[0].sin().mean()).backward(inputs=[*weights, output.logits], retain_graph=True)
    output.loss.backward()
    return output.logits.grad


def hooked(output, weights):
    seen = []
    vars(output).pop("logits").register_hook(lambda gradient: seen.append(gradient) or gradient.clamp(min=-1e-3))
    return torch.autograd.grad(output.loss, weights), seen


def without_gradients(read):
    return torch.no_grad()(lambda output, weights: read(output.logits.double()))


USES = {
    "a second derivative": second_derivative,
    "retain_grad": retained,
    "a hook": hooked,
    "their own gradient": lambda x, weights: torch.autograd.grad(x.loss + x.logits.mean(), [x.logits, *weights]),
    "batched gradients": lambda x, weights: torch.autograd.grad(
        x.logits[0, 0, :2], weights, torch.eye(2), is_grads_batched=True
    ),
    "another shape, in place": lambda x, _: [*x.logits.transpose_(0, 1).unsqueeze_(0).shape, x.logits + 0],
    "other data": with_other_data,
    "DLPack": without_gradients(torch.from_dlpack),
    "apply_": without_gradients(lambda logits: logits.apply_(abs) + 0),
}


@pytest.fixture(scope="module")
def shifting():
    torch.manual_seed(0)
    model, args = Shifting(torch.Tensor.contiguous), batch(4, 25)
    with pytest.MonkeyPatch.context() as patch:
        small_vocabularies.__wrapped__(patch)
        return model, args, compiled(model, args)[1]


@pytest.mark.parametrize("name", USES)
def test_lazy_logits_serve_as_any_tensor(shifting, name):
    model, args, loaded = shifting
    outputs = [types.SimpleNamespace(loss=loss, logits=logits) for loss, logits in (loaded.fast(*args), model(*args))]
    assert outputs[0].logits._value is None
    ours, theirs = (USES[name](each, [args[0], *model.parameters()]) for each in outputs)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("use_cache", [False, True])
def test_each_result_gets_the_gradients_of_those_that_follow_from_it(use_cache):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, use_cache=use_cache, **sizes))
    ids = torch.randint(WORDS, (4, 24))
    model(**(call := {"input_ids": ids, "labels": ids.clone(), "output_hidden_states": True}))  # which installs hooks
    loaded = compiled(model, (), call)[1]

    def seen(forward):
        output = forward(**call)
        output.hidden_states[0].retain_grad()
        output.hidden_states[1].register_hook(torch.sin)
        output.logits.retain_grad()
        model.zero_grad()
        (50 * output.loss + output.hidden_states[1].mean()).backward()
        return output.hidden_states[0].grad, output.logits.grad, [each.grad for each in model.parameters()]

    torch.testing.assert_close(seen(loaded.fast), seen(model), rtol=1e-4, atol=1e-5)
    assert loaded.runs


def test_the_original_runs_again_only_for_a_result_that_is_watched_and_it_raises_if_it_cannot(shifting):
    model, args, loaded = shifting
    (loss, logits), (other_loss, other_logits) = loaded.fast(*args), loaded.fast(*args)
    other_logits.retain_grad()
    with torch.no_grad():
        model.head.bias.add_(0)
    loss.retain_grad()
    loss.backward()
    assert logits._value is None and loss.grad == 1
    with pytest.raises(RuntimeError, match="cannot be run again"):
        other_loss.backward()


@pytest.mark.parametrize("is_view", [False, True])
def test_small_logits_get_their_gradient_too_or_an_error_if_they_are_a_slice(is_view):
    def forward(x, layer):
        logits = layer(x)[:, 1:] if is_view else layer(x)
        return logits.sin().mean(), logits

    torch.manual_seed(0)
    loaded = compiled(model := Net(forward, nn.Linear(4, 5)), args := (torch.randn(2, 3, 4),))[1]

    def seen(loss, logits):
        logits.retain_grad()
        logits.square().sum().backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="run again") if is_view else nullcontext():
            loss.backward()
        return logits.grad

    ours = seen(*loaded.fast(*args))
    if not is_view:
        torch.testing.assert_close(ours, seen(*model(*args)))


def test_compiled_code_gets_an_error_and_no_null_pointer_from_lazy_logits(decoder):
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(decoder[3].fast(**decoder[1]).logits)
