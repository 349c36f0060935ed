from types import SimpleNamespace

import pytest
from scripted_model import fenced

from kernelwright import languages, referee
from kernelwright.rl import judges

TASK = """\
import torch

class Model(torch.nn.Module):
    def forward(self, a, b):
        return a + 3 * b

def get_inputs():
    return [torch.randn(64, 4096), torch.randn(64, 4096)]
"""
"""Large enough that a kernel's share of the time is beyond doubt."""

_KNOWN = {}


@pytest.fixture(autouse=True)
def each_verdict_once(monkeypatch):
    """The real referee and the real facts of each task, with their answers kept from one test to the next."""

    def remembered(function):
        def call(*records):
            key = tuple(each.model_dump_json(exclude={"name", "path"}) for each in records)
            return _KNOWN.get(key) or _KNOWN.setdefault(key, function(*records))

        return call

    monkeypatch.setattr(referee, "judge", remembered(referee.judge))
    monkeypatch.setattr(judges, "facts_of", remembered(judges.facts_of))


@pytest.fixture
def sums(write):
    """A task file, a wrong reply to it, and a right one."""
    wrong = fenced(languages.find("cpp").example.replace("#pragma omp parallel for simd", ""))
    return SimpleNamespace(task=write("sums.py", TASK), wrong=wrong, right=wrong.replace("2 * b", "3 * b"))
