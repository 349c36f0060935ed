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
    algebra: bool = True
    """Whether sums and monotone ops are moved, pools merged, and triangular structure used."""
    siblings: bool = False
    """Whether matmuls that share an input become one."""
    attention: bool = True
    """Whether attention becomes one kernel of ours."""
    loops: bool = True
    """Whether the steps of a small recurrence become one kernel, on a GPU."""
    without: tuple[str, ...] = ()
    """The techniques, among those in `rewrites.TECHNIQUES`, that are left out."""
    streams: bool = True
    """Whether a tensor that is far larger than its sources, and is only reduced, is computed in its reductions."""
    short_axes: bool = True
    """Whether short axes are written out, where kernels then merge or sums then share their terms."""
    family: str = ""
    """The method for every product that has one of this family."""
    families: tuple[tuple[str, str], ...] = ()
    """Other families, by a product's signature."""


CLOSE_CALLS: tuple[dict[str, Any], ...] = (
    {"attention": False},
    {"siblings": True},
    {"streams": False, "short_axes": False},
    {"unrolled_taps": 0},
    {"unrolled_taps": 200},
    {"recompute": 2},
    {"recompute": 80},
    {"horizontal": False},
)
