"""Keywords that libraries pass, which often repeat what a module's own settings say."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from kernelwright.compiler.frontend.capture.parts import capture_forms
from kernelwright.compiler.frontend.capture.regions import Region
from kernelwright.compiler.frontend.guards import NotCapturable
from kernelwright.compiler.ir.text import graph_text

KEYWORD, VALUE = "return_dict", True
"""Only one, since a trace with each of two would prove nothing of a call with both."""


def with_usual_keyword(model: nn.Module, regions: Sequence[Region], device: torch.device) -> list[Region]:
    """It becomes a default, if the call read such a setting and a trace with the keyword is the same."""
    first, (args, kwargs) = regions[0], regions[0].call
    settings = (row.get("attributes", {}).get(KEYWORD) for row in first.guards.rows.values())
    if KEYWORD in kwargs or KEYWORD in first.signature.names[: len(args)] or repr(VALUE) not in settings:
        return list(regions)
    try:
        other = capture_forms(model, [(args, {**kwargs, KEYWORD: VALUE})], device, bool(first.gradients))
    except NotCapturable:
        return list(regions)
    if list(map(_meaning, other)) != list(map(_meaning, regions[: len(other)])):
        return list(regions)
    return [replace(each, signature=replace(each.signature, implied={KEYWORD: VALUE})) for each in regions]


def _meaning(region: Region) -> object:
    return graph_text(region.graph), region.template, region.changes, region.guards.settings, region.size_facts
