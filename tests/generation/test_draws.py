"""Which failures the referee tries again with other tokens."""

from types import SimpleNamespace

import pytest
import torch

from kernelwright.core.verdict import Verdict
from kernelwright.referee.generation import check


@pytest.mark.parametrize(
    ("dtype", "is_routed", "draws", "is_accepted"),
    [
        (torch.float32, False, "-++", False),
        (torch.bfloat16, False, "+--", True),
        (torch.bfloat16, False, "-++", True),
        (torch.bfloat16, False, "-+-", False),
        (torch.bfloat16, False, "--+", False),
        (torch.bfloat16, True, "--+", True),
        (torch.bfloat16, True, "---", False),
    ],
)
def test_the_draws_that_must_pass(monkeypatch, dtype, is_routed, draws, is_accepted):
    verdicts = {"+": Verdict(verdict="accepted", reason=""), "-": check._rejected("Wrong", "numerical", 0)}
    monkeypatch.setattr(check, "_check", lambda subject, seed: verdicts[draws[seed]])
    monkeypatch.setattr(check, "has_experts", lambda model: is_routed)
    subject = SimpleNamespace(model=SimpleNamespace(device=torch.device("cpu"), dtype=dtype))
    assert check.check(subject, 0).accepted == is_accepted
