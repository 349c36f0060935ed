"""From a call of `generate` to a verified result."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from kernelwright.compiler.api import NotCapturable, Plan, backend_for, dump, run_source, with_dependent_launch
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress
from kernelwright.core.report import Report, standing
from kernelwright.generation.capturing import Captured, capture_steps, first_call, harmless
from kernelwright.generation.judging import judge
from kernelwright.generation.source import result_source
from kernelwright.generation.tuning import StepTuner
from kernelwright.search.proposals import kernel_summaries

WIN, TIE, TYPICAL_LENGTH = 1.02, 0.98, 640


def build(
    generate: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    policy: Policy,
    *,
    budget_s: float,
    language: str | None,
    debug: Path | None,
    progress: Progress,
) -> tuple[str, Report]:
    """Raises NotCapturable, with the reason, if the model cannot have such a result."""
    started, model = time.monotonic(), generate.__self__
    backend = with_dependent_launch(backend_for(policy.device, language))
    with torch.no_grad():
        inputs = first_call(original := harmless(generate), args, kwargs)
        captured = capture_steps(model, inputs, backend, progress)
        plan, schedules, trials = captured.plan, captured.plan.defaults(), []
        if debug:
            dump(plan, debug)
        progress("Building the kernels")
        source, namespace = _built(captured, schedules)
        if budget_s and captured.replays[1] and backend.target.cuda_cpp:
            tuner = StepTuner(plan, namespace, namespace["ModelNew"](generate).engine, schedules)
            tokens = inputs["decoder_input_ids" if captured.layout.crossed else "input_ids"]
            batch, length = (1, 1) if tokens is None else tokens.shape
            encoded = inputs["encoder_outputs"][0].shape[1] if captured.layout.crossed else 0
            with torch.cuda.device(policy.device):
                tuner.tune(
                    batch, min(max(length, TYPICAL_LENGTH), tuner.engine.limit() - 1), encoded, budget_s, progress
                )
            (source, namespace), trials = _built(captured, schedules), tuner.trials
        verdict = judge(namespace, generate, original, args, kwargs, policy, progress)
    if not verdict.accepted:
        raise NotCapturable(f"the referee did not accept its steps. {verdict.reason}".rstrip("."))
    if (verdict.baselines_ms.get("eager") or float("inf")) < TIE * (verdict.time_ms or 0):
        raise NotCapturable("its steps were slower than transformers' own")
    kernels = kernel_summaries(plan, plan.render(schedules), schedules, {})
    return source, Report(
        **dict(verdict),
        **standing(verdict, WIN),
        name=f"{type(model).__name__}.generate",
        method=f"text generation: {len(kernels)} kernels{', replayed as a CUDA graph' * captured.replays[1]}",
        hardware=verdict.target.hardware if verdict.target else "",
        policy=policy,
        rewrites=plan.rewrites(),
        kernels=tuple(kernels),
        left_to_pytorch=(*captured.left, *plan.left_to_pytorch()),
        trials=tuple(trials),
        search_s=time.monotonic() - started,
    )


def _built(captured: Captured, schedules: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    plan: Plan = captured.plan
    built = plan.render(schedules)
    source = result_source(plan, built, captured.layout, captured.prefills, captured.replays)
    plan.backend.build(namespace := run_source(source), [x for each in built.values() for x in each.rendered.functions])
    return source, namespace
