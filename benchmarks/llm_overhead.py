"""The share of a model search that is neither the model's nor the referee's, when each reply takes 10 s.

One candidate is under way at a time, so that overlap hides nothing. The overhead includes importing the SDK, looking at
the task, the build checks, the store and the reports. The compiler's own search, which comes first, is left out.
"""

import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from scripted_model import KERNEL, ROW_MAXIMA, Reply, ScriptedModel, fenced

from kernelwright import referee, tasks
from kernelwright.api.optimize import optimize_task
from kernelwright.core.policy import Policy
from kernelwright.search.llm.settings import ModelSearch

REPLY_S, TRIALS = 10, 12


def main(folder: Path) -> None:
    os.environ["KERNELWRIGHT_CACHE"] = str(folder / "cache")
    task, policy = tasks.task_from_source(ROW_MAXIMA, "maxima"), Policy(baselines=("eager",))
    optimize_task(task, policy, folder)
    judge, verdicts_s, numbers = referee.judge, [], itertools.count()

    def timed_judge(*arguments):
        started = time.monotonic()
        verdict = judge(*arguments)
        verdicts_s.append(time.monotonic() - started)
        return verdict

    referee.judge = timed_judge
    with ScriptedModel(lambda _: Reply(fenced(f"VERSION = {next(numbers)}\n{KERNEL}"), delay_s=REPLY_S)) as server:
        search = ModelSearch(llm="scripted", llm_url=server.url, strategy="refine", max_trials=TRIALS, llm_parallel=1)
        started = time.monotonic()
        use = optimize_task(task, policy, folder, budget_s=3600, search=search).llm
        whole_s = time.monotonic() - started
    model_s, referee_s = REPLY_S * use.requests, sum(verdicts_s)
    overhead_s = whole_s - model_s - referee_s
    print(f"{use.accepted} of {use.trials} trials accepted in {whole_s:.1f} s")
    print(f"model {model_s:.1f} s, referee {referee_s:.1f} s, overhead {overhead_s:.1f} s ({overhead_s / whole_s:.1%})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
