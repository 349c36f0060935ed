"""Optimising evicts its own idle copies of the weights, never the caller's, and refuses at once what cannot fit."""

import psutil
import pytest
import torch
from torch import nn

import kernelwright
from kernelwright.referee.isolation.weights import Weights
from kernelwright.tasks.large_parameters import spans_of
from kernelwright.toolchain import limits, paging

WIDTH = 1024


def resident_in_files(part_of_path="/paged/"):
    return sum(each.rss for each in psutil.Process().memory_maps(grouped=False) if part_of_path in each.path)


def test_a_file_that_the_caller_mapped_is_not_evicted(tmp_path):
    torch.save(torch.ones(WIDTH, WIDTH), path := tmp_path / "weights.pt")
    weight = torch.load(path, mmap=True)
    assert weight.sum() == WIDTH**2
    paging.drop_clean(spans_of([weight]))
    assert resident_in_files(str(path)) >= weight.nbytes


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
        (1.9, {}, "Optimise one of its repeated blocks"),
        (2.5, {}, "Pass timing=False"),
        (3.5, {}, "Pass baselines="),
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
