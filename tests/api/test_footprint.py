"""Optimising makes room by paging idle weights out, and refuses at once what cannot fit."""

import psutil
import pytest
import torch
from torch import nn

import kernelwright
from kernelwright.api.footprint import weights_paged_out
from kernelwright.referee.isolation.weights import Weights
from kernelwright.tasks.large_parameters import spans_of
from kernelwright.toolchain import limits, paging

WIDTH = 1024


def resident_in_files():
    """The bytes of paged files that this process has in memory; None if it maps none."""
    found = [each.rss for each in psutil.Process().memory_maps(grouped=False) if "/paged/" in each.path]
    return sum(found) if found else None


def test_paged_out_weights_keep_their_values_addresses_and_writes():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    weight, shared = model[0].weight, model[1].weight.share_memory_()
    expected, array = weight.detach().clone(), weight.detach().numpy()
    before = weight.data_ptr(), weight._version, resident_in_files()
    with pytest.raises(KeyError), weights_paged_out(model):
        assert (resident_in_files() or 0) - (before[2] or 0) < weight.nbytes / 8
        assert torch.equal(weight, expected)
        assert weight.nbytes * 0.9 < resident_in_files() - (before[2] or 0)
        array[500] = expected[500] = 7
        model[2].weight.untyped_storage().resize_(0)
        raise KeyError
    assert torch.equal(weight, expected) and shared.is_shared()
    assert (weight.data_ptr(), weight._version) == before[:2]
    assert paging._mapped_from(0, spans_of([weight]))


def test_shared_memory_is_not_paged_out():
    model = nn.Linear(WIDTH, WIDTH).share_memory()
    with weights_paged_out(model):
        maps = psutil.Process().memory_maps(grouped=False)
    middle = model.weight.data_ptr() + model.weight.nbytes // 2
    (own,) = (each for each in maps if middle in range(*(int(end, 16) for end in each.addr.split("-"))))
    assert own.perms.endswith("s")


def test_eviction_frees_what_was_read_and_keeps_what_was_written():
    weights = Weights.copy_of({name: torch.ones(WIDTH, WIDTH) for name in "ab"}, "cpu", are_large=True)
    if not weights.file.is_on_disk:
        pytest.skip("without Landlock, weights stay in sealed memory")
    mapped = weights.mapped()
    mapped["b"][500] = 2
    assert mapped["a"].sum() == WIDTH**2
    before = resident_in_files()
    weights.evict(mapped.values())
    assert before - resident_in_files() > 0.9 * mapped["a"].nbytes
    assert [each.sum() for each in (*mapped.values(), weights["b"])] == [WIDTH**2, WIDTH**2 + WIDTH, WIDTH**2]


@pytest.mark.parametrize(
    ("copies", "options", "remedy"),
    [
        (0.9, {}, "Optimise one of its repeated blocks"),
        (1.5, {}, "Pass timing=False"),
        (2.5, {}, "Pass baselines="),
        (3, {"backward": True}, "for inference only"),
        (100, {"memory_limit_gb": 0.001}, "Raise memory_limit_gb"),
    ],
)
def test_what_cannot_fit_is_refused_before_any_work(copies, options, remedy, monkeypatch):
    model, steps = nn.Linear(WIDTH, WIDTH), []
    monkeypatch.setattr(limits, "memory_bytes", lambda: int(copies * model.weight.nbytes))
    with pytest.raises(kernelwright.KernelwrightError, match=remedy):
        kernelwright.optimize(model, torch.ones(WIDTH), progress=steps.append, **options)
    assert not steps
