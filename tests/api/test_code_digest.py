"""Saved kernels are tied to all the code that a call can reach, and to no other."""

import importlib
import re
import sys

import pytest

from kernelwright.api.code_digest import code_digest

HELPERS = """
import torch
def imported(x): return x + 1
def dotted(x): return x + 2
def unused(x): return x + 3
class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x + 4
    @staticmethod
    def backward(ctx, x): return x + 5
"""
NET = """
import functools, torch, digested_helpers as helpers
from digested_helpers import imported
from torch import relu as squash
TABLE = {"first": lambda x: x + 6}
def embed(x): return x + 7
def scaled(by): return lambda x: x * by + 8
class Base(torch.nn.Module):
    def inherited(self, x): return x + 9
class Net(Base):
    def __init__(self):
        super().__init__()
        self.embed, self.own, self.made = torch.nn.Linear(10, 1), lambda x: x + 11, functools.partial(scaled(1))
    @staticmethod
    def static(x): return x + 12
    @property
    def scale(self): return 13
    def debug(self): return 14
    def forward(self, x, rate=15):
        x = helpers.Twice.apply(helpers.dotted(imported(TABLE["first"](squash(x)))))
        return self.made(self.own(self.inherited(self.static(self.embed(x))))) * self.scale * rate
"""
REACHED = [(f"{number}", f"{number}0") for number in (1, 2, 4, 5, 6, 8, 9, 11, 12, 13, 15)]


@pytest.fixture
def digest_after(write, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def digest(old="", new=""):
        assert old in HELPERS + NET
        for name, text in (("digested_helpers", HELPERS), ("digested_net", NET)):
            write(f"{name}.py", re.sub(rf"\b{old}\b", new, text))
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        found = code_digest(importlib.import_module("digested_net").Net())
        del sys.modules["digested_helpers"], sys.modules["digested_net"]
        return found

    return digest


@pytest.mark.parametrize(("old", "new"), [*REACHED, ("relu", "tanh")])
def test_code_that_a_call_reaches_counts(digest_after, old, new):
    assert digest_after(old, new) != digest_after()


@pytest.mark.parametrize(("old", "new"), [("3", "30"), ("7", "70"), ("14", "140"), ("class", "# a note\nclass")])
def test_other_code_does_not(digest_after, old, new):
    assert digest_after(old, new) == digest_after()
