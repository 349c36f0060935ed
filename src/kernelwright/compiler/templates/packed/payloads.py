"""Attention in which each row sees a range of the keys."""

from kernelwright.compiler.templates.attention.payloads import Flash


class Packed(Flash):
    """A row sees `seen` keys from the `first` of its `owner`. If a tile's rows can differ in that, the printer
    defines the axis `sequence` for each owner in turn. The axis `j` of a `logit` counts from the first key."""

    is_steered = True
    roles = (*Flash.roles, "owner", "skipped", "seen", "scale")


class ScaledPacked(Flash):
    """All rows of a batch belong to one sequence, and `hidden` bounds its keys exactly."""

    is_steered = True
