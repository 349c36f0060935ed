"""What is known of a task before anything is written for it."""

import re

from kernelwright.core.policy import Policy
from kernelwright.core.record import Record
from kernelwright.core.task import Task
from kernelwright.toolchain import workers

_CATEGORIES = {
    "attention": r"attention",
    "convolution": r"conv(?!ert)",
    "matmul": r"mm\b|matmul|linear\b|\b(add)?mv\b|\bdot\b",
    "scan": r"cum(sum|prod|max|min)",
    "pooling": r"pool",
    "normalisation": r"norm\b|softmax",
    "reduction": r"\b(sum|mean|var|std|prod|a?max|a?min|argmax|argmin|logsumexp)\b|loss",
    "indexing": r"index|gather|scatter|embedding|sort|topk",
}
"""The first that matches any op wins."""


class Facts(Record):
    """Text for prompts, and for the guard: the form of the call, and source that defines `_STATE` and `_WEIGHTS`."""

    reference: str
    signature: str
    device: str
    device_type: str
    hardware: str
    ops: tuple[str, ...]
    call: str
    set_up: str
    terms: str
    """The arguments of `_guarded_alone` that follow the two classes."""

    @property
    def category(self) -> str:
        ops = " ".join(self.ops)
        return next((name for name, pattern in _CATEGORIES.items() if re.search(pattern, ops)), "pointwise")


def facts_of(task: Task, policy: Policy) -> Facts:
    return workers.call("kernelwright.search.llm.describing:describe_task", task, policy)
