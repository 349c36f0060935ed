"""SYCL on DPC++'s CPU device."""

import os
from pathlib import Path

import pytest

from kernelwright import languages, referee, tasks
from kernelwright.core.errors import UsageError
from kernelwright.core.policy import Policy
from kernelwright.core.task import Candidate
from kernelwright.languages import building
from kernelwright.search.llm.assembly import assemble
from kernelwright.search.llm.facts import facts_of

INSTALLED = Path(__file__).parents[2] / ".venv/dpcpp/bin/icpx"
SYCL = languages.find("sycl")
TASK = f"import torch\n{languages.EXAMPLE_TASK}\ndef get_inputs():\n    return [torch.randn(9, 33), torch.randn(9, 33)]"
THROWS = 'if (n < 297) throw std::runtime_error("too few");\n    queue()'


@pytest.fixture
def dpcpp(monkeypatch):
    if INSTALLED.exists() and not os.environ.get("SYCL_CXX"):
        monkeypatch.setenv("SYCL_CXX", str(INSTALLED))


@pytest.mark.needs("dpcpp")
def test_the_example_is_accepted_and_an_exception_reaches_python(dpcpp):
    assert "DPC++" in building.toolchain("sycl") and languages.used_in(SYCL.example) == "sycl"
    task, policy = tasks.task_from_source(TASK, "example"), Policy(timing=False, seed=1)
    code = SYCL.example.replace("queue()", THROWS).replace(
        "        return out",
        """        try:
            kernels.fused(a, b, out, 1)
        except RuntimeError as error:
            return out if "too few" in str(error) else None""",
    )
    source = assemble(code, task, facts_of(task, policy), SYCL).source
    verdict = referee.judge(task, Candidate(name="sycl", source=source), policy)
    assert verdict.accepted and verdict.kernel_share, verdict.reason


@pytest.mark.needs("dpcpp")
def test_the_build_check_quotes_the_fault(dpcpp):
    complaint = building.build_error("sycl", SYCL.example.replace("2 * b[i]", "2 * c[i]"))
    assert "kernels.cpp:3:" in complaint and "undeclared identifier 'c'" in complaint


def test_without_dpcpp_it_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("SYCL_CXX", str(tmp_path / "icpx"))
    with pytest.raises(UsageError, match="dpcpp_impl_linux-64"):
        building.toolchain("sycl")
