"""Notices that a plain trace is unrolling a long loop."""

import sys
import types
from collections import Counter
from typing import Any

from kernelwright.compiler.frontend.capture.reads import is_followed

LEAST_STEPS, LEAST_WITHOUT_WINDOWS = 16, 256
"""Of a loop that is traced once: if it walks some tensor, and if it does not."""
CUTS = ("unbind", "split", "chunk")
_PICKS = ("__getitem__", "__setitem__", "select", "narrow")


class Repeats:
    def __init__(self) -> None:
        self.counts: Counter[Any] = Counter()
        self.kept: list[Any] = []
        """Objects that are known by id."""

    def is_loop(self, name: str, args: Any, result: Any) -> bool:
        """After each op."""
        frame: types.FrameType | None = sys._getframe()
        while frame and not is_followed(str(frame.f_globals.get("__name__"))):
            frame = frame.f_back
        if not frame or name in CUTS:
            return type(result) is tuple and len(result) >= LEAST_STEPS
        subject = args[0] if name in _PICKS else frame
        self.counts[key := (id(subject), id(frame.f_code), frame.f_lasti)] += 1
        self.kept += [subject] * (self.counts[key] == 1)
        return self.counts[key] >= (LEAST_STEPS if name in _PICKS else LEAST_WITHOUT_WINDOWS)
