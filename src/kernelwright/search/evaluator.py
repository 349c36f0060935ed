"""Where the work that needs a device is done."""

from collections.abc import Callable
from typing import Any, TypeVar

from kernelwright import referee
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress
from kernelwright.core.report import Report
from kernelwright.core.task import Candidate, Task
from kernelwright.core.verdict import Verdict

Result = TypeVar("Result")


class Evaluator:
    """On this machine. A cluster's evaluator sends each call to a node, so give it module-level functions only."""

    width = 1
    """How many verdicts are worth asking for at once."""

    def on_device(self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        """A `progress` among the keyword arguments is called here, wherever the function runs."""
        return function(*args, **kwargs)

    def on_cpu(self, function: Callable[..., Result], *args: Any) -> Result:
        """For a build: it needs a core beside such a device, but not the device."""
        return function(*args)

    def judge(self, task: Task, candidate: Candidate, policy: Policy, progress: Progress) -> Verdict:
        return referee.judge(task, candidate, policy, progress)

    def search(self, function: Callable[[Any, Progress], Report], job: Any, progress: Progress) -> Report:
        """Run a search that keeps its trials and results in the folder of its `Job`."""
        return function(job, progress)


LOCAL = Evaluator()
