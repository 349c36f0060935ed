"""The limits on a submitted task."""

import os
import threading
import time
from types import SimpleNamespace

import pytest
from serving import RIGHT, TASK

from kernelwright.core.policy import Policy
from kernelwright.core.record import silent
from kernelwright.service import sandboxed_evaluation
from kernelwright.service.submission import Submission
from kernelwright.toolchain import locks, sandbox, sandboxed


def test_a_task_that_hangs_is_unusable(monkeypatch):
    monkeypatch.setattr(sandboxed_evaluation, "GRACE_S", 0)
    submission = Submission(task=f"{TASK}\nwhile True: pass", candidate=RIGHT, policy=Policy(timing=False, timeout_s=1))
    verdict = sandboxed_evaluation.evaluate(submission, "cpu", sandboxed_evaluation.Access(), silent).verdict
    assert verdict.verdict == "unusable_task" and "did not finish" in verdict.reason


@pytest.mark.needs("clang", "libomp-dev")
def test_workers_start_where_the_compiler_is_clang(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    submission = Submission(task=TASK, candidate=RIGHT, policy=Policy(timing=False))
    assert sandboxed_evaluation.evaluate(submission, "cpu", sandboxed_evaluation.Access(), silent).verdict.accepted


def call_sandboxed(function, monkeypatch, write, total_s, progress=silent):
    """Runs `function`, the source of `work(progress)`, in a sandbox."""
    monkeypatch.syspath_prepend(write("confined.py", function).parent)
    limits = sandboxed.Limits("cpu", sandbox.default_memory_limit(), total_s, {})
    return sandboxed.call("confined:work", limits=limits, progress=progress)


def test_waiting_for_the_device_does_not_count(monkeypatch, write):
    source = """
        from kernelwright.toolchain import device, workers
        def work(progress):
            return workers.call("confined:take_turn", progress=progress)
        def take_turn(progress):
            progress("asking")
            with device.exclusive("cpu"):
                return "had it"
    """
    held, asked, leap_s = threading.Event(), threading.Event(), [0]
    monkeypatch.setattr(sandboxed, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + leap_s[0]))

    def hold():
        with locks.lock("cpu"):
            held.set()
            asked.wait(100)
            time.sleep(1.5)
            leap_s[0] = 3600
            time.sleep(0.5)

    (holder := threading.Thread(target=hold)).start()
    held.wait()
    assert call_sandboxed(source, monkeypatch, write, 100, lambda line: line == "asking" and asked.set()) == "had it"
    holder.join()


def test_a_daemon_ends_with_the_sandbox(monkeypatch, write):
    source = """
        import subprocess
        def work(progress):
            return str(subprocess.Popen(["sleep", "3600"], start_new_session=True).pid)
    """
    assert not os.path.exists(f"/proc/{call_sandboxed(source, monkeypatch, write, 100)}")
