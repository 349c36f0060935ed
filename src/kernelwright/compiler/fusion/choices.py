"""The close calls of fusion, which the tuner measures."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Choices:
    recompute: int = 12
    """How much repeated work, in additions for each element, is better than storing a value."""
    unrolled_taps: int = 64
    """Windows of up to this many taps are written out; larger ones are swept."""
    horizontal: bool = True
    """Whether kernels that do not feed each other are merged."""
    without: tuple[str, ...] = ()
    """The passes that are left out, by name."""
    extra: tuple[str, ...] = ()
    """Those that run though they are off by default."""
    streams: bool = True
    """Whether a tensor that is far larger than its sources, and is only reduced, is computed in its reductions."""
    short_axes: bool = True
    """Whether short axes are written out, where kernels then merge or sums then share their terms."""
    generates: bool = False
    """Whether the regions are steps of text generation."""
    shared_launches: bool = False
    """Whether GEMVs take their prologue, and small independent kernels share a launch."""
    family: str = ""
    """The algorithm for every contraction that has one of this family."""
    families: tuple[tuple[str, str], ...] = ()
    """Other families, by a contraction's signature."""


CLOSE_CALLS: tuple[dict[str, Any], ...] = (
    {"streams": False, "short_axes": False},
    {"unrolled_taps": 0},
    {"unrolled_taps": 200},
    {"recompute": 2},
    {"recompute": 80},
    {"horizontal": False},
)
