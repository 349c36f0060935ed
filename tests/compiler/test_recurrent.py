"""Recurrent layers and loops over time, in one kernel for all their steps."""

import pytest
import torch
from compiling import LANGUAGES, assert_builds, check, device_for, moved, plan_for
from emulated_hopper import hopper_backend
from torch import nn

from kernelwright.compiler.templates.recurrent.cuda_config import Spread

both = pytest.mark.parametrize("language", LANGUAGES)


@pytest.fixture(autouse=True)
def as_in_float32():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def loops(plan):
    return [each for each in plan.programs[0].kernels if each.dot and each.dot["next"]]


@both
@pytest.mark.parametrize(
    ("make", "shape", "state"),
    [
        (lambda: nn.LSTM(5, 11, 2, batch_first=True, bidirectional=True), (7, 4, 5), (4, 7, 11)),
        (lambda: nn.GRU(5, 16, bias=False), (6, 1, 5), (1, 1, 16)),
        (lambda: nn.GRU(5, 3, 2, dropout=0.5), (1, 18, 5), (2, 18, 3)),
        (lambda: nn.RNN(5, 9, nonlinearity="relu"), (3, 5), (1, 9)),
    ],
)
def test_layers(language, make, shape, state):
    module = make().eval()
    first = (torch.randn(state), torch.randn(state)) if isinstance(module, nn.LSTM) else torch.randn(state)
    plan = check(module, torch.randn(shape), first, language=language, slack=4)
    assert len(loops(plan)) == state[0] and not any("aten.lstm" in x or "aten.gru" in x for x in calls(plan))
    if language == "triton" and isinstance(module, nn.LSTM):
        assert_builds([(plan, plan.defaults())], "sm_90")


def calls(plan):
    return [step.call.function for step in plan.programs[0].steps if hasattr(step, "call")]


def test_the_graph_does_not_grow_with_the_steps():
    plans = [plan_for(nn.GRU(4, 8).eval(), (torch.randn(steps, 2, 4),), "cpp") for steps in (3, 3000)]
    assert len({len(plan.simplified[0].nodes()) for plan in plans}) == 1 and loops(plans[1])


@pytest.mark.parametrize("module", [nn.LSTM(4, 8, 2, dropout=0.5), nn.GRU(4, 512).eval()])
def test_dropout_and_wide_states_stay_in_the_library(module):
    assert not loops(plan_for(module, (torch.randn(3, 2, 4),), "cpp"))


@both
def test_cells(language):
    class Cells(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gru, self.rnn = nn.LSTMCell(5, 6), nn.GRUCell(6, 7), nn.RNNCell(7, 6, bias=False)

        def forward(self, x):
            state = self.lstm(x, self.lstm(x))
            return self.rnn(self.gru(state[0]), state[1])

    assert not any("cell" in each for each in calls(check(Cells(), torch.randn(9, 5), language=language, slack=4)))


def lstm(gates, matrix, cell):
    hidden, outputs = torch.zeros_like(cell), []
    for given in gates:
        keep, write, new, show = torch.baddbmm(given, hidden, matrix).chunk(4, -1)
        cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
        outputs.append(hidden := show.sigmoid() * cell.tanh())
    return torch.stack(outputs) * 2, cell


def test_a_written_loop_on_a_cpu_in_every_schedule():
    args = torch.randn(7, 3, 10, 48), torch.randn(3, 12, 48) / 4, torch.randn(3, 10, 12)
    plan = check(lstm, *args, language="cpp", slack=4)
    (loop,) = loops(plan)
    for schedule in plan.backend.neighbours(loop, plan.defaults()[loop.fingerprint]):
        check(lstm, *args, language="cpp", slack=4, plan=plan, schedules=plan.defaults() | {loop.fingerprint: schedule})


def on_hopper(target, *args):
    device = device_for("triton")
    module = target.to(device) if isinstance(target, nn.Module) else target
    return plan_for(module, moved(args, device), "triton", backend=hopper_backend())


@pytest.mark.parametrize("spread", [Spread(1, 1, 1, 1), Spread(1, 8, 4, 3), Spread(4, 4, 2), Spread(2, 8, 1)])
def test_the_matrix_in_the_registers_of_a_block_or_a_cluster(spread):
    args = torch.randn(7, 2, 3, 44), torch.randn(2, 11, 44) / 4, torch.randn(2, 3, 11)
    plan = on_hopper(lstm, *args)
    schedules = plan.defaults() | {loops(plan)[0].fingerprint: spread}
    check(lstm, *args, language="triton", slack=4, plan=plan, schedules=schedules)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wide_layer_takes_a_cluster(dtype):
    module, x = nn.GRU(4, 160).eval().to(dtype), torch.randn(3, 1, 4, dtype=dtype)
    plan = on_hopper(module, x)
    assert plan.defaults()[loops(plan)[0].fingerprint].blocks > 1
    check(module, x, language="triton", slack=4, plan=plan)
