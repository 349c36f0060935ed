"""How many rounds a benchmark gets, and what is concluded from them."""

from types import SimpleNamespace as Namespace

import pytest

from kernelwright.referee.timing.benchmark import Benchmark, wants_more
from kernelwright.referee.timing.sides import Side, interval


def benchmark(ours, theirs, crowded=False, short=False):
    """Play scripted rounds, five of them planned. Gives their count and the interval."""
    candidate = Side("candidate", None)
    baseline = Side("eager", None, candidate)
    spent_s = 0.0
    for pair in zip(ours, theirs, strict=True):
        for side, seconds in zip((candidate, baseline), pair, strict=True):
            side.rounds.append([seconds])
            side.least_means.append(0.0)
        spent_s += sum(pair)
        low, high = interval(candidate, baseline)
        if len(candidate.rounds) >= 5 and not wants_more(high / low, spent_s, len(candidate.rounds), crowded, short):
            break
    return len(candidate.rounds), low, high


def test_one_disturbed_round_does_not_hide_the_win_of_a_slow_call():
    assert benchmark([0.25, 0.6, *[0.25] * 38], [0.375] * 40) == (9, 1.5, 1.5)


def test_nor_its_loss():
    assert benchmark([0.5] * 40, [0.25, 0.6, *[0.25] * 38]) == (9, 0.5, 0.5)


def test_steady_slow_calls_get_no_more_rounds():
    assert benchmark([0.25] * 40, [0.375] * 40) == (5, 1.5, 1.5)


def test_noisy_short_calls_do_not_hold_a_gpu_for_long():
    noisy = [0.008, 0.016] * 20, [0.012] * 40  # each stands for a round's block of calls
    assert benchmark(*noisy, short=True)[0] == 17
    assert benchmark(*noisy)[0] == 40


@pytest.mark.parametrize(("host_s", "graphs"), [(1e-4, []), (5e-4, ["eager", "compile"])])
def test_graphs_are_tried_where_only_torch_compile_waits_for_the_host(host_s, graphs):
    tried, scripted = [], Benchmark.__new__(Benchmark)
    scripted.oracle = Namespace(large=False, traits=Namespace(ops=["conv"], reads_on_host=False))
    scripted.candidate = Side("candidate", Namespace(ask=lambda question: Namespace(has_graph=False)))
    scripted.eager = Side("eager", None, estimate_s=1e-3, host_s=2e-4)
    scripted.baselines = [scripted.eager, Side("compile", None, estimate_s=7e-4, host_s=host_s)]
    scripted._case = Namespace(backward=False)
    scripted._add_graph = lambda side, keep_if_slower: tried.append(side.name) or True
    scripted._add_graphs()
    assert tried == graphs


def test_noise_that_lasts_ends_the_benchmark_with_no_win():
    rounds, low, high = benchmark([0.25, 0.5] * 20, [0.375] * 40)
    assert rounds == 12 and low < 1 < high
    assert benchmark([0.25, 0.5] * 20, [0.375] * 40, crowded=True)[0] == 5
