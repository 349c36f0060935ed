"""`optimize` of a function that makes a whole training step."""

import copy
import dataclasses
import functools
import pickle
import shutil
import threading

import pytest
import torch
import transformers
from torch import nn

import kernelwright
from kernelwright import KernelwrightError
from kernelwright.train_step import check, updates
from kernelwright.train_step.copies import Survey
from kernelwright.train_step.step import Step

QUICK = {"budget": 0, "timing": False, "baselines": ("eager",)}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Trainer:
    def __init__(self, model):
        self.model, self.steps = model, 0
        matrices, others = ([x for x in model.parameters() if (x.dim() > 1) == kind] for kind in (True, False))
        self.optimizer = torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], 3e-3)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda at: min(at / 10, 0.99**at))

    def step(self, ids):
        loss = self.model(input_ids=ids, labels=ids).loss
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()
        self.steps += 1
        return {"loss": loss.item(), "norm": norm}


def decoder(words=32):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=words, tie_word_embeddings=True, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config).to(DEVICE)


def batches(count, rows=4):
    """Each row counts up from somewhere."""
    starts = torch.randint(32, (count, rows, 1), generator=torch.Generator().manual_seed(count))
    return ((starts + torch.arange(8)) % 32).to(DEVICE)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    trainer = Trainer(decoder())
    trainer.step(batches(1)[0])
    before, random = copy.deepcopy([trainer.model.state_dict(), trainer.optimizer.state_dict()]), torch.get_rng_state()
    fast = kernelwright.optimize(trainer.step, batches(1)[0], **QUICK)
    torch.testing.assert_close([trainer.model.state_dict(), trainer.optimizer.state_dict()], before, rtol=0, atol=0)
    assert (trainer.steps, trainer.schedule.last_epoch) == (1, 1) and torch.equal(random, torch.get_rng_state())
    assert fast.report.kernels and fast.usage.kernel_calls == 0
    fast.save(folder := tmp_path_factory.mktemp("step"))
    return folder


def test_two_hundred_steps_follow_eagers_loss(saved):
    ours, theirs = Trainer(decoder()), Trainer(decoder())
    fast = kernelwright.load(saved, ours.step, strict=True)
    losses = [[step(ids)["loss"] for ids in batches(200)] for step in (fast, theirs.step)]
    assert losses[0] == pytest.approx(losses[1], rel=2e-3) and losses[0][-1] < 0.6 * losses[0][0]
    assert (fast.usage.kernel_calls, fast.usage.fused_updates, fast.usage.plain_updates) == (200, 400, 0)
    assert fast.usage.replays == (199 if DEVICE == "cuda" else 0)
    assert ours.steps == 200 and type(ours.model) is type(theirs.model)


def test_changes_between_steps_count(saved):
    def run(trainer, step):
        seen = [step(ids) for ids in batches(4)]
        state = copy.deepcopy([trainer.model.state_dict(), trainer.optimizer.state_dict()])
        trainer.schedule.base_lrs[0] = 0.02
        seen += [step(ids) for ids in (*batches(3), *batches(1, rows=3), *batches(2))]
        trainer.model.load_state_dict(state[0], assign=False)
        trainer.optimizer.load_state_dict(state[1])
        seen += [step(ids) for ids in batches(3)]
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.1, 0.9)
        return seen + [step(ids) for ids in batches(3)], trainer.model.state_dict()

    ours, theirs = Trainer(decoder()), Trainer(decoder())
    with pytest.warns(UserWarning, match="dimension 0 of `input_ids` was 4"):
        found = run(ours, fast := kernelwright.load(saved, ours.step))
    torch.testing.assert_close(found, run(theirs, theirs.step), rtol=1e-3, atol=1e-4)
    assert (fast.usage.kernel_calls, fast.usage.fallback_calls) == (15, 1)


