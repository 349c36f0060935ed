"""The two ways in which a worker's process times one call."""

from collections.abc import Callable
from time import perf_counter, sleep
from typing import TypeVar

import torch

from kernelwright.referee.calls.execution import Outcome
from kernelwright.referee.isolation.machine import Machine

Result = TypeVar("Result")
CYCLES_A_SECOND = 2e9
EMPTY_WAIT_S = 3e-5
"""Waiting for an idle GPU takes less than this."""


def occupy_gpu(seconds: float) -> None:
    torch.cuda._sleep(int(seconds * CYCLES_A_SECOND))


class Clock:
    """Each call starts with a flushed cache, and ends when every stream is idle again."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.seconds: list[float] = []
        self.host_seconds: list[float] = []
        self.device_seconds: list[float] = []
        self.ran_ahead: list[bool] = []

    def alone(self, change_inputs: Callable[[], None], run: Callable[[], Outcome], idle_s: float) -> Outcome:
        """On an idle device, by the host's clock."""
        wait, clock = self._machine.wait, perf_counter
        change_inputs()
        self._machine.flush_cache()
        wait()
        if idle_s:
            sleep(idle_s)
        started = clock()
        outcome = run()
        returned = clock()
        wait()
        self.seconds.append(clock() - started)
        self.host_seconds.append(returned - started)
        return outcome

    def queued(self, change_inputs: Callable[[], None], run: Callable[[], Result], head_start_s: float) -> Result:
        """Behind other work on the GPU, so that events show the device's time without the host's."""
        wait, clock = self._machine.wait, perf_counter
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        wait()
        started = clock()
        occupy_gpu(head_start_s)
        change_inputs()  # after the delay, so that work which jumps the queue gets the old inputs
        self._machine.flush_cache(unpin=False)
        begin.record()
        outcome = run()
        returned = clock()
        end.record()
        self.ran_ahead.append(not begin.query())
        end.synchronize()
        stream_ended = clock()
        wait()
        ended = clock()
        on_other_streams = max(0.0, ended - stream_ended - EMPTY_WAIT_S)
        self.seconds.append(ended - started)
        self.host_seconds.append(returned - started)
        self.device_seconds.append(begin.elapsed_time(end) / 1e3 + on_other_streams)
        return outcome
