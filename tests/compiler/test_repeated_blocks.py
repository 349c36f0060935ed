"""A block that repeats is decomposed once, and gives the graph and the answers that decomposing each would."""

import copy
import random

import pytest
import torch
import transformers
from compiling import assert_same, load, plan_for
from torch import nn

from kernelwright.compiler.api import capture_forms, describe_arguments
from kernelwright.compiler.frontend.capture import blocks
from kernelwright.compiler.ir.text import graph_text


@pytest.fixture
def folded(monkeypatch):
    """How many blocks each group had, where unfolding it worked."""
    counts, unfold = [], blocks.Folding.unfold

    def counting(self, graph):
        unfold(self, graph)
        counts.extend(map(len, self.groups))

    monkeypatch.setattr(blocks.Folding, "unfold", counting)
    monkeypatch.setattr(blocks, "LEAST_SAVED_NODES", 1)
    monkeypatch.setattr(blocks, "LEAST_NODES", 2)
    return counts


@pytest.mark.parametrize("call", ["growing cache", "static cache", "dynamic"])
def test_a_decoders_layers_fold_and_give_the_same_graph(call, folded, monkeypatch):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    kind = transformers.MistralConfig if call == "growing cache" else transformers.LlamaConfig
    model = transformers.AutoModel.from_config(kind(num_hidden_layers=3, vocab_size=9, **sizes)).eval()
    kwargs = {"input_ids": torch.randint(9, (2, 4))}
    if call == "static cache":
        kwargs["past_key_values"] = transformers.StaticCache(config=model.config, max_cache_len=12)
        with torch.no_grad():
            model(**kwargs)
    form = describe_arguments((), kwargs, {id(kwargs["input_ids"]): {1: "length"}} if call == "dynamic" else {})

    def captured():
        (region,) = capture_forms(model, [form], torch.device("cpu"), False)
        return graph_text(region.graph), region.size_facts

    ours = captured()
    assert folded[0] >= 2 + (call == "growing cache")
    monkeypatch.setattr(blocks, "LEAST_SAVED_NODES", 1 << 30)
    assert ours == captured()


STEPS = {
    "product": lambda self, x, y: (x @ self.weight, y),
    "pointwise": lambda self, x, y: (x.tanh(), y * self.scale),
    "mix": lambda self, x, y: (x + y, y),
    "swap": lambda self, x, y: (y, x),
    "alias": lambda self, x, y: (x, x[:]),
    "transpose": lambda self, x, y: (x.T, y),
    "in place": lambda self, x, y: (x.mul_(0.5), y),
    "in a view": lambda self, x, y: (x[1].add_(1), x, y)[1:],
    "restride": lambda self, x, y: (x.clone().t_(), y),
    "update": lambda self, x, y: (x + self.state.mul_(0.9).add_(y), y),
    "update a row": lambda self, x, y: (self.state[0].copy_(x[2]), x, y)[1:],
    "give its state": lambda self, x, y: (x, self.state.T),
    "norm": lambda self, x, y: (self.norm(x), y),
}


class Block(nn.Module):
    def __init__(self, steps, scale=0.5):
        super().__init__()
        self.steps, self.scale = steps, scale
        self.weight, self.norm = nn.Parameter(torch.randn(4, 4) / 2), nn.BatchNorm1d(4)
        self.register_buffer("state", torch.randn(4, 4))

    def forward(self, x, y):
        for step in self.steps:
            x, y = STEPS[step](self, x, y)
        return x, y


class Stack(nn.Module):
    def __init__(self, layers, between=()):
        super().__init__()
        self.layers, self.between = nn.ModuleList(layers), between

    def forward(self, x, y):
        for layer in (*self.layers, self.layers[1]):
            x, y = layer(x, y)
            for step in self.between:
                x, y = STEPS[step](layer, x, y)
        return x * 2, y * 2


def assert_as_in_eager(model):
    inputs, eager = (torch.randn(4, 4), torch.randn(4, 4)), copy.deepcopy(model)
    loaded, theirs = load(plan_for(model, inputs, "cpp"), model), copy.deepcopy(inputs)
    with torch.no_grad():
        assert_same(
            (loaded.fast(*inputs), inputs, model.state_dict()), (eager(*theirs), theirs, eager.state_dict()), 64
        )
    assert loaded.runs == [1]


@pytest.mark.parametrize("seed", range(8))
def test_blocks_with_views_and_writes_agree_with_eager(seed, folded):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    steps = draw.sample(["product", "pointwise", *draw.choices(list(STEPS), k=3)], 5)
    layers = [Block(steps) for _ in range(3)]
    assert_as_in_eager(Stack(layers, draw.choices(list(STEPS), k=draw.randrange(2))))


def test_a_block_that_differs_in_one_number_is_not_taken_for_the_others(folded):
    assert_as_in_eager(Stack([Block(["product", "pointwise", "update", "norm"], scale) for scale in (2, 2, 3, 2)]))
    assert 3 <= folded[0] <= 4


def test_a_write_that_no_schema_shows_is_not_lost(folded, monkeypatch):
    monkeypatch.setattr(blocks, "_written", lambda node: [])
    assert_as_in_eager(Stack([Block(["product", "pointwise", "norm"]) for _ in range(3)]))
    assert not folded
