"""Judging a saved result again, against today's module and libraries."""

import os
from typing import Any

from kernelwright import referee
from kernelwright.api import live
from kernelwright.api.examples import EXAMPLES_FILE, Example, drawn, examples_from
from kernelwright.api.generate import generates, is_generate
from kernelwright.api.in_process_check import refusal_here
from kernelwright.api.load import read_saved
from kernelwright.api.options import policy_from
from kernelwright.api.result import Saved, original_of
from kernelwright.compiler.api import run_source
from kernelwright.core.errors import UsageError
from kernelwright.core.record import Progress
from kernelwright.core.task import Candidate
from kernelwright.core.verdict import Verdict
from kernelwright.generation.capturing import harmless
from kernelwright.generation.judging import judge
from kernelwright.search.kinds import judge_others


def verify_saved(
    directory: str | os.PathLike[str], module: Any, progress: Progress, options: dict[str, Any]
) -> Verdict:
    saved = read_saved(directory)
    candidate = Candidate(name="model_new", source=saved.source)
    is_drawn = "examples" not in options
    examples = _examples(directory, saved, module, options)
    module = original_of(module)
    if generates(saved.source):
        return _verify_generate(saved, module, examples[0], progress)
    first, *others = calls = [each.of(module) for each in examples]
    trusted = not (saved.report.llm or saved.report.given)
    verdict = referee.judge(first.task, candidate, first.policy.with_(trusted=trusted), progress)
    verdict = judge_others(verdict, candidate, others, progress, trusted)[0]
    if verdict.verdict == "unusable_task" and is_drawn:
        return verdict.with_(reason=f"{verdict.reason} The inputs were drawn at random: pass your own as examples=.")
    refusals = (refusal_here(each.task, saved.source, each.policy, module if trusted else None) for each in calls)
    if verdict.accepted and (refusal := next((each.reason for each in refusals if each.is_whole), "")):
        reason = f"Its kernels no longer run, so it gives the original's answer at the original's speed: {refusal}"
        return Verdict(verdict="rejected", reason=f"{reason}. Optimise it again.", fault="conduct", seed=verdict.seed)
    return verdict


def _verify_generate(saved: Saved, generate: Any, example: Example, progress: Progress) -> Verdict:
    if not is_generate(generate, example.policy):
        raise UsageError("This result is for a model's `generate`", "Pass that method, of a model in eval mode.")
    return judge(
        run_source(saved.source),
        generate,
        harmless(generate),
        example.args,
        example.kwargs or {},
        example.policy,
        progress,
    )


def _examples(directory: Any, saved: Saved, module: Any, options: dict[str, Any]) -> list[Example]:
    policy = saved.report.policy
    assert policy
    if "examples" in options:
        inputs, stored = options.pop("examples"), {"backward", "autocast", "dynamic", "allow_tf32"}
        inherited = {} if hasattr(inputs, "kinds") else policy.model_dump(include=stored)
        return examples_from(module, inputs, None, inherited | options)[0]
    if not saved.examples:
        raise UsageError(
            f"{directory} holds no {EXAMPLES_FILE}", "Pass inputs like those it was made for, as examples=."
        )
    device = live.terms(module, (), {})[0] if live.weights_of(module) else policy.device
    try:
        examples = drawn(saved.examples, device)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot read {EXAMPLES_FILE}: {error}", "Pass inputs as examples=.") from None
    fresh = {"seed": None, **options}
    return [Example(x.args, x.kwargs, policy_from(x.policy, device, fresh), 1, x.switches) for x in examples]
