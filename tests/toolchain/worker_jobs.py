"""Functions that the tests run in workers."""

import ctypes
import os
import subprocess
import sys
import time

from kernelwright.core.errors import TaskError
from kernelwright.toolchain import locks, workers


def echo(value, progress):
    print("noise")
    progress("half way")
    return value, os.environ.get("WORKER_TEST"), os.getcwd()


def refuse(progress):
    raise TaskError("No good", "Mend it.")


def crash(progress):
    ctypes.string_at(0)


def leave_a_daemon(seconds, progress):
    daemon = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    progress(f"{os.getpid()} {daemon.pid}")
    time.sleep(seconds)


def nest(progress):
    return workers.call("toolchain.worker_jobs:echo", 7)[0]


def take_lock(name, progress):
    progress("asking")
    with locks.lock(name):
        return time.monotonic()


def first_logarithms(progress):
    import torch

    os.environ["MKL_VML_DEBUG_CPU_TYPE"] = "9"  # what a thread reads if it loses the race, unless MKL has chosen
    return torch.linspace(0.1, 9, 90).log().tolist()
