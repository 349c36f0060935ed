"""A failure of a baseline or of the machine is neither the candidate's fault nor the task's."""

import errno
import os
import tempfile

import pytest
from referee.judged import candidate, expect, judge, task

from kernelwright import referee
from kernelwright.core import shortages
from kernelwright.core.policy import Policy
from kernelwright.toolchain import processes

ONLY_IN_THE_BASELINE = """
def broken(module, **options):
    def forward(x):
        if not options.get("fullgraph"):
            {}
        raise RuntimeError("no compiler")
    return forward
torch.compile = broken
"""


@pytest.mark.parametrize("fault", ["pass", "return x.mul_(2)", "import os; os.kill(os.getpid(), 9)"])
def test_a_baseline_that_fails_in_a_timed_call_leaves_the_candidate_blameless(fault):
    verdict = judge(
        task("x: x * 2", "torch.randn(1024, 1024)", top=ONLY_IN_THE_BASELINE.format(fault)),
        candidate("x: x + x"),
        timing=True,
        baselines=("eager", "compile"),
    )
    expect(verdict, "accepted")
    assert list(verdict.lost_baselines) == ["compile"] and list(verdict.baselines_ms) == ["eager"]


def test_a_candidate_that_is_killed_once_is_judged_again():
    killed = []

    def kill_the_candidate(line):
        if line == "Checking a repeat" and not killed:
            for pid in processes.descendants(os.getpid()):
                with open(f"/proc/{pid}/comm") as name:
                    if name.read().strip() == "the-candidate":
                        killed.append(pid)
                        os.kill(pid, 9)

    named = candidate("x: x + x", top="import ctypes\nctypes.CDLL(None).prctl(15, b'the-candidate')")
    verdict = referee.judge(task("x: x * 2", "torch.rand(8)"), named, Policy(timing=False), kill_the_candidate)
    assert killed
    expect(verdict, "accepted")


def test_one_that_kills_itself_is_rejected():
    suicide = candidate("x: os.kill(os.getpid(), 9)", top="import os")
    expect(verdict := judge(task("x: x * 2", "torch.rand(8)"), suicide), "SIGKILL")
    assert verdict.short_of_memory


@pytest.mark.parametrize(("error", "is_short"), [("MemoryError", True), ("ValueError('too little memory')", False)])
def test_a_shortage_of_memory_is_not_read_from_the_reason(error, is_short):
    verdict = judge(task("x: x * 2", "torch.rand(8)"), candidate("x: x + x", top=f"raise {error}"))
    assert (verdict.accepted, verdict.short_of_memory) == (False, is_short)


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        ("raise RuntimeError('CUDA error: out of memory')", "out of memory"),
        ("open('/dev/full', 'wb', 0).write(b'cache')", "disk is full"),
        ("import os; os.kill(os.getpid(), 15)", "killed"),
    ],
)
def test_a_task_that_meets_a_failing_machine_is_not_unusable(failure, words):
    verdict = judge(task("x: x * 2", "torch.rand(8)", init=failure), candidate("x: x + x"))
    assert (verdict.verdict, words in verdict.reason) == ("error", True), verdict.reason
    assert verdict.short_of_memory == (words == "out of memory")


def test_a_candidate_is_not_believed_on_a_full_disk():
    liar = candidate("x: x + x", top=f"raise OSError({errno.ENOSPC}, {os.strerror(errno.ENOSPC)!r})")
    expect(judge(task("x: x * 2", "torch.rand(8)"), liar), "No space left")


def test_a_scratch_folder_that_takes_no_file_is_full(monkeypatch):
    def refuse():
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    assert not shortages.is_scratch_full("g++ failed")
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    assert shortages.is_scratch_full("g++ failed")


@pytest.mark.gpu
def test_a_reference_that_no_graph_can_replay_has_lost_no_baseline():
    waits = task("x:\n torch.cuda.synchronize()\n return x.sin().cos().sin()", "torch.randn(64)")
    verdict = judge(waits, device="cuda:0", timing=True)
    expect(verdict, "accepted")
    assert list(verdict.baselines_ms) == ["eager"] and not verdict.lost_baselines
