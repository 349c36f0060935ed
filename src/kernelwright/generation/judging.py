"""A result for `generate`, put before the referee."""

import secrets
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress
from kernelwright.core.verdict import Verdict
from kernelwright.generation.capturing import repeatable
from kernelwright.referee.generation.check import Subject, check
from kernelwright.referee.generation.timing import timed
from kernelwright.toolchain import device


def judge(
    namespace: Mapping[str, Any],
    generate: Any,
    original: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    policy: Policy,
    progress: Progress,
) -> Verdict:
    """`namespace` is that of a result's source, and `original` is the `harmless` method.

    A step that runs the original counts as a failure.
    """
    from transformers import GenerationMixin

    model = generate.__self__
    # A model's own method may prepare other prompts than it is given.
    plain, reference = (types.MethodType(GenerationMixin.generate, x.__self__) for x in (generate, original))
    engine = (candidate := namespace["ModelNew"](plain)).engine
    engine.room, engine.usage._fell_back = 0, _refusal(engine)
    engine.short = min(engine.short, 100)  # so that the check has prompts that are padded, and others
    given = {**dict(zip([model.main_input_name], args, strict=False)), **kwargs}
    first = next((given[name] for name in (model.main_input_name, "inputs") if name in given), None)
    encoder_inputs = (
        {model.main_input_name: first} if model.config.is_encoder_decoder and torch.is_tensor(first) else {}
    )
    subject = Subject(
        engine.modules[False].current().model,
        reference,
        candidate,
        engine.limit(),
        namespace["_bucket"](1),
        encoder_inputs,
    )
    progress("Comparing logits and caches with float64")
    with device.shared(policy.device):
        verdict = check(subject, secrets.randbits(31) if policy.seed is None else policy.seed)
    engine.pool.spare.clear()
    if verdict.accepted and policy.timing:
        progress("Timing it against transformers")
        verdict = timed(verdict, original, namespace["ModelNew"](generate), args, repeatable(kwargs), policy.baselines)
    return verdict.with_(target=device.describe(policy.device) if policy.timing else None)


def _refusal(engine: Any) -> Any:
    def refuse(reason: str) -> None:
        if reason != engine.NO_PROMPTS:
            raise RuntimeError(f"a step runs the original code: {reason}")

    return refuse
