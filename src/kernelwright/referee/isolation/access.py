"""What a process that runs a task and a candidate may read."""

from contextlib import nullcontext, suppress

from kernelwright import tasks
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress
from kernelwright.core.task import Candidate, Task
from kernelwright.referee.isolation.machine import Machine
from kernelwright.tasks import files
from kernelwright.tasks.loading import autocast
from kernelwright.toolchain import device, workers
from kernelwright.toolchain.readable import Readable, software


def at_start(task: Task, policy: Policy) -> Readable:
    """All that is known before the task has run."""
    return software().with_([*policy.allow_read, *filter(None, (task.path, task.pickle_path))])


def with_inputs(task: Task, candidate: Candidate, policy: Policy) -> Readable:
    """For a process that also draws the inputs. The task is run once, to see what it reads."""
    read = workers.call(f"{__name__}:_read_by", task, policy)
    return at_start(task, policy).with_read(read | files.of_candidate(candidate))


def _read_by(task: Task, policy: Policy, progress: Progress) -> set[str]:
    machine = Machine(policy)
    with device.exclusive(policy.device) if machine.is_gpu else nullcontext(), files.recording(task) as read:
        with suppress(Exception):  # the process that it is meant for reports that
            _run_once(tasks.load(task, policy), policy)
        machine.release()
    return read


def _run_once(loaded: "tasks.LoadedTask", policy: Policy) -> None:
    args, kwargs = loaded.inputs(0)
    with autocast(policy):
        loaded.reference(0)(*args, **kwargs)
