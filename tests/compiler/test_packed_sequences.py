"""Recurrent layers on packed sequences: one capture serves any lengths."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from compiler.guarded import optimised
from compiler.test_loop_gradients import trains_alike
from compiler.test_ragged import runs_kernels
from compiler.test_recurrent import calls, loops
from compiling import device_for, load, plan_for
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence, pad_packed_sequence, pad_sequence

LENGTHS = ([3, 6, 1, 3], [6, 6, 6, 6], [1, 1, 1, 1], [2, 4, 5, 1])


@pytest.fixture(autouse=True)
def as_in_float32():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class Encoder(nn.Module):
    def __init__(self, layer, is_sorted=False, **padding):
        super().__init__()
        self.layer, self.is_sorted, self.padding = layer, is_sorted, padding

    def forward(self, x, lengths, *first):
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=self.is_sorted)
        output, last = self.layer(packed, first if first[1:] else first[0] if first else None)
        return *pad_packed_sequence(output, batch_first=True, **self.padding), last


def drawn(lengths, is_sorted=False):
    """With NaN in the padding."""
    lengths = torch.tensor(sorted(lengths, reverse=True) if is_sorted else lengths)
    return torch.randn(4, 6, 5).masked_fill(torch.arange(6)[:, None] >= lengths[:, None, None], torch.nan), lengths


ENCODERS = {
    "lstm": (lambda: Encoder(nn.LSTM(5, 7, 2, bidirectional=True), total_length=6), [(4, 4, 7)] * 2),
    "gru": (lambda: Encoder(nn.GRU(5, 8, bidirectional=True, bias=False), True, padding_value=-1.0), []),
    "relu": (lambda: Encoder(nn.RNN(5, 3, 2, nonlinearity="relu"), total_length=9), [(2, 4, 3)]),
}


@pytest.mark.parametrize(("name", "language"), [*((each, "cpp") for each in ENCODERS), ("lstm", "triton")])
def test_layers_are_kernels_for_any_lengths(name, language):
    device = device_for(language)
    model, first = ENCODERS[name][0]().eval().to(device), [torch.randn(x, device=device) for x in ENCODERS[name][1]]
    draws = [(x.to(device), lengths, *first) for x, lengths in (drawn(each, model.is_sorted) for each in LENGTHS)]
    result = load(plan := plan_for(model, draws[0], language), model)
    assert len(loops(plan)) == model.layer.num_layers * (1 + model.layer.bidirectional)
    assert not any("lstm" in each or "gru" in each or "rnn" in each for each in calls(plan))
    assert all(runs_kernels(result, model, *each) for each in draws[: 4 if language == "cpp" else 1])
    with torch.no_grad():
        assert result.fast(*draws[-1])[0].stride() == model(*draws[-1])[0].stride()


def test_a_layer_with_projections_stays_in_the_library():
    model = Encoder(nn.LSTM(5, 7, proj_size=3, bidirectional=True)).eval()
    result = optimised(model, *drawn(LENGTHS[0]))
    assert all(runs_kernels(result, model, *drawn(each)) for each in LENGTHS)


BAD_LENGTHS = [
    ([4, 2, 1, 0], RuntimeError, "greater than 0"),
    ([4, 2, 3, 1], RuntimeError, "sorted in decreasing order"),
    ([9, 2, 1, 1], RuntimeError, None),
    ([6, 2, 1, 1], ValueError, "total_length"),
]


@pytest.mark.filterwarnings("ignore:This call runs the original")
def test_bad_lengths_raise_as_in_eager():
    model = Encoder(nn.GRU(5, 4), True, total_length=5).eval()
    result = optimised(model, *drawn([5, 3, 2, 2]))
    for each, (lengths, error, message) in itertools.product((model, result.fast), BAD_LENGTHS):
        with pytest.raises(error, match=message), torch.no_grad():
            each(*drawn(lengths))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.score, self.head = nn.LSTM(5, 4, batch_first=True), nn.Linear(4, 1, bias=False), nn.Linear(4, 3)

    def forward(self, x, lengths):
        output, (_, memory) = self.lstm(pack_padded_sequence(x, lengths.tolist(), True, enforce_sorted=False))
        output, lengths = pad_packed_sequence(output, batch_first=True)
        is_padding = torch.arange(output.size(1))[None] >= lengths[:, None]
        weights = self.score(output).squeeze(-1).masked_fill(is_padding, -torch.inf).softmax(1)
        return self.head((weights[..., None] * output).sum(1) + memory[0])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(5, 4, bidirectional=True), nn.Linear(8, 5)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        output, _ = self.gru(packed._replace(data=packed.data * 2))
        scores = PackedSequence(self.head(output.data), *output[1:])
        return F.mse_loss(scores.data, packed.data), pad_packed_sequence(scores, batch_first=True)[0]


@pytest.mark.parametrize("make", [Classifier, Tagger])
def test_what_follows_stays_on_the_device_and_has_gradients(make):
    model, (x, lengths) = make(), drawn(LENGTHS[0])
    plan = plan_for(model, (x, lengths), "cpp")
    assert any("_local_scalar_dense" in each for each in calls(plan)) == (make is Tagger)  # for its result's size
    served, trained = load(plan, model), optimised(model, x.requires_grad_(), lengths, backward=True)
    for x, lengths in map(drawn, LENGTHS):
        assert runs_kernels(served, model, x, lengths) and trains_alike(trained, model, x.requires_grad_(), lengths)


def from_rows(x, lengths):
    rows = [each[:length] * 2 for each, length in zip(x, lengths.tolist(), strict=True)]
    return pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left") + 1


def from_tokens(x, lengths):
    lengths = torch.cat([lengths, 6 - lengths])
    return pad_sequence(x.flatten(0, 1).sin().split(lengths.tolist())).amax(0)


class FromPieces(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 4)

    def forward(self, x, lengths):
        pieces = [x[at, : lengths[at]] for at in range(len(x))]
        return self.lstm(pack_sequence(pieces, enforce_sorted=False))[1]


@pytest.mark.parametrize("target", [from_rows, from_tokens, FromPieces])
def test_ragged_lists_are_padded(target):
    target = target() if isinstance(target, type) else target
    result = optimised(target, *drawn(LENGTHS[0]))
    assert all(runs_kernels(result, target, torch.randn(4, 6, 5), torch.tensor(each)) for each in LENGTHS)
