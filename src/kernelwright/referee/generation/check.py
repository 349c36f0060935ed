"""Whether a `generate` is as near the float64 truth as the original is, at each step and in the cache."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelwright.core.verdict import Probe, Verdict
from kernelwright.referee.generation.runs import PLAIN, Answer, Case, forced, has_experts, truth
from kernelwright.referee.reference.tolerance import FINE_MULTIPLE, USELESS_TOLERANCE

SHAPES = ((1, 5, False), (3, 37, True), (17, 2, False), (1, 1, False))
"""The batch, the prompt's length, and whether some rows are padded."""
STEPS, HALF_MULTIPLE, LONGEST_WINDOW = 5, 3, 1024


@dataclass(frozen=True)
class Subject:
    model: Any
    """For the float64 run: with any quantised weights as plain arithmetic."""
    original: Any
    candidate: Any
    limit: int
    bucket: int
    """A length past which the candidate's cache has to grow."""
    encoder_inputs: Mapping[str, Tensor]
    """Of the example."""


def check(subject: Subject, seed: int) -> Verdict:
    """Rounding can send one token far off, on either side, so some failures get other tokens, under the same limits.

    A near tie in a router picks other experts: one of three draws must pass. In any 16-bit model, a token on the verge
    of becoming an attention sink is ill-conditioned: after a failure, both other draws must pass.
    """
    device, is_routed = subject.model.device, has_experts(subject.model)
    is_half = subject.model.dtype.itemsize < 4
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        first = _check(subject, seed)
        if first.verdict != "rejected" or not (is_routed or (first.fault == "numerical" and is_half)):
            return first
        second = _check(subject, seed + 1)
        return second if second.accepted == is_routed else _check(subject, seed + 2)


def _check(subject: Subject, seed: int) -> Verdict:
    cases, ours, theirs = list(_cases(subject, torch.Generator().manual_seed(seed))), [], []
    for case in cases:
        right, reference = truth(subject.model, case), forced(subject.original, case)
        theirs.append(_errors(reference, right))
        try:
            ours.append(_errors(forced(subject.candidate, case), right))
        except Exception as error:
            return _rejected(f"On {case.name}, it raised {type(error).__name__}: {error}", "runtime", seed)
    if not max(each["logits"][1] for each in theirs) < USELESS_TOLERANCE * 4:
        reason = "Its steps are far from one call on all the tokens in float64, so there is no truth to compare with"
        return Verdict(verdict="unusable_task", reason=reason, seed=seed)
    dtype = subject.model.dtype
    is_coarse = dtype.itemsize < 4 or (subject.model.device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32)
    multiple, floor = HALF_MULTIPLE if is_coarse else FINE_MULTIPLE, torch.finfo(dtype).eps
    for case, errors in zip(cases, ours, strict=True):
        for name, pair in errors.items():
            for at, kind in enumerate(("largest", "typical")):
                allowed = multiple * max(floor, *(each[name][at] for each in theirs if name in each))
                if not pair[at] <= allowed:
                    fault = f"the {kind} error in {name} is {pair[at]:.2g}, where {allowed:.2g} is allowed"
                    return _rejected(f"On {case.name}, {fault}", "numerical", seed)
    if fault := _picking_fault(subject, cases[1], seed):
        return _rejected(fault, "numerical", seed)
    names = [*(case.name for case in cases), "greedy search", "sampling"]
    return Verdict(
        verdict="accepted",
        reason="Its logits and its cache are as near float64 as the original's, at every step.",
        seed=seed,
        probes=tuple(Probe(name=each, outcome="passed") for each in names),
        error=max(each["logits"][0] for each in ours),
        reference_error=max(each["logits"][0] for each in theirs),
    )


def _rejected(reason: str, fault: Any, seed: int) -> Verdict:
    return Verdict(verdict="rejected", reason=f"{reason}.", fault=fault, seed=seed)


