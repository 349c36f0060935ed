"""The tuner's times do not depend on where the scheduler happens to put its threads."""

import os

import pytest

from kernelwright.search.autotune.timer import race
from kernelwright.toolchain import processes


@pytest.mark.parametrize("others", [0, 1000])
def test_threads_get_their_own_cores_only_while_they_are_timed_on_a_crowded_machine(monkeypatch, others):
    monkeypatch.setattr(processes, "running_now", lambda: 1 + others)
    allowed, seen = os.sched_getaffinity(0), []
    (time_ms,) = race([lambda: seen.append(os.sched_getaffinity(os.getpid()))], "cpu")
    assert time_ms > 0
    assert all(cores == ({min(allowed)} if others else allowed) for cores in seen)
    assert os.sched_getaffinity(os.getpid()) == allowed
