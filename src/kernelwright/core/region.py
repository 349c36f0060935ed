"""A part of a large model that is worth a search of its own."""

from kernelwright.core.record import Record


class Region(Record):
    """Submodules of one class that are called alike. Times are of eager PyTorch, for all of their calls together."""

    name: str
    paths: tuple[str, ...]
    calls: int
    time_ms: float
    floor_ms: float
    share: float
    """Of the whole model's time."""
    file: str | None = None
    """Its task, if that was written."""
    problem: str | None = None
    """Why it could not be."""

    @property
    def room_ms(self) -> float:
        return max(self.time_ms - self.floor_ms, 0.0)


class Regions(Record):
    """The one with the most room first."""

    time_ms: float
    ops: int
    regions: tuple[Region, ...]
