"""Where a module's time goes."""

from typing import Literal

from pydantic import Field

from kernelwright.core.record import Record
from kernelwright.core.verdict import Roofline, Target


class Resources(Record):
    """What a GPU kernel takes, in its longest launch."""

    blocks: int
    threads: int
    """In a block."""
    registers: int
    local_bytes: int | None
    """Spills and stack. Like registers, for each thread. None if the driver could not be asked."""
    shared_bytes: int
    """For a block, static and dynamic."""
    occupancy: float
    """The theoretical share of an SM's warps that are resident."""
    limited_by: str
    waves: float
    """Its blocks, over as many as the GPU holds at once."""


class Span(Record):
    """An op or a kernel on a timeline."""

    name: str
    track: str
    start_us: float = Field(ge=0, allow_inf_nan=False)
    duration_us: float = Field(ge=0, allow_inf_nan=False)


class KernelTime(Record):
    """One GPU kernel, or on a CPU one PyTorch op. Figures are for one call of the module."""

    name: str
    calls: float
    time_ms: float
    share: float
    own: bool = False
    """The candidate's own kernel, not PyTorch's or a vendor library's."""
    counters: dict[str, float] = {}
    """From Nsight Compute, where it works."""
    resources: Resources | None = None


class Profile(Record):
    """A module's kernels by share of time, and what limits it."""

    name: str
    time_ms: float
    """One call on an idle device, with its host time."""
    back_to_back_ms: float
    idle_gap_ms: float
    """One call after a pause, as in a server."""
    kernels: tuple[KernelTime, ...]
    launches: float
    launch_ms: float
    """On a GPU, the host time until the call returns. On a CPU, its ops at the usual cost of dispatching one."""
    queue_ms: float
    """How long a GPU still works after the call has returned."""
    bound: Literal["memory", "arithmetic", "launches"]
    roofline: Roofline | None = None
    peak_memory_bytes: int | None = None
    target: Target
    warnings: tuple[str, ...] = ()
    spans: tuple[Span, ...] = Field(default=(), exclude=True, repr=False)
    """Of a few calls, for a trace."""
