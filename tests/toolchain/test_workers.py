import math
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kernelwright.core.errors import TaskError, UsageError
from kernelwright.toolchain import device, locks, workers

JOBS = "toolchain.worker_jobs"


def running(pids):
    return [pid for pid in pids if Path(f"/proc/{pid}/cmdline").exists() and Path(f"/proc/{pid}/cmdline").read_bytes()]


def test_a_worker_sees_the_callers_settings_and_prints_nothing(monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("WORKER_TEST", "set")
    monkeypatch.chdir(tmp_path)
    lines = []
    assert workers.call(f"{JOBS}:echo", [1], progress=lines.append) == ([1], "set", str(tmp_path))
    assert lines == ["half way"]
    assert capfd.readouterr().out == ""


def test_threads_and_workers_can_call_workers():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: workers.call(f"{JOBS}:echo", n)[0], range(8))) == list(range(8))
    assert workers.call(f"{JOBS}:nest") == 7


def test_the_first_vector_function_in_a_worker_is_accurate():
    right = [math.log(step / 10) for step in range(1, 91)]
    assert workers.call(f"{JOBS}:first_logarithms") == pytest.approx(right, abs=1e-6)


def test_errors_and_crashes_reach_the_caller():
    with pytest.raises(TaskError, match="Mend it"):
        workers.call(f"{JOBS}:refuse")
    with pytest.raises(workers.WorkerDied, match="Segmentation"):
        workers.call(f"{JOBS}:crash")


def test_a_time_out_ends_the_worker_and_its_daemons():
    lines = []
    with pytest.raises(workers.WorkerDied, match="did not finish"):
        workers.call(f"{JOBS}:leave_a_daemon", 600, progress=lines.append, timeout_s=3)
    assert running(lines[0].split()) == []


def test_an_interrupt_ends_the_worker_and_its_daemons():
    pids = []

    def interrupt(line):
        pids.extend(line.split())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        workers.call(f"{JOBS}:leave_a_daemon", 600, progress=interrupt)
    assert len(pids) == 2
    assert running(pids) == []


def test_nothing_outlives_a_killed_caller():
    script = (
        "from kernelwright.toolchain import processes, workers; import os;"
        f"workers.call('{JOBS}:leave_a_daemon', 600,"
        " progress=lambda line: print(*processes.descendants(os.getpid()), flush=True))"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[1], stdout=subprocess.PIPE) as run:
        pids = run.stdout.readline().decode().split()
        run.kill()
    assert len(pids) == 4
    deadline = time.monotonic() + 10
    while running(pids) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert running(pids) == []


def test_waiting_for_a_lock_is_not_charged_and_a_held_lock_is_lent():
    name, asked = f"test-{os.getpid()}", threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with locks.lock(name), locks.lock(name):
            assert workers.call(f"{JOBS}:take_lock", name, timeout_s=30)
            waiter = pool.submit(workers.call, f"{JOBS}:take_lock", name, progress=lambda _: asked.set(), timeout_s=3)
            asked.wait(30)
            time.sleep(3.2)
            released = time.monotonic()
        assert waiter.result() > released
    for path in locks.files_of(name):
        path.unlink()


def test_device_names():
    assert device.resolve_device("CPU") == "cpu"
    assert device.resolve_device(None) == next(iter(device.local_gpus()), "cpu")
    for bad in ("tpu", "cuda:99", "cuda:x"):
        with pytest.raises(UsageError, match="Use "):
            device.resolve_device(bad)
