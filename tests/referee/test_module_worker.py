"""The judge's handle on a worker, with real processes."""

from contextlib import closing

import pytest

from kernelwright import tasks
from kernelwright.core.policy import Policy
from kernelwright.core.task import Candidate
from kernelwright.referee.evaluation import Evaluation
from kernelwright.referee.isolation.module_worker import Failure

TASK = """
import torch
class Model(torch.nn.ReLU): pass
def get_inputs(): return [torch.randn(4)]
"""


@pytest.fixture
def evaluation():
    with closing(Evaluation(tasks.task_from_source(TASK, "task"), Policy(device="cpu"), 0)) as made:
        yield made


@pytest.mark.parametrize("confined", [False, True])
def test_a_baselines_failure_is_not_the_candidates(evaluation, confined):
    with pytest.raises(Failure) as caught:
        evaluation.spawn(confined).ask("drop_graph")
    assert caught.value.of_baseline is not confined


def test_a_worker_that_hangs_is_ended_when_the_judge_fails_meanwhile(evaluation):
    worker, hangs = evaluation.spawn(confined=True), Candidate(name="hangs", source="while True: pass")
    with pytest.raises(ZeroDivisionError), worker.asking("load", hangs) as asked:
        print(1 / 0)
    assert "ended its process" in str(asked.exception())