def _errors(answer: Answer, right: Answer) -> dict[str, tuple[float, float]]:
    """Each row's worst error, relative to the row's size: the largest of those, and their median."""
    if [(name, each.shape) for name, each in answer.items()] != [(name, each.shape) for name, each in right.items()]:
        raise ValueError("its cache has other shapes than that of one call")
    found = {}
    for name, wanted in right.items():
        is_same = (answer[name] == wanted) | (answer[name].isnan() & wanted.isnan())
        distance = (answer[name].double() - wanted).abs().masked_fill(is_same, 0).nan_to_num(torch.inf, torch.inf)
        size = wanted.double().nan_to_num(0, 0, 0).square().mean(1).sqrt()
        errors = distance.amax(1) / size.clamp(min=1e-30)
        found[name] = float(errors.max()), float(errors.median())
    return found


def _cases(subject: Subject, generator: torch.Generator) -> Iterator[Case]:
    model, config = subject.model, subject.model.config.get_text_config(decoder=True)
    window = getattr(config, "sliding_window", None) or 0
    shapes = [*SHAPES, (1, subject.bucket - 2, False), *([(2, window + 2, True)] * (0 < window <= LONGEST_WINDOW))]
    settings, words = model.generation_config, torch.ones(model.get_output_embeddings().out_features)
    for special in (each for each in (settings.eos_token_id, settings.pad_token_id) if each is not None):
        words[torch.isin(torch.arange(len(words)), torch.tensor(special))] = 0
    words[config.vocab_size :] = 0
    for batch, length, is_padded in shapes:
        prompt = max(min(length, subject.limit - STEPS), 1)
        tokens = torch.multinomial(words, batch * (prompt + STEPS), True, generator=generator).view(batch, -1)
        mask, encoded = torch.ones_like(tokens), _encoder_inputs(subject, batch, is_padded, generator)
        if encoded:
            tokens[:, 0] = settings.decoder_start_token_id
        for row in range(1, batch) if is_padded and not encoded else ():
            mask[row, : row * prompt // batch] = 0
        yield Case(tokens.to(model.device), mask.to(model.device), prompt, encoded)


def _encoder_inputs(subject: Subject, batch: int, is_padded: bool, generator: torch.Generator) -> dict[str, Tensor]:
    """Rows of the example, each with its last dimension shuffled."""
    found = {}
    for name, example in subject.encoder_inputs.items():
        rows = [
            example[at % len(example)][..., torch.randperm(example.shape[-1], generator=generator)]
            for at in range(batch)
        ]
        found[name] = torch.stack(rows)
    if is_padded and "input_ids" in found:
        found["attention_mask"] = mask = torch.ones_like(found["input_ids"])
        mask[1:, (mask.shape[1] + 1) // 2 :] = 0
    return found


def _picking_fault(subject: Subject, case: Case, seed: int) -> str:
    """Tokens must be what PyTorch's `argmax` and `multinomial` make of the scores, whether or not those are kept."""
    for samples in (False, True):
        settings = case.inputs(case.prompt) | PLAIN | {"do_sample": samples, "max_new_tokens": STEPS}
        settings |= {"eos_token_id": None} | ({"top_p": 0.9} if samples else {})
        outputs = []
        for keeps in (True, False):
            _seed(case.tokens.device, seed)
            outputs.append(subject.candidate(**settings, output_scores=keeps))
        _seed(case.tokens.device, seed)
        tokens = [torch.multinomial(x.softmax(-1), 1)[:, 0] if samples else x.argmax(-1) for x in outputs[0].scores]
        if not all(torch.equal(torch.stack(tokens, 1), each.sequences[:, case.prompt :]) for each in outputs):
            return f"Its {'sampled' if samples else 'greedy'} tokens do not follow from its scores"
    return ""


def _seed(device: torch.device, seed: int) -> None:
    (torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator).manual_seed(
        seed
    )