def accumulating(model, optimizer, ids):
    for half in (ids, ids.flip(0) // 2):
        model(input_ids=half, labels=half).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def zeroing_late(model, optimizer, ids):
    loss = model(input_ids=ids, labels=ids).loss
    optimizer.zero_grad(set_to_none=bool(ids[0, 0] % 2))
    loss.backward()
    optimizer.step()
    return loss.detach()


def two_forwards(model, optimizer, ids):
    first, second = (model(input_ids=each, labels=each) for each in (ids, ids // 2))
    first.loss.backward(retain_graph=True)
    (first.loss * second.loss + first.logits.square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return first.logits.detach()


def keeping_gradients(model, optimizer, ids):
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    kept = model.lm_head.weight.grad[1:]
    optimizer.zero_grad()
    return kept


@pytest.mark.parametrize("function", [accumulating, zeroing_late, two_forwards, keeping_gradients])
def test_other_loops_train_as_in_eager(saved, function):
    def run(make):
        model = decoder()
        step = make(functools.partial(function, model, torch.optim.SGD(model.parameters(), 0.1, 0.9)))
        return [[step(ids) for ids in batches(8)], model.state_dict()], step

    (ours, fast), (theirs, _) = run(functools.partial(kernelwright.load, saved, strict=True)), run(lambda step: step)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    assert fast.usage.kernel_calls >= 8 and (fast.usage.replays >= 5) == (DEVICE == "cuda")


def test_lora_through_peft_with_a_large_vocabulary():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj"])
    ours, theirs = (Trainer(peft.get_peft_model(decoder(4096), copy.deepcopy(config))) for _ in range(2))
    fast = kernelwright.optimize(ours.step, batches(1, 128)[0], strict=True, **QUICK)
    seen = [[step(ids) for ids in batches(6, 128)] for step in (fast, theirs.step)]
    torch.testing.assert_close(*seen, rtol=1e-3, atol=1e-4)
    assert (fast.usage.kernel_calls, fast.usage.fused_updates) == (6, 6) and fast.report.policy["lazy_logits"]
    assert any("never stored whole" in each for each in fast.report.rewrites)


def test_the_comparison_with_eager_sees_a_wrong_update(monkeypatch):
    survey = Survey((Trainer(decoder()).step, (batches(1)[0],), {}))
    eager, fused = check.effects_of(survey, lambda step, _: step), lambda step, _: Step(step, [], True)
    assert check.difference(check.effects_of(survey, fused), eager) == ""
    adam = updates.Updates.adam
    monkeypatch.setattr(updates.Updates, "adam", lambda *given, **rest: adam(*given, **rest | {"lr": 1e-4}))
    assert check.difference(check.effects_of(survey, fused), eager) == "the weights"


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def test_a_step_that_cannot_be_copied_is_refused_untouched():
    trainer = Trainer(decoder())
    trainer.lock = threading.Lock()
    with pytest.raises(KernelwrightError, match=r"Cannot copy what the training step uses.*outside the step"):
        kernelwright.optimize(trainer.step, batches(1)[0], **QUICK)
    assert trainer.steps == 0
    del trainer.lock
    trainer.optimizer = Forwarding(trainer.optimizer)
    with pytest.raises(KernelwrightError, match=r"Cannot copy what the training step uses.*`__getattr__`"):
        kernelwright.optimize(trainer.step, batches(1)[0], **QUICK)


class Halving(torch.optim.Optimizer):
    """It wraps another, as sharpness-aware minimisation does."""

    def __init__(self, weights):
        super().__init__(weights, {})
        self.inner, self.factor = torch.optim.SGD(self.param_groups, 1.0), 0.5

    def step(self):
        self.param_groups[0]["params"][0].grad *= self.factor
        self.inner.step()


def test_an_optimizer_is_copied_with_its_own_attributes():
    optimizer = Halving([weight := nn.Parameter(torch.zeros(4))])
    with pytest.warns(UserWarning, match="no call of a module that could get kernels"):
        fast = kernelwright.optimize(lambda: [weight.sum().backward(), optimizer.step()])
    fast()
    assert weight.tolist() == [-0.5] * 4 and fast.usage.fused_updates == 1


def test_a_folder_holds_what_was_saved_last(saved, tmp_path):
    folder, model = shutil.copytree(saved, tmp_path / "step"), decoder()
    with pytest.raises(KernelwrightError, match="one of its module_N folders"):
        kernelwright.verify(folder, model)
    (folder / "step.json").write_text("{")
    with pytest.raises(KernelwrightError, match="is damaged"):
        kernelwright.load(folder, Trainer(model).step)
    kernelwright.load(folder / "module_0", model).save(folder)
    assert kernelwright.load(folder, model, strict=True).report.kernels


def test_a_model_that_the_step_makes_has_its_own_weights(saved):
    trainer = Trainer(decoder())

    def step(ids):
        trainer.step(ids)
        other = type(trainer.model)(trainer.model.config).to(DEVICE)
        return other(input_ids=ids, labels=ids).loss, other

    loss, other = kernelwright.load(saved, step)(ids := batches(1)[0])
    assert loss == transformers.LlamaForCausalLM.forward(other, input_ids=ids, labels=ids).loss


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_model_that_holds_its_step_can_be_copied(saved, copier):
    model, theirs = decoder(), decoder()
    step, eager = (functools.partial(zeroing_late, x, torch.optim.SGD(x.parameters(), 0.1)) for x in (model, theirs))
    model.step = kernelwright.load(saved, step, strict=True)
    copied = copier(model)
    torch.testing.assert_close(*([each(ids) for ids in batches(3)] for each in (copied.step, eager)))
    torch.testing.assert_close([copied.state_dict(), model.state_dict()], [theirs.state_dict(), decoder().state_dict()])
    assert (copied.step.usage.kernel_calls, model.step.usage.kernel_calls) == (3, 0)


def test_a_step_whose_model_was_replaced_says_so(saved):
    trainer = Trainer(decoder())
    fast = kernelwright.load(saved, trainer.step)
    trainer.__init__(decoder())
    with pytest.warns(UserWarning, match="called none of the modules that have its kernels"):
        fast(batches(1)[0])
    (fast := kernelwright.load(saved, fast))(batches(1)[0])
    assert fast.usage.kernel_calls == 1


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


class OnBatch(nn.Linear):
    def forward(self, batch):
        return super().forward(batch.x if isinstance(batch, Batch) else batch).square().mean()


def test_a_step_may_have_its_own_classes_and_set_its_own_gradients():
    def run(wrap):
        torch.manual_seed(0)
        model, batch = OnBatch(4, 4, device=DEVICE), Batch(torch.randn(3, 4, device=DEVICE))
        optimizer = torch.optim.SGD(weights := list(model.parameters()), 0.1)
        for each in weights:
            each.grad, each.share = torch.ones_like(each), 0.5

        def step(batch):
            for each, gradient in zip(weights, torch.autograd.grad(model(batch), weights), strict=True):
                each.grad.lerp_(gradient, each.share)
            optimizer.step()

        step = wrap(step, (batch,))
        return [step(batch) for _ in range(3)] + weights, step

    ours, fast = run(functools.partial(kernelwright.optimize, strict=True, **QUICK))
    torch.testing.assert_close(ours, run(lambda step, _: step)[0])
    assert fast.usage.kernel_calls == 3


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: nn.LazyLinear(2), {}, "lazy layers with no weights yet. Call it once"),
        (lambda: torch.compile(nn.Linear(2, 2), backend="eager"), {}, "not what torch.compile"),
        (lambda: nn.Linear(2, 2), {"backward": True}, "own code says what `backward` would"),
    ],
)
def test_a_step_that_cannot_get_kernels_is_told_why(make, options, message):
    optimizer = torch.optim.SGD((model := make()).parameters())
    with pytest.raises(KernelwrightError, match=message):
        kernelwright.optimize(lambda x: [model(x).sum().backward(), optimizer.step()], torch.ones(2), **options)
