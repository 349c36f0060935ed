"""Rows in TRL's conversational formats. A column has one type and no nulls, so that `datasets` infers it rightly.

Prompts are made anew. Those that a search sent show kernels of other tasks, which would leak across the splits.
"""

import functools
import re
from typing import Any

from kernelwright import languages
from kernelwright.core.errors import UsageError
from kernelwright.dataset.samples import Sample, Setting
from kernelwright.dataset.splits import family_of
from kernelwright.llm.prompts import Prompts
from kernelwright.search.llm import briefing, feedback
from kernelwright.search.llm.abridging import abridged

FORMAT = 1
Row = dict[str, Any]


def supervised_row(sample: Sample, prompts: Prompts) -> Row:
    """Reasoning is kept only if it began from the task alone, since the prompt shows no parent."""
    exchange = sample.exchange if sample.exchange and sample.exchange.purpose == "write" else None
    reply = exchange.reply if exchange and sample.origin == "model" else _fenced(sample.answer)
    return {
        "prompt": prompts.chat("write", _brief(sample.setting)),
        "completion": _turn(reply, exchange.reasoning if exchange else ""),
        **_about(sample),
        "reasoning_chars": sample.reasoning_chars,
    }


def step_row(sample: Sample, prompts: Prompts) -> Row:
    exchange, (parent, *relatives) = sample.exchange, map(_shown, sample.parents)
    facts = {"parent": parent, "relatives": relatives, "advice": sample.plan, "direction": sample.plan}
    return {
        "prompt": prompts.chat(exchange.purpose if exchange else "improve", _brief(sample.setting) | facts),
        "completion": _turn(exchange.reply, exchange.reasoning) if exchange else _turn(_fenced(sample.code)),
        **_about(sample),
        "parent_speedup": sample.parents[0].speedup,
    }


def preference_row(winner: Sample, loser: Sample, prompts: Prompts) -> Row:
    """Both are code alone, so that nothing else tells them apart."""
    flaw = "slower" if loser.is_right_kernel else "no_kernel" if loser.verdict.accepted else loser.verdict.fault
    return {
        "prompt": prompts.chat("write", _brief(winner.setting)),
        "chosen": _turn(_fenced(winner.answer)),
        "rejected": _turn(_fenced(loser.answer)),
        **_about(winner),
        "rejected_speedup": loser.speedup,
        "rejected_for": flaw or "rejected",
    }


def _about(sample: Sample) -> Row:
    setting = sample.setting
    return {
        "format_version": FORMAT,
        "task": setting.name,
        "family": family_of(setting.source),
        "task_source": setting.source,
        "language": setting.language,
        "hardware": setting.hardware,
        "author": sample.author,
        "speedup": sample.speedup,
        "in_model": setting.in_model,
    }


def _brief(setting: Setting) -> dict[str, Any]:
    return briefing.brief(_language(setting.language), setting.source, setting.signature, setting.hardware)


@functools.cache
def _language(name: str) -> languages.Language:
    if name not in languages.names():
        raise UsageError(f"A run has kernels in {name}, which is not installed", "Install its plug-in.")
    return languages.find(name)


def _shown(sample: Sample) -> dict[str, Any]:
    code = abridged(sample.code).rstrip()
    return {"code": code, "score": sample.speedup, "feedback": feedback.on_verdict(sample.verdict)}


def _turn(reply: str, reasoning: str = "") -> list[dict[str, str]]:
    thought = f"<think>\n{reasoning.strip()}\n</think>\n\n" if reasoning.strip() else ""
    return [{"role": "assistant", "content": thought + reply.strip()}]


def _fenced(code: str) -> str:
    fence = "`" * (1 + max([2, *map(len, re.findall("`+", code))]))
    return f"{fence}python\n{code.rstrip()}\n{fence}"
