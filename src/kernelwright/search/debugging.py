"""What a search leaves for someone who wants to see into it: the tuner's trials, and a script that repeats a crash."""

import dataclasses
import pprint
import traceback
from collections.abc import Iterable
from pathlib import Path

from kernelwright.compiler.api import Plan
from kernelwright.core.files import cache_folder, write_atomically
from kernelwright.core.record import digest_of
from kernelwright.core.report import Trial
from kernelwright.search.job import Job

SCRIPT = '''"""Compiles a task as kernelwright did when it failed, in this process. traceback.txt has that failure."""

from pathlib import Path

import torch

from kernelwright.compiler.api import backend_for, dump
from kernelwright.core.policy import Policy
from kernelwright.core.task import Task
from kernelwright.search.capturing import first_plan

task = Task.model_validate({task})
policy = Policy.model_validate({policy})
choices = {choices}

torch.backends.cuda.matmul.allow_tf32 = policy.allow_tf32
plan = first_plan(task, policy, backend_for(policy.device, {language!r}))[1].with_choices(**choices)
dump(plan, Path(__file__).with_name("stages"))
built = plan.render(plan.defaults())
plan.warm_cache(plan.source("", built), built)
'''


def keep_crash(job: Job, error: BaseException | str) -> Path:
    """The script, beside the traceback. A process that died has only a message."""
    frames = [] if isinstance(error, str) else [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    plans = [each for frame in frames if isinstance(each := frame.f_locals.get("self"), Plan)]
    values = {"task": job.task.model_dump(mode="json"), "policy": job.policy.model_dump(mode="json")}
    values["choices"] = dataclasses.asdict(plans[-1].choices) if plans else {}
    script = SCRIPT.format(language=job.language, **{name: pprint.pformat(x, width=100) for name, x in values.items()})
    folder = job.debug or cache_folder("crashes", digest_of(script))
    text = error if isinstance(error, str) else "".join(traceback.format_exception(error))
    write_atomically(folder / "traceback.txt", text)
    write_atomically(folder / "reproduce.py", script)
    return folder / "reproduce.py"


def trials_text(trials: Iterable[Trial]) -> str:
    def line(trial: Trial) -> str:
        outcome = trial.failure or (f"{trial.time_ms:.4g} ms" if trial.time_ms else "not timed")
        return "; ".join([f"{trial.kind} {trial.subject} ({trial.detail}): {outcome}", *map(str, trial.resources)])

    return "".join(f"{line(each)}\n" for each in trials)
